"""A run as it is stored, in a ``state_dict`` or a pickle. Both hold only plain values, and are a promise to users."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...pure.config.parsed import parse
from ..host.replicas import Replicas
from ..inplace.visit import cloned
from ..model.catalog import Catalog
from .group import Group
from .inner import make_inner
from .run import Run
from .weights import make_weight

# A state_dict gets the lowest version that can hold it. Version 1 has masks, 2 adds positions, 3 the algorithm's state,
# and 4 the limits of weights that came pruned, and overdue updates.
VERSION = 4


class SavedWeight(NamedTuple):
    kept: Tensor  # a mask, or the positions of the kept weights
    target: float
    most_kept: int | None
    state: Mapping[str, Tensor]
    shape: torch.Size | None = None  # stored beside positions


class SavedGroup(NamedTuple):
    updates: int
    overdue: bool
    schedules: Mapping[str, Any]  # the state of each, by its key in the config


def save(run: Run) -> dict[str, Any]:
    """Return a copy of all that a resumed run needs."""
    weights = {}
    for one in run.weights:
        shape = one.shape if one.saves_positions else None
        weights[one.name] = SavedWeight(one.for_checkpoint(), one.target, one.most_kept, one.state, shape)
    groups = []
    for group in run.groups:
        schedules = {key: schedule.state_dict() for key, schedule in group.config.schedules().items()}
        groups.append(SavedGroup(group.updates, group.overdue, schedules))
    return as_state_dict(run.count, run.seed, weights, groups)


def as_state_dict(step: int, seed: int, weights: Mapping[str, SavedWeight], groups: list[SavedGroup]) -> dict[str, Any]:
    """Lay a run out for a distributed checkpoint, which wants string keys and no lists.

    Such a checkpoint loads only the keys that a new run saves. So a limit is paired with its weight's target, and an
    overdue group's count of updates with ``True``.
    """
    state: dict[str, Any] = {"version": 1, "masks": {}, "targets": {}, "groups": {}}
    state["step"] = torch.tensor(step, dtype=torch.int64, device="cpu")
    state["seed"] = torch.tensor(seed, dtype=torch.int64, device="cpu")
    for name, saved in weights.items():
        if saved.shape is not None:
            state.setdefault("positions", {})[name] = saved.kept
            state.setdefault("shapes", {})[name] = torch.tensor(saved.shape, device="cpu")
            state["version"] = max(state["version"], 2)
        else:
            state["masks"][name] = saved.kept
        if saved.state:
            state.setdefault("state", {})[name] = cloned(dict(saved.state))
            state["version"] = max(state["version"], 3)
        state["targets"][name] = saved.target if saved.most_kept is None else (saved.target, saved.most_kept)
    for index, group in enumerate(groups):
        updates = (group.updates, True) if group.overdue else group.updates
        state["groups"][str(index)] = {"updates": updates, **cloned(group.schedules)}
    if any(saved.most_kept is not None for saved in weights.values()) or any(group.overdue for group in groups):
        state["version"] = 4
    return state


def for_pickle(run: Run) -> dict[str, Any]:
    """What a pickle holds of ``run``, besides the optimizer's ``state`` and ``param_groups``."""
    weights = {
        one.name: {"target": one.target, "most_kept": one.most_kept, "loaded_mask": one.expected, "state": one.state}
        for one in run.weights
    }
    return {
        "seed": run.seed,
        "step": run.count,
        "process_group": False if run.replicas.group is False else None,
        "ranks_agree": run.ranks_agree,
        "updates": [group.updates for group in run.groups],
        "overdue": [index for index, group in enumerate(run.groups) if group.overdue],
        "weights": weights,
        "managed": [(inner.optimizer, inner.names) for inner in run.inners],
        "check": run.check.for_pickle(),
    }


def from_pickle(state: Mapping[str, Any], holder: torch.optim.Optimizer, catalog: Catalog) -> Run:
    """Undo :func:`for_pickle`, for the sparsity optimizer ``holder``."""
    run = Run(catalog, Replicas(state["process_group"]), state["seed"], state["step"])
    run.ranks_agree = state["ranks_agree"]
    for settings, updates in zip(holder.param_groups, state["updates"], strict=True):
        config = parse(settings)
        weights = [make_weight(catalog.infos[param], holder.state, config.algorithm) for param in settings["params"]]
        run.groups.append(Group(config, weights, settings))
        run.groups[-1].updates = updates
        run.weights += weights
    for index in state.get("overdue", ()):
        run.groups[index].overdue = True
    for weight in run.weights:
        own = state["weights"][weight.name]
        weight.target = own["target"]
        weight.most_kept = own.get("most_kept")
        weight.state = dict(own.get("state", {}))
        weight.expect(own["loaded_mask"])
    run.inners = [make_inner(optimizer, names) for optimizer, names in state["managed"]]
    run.check.from_pickle(run.weights, state["check"])
    return run
