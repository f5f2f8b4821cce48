"""Check a saved ``state_dict`` against a run, and then put it in force."""

import copy
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...pure import Unstructured, plan
from ...pure.checks import check_integer
from ...pure.config import ParsedConfig
from ...pure.masks.checks import as_mask, check_mask_shape, has_pattern
from ...pure.masks.positions import are_positions, as_dense_mask, as_positions
from ..files.migrations import accept_patterns_along_stored_axes, sparse_in_earlier_releases
from ..inplace.tensors import whole
from ..inplace.visit import cloned
from ..inplace.writes import Write, commit
from ..layers.sparse_entries import read_shape
from ..optimizers.moment_forms import WeightForm, with_moments_converted
from .group import Group
from .inner import writes_for
from .run import Run
from .saved import VERSION, SavedGroup, SavedWeight
from .weights import Change, SparseWeight, make_weight
from .weights.base import States

_SEEDS = (torch.iinfo(torch.int64).min, torch.iinfo(torch.int64).max)


def _unpaired(saved: Any, default: Any) -> tuple[Any, Any]:
    """A saved value, and what ``as_state_dict`` has paired with it, or else ``default``."""
    if isinstance(saved, tuple | list) and len(saved) == 2:
        return saved[0], saved[1]
    return saved, default


@dataclass
class Loaded:
    """A saved state that is known to fit ``run``, once each of its groups has gained the weights in ``joining``."""

    run: Run
    step: int
    seed: int
    weights: dict[SparseWeight, SavedWeight]
    changes: dict[SparseWeight, Change]
    groups: list[SavedGroup]
    joining: list[list[SparseWeight]]

    def put_in_force(self, states: States) -> None:
        """Take the masks into ``states``, and mask the optimizers' state by them. No weight changes."""
        run = self.run
        if any(self.joining):
            commit([partial(self._join, states)])
        # A load of the run's own state, as Accelerate makes, says nothing of what the other ranks hold.
        ranks_agree = run.ranks_agree or (self.step, self.seed) != (run.count, run.seed)
        writes: list[Write] = [partial(vars(run).update, count=self.step, seed=self.seed, ranks_agree=ranks_agree)]
        for weight, saved in self.weights.items():
            writes.append(partial(vars(weight).update, target=saved.target, most_kept=saved.most_kept))
            writes.append(weight.prepare_state(saved.state))
        writes += [partial(_load_group, *pair) for pair in zip(run.groups, self.groups, strict=True)]
        commit([*writes, *writes_for(self.changes, run.inners), run.check.after_loading_masks, run.start_afresh])

    def _join(self, states: States) -> None:
        """Add the joining weights to their groups, in the saved order, since that breaks ties in a budget."""
        for group, joining in zip(self.run.groups, self.joining, strict=True):
            for weight in joining:
                weight.join(states)
            members = {*group.weights, *joining}
            group.weights = [weight for weight in self.changes if weight in members]
            group.settings["params"] = [weight.param for weight in group.weights]
        self.run.weights = [weight for group in self.run.groups for weight in group.weights]


def _load_group(group: Group, saved: SavedGroup) -> None:
    group.updates = saved.updates
    group.overdue = saved.overdue
    for key, state in saved.schedules.items():
        group.config.schedules()[key].load_state_dict(cloned(state))


def _read_group(saved: Mapping[str, Any], group: Group) -> SavedGroup:
    updates, overdue = _unpaired(saved.get("updates", 0), False)
    schedules = {key: saved[key] for key in group.config.schedules() if saved.get(key)}
    for key, state in schedules.items():  # a trial, which refuses damaged state
        copy.deepcopy(group.config.schedules()[key]).load_state_dict(cloned(state))
    return SavedGroup(check_integer("The saved count of updates", updates), bool(overdue), schedules)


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


def _joining(run: Run, saved_names: Collection[str]) -> list[list[SparseWeight]]:
    """For each group, the parameters that have a saved mask, although today's default leaves them dense."""
    names = set(saved_names) - {weight.name for weight in run.weights}
    unknown = {info.name: info for info in run.catalog.infos.values() if info.name in names}
    joining = []
    for group in run.groups:
        infos = sparse_in_earlier_releases(unknown.values(), group.config)
        joining.append([make_weight(unknown.pop(info.name)) for info in infos])
    return joining


def _check_layout(state: Any) -> None:
    # A distributed checkpoint drops a dict that is empty.
    if not isinstance(state, Mapping) or not isinstance(state.get("masks", state.get("positions")), Mapping):
        raise ValueError("The sparsity state lacks 'masks'. Load the state_dict() of the same kind of optimizer.")
    version = check_integer("The sparsity state's version", state.get("version"), 1)
    if version > VERSION:
        raise ValueError(
            f"The sparsity state has version {version}, newer than this regrow's {VERSION}: upgrade regrow."
        )
    if "positions" in state and not all(isinstance(state.get(key), Mapping) for key in ("positions", "shapes")):
        raise ValueError("The sparsity state's 'positions' or 'shapes' is missing or damaged.")


def _check_patterns(configs: Mapping[SparseWeight, ParsedConfig], kept: Mapping[SparseWeight, Tensor]) -> None:
    """Refuse a mask that lacks its pattern, unless the user gave the first masks, which an earlier release allowed."""
    lacking = []
    for weight, config in configs.items():
        if config.pattern == Unstructured() or plan.adopts(config.init_method) or callable(config.init_method):
            continue
        mask = as_dense_mask(whole(kept[weight]), weight.shape)
        if not has_pattern(mask, weight.info.oriented(config.pattern), still_pruning=True):
            lacking.append((weight.info, config.pattern, mask))
    accepted = accept_patterns_along_stored_axes(lacking)
    for info, pattern, _ in lacking:
        if info.name not in accepted:
            raise ValueError(
                f"The mask of {info.name!r} in the state_dict does not have the pattern {pattern}. Resume with the "
                "pattern that the run had, or with none."
            )


def read_state(run: Run, state: Any) -> Loaded:
    """Check a saved state against ``run``, changing neither."""
    _check_layout(state)
    step = check_integer("The saved step", state.get("step"))
    seed = check_integer("The saved seed", state.get("seed"), *_SEEDS)

    stored = {**state.get("masks", {}), **state.get("positions", {})}
    joining = _joining(run, stored)
    configs = {}
    for group, more in zip(run.groups, joining, strict=True):
        configs.update(dict.fromkeys(group.weights + more, group.config))
    masks = {weight: _read_kept(stored, state, weight) for weight in configs}
    by_name = {weight.name: weight for weight in configs}
    if unknown := [name for name in stored if name not in by_name]:
        raise ValueError(f"The state_dict has a mask for {unknown[0]!r}, which this optimizer does not make sparse.")
    _check_patterns(configs, masks)

    weights = {}
    for name in stored:
        weight = by_name[name]
        target, most = _unpaired(state.get("targets", {}).get(name, weight.target), None)
        if most is not None:
            most = check_integer(f"The saved limit of {name!r}", most)
        own_state = _read_algorithm_state(state, weight) if weight.state else {}
        weights[weight] = SavedWeight(weight.in_own_form(masks[weight]), float(target), most, own_state)
    changes = {weight: weight.prepare_load(saved.kept) for weight, saved in weights.items()}
    groups = [_read_group(state.get("groups", {}).get(str(index), {}), group) for index, group in enumerate(run.groups)]
    return Loaded(run, step, seed, weights, changes, groups, joining)


def inner_state_for(run: Run, optimizer: torch.optim.Optimizer, inner_state: Any, loaded: Loaded | None) -> Any:
    """The inner optimizer's saved state, with the moments of each weight in the form that the weight has now."""
    saved = {} if loaded is None else loaded.weights

    def positions(weight: SparseWeight) -> Tensor:
        return as_positions(whole(saved[weight].kept if weight in saved else weight.kept()))

    forms = {weight.param: WeightForm(weight.shape, partial(positions, weight)) for weight in run.weights}
    return with_moments_converted(optimizer, inner_state, forms)
