"""Share a goal among groups of units and whole blocks, by the cost of each multiply-add that is saved."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from ..masks.structure.units import Flags, UnitGroup, allowed_counts, best_units, kept_indices

Counts: TypeAlias = Mapping[str, int]
"""How many units some groups keep."""
Work: TypeAlias = Mapping[str, float]
"""The multiply-adds with each weight, in one call of the model."""
_Shares: TypeAlias = dict[str, dict[int, float]]  # by a tensor's name and a dimension, the share of its indices

_MOST_COUNTS = 64
_FAST_MULTIPLE = 16  # the floats in a vector of AVX-512


class Plan(NamedTuple):
    """A smaller model."""

    counts: Counts
    blocks: tuple[str, ...]  # that are removed
    work: float  # the share of the multiply-adds that is left
    cost: float


class Width(NamedTuple):
    """One value of a setting that decides the counts of one or more groups."""

    counts: Counts
    removed: _Shares
    cost: float


def candidate_counts(group: UnitGroup, multiple_of: int | None, with_fractions: bool = False) -> list[int]:
    """The counts to choose among, from all units down. By default they are multiples that vector units handle well.

    ``with_fractions`` adds the simple fractions of the group, for a config that has its width as a whole ratio.
    """
    if multiple_of is None:
        channels = min(len(one.units) - one.units.count(-1) for one in group.weights()) // group.layers()
        multiple_of = min(_FAST_MULTIPLE, 2 ** max(channels.bit_length() - 4, 0))  # at most an eighth of them
    counts = allowed_counts(group, multiple_of)
    every = math.ceil(len(counts) / _MOST_COUNTS)
    fractions = [count for count in counts if with_fractions and 12 * count % group.size == 0]
    return sorted({counts[0], *counts[:0:-every], *fractions}, reverse=True)


def kept_by(counts: Counts, groups: Sequence[UnitGroup], costs: Mapping[str, Tensor]) -> Flags:
    """The units that each group keeps: those that cost most to lose. Without costs, any."""
    kept = {}
    for group in groups:
        scores = costs.get(group.name, torch.zeros(group.size, device="cpu"))
        kept[group.name] = best_units(group, scores, counts.get(group.name, group.size))
    return kept


def width_of(counts: Counts, groups: Sequence[UnitGroup], costs: Mapping[str, Tensor]) -> Width:
    own = [group for group in groups if group.name in counts]
    kept = kept_by(counts, own, costs)
    removed = {
        name: {dim: int((~flags).sum()) / flags.numel() for dim, flags in dims.items()}
        for name, dims in kept_indices(own, kept).items()
    }
    return Width(counts, removed, sum(float(costs[name][~kept[name]].sum()) for name in counts if name in costs))


def evened(costs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The units' costs, scaled so that it costs the same for every group to lose its cheaper half.

    Costs are estimated on the samples that the refit has seen, and as if the errors of a sequence's tokens were
    independent. That ranks a group's units well. But in a ViT it rates the last layers a hundred times too cheap.
    """
    return {name: own / own.sort().values[: math.ceil(len(own) / 2)].sum() for name, own in costs.items()}


def is_within(name: str, blocks: Sequence[str]) -> bool:
    return name.startswith(tuple(f"{block}." for block in blocks))


def narrowing(settings: Sequence[Sequence[Width]], work: Work, blocks: Sequence[str]) -> list[Plan]:
    """Ever narrower models without ``blocks``. Each step takes the setting whose next width costs least for its saving.

    Each of ``settings`` lists its widths from the present one down. The saving of one depends on the others, since a
    layer may lose both inputs and outputs.
    """
    total = sum(work.values())
    work = {name: amount for name, amount in work.items() if not is_within(name, blocks)}
    removed: _Shares = defaultdict(dict)
    places = [0] * len(settings)
    counts = {name: count for widths in settings for name, count in widths[0].counts.items()}
    plans = [Plan(counts, tuple(blocks), sum(work.values()) / total, 0.0)]
    while True:
        steps = []
        for index, (widths, place) in enumerate(zip(settings, places, strict=True)):
            if place + 1 < len(widths):
                after = _after(removed, widths[place], widths[place + 1])
                saved = sum(work.get(name, 0) * (_left(removed[name]) - _left(after[name])) for name in after)
                if saved > 0:
                    cost = widths[place + 1].cost - widths[place].cost
                    steps.append((cost / saved, index, cost, saved, after))
        if not steps:
            return plans
        _, index, cost, saved, after = min(steps)
        removed.update(after)
        places[index] += 1
        counts = {**counts, **settings[index][places[index]].counts}
        plans.append(Plan(counts, tuple(blocks), plans[-1].work - saved / total, plans[-1].cost + cost))


def _after(removed: _Shares, old: Width, new: Width) -> _Shares:
    """What is removed of the tensors that a setting concerns, if it goes from ``old`` to ``new``."""
    after = {}
    for name, dims in new.removed.items():
        before = removed[name]
        after[name] = before | {dim: before.get(dim, 0) + share - old.removed[name][dim] for dim, share in dims.items()}
    return after


def _left(removed: Mapping[int, float]) -> float:
    return math.prod(1 - share for share in removed.values())


def block_costs(
    blocks: Sequence[str], groups: Sequence[UnitGroup], of_readers: Mapping[str, float]
) -> dict[str, float]:
    """The cost of each block, cheapest first: that of its last layers losing all their inputs, if it has any."""
    costs = {}
    for block in reversed(blocks):
        inner = [group for group in groups if all(is_within(one.name, [block]) for one in group.weights())]
        feeding = {name for group in inner for name in group.producers()}
        last = [cost for name, cost in of_readers.items() if is_within(name, [block]) and name not in feeding]
        costs[block] = sum(last) or sum(of_readers.values())
    return dict(sorted(costs.items(), key=lambda item: item[1]))


def per_multiply_add(costs: Tensor, group: UnitGroup, work: Work) -> Tensor:
    """The ``costs`` of a group's units, each for one multiply-add that removing it saves."""
    saved = sum(work.get(one.name, 0) * (1 - one.units.count(-1) / len(one.units)) for one in group.slices)
    return costs * group.size / max(saved, 1)
