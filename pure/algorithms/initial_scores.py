"""The scores of first masks."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..masks.selection.best import comparable
from ..scalars import as_float
from .scores import Score, ScoreInput, ScoreTraits, evaluate, traits_of


@dataclass(frozen=True)
class WithRandomTies:
    """``score``, with ties broken at random: a constant layer would otherwise keep only its first rows.

    The noise raises a score by less than half the distance to the next float32.
    """

    score: Score

    @property
    def traits(self) -> ScoreTraits:
        reads = traits_of(self.score).reads
        return ScoreTraits(None if reads is None else (*reads, "noise"))

    def __call__(self, layer: ScoreInput) -> Tensor:
        scores = as_float(comparable(evaluate(self.score, layer)))
        noise = layer.noise().to(scores.device).double() * 2.0**-56
        return scores + (scores.abs() + 1e-60) * noise


@ScoreTraits(reads=("weight", "noise"))
def random_zeros_first(layer: ScoreInput) -> Tensor:
    """A random number for each weight, below which the zeros rank."""
    return torch.where(layer.weight == 0, -1, layer.noise())


def checkerboard_zeros_first(layer: ScoreInput) -> Tensor:
    """Rank whole diagonals, which wrap around the edge, so that any number of the best ones is evenly spread.

    Every second diagonal comes first. That is the order of their indices with the bits reversed. Zeros rank last.
    """
    weight = layer.weight
    rows = max(weight.shape[0], 1) if weight.dim() > 1 else 1
    columns = weight.numel() // rows
    diagonal = torch.arange(columns, dtype=torch.int32, device=weight.device)
    rank = torch.full_like(diagonal, 1 << 30)
    for bit in range(min(columns.bit_length(), 30)):
        rank = rank - (((diagonal >> bit) & 1) << (29 - bit))
    rolled = (torch.arange(rows, dtype=torch.int32, device=weight.device)[:, None] + diagonal) % max(columns, 1)
    return torch.where(weight == 0, -1, rank[rolled].reshape(weight.shape))
