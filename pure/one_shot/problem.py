"""One layer to prune, in the form in which every solver takes it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..masks.selection.best import keep_best


class Problem(NamedTuple):
    """A weight in any layout as a stack of matrices, and its pattern as plain numbers."""

    matrices: Tensor  # the weight as (groups, outputs, inputs), in float32 or wider
    statistics: Tensor  # each group's, scaled so that the mean of the diagonal is 1, or all zero
    divisor: Tensor  # by which they were divided for that
    kept: Tensor  # how many units each competition of the pattern keeps
    positions: Tensor | None  # those in matrices, as (competitions, units, weights of a unit); None if unstructured
    kernel: int  # how many consecutive columns belong to one input channel
    run: int  # the M of N:M, or 0 under another pattern
    guidance: Sequence[Tensor]  # the further fields of GuidedStatistics, each a stack of matrices; or empty

    @property
    def diagonal(self) -> Tensor:
        """The mean square of each input, as ``(groups, 1, inputs)``."""
        return diagonal_of(self.statistics)

    def units(self, score: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """Return the mean score of each unit, and the function from flags for the units to a mask of the matrices."""
        positions = self.positions
        if positions is None:
            return score.reshape(1, -1), lambda flags: flags.reshape(score.shape)

        def to_mask(flags: Tensor) -> Tensor:
            each = flags[..., None].expand(positions.shape).flatten()
            return torch.empty_like(each).scatter_(0, positions.flatten(), each).reshape(score.shape)

        return score.flatten()[positions].mean(-1), to_mask

    def best(self, score: Tensor) -> Tensor:
        """The mask with the pattern and the count that keeps the best of ``score``."""
        means, to_mask = self.units(score)
        return to_mask(keep_best(means, self.kept))


def identity_like(matrices: Tensor) -> Tensor:
    return torch.diag(torch.ones(matrices.shape[-1], dtype=matrices.dtype, device=matrices.device))


def cholesky(matrices: Tensor) -> Tensor:
    """The lower factors of damped statistics. Where there is none, the inputs are taken to be uncorrelated."""
    factors, failed = torch.linalg.cholesky_ex(matrices)
    if failed.any():
        return torch.where(failed[:, None, None] == 0, factors, identity_like(matrices) * diagonal_of(matrices).sqrt())
    return factors


def diagonal_of(statistics: Tensor) -> Tensor:
    """The diagonals of a stack of statistics, as ``(groups, 1, inputs)``. Diagonals are returned as they are."""
    return statistics if statistics.shape[-2] == 1 else statistics.diagonal(0, -2, -1)[:, None]
