"""Carry a run between the functional state of ``sparse_update`` and a wrapper's ``state_dict``."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...pure.scalars import as_int
from ...pure.step import SparseState, check_state_keys
from ..visit import cloned
from . import saved
from .bystanders import params_of
from .slots import LayerSlot
from .wrapper import SparsityWrapperOptimizer, sparsity_of, with_sparsity


def _names(optimizer: SparsityWrapperOptimizer) -> list[str]:
    """The name of each of the inner optimizer's parameters, in order."""
    link = optimizer._link
    if any(isinstance(slot, LayerSlot) for slot in link.engine.slots()):
        raise ValueError("The functional state holds dense weights: use a model without SparseLinear layers.")
    params = params_of(link.inner)
    if not all(param in link.sparsity._entries for param in params):
        raise ValueError("The optimizer holds parameters with no name: give sparsify a model that has them all.")
    return [link.sparsity._entries[param].name for param in params]


def to_functional_state(state_dict: Mapping[str, Any], optimizer: SparsityWrapperOptimizer) -> SparseState:
    """Return a copy of a wrapper's ``state_dict`` as ``sparse_update`` takes it. ``optimizer`` only lends its names."""
    if (sparsity := sparsity_of(state_dict)) is None:
        raise ValueError("The state_dict has no 'sparsity': it is a dense optimizer's.")
    loaded = saved.read(optimizer._link.engine, sparsity)
    keys = [key for group in state_dict["param_groups"] for key in group["params"]]
    states = {}
    for name, key in zip(_names(optimizer), keys, strict=True):
        state = {k: v for k, v in state_dict["state"].get(key, {}).items() if v is not None}
        if not state and not isinstance(optimizer._link.inner, torch.optim.SGD):
            raise ValueError(f"The state_dict has no state for {name!r}: torch.optim makes it at the first step.")
        states[name] = {"step": torch.tensor(float(loaded.step)), **cloned(state)}  # torch's SGD counts no steps
    return {
        "step": as_int(loaded.step),
        "updates": as_int(loaded.groups[0].get("updates", 0)),
        "seed": as_int(loaded.seed),
        "masks": {slot.name: mask for slot, mask in loaded.masks.items()},
        "optimizer": states,
    }


def from_functional_state(state: SparseState, optimizer: SparsityWrapperOptimizer) -> dict[str, Any]:
    """Return a ``state_dict`` for ``optimizer`` that goes on from ``state``, with that optimizer's hyperparameters."""
    check_state_keys(state)
    if state["seed"].dim():
        raise ValueError("state holds a whole sweep: pick one member first.")
    names = _names(optimizer)
    for name in (*names, *state["optimizer"]):
        if name not in names or name not in state["optimizer"]:
            raise ValueError(f"{name!r} is in only one of state['optimizer'] and the optimizer's parameters.")
    masks: dict[str, Tensor] = cloned(dict(state["masks"]))
    engine, updates = optimizer._link.engine, int(state["updates"])
    groups = {}
    for index, budget in enumerate(engine.budgets):
        groups[str(index)] = {"updates": updates}
        for key, schedule in budget.schedules().items():
            if schedule.state_dict():
                if budget.updates > updates:
                    raise ValueError(f"The {key} schedule is past this state: convert for a fresh optimizer.")
                schedule = copy.deepcopy(schedule)
                for _ in range(updates - budget.updates):
                    schedule.update(True)
                groups[str(index)][key] = schedule.state_dict()  # type: ignore[assignment]
    sparsity = {
        "version": saved.VERSION,
        "step": state["step"].cpu().clone(),
        "seed": state["seed"].cpu().clone(),
        "masks": masks,
        "targets": {name: 1 - int(mask.count_nonzero()) / max(mask.numel(), 1) for name, mask in masks.items()},
        "groups": groups,
    }
    saved.read(engine, sparsity)
    states = {index: cloned(dict(state["optimizer"][name])) for index, name in enumerate(names)}
    return with_sparsity({**optimizer._link.inner.state_dict(), "state": states}, sparsity)
