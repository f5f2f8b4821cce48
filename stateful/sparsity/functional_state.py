"""Carry a run between the functional state of ``sparse_update`` and a wrapper's ``state_dict``."""

from collections.abc import Mapping
from typing import Any

import torch

from ...pure.scalars import as_int
from ...pure.step import ALGORITHM_STATE, MASK_STATE, SparseState, check_state_keys, mask_state
from ..files.wrapper_state import split_sparsity, with_sparsity
from ..inplace.visit import cloned
from ..optimizers.adapter import RuleOptimizer
from ..optimizers.base import params_of
from .group import Group, with_own_schedules
from .loading import inner_state_for, read_state
from .saved import SavedGroup, SavedWeight, as_state_dict
from .wrapper import SparsityWrapperOptimizer, attachment_of


def _names(optimizer: SparsityWrapperOptimizer) -> list[str]:
    """The name of each of the inner optimizer's parameters, in order."""
    attachment = attachment_of(optimizer)
    infos = attachment.run.catalog.infos
    params = params_of(attachment.optimizer)
    if any(weight.param.shape != weight.shape for weight in attachment.run.weights):
        raise ValueError("The functional state cannot hold sparse layers: use a model with masked layers only.")
    if not all(param in infos for param in params):
        raise ValueError("The optimizer holds parameters with no name: give sparsify a model that has them all.")
    return [infos[param].name for param in params]


def to_functional_state(state_dict: Mapping[str, Any], optimizer: SparsityWrapperOptimizer) -> SparseState:
    """Turn a wrapper's ``state_dict`` into the state that :func:`~regrow.pure.sparse_update` takes.

    ``optimizer`` is a :class:`~regrow.stateful.SparsityWrapperOptimizer` for the same model and config. It only gives
    the parameters' names, and is not changed. The result is a copy of the counters, the seed, the masks and each
    parameter's optimizer state; see :doc:`/guides/functional`. A ``ValueError`` says if the model has sparse layers, or
    if one of torch's optimizers has not yet made its state.

    Example:
        >>> from regrow.stateful import Adam, from_functional_state, sparsify, to_functional_state
        >>> model = torch.nn.Linear(10, 4)
        >>> optimizer = sparsify(model, Adam(model.parameters()), 0.75)
        >>> state = to_functional_state(optimizer.state_dict(), optimizer)
        >>> int(state["masks"]["weight"].sum()), list(state["optimizer"])
        (10, ['weight', 'bias'])
        >>> optimizer.load_state_dict(from_functional_state(state, optimizer))
    """
    if (sparsity := split_sparsity(state_dict)[1]) is None:
        raise ValueError("The state_dict has no 'sparsity': pass the one of what sparsify returned.")
    attachment = attachment_of(optimizer)
    loaded = read_state(attachment.run, sparsity)
    state_dict = inner_state_for(attachment.run, attachment.optimizer, state_dict, loaded)
    keys = [key for group in state_dict["param_groups"] for key in group["params"]]
    states = {}
    for name, key in zip(_names(optimizer), keys, strict=True):
        state = {k: v for k, v in state_dict["state"].get(key, {}).items() if v is not None}
        if not state and not isinstance(attachment.optimizer, torch.optim.SGD):
            raise ValueError(f"The state_dict has no state for {name!r}: torch.optim makes it at the first step.")
        states[name] = cloned(state)
        if not isinstance(attachment.optimizer, RuleOptimizer | torch.optim.Muon):  # their state has their rule's keys
            states[name].setdefault("step", torch.tensor(float(loaded.step)))  # torch's SGD counts no steps
    for group, saved_group in zip(attachment.run.groups, loaded.groups, strict=True):
        for weight in group.weights:
            saved = loaded.weights[weight]
            if saved.state:
                states[weight.name][ALGORITHM_STATE] = cloned(saved.state)
            if group.config.algorithm is not None:
                most = as_int(saved.most_kept or weight.shape.numel())
                states[weight.name][MASK_STATE] = mask_state(most, saved_group.overdue)
    return {
        "step": as_int(loaded.step),
        "updates": as_int(loaded.groups[0].updates),
        "seed": as_int(loaded.seed),
        "masks": {weight.name: change.param_mask for weight, change in loaded.changes.items()},
        "optimizer": states,
    }


def from_functional_state(state: SparseState, optimizer: SparsityWrapperOptimizer) -> dict[str, Any]:
    """Turn the state of :func:`~regrow.pure.sparse_update` into a ``state_dict`` for a wrapper.

    Use it to go on in an ordinary loop from the ``state`` of one functional run, such as the best of a sweep.
    ``optimizer`` is the wrapper that will load the result. It gives the hyperparameters, and is not changed. Load the
    weights into the model yourself. See :func:`~regrow.stateful.to_functional_state` for an example.
    """
    check_state_keys(state)
    if state["seed"].dim():
        raise ValueError("state holds a whole sweep, stacked by vmap: index each of its tensors to pick one run first.")
    names = _names(optimizer)
    for name in (*names, *state["optimizer"]):
        if name not in names or name not in state["optimizer"]:
            raise ValueError(f"{name!r} is in only one of state['optimizer'] and the optimizer's parameters.")
    attachment = attachment_of(optimizer)
    moments = {name: dict(state["optimizer"][name]) for name in names}
    weights = {}
    overdue = False
    for name, mask in state["masks"].items():
        own = moments.get(name, {})
        algorithm_state = own.pop(ALGORITHM_STATE) if isinstance(own.get(ALGORITHM_STATE), dict) else {}
        progress = own.pop(MASK_STATE, mask_state(as_int(mask.numel())))
        overdue |= bool(progress["overdue"])
        most = int(progress["most_kept"]) if progress["most_kept"] < mask.numel() else None
        target = 1 - int(mask.count_nonzero()) / max(mask.numel(), 1)
        weights[name] = SavedWeight(cloned(mask), target, most, algorithm_state)
    updates = int(state["updates"])
    groups = [SavedGroup(updates, overdue, _schedules_after(group, updates)) for group in attachment.run.groups]
    sparsity = as_state_dict(int(state["step"]), int(state["seed"]), weights, groups)
    read_state(attachment.run, sparsity)  # refuses masks that do not fit
    states = dict(enumerate(map(cloned, moments.values())))
    return with_sparsity({**attachment.optimizer.state_dict(), "state": states}, sparsity)


def _schedules_after(group: Group, updates: int) -> dict[str, Any]:
    """The state of each of the group's schedules that has one, as it will be after that many mask ``updates``."""
    states = {}
    for key, schedule in with_own_schedules(group.config).schedules().items():
        if not schedule.state_dict():
            continue
        if group.updates > updates:
            raise ValueError(
                f"The optimizer's {key} schedule has seen {group.updates} updates, but state only {updates}, "
                "and it cannot go back. Pass an optimizer that has not stepped."
            )
        for _ in range(updates - group.updates):
            schedule.update(True)
        states[key] = schedule.state_dict()
    return states
