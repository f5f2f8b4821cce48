"""A contest is one budget's candidates. Mask updates are written against it, whatever holds the weights."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Protocol, Self, TypeAlias

import torch
from torch import Tensor

from ..algorithms import Score, ScoreInput
from ..scalars import Scalar, Step
from .budgets import erk_budget
from .patterns import Pattern
from .selection import comparable, keep_best, kept_at

Among: TypeAlias = Literal["all", "kept", "pruned"]


class Contest(Protocol):
    """Weights that compete for one budget."""

    def count(self) -> Tensor:
        """How many are kept, in the measure that :meth:`select` counts in."""

    def select(self, score: Score, count: Tensor, among: Among) -> Self:
        """Keep the best ``count`` of all or of the kept weights, or add the best ``count`` of the pruned."""


@dataclass(frozen=True)
class Layer:
    """A whole layer, as a contest of its own. It counts units, for each competition of its pattern."""

    name: str
    weight: Tensor
    grad: Tensor | None
    mask: Tensor
    pattern: Pattern
    seed: Step
    step: Step

    def unit_scores(self, score: Score) -> Tensor:
        """Score the layer, as ``(competitions, units)``."""
        scores = score(ScoreInput(self.weight, self.grad, self.seed, self.step, self.name))
        if not isinstance(scores, Tensor) or scores.shape != self.weight.shape:
            found = f"has shape {tuple(scores.shape)}" if isinstance(scores, Tensor) else f"is {scores!r}"
            raise ValueError(f"The score of {self.name!r} {found}, but must have shape {tuple(self.weight.shape)}.")
        return self.pattern.unit_scores(comparable(scores))

    def count(self) -> Tensor:
        return count_kept(self.pattern.unit_mask(self.mask)[0])

    def select(self, score: Score, count: Tensor, among: Among) -> Self:
        held, spread = self.pattern.unit_mask(self.mask)
        chosen = keep_best(self.unit_scores(score), count, _rivals(held, among))
        return replace(self, mask=spread(held | chosen if among == "pruned" else chosen))

    def entries(self, score: Score, among: Among) -> tuple[Tensor, Tensor | None]:
        """For a contest with other layers: each weight's score, which is its unit's, and whether it competes."""
        held = self.pattern.arrange(self.mask)[0]
        scores = self.unit_scores(score)[..., None].expand(held.shape)
        return scores.reshape(-1), _rivals(held.reshape(-1), among)

    def with_entries(self, chosen: Tensor, among: Among) -> Self:
        """Take the result of a contest over :meth:`entries`. The one unit that it may cut in two is rounded."""
        held, spread = self.pattern.unit_mask(self.mask)
        size = layout(self.mask.shape, self.pattern)[2]
        units = chosen.reshape(held.shape) if size == 1 else 2 * chosen.reshape(*held.shape, size).sum(-1) >= size
        return replace(self, mask=spread(held | units if among == "pruned" else units))


@dataclass(frozen=True)
class Layers:
    """One contest over several layers. It counts weights."""

    layers: tuple[Layer, ...]

    def count(self) -> Tensor:
        device = self.layers[0].mask.device
        return torch.stack([count_kept(layer.mask.reshape(-1)).to(device) for layer in self.layers]).sum(0)

    def select(self, score: Score, count: Tensor, among: Among) -> Self:
        entries = [layer.entries(score, among) for layer in self.layers]
        device = entries[0][0].device
        scores = torch.cat([scores.to(device) for scores, _ in entries])
        rivals = None if among == "all" else torch.cat([flags.to(device) for _, flags in entries if flags is not None])
        parts = keep_best(scores, count, rivals).split([layer.mask.numel() for layer in self.layers])
        pairs = zip(self.layers, parts, strict=True)
        return replace(
            self, layers=tuple(one.with_entries(part.to(one.mask.device, copy=True), among) for one, part in pairs)
        )


def _rivals(held: Tensor, among: Among) -> Tensor | None:
    return None if among == "all" else held if among == "kept" else ~held


def count_kept(flags: Tensor) -> Tensor:
    """Count along the last dimension. Long rows are summed in bytes first, which needs no int64 copy of them."""
    runs = flags.shape[-1] // 128
    if runs < 128 or torch.compiler.is_compiling():
        return flags.sum(-1)
    head = flags[..., : runs * 128].view(torch.uint8).reshape(*flags.shape[:-1], 128, runs).sum(-2, dtype=torch.uint8)
    return head.sum(-1) + flags[..., runs * 128 :].sum(-1)


def layout(shape: Sequence[int], pattern: Pattern) -> torch.Size:
    """Return ``(competitions, units, weights of a unit)`` for a weight of ``shape``."""
    return pattern.arrange(torch.empty(shape, device="meta"))[0].shape


def check_fit(name: str, shape: Sequence[int], pattern: Pattern, distribution: str) -> None:
    """Refuse a pattern that does not fit a layer or its budget."""
    try:
        competitions = layout(shape, pattern)[0]
    except ValueError as error:
        raise ValueError(
            f"The pattern does not fit {name!r}, whose shape is {tuple(shape)}. {error} "
            f"Choose another pattern for it, or leave it dense with exclude=[{name!r}]."
        ) from None
    fixed = pattern.sparsity is not None
    if (fixed and distribution != "uniform") or (competitions > 1 and distribution == "global"):
        raise ValueError(
            f"distribution is {distribution!r}, but the pattern {pattern} balances the parts of {name!r} and allows "
            f"only 'uniform'{'' if fixed else ' or erk'}."
        )


def layer_targets(
    shapes: Mapping[str, Sequence[int]], patterns: Mapping[str, Pattern], sparsity: Scalar, distribution: str
) -> dict[str, Tensor]:
    """Return how many units each competition of each layer keeps, under a uniform or an ERK budget."""
    layouts = {name: layout(shape, patterns[name]) for name, shape in shapes.items()}
    if distribution == "uniform":
        return {name: kept_at(sparsity, units) for name, (_, units, _) in layouts.items()}
    targets = {}
    for name, kept in erk_budget(shapes, sparsity).items():
        each = max(layouts[name][0] * layouts[name][2], 1)
        targets[name] = (2 * kept + each) // (2 * each)
    return targets


def global_target(shapes: Mapping[str, Sequence[int]], sparsity: Scalar) -> Tensor:
    """Return how many weights all layers keep together."""
    return kept_at(sparsity, sum([math.prod(shape) for shape in shapes.values()]))
