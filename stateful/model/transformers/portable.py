"""What a Transformers model can lose, so that its config still describes it and ``from_pretrained`` loads it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import NamedTuple, TypeAlias

import torch
from torch import nn

from ....pure.checks import a_type
from ....pure.masks.structure.units import UnitGroup, best_units, kept_indices
from ..units.resizing import shapes_of
from .config import with_depth
from .settings import Changes, built, has_config, head_changes, same_constants, width_changes

_Sizes: TypeAlias = dict[tuple[str, int], int]
"""Sizes, each under the name of a tensor and one of its dimensions."""


class _Option(NamedTuple):
    changes: Changes
    counts: dict[str, int]  # of the groups that the changes make smaller


def describable_blocks(model: nn.Module, paths: Sequence[str]) -> list[str]:
    """Those of the removable blocks at ``paths`` whose removal the model's config can describe."""
    before = _as_configured(model)
    modules = dict(before.named_modules())
    described = set()
    for stack, count in Counter(path.rpartition(".")[0] for path in paths).items():
        depth = len(list(model.get_submodule(stack).children()))
        is_counted = stack in modules and len(list(modules[stack].children())) == depth
        if is_counted and all(with_depth(model, {}, before, stack, depth - removed) for removed in {1, count}):
            described.add(stack)
    return [path for path in paths if path.rpartition(".")[0] in described]


def describable_widths(
    model: nn.Module, groups: Sequence[UnitGroup], counts: Mapping[str, list[int]]
) -> list[list[dict[str, int]]]:
    """For each independent setting of the config, its options from the present one to the narrowest.

    ``counts`` has the numbers of units that each group may keep, from all of them down. An option has one of those for
    each group that the setting decides. The config describes any choice of one option for each setting.
    """
    search = _Search(model, groups, counts)
    settings: list[list[_Option]] = []
    decided: set[str] = set()
    for group in groups:
        if group.name not in decided:
            options = [option for option in search.options(group) if decided.isdisjoint(option.counts)]
            if options:
                settings.append(options)
                decided.update(*(option.counts for option in options))
    for one, other in combinations(settings, 2):
        search.drop_conflicts(one, other)
    return [_with_all_groups(options, groups) for options in settings if options]


def _as_configured(model: nn.Module) -> nn.Module:
    if not has_config(model):
        raise ValueError(
            f"Only a model of Transformers can be made portable, but this is {a_type(model)}, which has no such config."
        )
    if (twin := built(model, {})) is None:
        raise ValueError(
            f"{type(model).__name__} cannot be built from its config alone, so it cannot be made portable."
        )
    return twin


def _with_all_groups(options: Sequence[_Option], groups: Sequence[UnitGroup]) -> list[dict[str, int]]:
    whole = {group.name: group.size for group in groups if any(group.name in option.counts for option in options)}
    return [whole, *(whole | option.counts for option in options)]


class _Search:
    """Builds the model's class with changed settings, and reads from its shapes how many units each group has."""

    def __init__(self, model: nn.Module, groups: Sequence[UnitGroup], counts: Mapping[str, list[int]]) -> None:
        self._model = model
        self._before = _as_configured(model)
        self._whole = _sizes_of(self._before)
        if self._whole != _sizes_of(model):
            raise ValueError(
                "The model's config does not describe its present shapes, so no smaller form of it is portable. Start "
                "from a model as from_pretrained gives it."
            )
        self._narrower = {
            group.name: {count: self._sizes_with(group, count) for count in counts[group.name] if count < group.size}
            for group in groups
        }
        self._resized: dict[str, _Sizes | None] = {}  # by the text of the changes

    def options(self, group: UnitGroup) -> list[_Option]:
        """For each count of ``group`` that the config can describe, the changes that do."""
        options = []
        unrelated = []  # settings that were seen to decide other sizes
        for count, sizes in self._narrower[group.name].items():
            pairs = sorted({(self._whole[key], size) for key, size in sizes.items()})
            for changes in [*width_changes(self._model.config, pairs), *head_changes(self._model.config, pairs)]:
                if set(changes) in unrelated or (resized := self._resized_by(changes)) is None:
                    continue
                if not resized.keys() & sizes.keys():
                    unrelated.append(set(changes))
                elif (found := self._counts(resized)).get(group.name) == count:
                    options.append(_Option(changes, found))
                    break
        return options

    def drop_conflicts(self, first: list[_Option], second: list[_Option]) -> None:
        """A class may build other layers where two widths are equal, as a ResNet leaves out a shortcut.

        If it does, the setting with more options loses those that have a value of the other.
        """
        fewer, more = sorted((first, second), key=len)
        by_value = {value: option for option in fewer for value in option.changes.values()}
        equal = [(one, by_value[value]) for one in more for value in one.changes.values() if value in by_value]
        if equal:
            one, other = equal[0]
            if self._counts(self._resized_by(one.changes | other.changes) or {}) != one.counts | other.counts:
                more[:] = [option for option in more if by_value.keys().isdisjoint(option.changes.values())]

    def _sizes_with(self, group: UnitGroup, count: int) -> _Sizes:
        """The sizes that change if ``group`` keeps ``count`` units."""
        kept = {group.name: best_units(group, torch.zeros(group.size, device="cpu"), count)}
        indices = kept_indices([group], kept)
        sizes = {(name, dim): int(flags[0].sum()) for name, dims in indices.items() for dim, flags in dims.items()}
        return {key: size for key, size in sizes.items() if size != self._whole[key]}

    def _resized_by(self, changes: Changes) -> _Sizes | None:
        """The sizes that ``changes`` alter. ``None`` if they are refused, or alter more than sizes."""
        text = repr(changes)
        if text not in self._resized:
            self._resized[text] = None
            twin = built(self._model, changes)
            if twin is not None and same_constants(self._before, twin):
                sizes = _sizes_of(twin)
                if sizes.keys() == self._whole.keys():
                    self._resized[text] = {key: size for key, size in sizes.items() if size != self._whole[key]}
        return self._resized[text]

    def _counts(self, resized: _Sizes) -> dict[str, int]:
        """The counts of the groups that give exactly these new sizes. Empty if there are none."""
        counts = {}
        explained: _Sizes = {}
        for name, narrower in self._narrower.items():
            fitting = [count for count, sizes in narrower.items() if sizes.items() <= resized.items()]
            if fitting:
                counts[name] = fitting[0]
                explained |= narrower[fitting[0]]
        return counts if explained == resized else {}


def _sizes_of(model: nn.Module) -> _Sizes:
    return {(name, dim): size for name, shape in shapes_of(model).items() for dim, size in enumerate(shape)}
