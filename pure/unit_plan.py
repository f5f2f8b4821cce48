"""The pattern ``"units"``. Its units span several tensors, so it decides the masks of all its layers at once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

import torch
from torch import Tensor

from . import plan
from .algorithms import Algorithm, Score, magnitude_score, random_score
from .algorithms.scores import traits_of
from .masks.budgets.shares import Budget
from .masks.candidates import MaskedLayer
from .masks.checks import as_mask, check_mask_shape
from .masks.selection.best import kept_at
from .masks.selection.kernel import count_true
from .masks.structure.shapers import check_size
from .masks.structure.units import (
    Flags,
    Slices,
    UnitGroup,
    allowed_count,
    best_units,
    global_counts,
    kept_indices,
    removable,
    unit_mask,
    unit_means,
    units_in_use,
)

_Layers = dict[str, MaskedLayer]


@dataclass(frozen=True)
class Units:
    """The pattern ``"units"``: prune whole channels, neurons and attention heads, each with all that depends on it.

    A unit spans several tensors: a neuron is a row of one weight, an entry of its bias, and a column of the next
    weight. It is ranked by the mean score of the weights that produce or read it.
    :func:`~regrow.stateful.sparsify` and :func:`~regrow.stateful.prune` find the units by running an example through
    the model, and :func:`~regrow.stateful.shrink` removes the pruned ones. See :doc:`/guides/shrinking`.

    This is not a :class:`~regrow.pure.Pattern`, which concerns one tensor, and :class:`~regrow.pure.Recipe` does not
    take it. Set only ``multiple_of``: regrow fills in the other fields.

    Attributes:
        multiple_of: Each group of units keeps a multiple of this many channels, or all of them.
        groups: The groups of units that were found, each with the slices of the tensors that it spans.
        staying: Pairs of a weight's name and the reason why its outputs cannot be pruned.

    Example:
        >>> from regrow.pure import Units
        >>> from regrow.stateful import prune, shrink
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.ReLU(), torch.nn.Linear(16, 2))
        >>> x = torch.ones(1, 4)
        >>> config = {"sparsity": 0.5, "pattern": Units(multiple_of=4), "example": x, "method": "magnitude"}
        >>> _ = prune(model, config)
        >>> shrink(model, x)[0].weight.shape
        torch.Size([8, 4])

    References:
        Fang et al., `DepGraph: Towards Any Structural Pruning <https://arxiv.org/abs/2301.12900>`__, CVPR 2023.
    """

    multiple_of: int = 1
    groups: tuple[UnitGroup, ...] = field(default=(), repr=False)
    staying: tuple[tuple[str, str], ...] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        check_size("multiple_of", self.multiple_of)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds plain values."""
        groups = [(*group[:3], [tuple(one) for one in group.slices], *group[4:]) for group in self.groups]
        return {**vars(self), "groups": groups}

    def __setstate__(self, state: dict[str, Any]) -> None:
        groups = [
            UnitGroup(name, kind, size, tuple(Slices(*one) for one in slices), *parts)
            for name, kind, size, slices, *parts in state["groups"]
        ]
        vars(self).update(state, groups=tuple(groups))


def first_masks(
    units: Units,
    layers: Sequence[plan.Layer],
    init_method: Any,
    algorithm: Algorithm | None,
    budget: Budget,
    score: Score | None,
) -> plan.Kept:
    """Choose the units that a run starts with, as ``plan.first_masks`` chooses weights."""
    named = _by_name(layers)
    if plan.adopts(init_method):
        return _adopted(units, named, init_method)
    if budget.keeps_all:  # a score that reads a gradient may have none yet
        return _select(units, named, magnitude_score, budget)
    best = score or (magnitude_score if algorithm is None else algorithm.drop)
    return _select(units, named, random_score if init_method == "random" else best, budget)


def next_masks_and_targets(
    units: Units, layers: Sequence[plan.Layer], algorithm: Algorithm, budget: Budget
) -> tuple[plan.Kept, dict[str, float]]:
    """Work out one update, and the sparsities of its masks. Frozen weights are pruned with their units."""
    if budget.sparsity is None:
        return {}, {}
    named = _by_name(layers)
    for name, layer in named.items():
        if algorithm.reads_grad and layer.grad is None:
            named[name] = replace(layer, grad=torch.zeros_like(layer.weight))
    masks = _select(units, named, algorithm.drop, budget)
    return masks, {name: 1 - count_true(mask) / mask.numel() for name, mask in masks.items()}


def kept_units(units: Units, tensors: Mapping[str, Tensor]) -> Flags:
    """The units that ``shrink`` would keep of ``tensors``, which are masks or pruned weights."""
    return {group.name: removable(group, units_in_use(group, tensors)) for group in units.groups}


def chosen_units(units: Units, scores: Mapping[str, Tensor], in_use: Flags, budget: Budget) -> Flags:
    """The best units that ``budget`` allows. ``scores`` has one for each unit of each group."""
    groups = units.groups
    scores = {name: values.masked_fill(~in_use[name], torch.nan) for name, values in scores.items()}
    if budget.is_global:
        wanted = global_counts(groups, scores, budget.capped(), units.multiple_of, budget.max_sparsity)
    else:
        wanted = {group.name: int(kept_at(budget.sparsity_of(group.producers()), group.size)) for group in groups}
    kept = {}
    for group in groups:  # a unit that is zero gets no gradient, so no budget brings it back
        count = allowed_count(group, wanted[group.name], units.multiple_of, budget.max_sparsity, in_use[group.name])
        kept[group.name] = best_units(group, scores[group.name], count)
    return kept


def _select(units: Units, layers: _Layers, score: Score, budget: Budget) -> plan.Kept:
    in_use = {group.name: _in_use(group, layers) for group in units.groups}
    scores = {group.name: _scores(group, layers, score, in_use[group.name]) for group in units.groups}
    return _masks(units, layers, chosen_units(units, scores, in_use, budget))


def _adopted(units: Units, layers: _Layers, method: Any) -> plan.Kept:
    if not isinstance(method, Mapping):
        return _masks(units, layers, kept_units(units, {name: layer.weight for name, layer in layers.items()}))
    given = {}
    for name, layer in layers.items():
        if name in method:
            check_mask_shape(method[name], name, layer.shape, "init_method")
            given[name] = as_mask(method[name], name, "init_method").to(layer.kept.device)
    masks = _masks(units, layers, kept_units(units, {name: layer.kept for name, layer in layers.items()} | given))
    for name, mask in given.items():
        if not torch.equal(mask, masks[name]):
            raise ValueError(
                f"The first mask of {name!r} prunes more or less than whole units: a unit must be pruned in the masks "
                "of all its weights, or in none. Leave the pattern out to adopt the masks as they are."
            )
    return masks


def _masks(units: Units, layers: _Layers, kept: Flags) -> plan.Kept:
    indices = kept_indices(units.groups, kept)
    return {name: unit_mask(layer.kept, indices[name]) for name, layer in layers.items()}


def _by_name(layers: Sequence[plan.Layer]) -> _Layers:
    return {layer.name: cast("MaskedLayer", layer) for layer in layers}  # a sparse layer is in no group


def _in_use(group: UnitGroup, layers: _Layers) -> Tensor:
    return units_in_use(group, {one.name: layers[one.name].weight for one in group.weights()})


def _scores(group: UnitGroup, layers: _Layers, score: Score, in_use: Tensor) -> Tensor:
    scores = unit_means(group, {one.name: layers[one.name].scores(score) for one in group.weights()})
    if traits_of(score).relative:
        scores = scores / scores[in_use].nanmean().clamp(min=1e-300)
    return scores
