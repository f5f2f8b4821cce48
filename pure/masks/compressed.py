"""The candidates of a layer that stores only its kept weights. Eager only."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import ClassVar, Self, TypeAlias, cast

import torch
from torch import Tensor

from ..algorithms import Algorithm
from ..algorithms.scores import Score, ScoreInput, evaluate, reads_only
from ..lookup import Lookup
from ..scalars import Scalar, Step, as_int
from .candidates import Among, MaskedLayer
from .positions import as_positions, look_up, merged, where_true
from .random.growth import best_by_noise
from .random.hashing import PERIOD, Hash
from .selection.best import keep_best
from .selection.streaming import best_in_tiles
from .structure.patterns import Pattern, Unstructured

GradientRows: TypeAlias = Callable[[int, int], Tensor]
"""``rows(start, stop)`` gives those rows of a dense gradient that never exists whole, as a fresh contiguous tensor."""

_TILE = 1 << 18


@dataclass(frozen=True)
class CompressedLayer:
    """A weight with ``values`` at the rising flat positions ``kept``. It drops by value, and then grows.

    ``grad`` and ``moments`` have the shape of ``values``. The result of a selection has only its positions. The count
    of kept weights cannot change, since ``values`` is a parameter. ``was_dense`` says that the layer must grow as the
    masked weight would.
    """

    name: str
    shape: torch.Size
    values: Tensor | None
    grad: Tensor | None
    grad_rows: GradientRows | None
    kept: Tensor
    pattern: Pattern
    seed: Step
    step: Step
    was_dense: bool = True
    moments: Mapping[str, Tensor] | None = None
    span: ClassVar[None] = None
    resizable: ClassVar[bool] = False

    @property
    def most_kept(self) -> int:
        return len(self.kept)

    def stored(self, kept: Tensor) -> Tensor:
        return as_positions(kept)

    def candidates_for(self, algorithm: Algorithm) -> Self | MaskedLayer:
        """The layer itself if the algorithm's scores need no more than it stores, or else its masked form."""
        grows_in_parts = algorithm.grow is None or reads_only(algorithm.grow, "grad", "noise")
        if grows_in_parts and reads_only(algorithm.drop, "weight", "grad"):
            return self
        every_weight = torch.ones_like(self.kept, dtype=torch.bool)
        rows = self._rows_with_own_gradient(every_weight)
        grad = None if rows is None else rows(0, self.shape[0]).view(self.shape)
        mask = scatter_flat(every_weight, self.kept, self.shape)
        moments = Lookup(self.moments or {}, lambda moment: scatter_flat(moment, self.kept, self.shape))
        weight = self.dense_weight()
        return MaskedLayer(self.name, weight, grad, mask, self.pattern, self.seed, self.step, moments=moments)

    def dense_weight(self) -> Tensor:
        assert self.values is not None
        return scatter_flat(self.values, self.kept, self.shape)

    def single_weights(self) -> MaskedLayer:
        assert self.values is not None
        kept = torch.ones_like(self.values, dtype=torch.bool)
        return MaskedLayer(self.name, self.values, None, kept, Unstructured(), self.seed, self.step)

    def kept_weights(self) -> Tensor:
        return as_int(len(self.kept))

    def count(self) -> Tensor:
        return self.kept_weights()

    def has_gradient(self) -> Tensor:
        assert self.grad is not None and self.grad_rows is not None
        dense = (self.grad_rows(*rows) for rows in self._row_tiles())
        return torch.tensor(any(part.any() for part in chain([self.grad[:1024], self.grad], dense)))

    def select(self, score: Score, count: Tensor, among: Among) -> Self:
        if among == "all":
            raise ValueError(
                f"{self.name!r} is a sparse layer, which stores only its kept weights, but this method ranks the "
                "pruned ones too. Call to_dense_layers(model) first."
            )
        if among == "kept":
            assert self.values is not None
            scores = evaluate(score, ScoreInput(self.values, self.grad, step=self.step, name=self.name))
            stays = keep_best(scores, int(count))
            rows = self._rows_with_own_gradient(~stays)
            kept = where_true(self.kept, stays)
            return replace(self, kept=kept, values=None, grad=None, grad_rows=rows)
        if count == 0:
            return self
        if reads_only(score, "noise"):
            grown = best_by_noise(self.kept, int(count), self.shape.numel(), self._hashes())
        else:
            grown = best_in_tiles(self._pruned_scores(score), int(count))
        return replace(self, kept=merged(self.kept, grown), values=None, grad=None)

    def _hashes(self) -> list[Hash]:
        """One hash for each ``PERIOD`` entries. A layer that was dense repeats the first, as a masked weight does."""
        blocks = range(math.ceil(self.shape.numel() / PERIOD))
        names = [f"{self.name}#{block}" if block and not self.was_dense else self.name for block in blocks]
        return [Hash.for_layer(int(self.seed), int(self.step), name) for name in names]

    def _rows_with_own_gradient(self, dropped: Tensor) -> GradientRows | None:
        """A dropped weight may grow again by its own gradient, which can have other terms too, such as a penalty."""
        if self.grad is None or self.grad_rows is None:
            return None
        where = as_positions(dropped)
        positions, grad = self.kept.index_select(0, where), self.grad.index_select(0, where)
        width, grad_rows = self.shape[1:].numel(), self.grad_rows

        def rows(start: int, stop: int) -> Tensor:
            first, last = torch.searchsorted(positions, torch.tensor([start * width, stop * width])).tolist()
            tile = grad_rows(start, stop)
            tile.view(-1).scatter_(0, positions[first:last] - start * width, grad[first:last])
            return tile

        return rows

    def _row_tiles(self) -> list[tuple[int, int]]:
        rows = max(_TILE // self.shape[1:].numel(), 1)
        return [(start, min(start + rows, self.shape[0])) for start in range(0, self.shape[0], rows)]

    def _pruned_scores(self, score: Score) -> Iterator[tuple[Tensor, Tensor]]:
        """For a few rows at a time: the flat scores, and which of those weights are pruned."""
        inputs = self.shape[1:].numel()
        for start, stop in self._row_tiles():
            first, last = torch.searchsorted(self.kept, torch.tensor([start * inputs, stop * inputs])).tolist()
            pruned = torch.ones((stop - start) * inputs, dtype=torch.bool)
            pruned.index_fill_(0, self.kept[first:last] - start * inputs, False)
            zeros = torch.zeros(()).expand(stop - start, inputs)
            grad = None if self.grad_rows is None else self.grad_rows(start, stop)
            scores = evaluate(score, ScoreInput(zeros, grad, self.seed, self.step, self.name, start * inputs))
            yield scores.reshape(-1), pruned


Layer: TypeAlias = MaskedLayer | CompressedLayer


def resizable(layers: Sequence[Layer]) -> list[MaskedLayer]:
    """The layers whose count of kept weights can change."""
    return cast("list[MaskedLayer]", [layer for layer in layers if layer.resizable])


def carry_over(old: Tensor, new: Tensor) -> Callable[..., Tensor]:
    """Return ``move(values, fill=0)``, which takes values from the rising positions ``old`` to ``new``."""
    if not len(old):
        return lambda values, fill=0: values.new_zeros(len(new)) + fill
    found, stayed = look_up(new, old)
    found.masked_fill_(stayed.logical_not_(), len(old))  # a new position reads the fill, which follows the values

    def move(values: Tensor, fill: Scalar = 0) -> Tensor:
        return torch.cat([values, values.new_empty(1).fill_(fill)]).index_select(0, found)

    return move


def scatter_flat(values: Tensor, positions: Tensor, shape: torch.Size) -> Tensor:
    """A tensor of ``shape`` with ``values`` at the flat ``positions``, and zeros elsewhere."""
    return values.new_zeros(shape.numel()).scatter_(0, positions.to(values.device, torch.int64), values).view(shape)
