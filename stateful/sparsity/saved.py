"""A run as it is stored, in a ``state_dict`` or a pickle. Both hold only plain values, and are a promise to users."""

from collections.abc import Mapping
from typing import Any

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

MASKS_VERSION = 1
POSITIONS_VERSION = 2  # each version is written only where a weight needs it
STATE_VERSION = 3  # adds the algorithm's state
VERSION = 4  # adds the limits of weights that came pruned, and overdue updates


def save(run: Run) -> dict[str, Any]:
    """Return a copy of all that a resumed run needs. Distributed checkpoints want string keys, and no lists."""

    def group_state(group: Group) -> dict[str, Any]:
        schedules = group.config.schedules()
        return {"updates": group.updates, **{key: cloned(schedule.state_dict()) for key, schedule in schedules.items()}}

    state = {
        "version": MASKS_VERSION,
        "step": torch.tensor(run.count, dtype=torch.int64, device="cpu"),
        "seed": torch.tensor(run.seed, dtype=torch.int64, device="cpu"),
        "masks": {weight.name: weight.for_checkpoint() for weight in run.weights if not weight.saves_positions},
        "targets": {weight.name: weight.target for weight in run.weights},
        "groups": {str(index): group_state(group) for index, group in enumerate(run.groups)},
    }
    if by_positions := [weight for weight in run.weights if weight.saves_positions]:
        positions = {weight.name: weight.for_checkpoint() for weight in by_positions}
        shapes = {weight.name: torch.tensor(weight.shape, device="cpu") for weight in by_positions}
        state.update(version=POSITIONS_VERSION, positions=positions, shapes=shapes)
    state = with_algorithm_state(state, {weight.name: weight.state for weight in run.weights})
    limits = {weight.name: weight.most_kept for weight in run.weights if weight.most_kept is not None}
    return with_limits_and_overdue(state, limits, [group.overdue for group in run.groups])


def with_algorithm_state(state: dict[str, Any], by_name: Mapping[str, dict[str, Tensor]]) -> dict[str, Any]:
    """``state``, with a copy of what the algorithms keep for each weight, if they keep anything."""
    kept = {name: cloned(own) for name, own in by_name.items() if own}
    return {**state, "version": STATE_VERSION, "state": kept} if kept else state


def with_limits_and_overdue(state: dict[str, Any], limits: Mapping[str, int], overdue: list[bool]) -> dict[str, Any]:
    """``state``, with each limit paired with its weight's target, and ``True`` with an overdue group's count.

    They have no keys of their own, because a distributed checkpoint loads only the keys that a new run saves.
    """
    if not limits and not any(overdue):
        return state
    targets = {**state["targets"], **{name: (state["targets"][name], most) for name, most in limits.items()}}
    groups = dict(state["groups"])
    for (index, group), is_overdue in zip(state["groups"].items(), overdue, strict=True):
        if is_overdue:
            groups[index] = {**group, "updates": (group["updates"], True)}
    return {**state, "version": VERSION, "targets": targets, "groups": groups}


def for_pickle(run: Run) -> dict[str, Any]:
    """What a pickle holds of ``run``, besides the optimizer's ``state`` and ``param_groups``."""
    return {
        "seed": run.seed,
        "step": run.count,
        "process_group": False if run.replicas.group is False else None,
        "ranks_agree": run.ranks_agree,
        "updates": [group.updates for group in run.groups],
        "overdue": [index for index, group in enumerate(run.groups) if group.overdue],
        "weights": {
            one.name: {
                "target": one.target,
                "most_kept": one.most_kept,
                "loaded_mask": one.expected,
                "state": one.state,
            }
            for one in run.weights
        },
        "managed": [(inner.optimizer, inner.names) for inner in run.inners],
        "check": run.check.plain_state(),
    }


def from_pickle(state: Mapping[str, Any], holder: torch.optim.Optimizer, catalog: Catalog) -> Run:
    """Undo :func:`for_pickle`, for the sparsity optimizer ``holder``."""
    run = Run(Replicas(state["process_group"]), state["seed"], state["step"])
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
    run.check.restore(run.weights, state["check"])
    return run
