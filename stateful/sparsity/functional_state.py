"""Carry a run between the functional state of ``sparse_update`` and a wrapper's ``state_dict``."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...pure.scalars import as_int
from ...pure.step import ALGORITHM_STATE, MASK_STATE, SparseState, check_state_keys, mask_state
from ..files.wrapper_state import split_sparsity, with_sparsity
from ..inplace.visit import cloned
from ..optimizers.adapter import RuleOptimizer
from ..optimizers.base import params_of
from . import saved
from .loading import inner_state_for, read_state
from .optimizer import catalog_of
from .wrapper import SparsityWrapperOptimizer, attachment_of


def _names(optimizer: SparsityWrapperOptimizer) -> list[str]:
    """The name of each of the inner optimizer's parameters, in order."""
    attachment = attachment_of(optimizer)
    infos, params = catalog_of(attachment.sparsity).infos, params_of(attachment.optimizer)
    if any(weight.param.shape != weight.shape for weight in attachment.run.weights):
        raise ValueError("The functional state cannot hold sparse layers: use a model with masked layers only.")
    if not all(param in infos for param in params):
        raise ValueError("The optimizer holds parameters with no name: give sparsify a model that has them all.")
    return [infos[param].name for param in params]


def to_functional_state(state_dict: Mapping[str, Any], optimizer: SparsityWrapperOptimizer) -> SparseState:
    """Turn a wrapper's ``state_dict`` into the state that :func:`~regrow.pure.sparse_update` takes.

    Use it to go on with a run in the functional step; see :doc:`/guides/functional`.

    Args:
        state_dict: What the ``state_dict()`` of a :class:`~regrow.stateful.SparsityWrapperOptimizer` returned.
        optimizer: A wrapper for the same model and config. It only gives the parameters' names, and is not changed.

    Returns:
        A copy of the counters, the seed, the masks and each parameter's optimizer state.

    Raises:
        ValueError: If the model has sparse layers, or one of torch's optimizers has not yet made its state.

    Example:
        >>> from regrow.stateful import Adam, sparsify, to_functional_state
        >>> model = torch.nn.Linear(10, 4)
        >>> optimizer = sparsify(model, Adam(model.parameters()), 0.75)
        >>> state = to_functional_state(optimizer.state_dict(), optimizer)
        >>> int(state["masks"]["weight"].sum()), list(state["optimizer"])
        (10, ['weight', 'bias'])
    """
    if (sparsity := split_sparsity(state_dict)[1]) is None:
        raise ValueError("The state_dict has no 'sparsity': pass the one of what sparsify returned.")
    attachment = attachment_of(optimizer)
    loaded = read_state(attachment.run, sparsity, catalog_of(attachment.sparsity))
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
    for weight, own in loaded.algorithm_state.items():
        states[weight.name][ALGORITHM_STATE] = cloned(own)
    for group, saved_group in zip(attachment.run.groups, loaded.groups, strict=True):
        if group.config.algorithm is not None:
            for weight in group.weights:
                most = as_int(loaded.limits[weight] or weight.shape.numel())
                states[weight.name][MASK_STATE] = mask_state(most, saved_group["overdue"])
    return {
        "step": as_int(loaded.step),
        "updates": as_int(loaded.groups[0]["updates"]),
        "seed": as_int(loaded.seed),
        "masks": {weight.name: change.param_mask for weight, change in loaded.changes.items()},
        "optimizer": states,
    }


def from_functional_state(state: SparseState, optimizer: SparsityWrapperOptimizer) -> dict[str, Any]:
    """Turn the state of :func:`~regrow.pure.sparse_update` into a ``state_dict`` for a wrapper.

    Use it to go on in an ordinary loop with a functional run, such as the best of a sweep. Load the weights into the
    model yourself.

    Args:
        state: The functional state of one run.
        optimizer: The wrapper that will load the result. It gives the hyperparameters, and is not changed.

    Returns:
        A dict for ``optimizer.load_state_dict``.

    Raises:
        ValueError: If ``state`` holds a whole sweep, or other parameters than ``optimizer``.

    Example:
        >>> from regrow.pure import ADAM, Recipe, sparse_init
        >>> from regrow.stateful import Adam, from_functional_state, sparsify
        >>> model = torch.nn.Linear(10, 4)
        >>> params, state = sparse_init(model.state_dict(), Recipe(ADAM), sparsity=0.75)
        >>> optimizer = sparsify(model, Adam(model.parameters()), 0.75)
        >>> _ = model.load_state_dict(params)
        >>> optimizer.load_state_dict(from_functional_state(state, optimizer))
        >>> torch.equal(optimizer.masks()["weight"], state["masks"]["weight"])
        True
    """
    check_state_keys(state)
    if state["seed"].dim():
        raise ValueError("state holds a whole sweep, stacked by vmap: index each of its tensors to pick one run first.")
    names = _names(optimizer)
    for name in (*names, *state["optimizer"]):
        if name not in names or name not in state["optimizer"]:
            raise ValueError(f"{name!r} is in only one of state['optimizer'] and the optimizer's parameters.")
    masks: dict[str, Tensor] = cloned(dict(state["masks"]))
    run, updates = attachment_of(optimizer).run, int(state["updates"])
    groups = {}
    for index, group in enumerate(run.groups):
        groups[str(index)] = {"updates": updates}
        for key, schedule in group.config.schedules().items():
            if schedule.state_dict():
                if group.updates > updates:
                    raise ValueError(
                        f"The optimizer's {key} schedule has seen {group.updates} updates, but state only {updates}, "
                        "and it cannot go back. Pass an optimizer that has not stepped."
                    )
                schedule = copy.deepcopy(schedule)
                for _ in range(updates - group.updates):
                    schedule.update(True)
                groups[str(index)][key] = schedule.state_dict()  # type: ignore[assignment]
    sparsity = {
        "version": saved.MASKS_VERSION,
        "step": state["step"].cpu().clone(),
        "seed": state["seed"].cpu().clone(),
        "masks": masks,
        "targets": {name: 1 - int(mask.count_nonzero()) / max(mask.numel(), 1) for name, mask in masks.items()},
        "groups": groups,
    }
    moments = {name: dict(state["optimizer"][name]) for name in names}
    own = {
        name: moments[name].pop(ALGORITHM_STATE)
        for name in names
        if isinstance(moments[name].get(ALGORITHM_STATE), dict)
    }
    sparsity = saved.with_algorithm_state(sparsity, own)
    mask_states = {name: moments[name].pop(MASK_STATE) for name in masks if MASK_STATE in moments.get(name, {})}
    limits = {
        name: int(one["most_kept"]) for name, one in mask_states.items() if one["most_kept"] < masks[name].numel()
    }
    overdue = any(one["overdue"] for one in mask_states.values())
    sparsity = saved.with_limits_and_overdue(sparsity, limits, [overdue] * len(groups))
    read_state(run, sparsity, catalog_of(optimizer.sparsity_optimizer))
    states = dict(enumerate(map(cloned, moments.values())))
    return with_sparsity({**attachment_of(optimizer).optimizer.state_dict(), "state": states}, sparsity)
