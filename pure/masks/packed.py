"""The contest of a layer that stores only its kept weights. Eager only."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from ..algorithms import Score, ScoreInput
from ..scalars import Scalar, Step, as_int
from .contest import Among
from .selection import keep_best
from .streaming import best_in_tiles

_TILE = 1 << 18


@dataclass(frozen=True)
class PackedLayer:
    """A matrix with ``values`` at the rising flat ``positions``. It drops by weight, and grows tile by tile.

    ``grad_rows(start, stop)`` gives those rows of the dense gradient, which never exists whole.
    """

    name: str
    shape: tuple[int, int]
    positions: Tensor
    values: Tensor
    grad_rows: Callable[[int, int], Tensor] | None
    seed: Step
    step: Step

    def count(self) -> Tensor:
        return as_int(len(self.positions))

    def select(self, score: Score, count: Tensor, among: Among) -> Self:
        if among == "kept":
            stay = keep_best(score(ScoreInput(self.values, name=self.name)), int(count)).nonzero().squeeze(1)
            return replace(self, positions=self.positions[stay], values=self.values[stay])
        if among == "all":
            raise ValueError(f"{self.name!r} stores only its kept weights, so it cannot rank all of them.")
        if count == 0:
            return self
        grown = best_in_tiles(self._tiles(score), int(count))
        positions, order = torch.cat([self.positions, grown]).sort()
        values = torch.cat([self.values, self.values.new_zeros(len(grown))])
        return replace(self, positions=positions, values=values[order])

    def _tiles(self, score: Score) -> Iterator[tuple[Tensor, Tensor]]:
        outputs, inputs = self.shape
        rows = max(_TILE // inputs, 1)
        for start in range(0, outputs, rows):
            stop = min(start + rows, outputs)
            first, last = torch.searchsorted(self.positions, torch.tensor([start * inputs, stop * inputs]))
            pruned = torch.ones((stop - start) * inputs, dtype=torch.bool)
            pruned.index_fill_(0, self.positions[first:last] - start * inputs, False)
            zeros = self.values.new_zeros(()).expand(stop - start, inputs)
            grad = None if self.grad_rows is None else self.grad_rows(start, stop)
            scores = score(ScoreInput(zeros, grad, self.seed, self.step, self.name, start * inputs))
            yield scores.reshape(-1), pruned


def carry_over(old: Tensor, new: Tensor) -> Callable[..., Tensor]:
    """Return ``move(values, fill=0)``, which takes values from the rising positions ``old`` to ``new``."""
    found = torch.searchsorted(old, new).clamp_(max=len(old) - 1)
    stayed = old.index_select(0, found) == new if len(old) else None

    def move(values: Tensor, fill: Scalar = 0) -> Tensor:
        if stayed is None:
            return values.new_zeros(len(new)) + fill
        return torch.where(stayed, values.index_select(0, found), fill)

    return move
