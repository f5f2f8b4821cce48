"""The pattern ``"units"``. Its units span several tensors, so it decides the masks of all its layers at once."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

import torch
from torch import Tensor

from . import plan
from .algorithms import Algorithm, Score, magnitude_score, random_score
from .algorithms.scores import traits_of
from .masks.budgets.shares import Budget, matches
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
from .scalars import Scalar

_Layers = Mapping[str, MaskedLayer]


@dataclass(frozen=True)
class Units:
    """The pattern ``"units"``: prune whole channels, neurons and attention heads, each with all that depends on it.

    A unit spans several tensors: a neuron is a row of one weight, an entry of its bias, and a column of the next
    weight. It is ranked by the mean score of the weights that produce or read it.
    :func:`~regrow.stateful.sparsify` and :func:`~regrow.stateful.prune` find the units by running an example through
    the model, and :func:`~regrow.stateful.shrink` removes the pruned ones. See :doc:`/guides/shrinking`.

    This is not a :class:`~regrow.pure.Pattern`, which concerns one tensor, and :class:`~regrow.pure.Recipe` does not
    take it. Set only ``multiple_of``: regrow fills in the other fields, and calls the methods.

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

    def first_masks(
        self,
        layers: Sequence[plan.Layer],
        init_method: Any,
        algorithm: Algorithm | None,
        budget: Budget,
        score: Score | None = None,
    ) -> plan.Kept:
        """Choose the units that a run starts with.

        Args:
            layers: The tensors that the units span, each with its name and present mask.
            init_method: ``"topk"``, ``"random"``, ``"from_zeros"``, or masks by name.
            algorithm: The algorithm, whose ``drop`` score ranks the units. With ``None`` the magnitude does.
            budget: The sparsity, and how the groups share it.
            score: A score to rank by instead.

        Returns:
            The mask of each tensor, by name.
        """
        named = _by_name(layers)
        if plan.adopts(init_method):
            return self._adopted(named, init_method)
        if budget.keeps_all:  # a score that reads a gradient may have none yet
            return self._select(named, magnitude_score, budget)
        best = score or (magnitude_score if algorithm is None else algorithm.drop)
        return self._select(named, random_score if init_method == "random" else best, budget)

    def next_masks_and_targets(
        self,
        layers: Sequence[plan.Layer],
        algorithm: Algorithm,
        budget: Budget,
        drop_fraction: Scalar,
        frozen: Collection[str],
    ) -> tuple[plan.Kept, dict[str, float]]:
        """Work out one mask update.

        Args:
            layers: The tensors that the units span, each with its name and present mask.
            algorithm: The algorithm, whose ``drop`` score ranks the units. A missing gradient counts as zero.
            budget: The sparsity, and how the groups share it.
            drop_fraction: Not used, since units are not regrown.
            frozen: Not used, since a frozen weight is pruned with its units.

        Returns:
            The new masks and their sparsities, each by name. Both are empty if the budget has no sparsity.
        """
        named = {
            name: replace(layer, grad=torch.zeros_like(layer.weight))
            if algorithm.reads_grad and layer.grad is None
            else layer
            for name, layer in _by_name(layers).items()
        }
        masks = {} if budget.sparsity is None else self._select(named, algorithm.drop, budget)
        return masks, {name: 1 - count_true(mask) / mask.numel() for name, mask in masks.items()}

    def target_sparsities(self, layers: Sequence[plan.Layer], budget: Budget) -> dict[str, float]:
        """Give no sparsities in advance: the budget counts units, so only its mask shows how sparse a weight is.

        Args:
            layers: The tensors that the units span, each with its name and present mask.
            budget: The sparsity, and how the groups share it.

        Returns:
            An empty dict.
        """
        return {}

    def kept_units(self, tensors: Mapping[str, Tensor]) -> Flags:
        """Find the units that :func:`~regrow.stateful.shrink` would keep.

        Args:
            tensors: Masks or pruned weights, by name.

        Returns:
            For each group, by name, a bool tensor that is true for the units that stay.
        """
        return {group.name: removable(group, units_in_use(group, tensors)) for group in self.groups}

    def _select(self, layers: _Layers, score: Score, budget: Budget) -> plan.Kept:
        scores = {group.name: _scores(group, layers, score) for group in self.groups}
        limits = self.multiple_of, budget.max_sparsity
        if budget.is_global:
            wanted = global_counts(self.groups, scores, budget.capped(), *limits)
        else:
            wanted = {group.name: int(kept_at(_sparsity_of(group, budget), group.size)) for group in self.groups}
        counts = {}
        for group in self.groups:  # a unit that is zero gets no gradient, so no budget brings it back
            in_use = int(_in_use(group, layers).reshape(group.parts, -1).sum(1).amax()) * group.parts
            counts[group] = allowed_count(group, min(wanted[group.name], in_use or group.size), *limits)
        return self._masks(
            layers, {one.name: best_units(one, scores[one.name], count) for one, count in counts.items()}
        )

    def _adopted(self, layers: _Layers, method: Any) -> plan.Kept:
        given = {}
        for name in method.keys() & layers.keys() if isinstance(method, Mapping) else ():
            check_mask_shape(method[name], name, layers[name].shape, "init_method")
            given[name] = as_mask(method[name], name, "init_method").to(layers[name].kept.device)
        others = {name: one.kept if isinstance(method, Mapping) else one.weight for name, one in layers.items()}
        masks = self._masks(layers, self.kept_units(others | given))
        if differing := [name for name in layers if name in given and not torch.equal(given[name], masks[name])]:
            raise ValueError(
                f"The first mask of {differing[0]!r} prunes more or less than whole units: a unit must be pruned in "
                "the masks of all its weights, or in none. Leave the pattern out to adopt the masks as they are."
            )
        return masks

    def _masks(self, layers: _Layers, kept: Flags) -> plan.Kept:
        indices = kept_indices(self.groups, kept)
        return {name: unit_mask(layer.kept, indices[name]) for name, layer in layers.items()}

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds plain values."""
        groups = [(*group[:3], [tuple(one) for one in group.slices], group.parts) for group in self.groups]
        return {**vars(self), "groups": groups}

    def __setstate__(self, state: dict[str, Any]) -> None:
        groups = [
            UnitGroup(name, kind, size, tuple(Slices(*one) for one in slices), parts)
            for name, kind, size, slices, parts in state["groups"]
        ]
        vars(self).update(state, groups=tuple(groups))


def _by_name(layers: Sequence[plan.Layer]) -> _Layers:
    return {layer.name: cast("MaskedLayer", layer) for layer in layers}  # a sparse layer is in no group


def _in_use(group: UnitGroup, layers: _Layers) -> Tensor:
    return units_in_use(group, {one.name: layers[one.name].weight for one in group.weights()})


def _scores(group: UnitGroup, layers: _Layers, score: Score) -> Tensor:
    """The score of each unit of ``group``. Units that are zero rank last."""
    kept = _in_use(group, layers)
    scores = unit_means(group, {one.name: layers[one.name].scores(score) for one in group.weights()})
    if traits_of(score).relative:
        scores = scores / scores[kept].nanmean().clamp(min=1e-300)
    return scores.masked_fill(~kept, torch.nan)


def _sparsity_of(group: UnitGroup, budget: Budget) -> Scalar:
    """By glob, the first that matches a weight which puts out the group's units."""
    by_glob = budget.distribution if isinstance(budget.distribution, Mapping) else {}
    own = [value for glob, value in by_glob.items() if any(matches(name, glob) for name in group.producers())]
    return budget.capped(own[0] if own else None)
