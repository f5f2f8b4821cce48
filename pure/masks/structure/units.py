"""Whole units: channels, neurons and heads, each with its entries in every tensor that depends on it.

A :class:`UnitGroup` says where its units lie. One flag for each unit then gives both the masks and the smaller tensors.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from ...scalars import Scalar, where_float64_works
from ..budgets.limits import fewest_of
from ..selection.best import comparable, keep_best, kept_at

_SUMMED_AT_ONCE = 1 << 16

Flags: TypeAlias = Mapping[str, Tensor]
"""For each group, by name, whether each of its units is kept. Flags lie on the CPU."""


class Slices(NamedTuple):
    """Where the units of a group lie along one dimension of a parameter or a buffer.

    The ``role`` is ``"own"`` where each unit has entries that no other uses: a bias, a batch norm, a depthwise filter.
    ``groups`` are those of a convolution, if ``dim`` is 1 and so holds the channels of one group at a time. ``units``
    then lists the channels of all groups. Stacked experts are such groups too.

    ``shared`` slices are key-value heads. Their ``units`` number the group's parts, and each is kept as long as any
    query head of its part is.
    """

    name: str
    dim: int
    role: Literal["outputs", "inputs", "own"]
    units: tuple[int, ...]  # for each index along dim its unit, or -1 if it belongs to none of this group
    groups: int = 1
    shared: bool = False


class UnitGroup(NamedTuple):
    """Units that the same layers put out. It is named after the first of those.

    The units are ``parts`` equal runs, each of which keeps as many: the groups of a convolution, stacked experts, or
    the query heads of each key-value head. Only the last kind of part may go altogether.
    """

    name: str
    kind: str  # channels, neurons or heads
    size: int
    slices: tuple[Slices, ...]
    parts: int = 1
    part_multiple: int = 1  # each part keeps a multiple of this many units

    def weights(self) -> list[Slices]:
        """The slices of the layers that put out or read the units."""
        return [one for one in self.slices if one.role != "own"]

    def producers(self) -> list[str]:
        """The names of the weights that put out the units."""
        return list(dict.fromkeys(one.name for one in self.slices if one.role == "outputs"))

    def has_grouped_queries(self) -> bool:
        """Whether each part is the query heads of one key-value head."""
        return any(one.shared for one in self.slices)

    def layers(self) -> int:
        """The number of experts, each of which is a layer with a width of its own. Otherwise 1."""
        return self.parts if self.kind == "neurons" and self.parts == self.slices[0].groups else 1


def for_each_expert(group: UnitGroup, experts: int) -> UnitGroup:
    """From a group whose units run through all stacked ``experts``, that in which each expert has its own."""

    def repeated(one: Slices) -> Slices:
        starts = range(0, experts * group.size, group.size)
        units = tuple(-1 if unit < 0 else start + unit for start in starts for unit in one.units)
        return one._replace(units=units, groups=experts)

    return group._replace(size=experts * group.size, slices=tuple(map(repeated, group.slices)), parts=experts)


def by_key_value_head(group: UnitGroup) -> UnitGroup:
    """The group of grouped queries in which one unit is a key-value head with all its query heads."""
    each = group.size // group.parts

    def coarser(one: Slices) -> Slices:
        units = one.units if one.shared else tuple(unit // each for unit in one.units)  # -1 remains -1
        return one._replace(units=units, shared=False)

    return UnitGroup(group.name, group.kind, group.parts, tuple(map(coarser, group.slices)))


def unit_means(group: UnitGroup, tensors: Mapping[str, Tensor]) -> Tensor:
    """The mean of each unit's entries, over the group's weights. ``tensors`` has something of each weight's shape.

    The entries of a key-value head are divided evenly among its query heads.
    """
    totals = torch.zeros(2, group.size, dtype=torch.float64, device="cpu")
    for one in group.weights():
        size = group.parts if one.shared else group.size
        units = _index(one) % (size + 1)  # the last bin takes the indices that belong to no unit
        rows = tensors[one.name].unflatten(0, (one.groups, -1)).transpose(1, one.dim + 1).flatten(2)
        sums = totals.new_zeros(size + 1).index_add(0, units, _row_sums(rows).flatten().cpu())
        counts = torch.bincount(units, minlength=size + 1) * rows.shape[2]
        each = group.size // size
        totals = totals + torch.stack([sums, counts])[:, :-1].repeat_interleave(each, 1) / each
    return totals[0] / totals[1]


def units_in_use(group: UnitGroup, tensors: Mapping[str, Tensor]) -> Tensor:
    """Flag the units that have an entry of their own other than zero in ``tensors``, which are weights or masks."""
    own = group._replace(slices=tuple(one for one in group.weights() if not one.shared))
    return unit_means(own, {one.name: tensors[one.name] != 0 for one in own.slices}) > 0


def removable(group: UnitGroup, kept: Tensor) -> Tensor:
    """Add the fewest units to ``kept`` with which all parts that remain keep as many, and at least one."""
    parts = kept.reshape(group.parts, -1)
    each = math.ceil(max(int(parts.sum(1).amax()), 1) / group.part_multiple) * group.part_multiple
    flags = keep_best(parts, each)
    if group.has_grouped_queries():
        in_use = parts.any(1)
        flags = flags & keep_best(in_use, in_use.sum().clamp(min=1))[:, None]
    return flags.flatten()


def allowed_counts(group: UnitGroup, multiple_of: int, max_sparsity: float | None = None) -> list[int]:
    """The counts that a group can keep, from all units down: multiples that are not 0, and respect ``max_sparsity``.

    Fewer query heads never take more key-value heads, so each count is less work than the one before.
    """
    step = _step(group, multiple_of)
    fewest = 1 if max_sparsity is None else max(fewest_of(group.size, max_sparsity), 1)
    counts = [group.size, *reversed(range(math.ceil(fewest / step) * step, group.size, step))]
    if not group.has_grouped_queries():
        return counts
    allowed, parts = [], group.parts
    for count in counts:
        if choices := _key_value_counts(count, parts, group.size // group.parts):
            allowed.append(count)
            parts = choices[0]
    return allowed


def allowed_count(
    group: UnitGroup, wanted: int, multiple_of: int, max_sparsity: float | None, in_use: Tensor | None = None
) -> int:
    """The nearest of the :func:`allowed_counts` to ``wanted``, or to the most that the units ``in_use`` can fill."""
    counts = allowed_counts(group, multiple_of, max_sparsity)
    if in_use is not None and in_use.any():
        left = removable(group, in_use).reshape(group.parts, -1).sum(1)
        wanted = min(wanted, int(left.sum()))
        if group.has_grouped_queries():
            parts, each = int(left.count_nonzero()), int(left.amax())
            counts = [count for count in counts if _key_value_counts(count, parts, each)] or counts
    return min(counts, key=lambda count: abs(count - wanted))


def global_counts(
    groups: Sequence[UnitGroup],
    scores: Mapping[str, Tensor],
    sparsity: Scalar,
    multiple_of: int,
    max_sparsity: float | None,
) -> dict[str, int]:
    """How many units each group keeps if all compete. Units that can only go together compete by their mean score."""

    def ranked(group: UnitGroup) -> Tensor:
        parts = 1 if group.has_grouped_queries() else group.parts
        best_first = _ordered(scores[group.name]).reshape(parts, -1).sort(descending=True).values.t().flatten()
        runs = best_first.split(_step(group, multiple_of))
        means = torch.cat([run.mean().expand(len(run)) for run in runs]) if len(runs) < group.size else best_first
        fewest = allowed_count(group, 0, multiple_of, max_sparsity)
        return torch.cat([means.new_full([fewest], math.inf), means[fewest:]])

    sizes = [group.size for group in groups]
    chosen = keep_best(torch.cat([ranked(group) for group in groups]), kept_at(sparsity, sum(sizes)).cpu())
    return {group.name: int(flags.sum()) for group, flags in zip(groups, chosen.split(sizes), strict=True)}


def best_units(group: UnitGroup, scores: Tensor, count: int) -> Tensor:
    """Flag the best ``count`` units, as many in each part.

    Grouped queries keep the fewest key-value heads that give the count, or more if that avoids units scored NaN.
    """
    rows = scores.reshape(group.parts, -1)
    if not group.has_grouped_queries():
        return keep_best(rows, count // group.parts).flatten()
    choices = [best_in_best_parts(rows, parts, count // parts) for parts in _key_value_counts(count, *rows.shape)]
    return min(choices, key=lambda flags: int(scores[flags].isnan().sum()))


def best_in_best_parts(rows: Tensor, parts: int, each: int) -> Tensor:
    """Flag the best ``each`` scores in so many rows: those in which they have the highest sum."""
    flags = keep_best(rows, each)
    sums = _ordered(rows.double()).where(flags, 0).sum(1)
    return (flags & keep_best(sums, parts)[:, None]).flatten()


def kept_indices(groups: Sequence[UnitGroup], kept: Flags) -> dict[str, dict[int, Tensor]]:
    """For each tensor and each of its dimensions that has units, flags of the shape ``(groups, indices)``."""
    indices: dict[str, dict[int, Tensor]] = {}
    for group in groups:
        for one in group.slices:
            flags = kept[group.name].reshape(group.parts, -1).any(1) if one.shared else kept[group.name]
            flags = torch.cat([flags, flags.new_ones(1)])
            dims = indices.setdefault(one.name, {})
            dims[one.dim] = flags[_index(one)].reshape(one.groups, -1) & dims.get(one.dim, True)
    return indices


def unit_mask(like: Tensor, indices: Mapping[int, Tensor]) -> Tensor:
    """The mask of one tensor, from its :func:`kept_indices`."""
    mask = torch.ones(like.shape, dtype=torch.bool, device=like.device)
    for dim, flags in indices.items():
        shape = [len(flags), *(-1 if other == dim else 1 for other in range(like.dim()))]
        mask = (mask.unflatten(0, (len(flags), -1)) & flags.to(like.device).reshape(shape)).flatten(0, 1)
    return mask


def without_units(tensor: Tensor, indices: Mapping[int, Tensor]) -> Tensor:
    """What is left of one tensor, from its :func:`kept_indices`."""
    for dim, flags in sorted(indices.items(), reverse=True):  # dimension 0 tells the groups apart, so it comes last
        pairs = zip(tensor.chunk(len(flags)), flags, strict=True)
        parts = [part.index_select(dim, keep.nonzero()[:, 0].to(part.device)) for part, keep in pairs]
        tensor = torch.cat(parts) if len(parts) > 1 else parts[0]
    return tensor


def _row_sums(rows: Tensor) -> Tensor:
    """Sum the last of three dimensions in float64. That copies its input, so a few rows are summed at a time."""
    parts = rows.split(_SUMMED_AT_ONCE // max(rows.shape[2], 1) + 1, 1)
    return torch.cat([where_float64_works(comparable(part)).sum(2, dtype=torch.float64) for part in parts], 1)


def _index(slices: Slices) -> Tensor:
    return torch.tensor(slices.units, device="cpu")


def _ordered(scores: Tensor) -> Tensor:
    """NaN ranks last, and infinity is left for units that must stay."""
    return scores.nan_to_num(nan=-1e300, posinf=1e300, neginf=-1e300)


def _key_value_counts(count: int, parts: int, each: int) -> list[int]:
    """The numbers of key-value heads that can serve ``count`` query heads evenly, of ``parts`` with ``each``."""
    return [kept for kept in range(1, parts + 1) if count % kept == 0 and count // kept <= each]


def _step(group: UnitGroup, multiple_of: int) -> int:
    """The counts of a group are multiples of this. A head of 64 channels is a multiple of 8 by itself."""
    channels = math.gcd(*(one.units.count(0) for one in group.weights() if not one.shared))
    units = multiple_of // math.gcd(multiple_of, channels)
    if group.has_grouped_queries():
        return units
    return math.lcm(group.parts * group.part_multiple, group.layers() * units)
