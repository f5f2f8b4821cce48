"""A run as it is stored, in a ``state_dict`` or a pickle. Both hold only plain values, and are a promise to users."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...pure import plan
from ...pure.checks import check_integer
from ...pure.config.checks import as_mask, check_mask_shape
from ...pure.masks.positions import are_positions, as_positions
from ..host.replicas import Replicas
from ..inplace.tensors import whole
from ..inplace.visit import cloned
from ..inplace.writes import Write, commit
from ..layers.sparse_entries import read_shape
from ..model.catalog import Catalog
from ..model.filters import formerly_selected
from ..model.old_masks import check_saved_patterns
from ..optimizers.moment_forms import WeightForm, with_moments_converted
from .group import Group
from .inner import make_inner, writes_for
from .run import Run
from .spec import GroupSpec
from .weights import Change, SparseWeight, make_weight
from .weights.base import States

MASKS_VERSION = 1
POSITIONS_VERSION = 2  # each version is written only where a weight needs it
STATE_VERSION = 3  # adds the algorithm's state
VERSION = 4  # adds the limits of weights that came pruned, and overdue updates
SEEDS = (torch.iinfo(torch.int64).min, torch.iinfo(torch.int64).max)


def save(run: Run) -> dict[str, Any]:
    """Return a copy of all that a resumed run needs. Distributed checkpoints want string keys, and no lists."""

    def group_state(group: Group) -> dict[str, Any]:
        schedules = group.spec.schedules()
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


def _unpaired(saved: Any, default: Any) -> tuple[Any, Any]:
    """A saved value, and what :func:`with_limits_and_overdue` has paired with it, or else ``default``."""
    return (saved[0], saved[1]) if isinstance(saved, tuple | list) and len(saved) == 2 else (saved, default)


@dataclass
class Loaded:
    """A saved state that is known to fit ``run``, once each of its groups has gained the weights in ``joining``."""

    run: Run
    step: int
    seed: int
    kept: dict[SparseWeight, Tensor]
    changes: dict[SparseWeight, Change]
    targets: dict[SparseWeight, float]
    limits: dict[SparseWeight, int | None]
    groups: list[Mapping[str, Any]]
    joining: list[list[SparseWeight]]
    algorithm_state: dict[SparseWeight, Mapping[str, Tensor]]

    def put_in_force(self, states: States) -> None:
        """Take the masks into ``states``, and mask the optimizers' state by them. No weight changes."""
        run = self.run
        if any(self.joining):
            commit([partial(self._join, states)])
        # A load of the run's own state, as Accelerate makes, says nothing of what the other ranks hold.
        ranks_agree = run.ranks_agree or (self.step, self.seed) != (run.count, run.seed)
        writes: list[Write] = [partial(vars(run).update, count=self.step, seed=self.seed, ranks_agree=ranks_agree)]
        writes += [partial(setattr, weight, "target", target) for weight, target in self.targets.items()]
        writes += [partial(setattr, weight, "most_kept", most) for weight, most in self.limits.items()]
        writes += [partial(_load_group, group, saved) for group, saved in zip(run.groups, self.groups, strict=True)]
        writes += [weight.prepare_state(own) for weight, own in self.algorithm_state.items()]
        commit([*writes, *writes_for(self.changes, run.inners), run.check.after_loading_masks, run.start_afresh])

    def _join(self, states: States) -> None:
        """The saved order of the weights holds, since it breaks ties in a budget."""
        groups = []
        for group, joining in zip(self.run.groups, self.joining, strict=True):
            members = {*group.weights, *joining}
            weights = [weight for weight in self.changes if weight in members]
            for weight in joining:
                weight.join(states)
            group.settings["params"] = [weight.param for weight in weights]
            groups.append(Group(group.settings, weights))
        vars(self.run).update(groups=groups, weights=[weight for group in groups for weight in group.weights])


def _load_group(group: Group, saved: Mapping[str, Any]) -> None:
    group.updates, group.overdue = saved["updates"], saved["overdue"]
    for key, schedule in group.spec.schedules().items():
        if saved.get(key):
            schedule.load_state_dict(cloned(saved[key]))


def _read_group(saved: Mapping[str, Any], group: Group) -> Mapping[str, Any]:
    """A group's saved state, checked, with ``"updates"`` and ``"overdue"`` apart."""
    updates, overdue = _unpaired(saved.get("updates", 0), False)
    for key, schedule in group.spec.schedules().items():
        if saved.get(key):
            copy.deepcopy(schedule).load_state_dict(cloned(saved[key]))
    return {**saved, "updates": check_integer("The saved count of updates", updates), "overdue": bool(overdue)}


def _read_kept(masks: Mapping[str, Any], state: Mapping[str, Any], weight: SparseWeight) -> Tensor:
    """The weight's saved mask or positions. ``masks`` has both kinds."""
    name = weight.name
    if name not in masks:
        raise ValueError(f"The state_dict has no mask for {name!r}. It has: {', '.join(map(str, masks))}.")
    if name in state.get("positions", {}):
        shape = read_shape(state["shapes"].get(name), f"The saved shape of {name!r}")
        if shape != weight.shape:
            raise ValueError(f"The saved shape of {name!r} is {tuple(shape)}, but the weight's {tuple(weight.shape)}.")
        if not are_positions(masks[name], shape.numel()):
            raise ValueError(f"The saved positions of {name!r} are not rising int64 indices into {tuple(shape)}.")
        return masks[name]
    check_mask_shape(masks[name], name, weight.shape, "the state_dict")
    return masks[name] if masks[name].dtype == torch.bool else as_mask(whole(masks[name]), name, "the state_dict")


def _read_algorithm_state(state: Mapping[str, Any], weight: SparseWeight) -> Mapping[str, Tensor]:
    """What the weight's algorithm keeps. Saved state of another algorithm is passed over."""
    by_name = state.get("state", {})
    saved = by_name.get(weight.name, {}) if isinstance(by_name, Mapping) else None
    if not isinstance(saved, Mapping):
        raise ValueError("The sparsity state's 'state' is damaged.")
    for key in weight.state:
        if key not in saved:
            raise ValueError(
                f"The state_dict has no {key!r} for {weight.name!r}, so another algorithm saved it. To change the "
                "algorithm, load the run with its own config, and then call sparsify with the new one."
            )
        if not isinstance(saved[key], Tensor) or saved[key].shape != weight.shape:
            raise ValueError(f"The saved {key!r} of {weight.name!r} is not a tensor of shape {tuple(weight.shape)}.")
    return {key: saved[key] for key in weight.state}


def _joining(run: Run, masks: Mapping[str, Any], catalog: Catalog) -> list[list[SparseWeight]]:
    """For each group, the parameters that have a saved mask because an earlier default made them sparse."""
    sparse, joining = {weight.name for weight in run.weights}, []
    unknown = {info.name: info for info in catalog.infos.values() if info.name in masks and info.name not in sparse}
    for group in run.groups:
        infos = formerly_selected(unknown.values(), vars(group.spec))
        joining.append([make_weight(unknown.pop(info.name)) for info in infos])
    return joining


def read(run: Run, state: Any, catalog: Catalog) -> Loaded:
    """Check a saved state against ``run``, changing neither."""
    # A distributed checkpoint drops a dict that is empty.
    if not isinstance(state, Mapping) or not isinstance(state.get("masks", state.get("positions")), Mapping):
        raise ValueError(
            "The sparsity state lacks 'masks'. Load what state_dict() of the same kind of optimizer returned."
        )
    version = check_integer("The sparsity state's version", state.get("version"), 1)
    if version > VERSION:
        raise ValueError(
            f"The sparsity state has version {version}, newer than this regrow's {VERSION}: upgrade regrow."
        )
    step = check_integer("The saved step", state.get("step"))
    seed = check_integer("The saved seed", state.get("seed"), *SEEDS)
    if "positions" in state and not all(isinstance(state.get(key), Mapping) for key in ("positions", "shapes")):
        raise ValueError("The sparsity state's 'positions' or 'shapes' is missing or damaged.")
    stored = {**state.get("masks", {}), **state.get("positions", {})}
    joining = _joining(run, stored, catalog)
    specs = {one: group.spec for group, more in zip(run.groups, joining, strict=True) for one in group.weights + more}
    masks = {weight: _read_kept(stored, state, weight) for weight in specs}
    weights = {weight.name: weight for weight in specs}
    for name in stored:
        if name not in weights:
            raise ValueError(f"The state_dict has a mask for {name!r}, which this optimizer does not make sparse.")
    kept = {weight: weight.in_own_form(masks[weight]) for weight in map(weights.__getitem__, stored)}
    made_here = [
        one for one, spec in specs.items() if not (plan.adopts(spec.init_method) or callable(spec.init_method))
    ]
    as_masks = {one: mask for one in made_here for mask in (masks[one], kept[one]) if mask.dtype == torch.bool}
    check_saved_patterns([(weight.info, specs[weight].pattern, mask) for weight, mask in as_masks.items()])
    changes = {weight: weight.prepare_load(own) for weight, own in kept.items()}
    groups = [_read_group(state.get("groups", {}).get(str(n), {}), group) for n, group in enumerate(run.groups)]
    targets: dict[SparseWeight, float] = {}
    limits: dict[SparseWeight, int | None] = {}
    for weight in changes:
        target, most = _unpaired(state.get("targets", {}).get(weight.name, weight.target), None)
        targets[weight] = float(target)
        limits[weight] = None if most is None else check_integer(f"The saved limit of {weight.name!r}", most)
    own = {weight: _read_algorithm_state(state, weight) for weight in changes if weight.state}
    return Loaded(run, step, seed, kept, changes, targets, limits, groups, joining, own)


def inner_state_for(run: Run, optimizer: torch.optim.Optimizer, inner_state: Any, loaded: Loaded | None) -> Any:
    """The inner optimizer's saved state, with the moments of each weight in the form that the weight has now."""
    kept = {} if loaded is None else loaded.kept

    def positions(weight: SparseWeight) -> Tensor:
        return as_positions(whole(kept[weight] if weight in kept else weight.kept()))

    forms = {weight.param: WeightForm(weight.shape, partial(positions, weight)) for weight in run.weights}
    return with_moments_converted(optimizer, inner_state, forms)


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
        algorithm = GroupSpec.parse(settings).algorithm
        weights = [make_weight(catalog.infos[param], holder.state, algorithm) for param in settings["params"]]
        run.groups.append(Group(settings, weights, updates))
        run.weights += weights
    for index in state.get("overdue", ()):
        run.groups[index].overdue = True
    for weight in run.weights:
        weight.target = state["weights"][weight.name]["target"]
        weight.most_kept = state["weights"][weight.name].get("most_kept")
        weight.state = dict(state["weights"][weight.name].get("state", {}))
        weight.expect(state["weights"][weight.name]["loaded_mask"])
    run.inners = [make_inner(optimizer, names) for optimizer, names in state["managed"]]
    run.check.restore(run.weights, state["check"])
    return run
