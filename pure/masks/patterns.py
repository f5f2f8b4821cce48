"""Patterns: which weights are kept or pruned as one unit, and which units compete.

A weight is taken as ``(outputs, inputs, *kernel)``; :class:`Transposed` serves one that is stored the other way.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..devices import where_float64_works
from .shapers import InputGroupScoreShaper, OutputGroupScoreShaper, Shaped, check_divides, check_size


class Pattern(ABC):
    """A pattern is one method, :meth:`arrange`; counting and selection are shared."""

    @abstractmethod
    def arrange(self, tensor: Tensor) -> Shaped:
        """Return ``tensor`` as ``(competitions, units, weights of a unit)``, and the function that undoes that."""

    @property
    def sparsity(self) -> float | None:
        """The sparsity that the pattern itself stands for, if it does."""
        return None

    def unit_scores(self, score: Tensor) -> Tensor:
        """Return the mean score of each unit, as ``(competitions, units)``. It may lie on the CPU."""
        arranged = self.arrange(score.detach())[0]
        return (
            arranged[..., 0] if arranged.shape[-1] == 1 else where_float64_works(arranged).mean(-1, dtype=torch.float64)
        )

    def unit_mask(self, mask: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """Return which units hold a kept weight, and the function that turns such flags back into a mask."""
        arranged, restore = self.arrange(mask)
        units = arranged[..., 0] if arranged.shape[-1] == 1 else arranged.any(-1)
        return units, lambda flags: restore(flags[..., None].expand(arranged.shape)).contiguous()


def arranged_shape(shape: Sequence[int], pattern: Pattern) -> torch.Size:
    """Return ``(competitions, units, weights of a unit)`` for a weight of ``shape``."""
    return pattern.arrange(torch.empty(shape, device="meta"))[0].shape


def _single_weights(shaped: Tensor, unshape: Callable[[Tensor], Tensor]) -> Shaped:
    return shaped[..., None], lambda arranged: unshape(arranged[..., 0])


@dataclass(frozen=True)
class Unstructured(Pattern):
    """Each weight competes with every other."""

    def arrange(self, tensor: Tensor) -> Shaped:
        return tensor.reshape(1, tensor.numel(), 1), lambda arranged: arranged.reshape(tensor.shape)


@dataclass(frozen=True)
class NOfM(Pattern):
    """``n`` of every ``m`` consecutive inputs are kept."""

    n: int
    m: int

    def __post_init__(self) -> None:
        check_size("m", self.m)
        if not isinstance(self.n, int) or isinstance(self.n, bool) or not 0 <= self.n <= self.m:
            raise ValueError(f"n is {self.n!r}, but must be a whole number from 0 to m, which is {self.m}.")

    @property
    def sparsity(self) -> float:
        return 1 - self.n / self.m

    def arrange(self, tensor: Tensor) -> Shaped:
        dim = 1 if tensor.dim() > 1 else 0
        check_divides(tensor, dim, self.m, f"runs of {self.m}")
        moved = tensor.movedim(dim, -1)
        runs = moved.reshape(tensor.numel() // self.m, self.m, 1)
        return runs, lambda arranged: arranged.reshape(moved.shape).movedim(-1, dim)


@dataclass(frozen=True)
class Blocks(Pattern):
    """Blocks of ``rows`` outputs by ``columns`` inputs compete; a convolution's block holds whole kernels."""

    rows: int
    columns: int

    def __post_init__(self) -> None:
        check_size("rows", self.rows)
        check_size("columns", self.columns)

    def arrange(self, tensor: Tensor) -> Shaped:
        check_divides(tensor, 1, self.columns, f"blocks of {self.rows} by {self.columns}")
        check_divides(tensor, 0, self.rows, f"blocks of {self.rows} by {self.columns}")
        down, across = tensor.shape[0] // self.rows, tensor.shape[1] // self.columns
        width = self.columns * tensor.shape[2:].numel()
        grid = tensor.reshape(down, self.rows, across, width).transpose(1, 2)
        blocks = grid.reshape(1, down * across, self.rows * width)
        return blocks, lambda arranged: arranged.reshape(grid.shape).transpose(1, 2).reshape(tensor.shape)


@dataclass(frozen=True)
class Channels(Pattern):
    """Whole output channels compete."""

    def arrange(self, tensor: Tensor) -> Shaped:
        check_divides(tensor, 0, 1, "channels")
        channels = tensor.reshape(1, tensor.shape[0], tensor.shape[1:].numel())
        return channels, lambda arranged: arranged.reshape(tensor.shape)


@dataclass(frozen=True)
class _Groups(Pattern):
    num_groups: int | None = None

    def __post_init__(self) -> None:
        if self.num_groups is not None:
            check_size("num_groups", self.num_groups)

    def _count(self, tensor: Tensor, dim: int) -> int:
        check_divides(tensor, dim, 1, "groups")
        return self.num_groups or max(tensor.shape[dim], 1)


class OutputGroups(_Groups):
    """Each run of outputs keeps as many weights as the others. Without ``num_groups``, each output: constant fan-in."""

    def arrange(self, tensor: Tensor) -> Shaped:
        return _single_weights(*OutputGroupScoreShaper(self._count(tensor, 0))(tensor))


class InputGroups(_Groups):
    """Each run of inputs keeps as many weights as the others. Without ``num_groups``, each input: constant fan-out."""

    def arrange(self, tensor: Tensor) -> Shaped:
        return _single_weights(*InputGroupScoreShaper(self._count(tensor, 1))(tensor))


@dataclass(frozen=True)
class Transposed(Pattern):
    """``pattern``, for a weight that is stored as ``(inputs, outputs, ...)``."""

    pattern: Pattern

    @property
    def sparsity(self) -> float | None:
        return self.pattern.sparsity

    def arrange(self, tensor: Tensor) -> Shaped:
        arranged, restore = self.pattern.arrange(tensor.transpose(0, 1))
        return arranged, lambda arranged: restore(arranged).transpose(0, 1)
