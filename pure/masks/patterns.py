"""Patterns: which weights are kept or pruned as one unit, and which units compete.

A weight is taken as ``(outputs, inputs, *kernel)``; :class:`OnAxes` serves one that is stored in another way.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..devices import where_float64_works
from .axes import Axes
from .shapers import Shaped, check_divides, check_size, in_groups


class Pattern(ABC):
    """A pattern is one method, :meth:`arrange`; counting and selection are shared."""

    @abstractmethod
    def arrange(self, tensor: Tensor) -> Shaped:
        """Return ``tensor`` as ``(competitions, units, weights of a unit)``, and the function that undoes that."""

    def arrange_layers(self, parts: Tensor) -> Shaped:
        """:meth:`arrange` for ``(layers, groups, outputs, inputs, *kernel)``. By default each layer is by itself."""
        layers = [self.arrange(layer.flatten(0, 1)) for layer in parts.unbind()]

        def restore(arranged: Tensor) -> Tensor:
            pairs = zip(layers, arranged.chunk(len(layers)), strict=True)
            return torch.stack([undo(part) for (_, undo), part in pairs]).reshape(parts.shape)

        return torch.cat([arranged for arranged, _ in layers]), restore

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


def _check_runs(count: int, side: str, size: int, parts: str) -> None:
    if count % size:
        raise ValueError(f"The {count} {side} of a group or a layer do not divide into {parts}.")


def _as_one_layer(pattern: Pattern, parts: Tensor) -> Shaped:
    """Arrange the outputs of all layers and groups as those of one layer."""
    arranged, restore = pattern.arrange(parts.flatten(0, 2))
    return arranged, lambda arranged: restore(arranged).reshape(parts.shape)


@dataclass(frozen=True)
class Unstructured(Pattern):
    """Each weight competes with every other."""

    def arrange(self, tensor: Tensor) -> Shaped:
        return tensor.reshape(1, tensor.numel(), 1), lambda arranged: arranged.reshape(tensor.shape)

    def arrange_layers(self, parts: Tensor) -> Shaped:
        return self.arrange(parts)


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

    def arrange_layers(self, parts: Tensor) -> Shaped:
        return _as_one_layer(self, parts)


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

    def arrange_layers(self, parts: Tensor) -> Shaped:
        _check_runs(parts.shape[2], "outputs", self.rows, f"blocks of {self.rows} by {self.columns}")
        return _as_one_layer(self, parts)


@dataclass(frozen=True)
class Channels(Pattern):
    """Whole output channels compete."""

    def arrange(self, tensor: Tensor) -> Shaped:
        check_divides(tensor, 0, 1, "channels")
        channels = tensor.reshape(1, tensor.shape[0], tensor.shape[1:].numel())
        return channels, lambda arranged: arranged.reshape(tensor.shape)

    def arrange_layers(self, parts: Tensor) -> Shaped:
        return _as_one_layer(self, parts)


@dataclass(frozen=True)
class _Groups(Pattern):
    num_groups: int | None = None

    def __post_init__(self) -> None:
        if self.num_groups is not None:
            check_size("num_groups", self.num_groups)

    def _count(self, tensor: Tensor, dim: int) -> int:
        check_divides(tensor, dim, 1, "groups")
        return self.num_groups or max(tensor.shape[dim], 1)

    def _runs_of_layers(self, parts: Tensor, dim: int) -> Shaped:
        """Each layer has its own runs, along its outputs (``dim`` 2) or inputs (``dim`` 3) over all its groups."""
        moved, length = parts.transpose(2, dim), parts.shape[1] * parts.shape[dim]
        count = self.num_groups or max(length, 1)
        _check_runs(length, "outputs" if dim == 2 else "inputs", count, f"{count} groups")
        runs = moved.reshape(len(parts) * count, moved.shape[1:].numel() // count, 1)
        return runs, lambda arranged: arranged.reshape(moved.shape).transpose(2, dim)


class OutputGroups(_Groups):
    """Each run of outputs keeps as many weights as the others. Without ``num_groups``, each output: constant fan-in."""

    def arrange(self, tensor: Tensor) -> Shaped:
        return _single_weights(*in_groups(tensor, 0, self._count(tensor, 0)))

    def arrange_layers(self, parts: Tensor) -> Shaped:
        return self._runs_of_layers(parts, 2)


class InputGroups(_Groups):
    """Each run of inputs keeps as many weights as the others. Without ``num_groups``, each input: constant fan-out."""

    def arrange(self, tensor: Tensor) -> Shaped:
        return _single_weights(*in_groups(tensor, 1, self._count(tensor, 1)))

    def arrange_layers(self, parts: Tensor) -> Shaped:
        return self._runs_of_layers(parts, 3)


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


@dataclass(frozen=True)
class OnAxes(Pattern):
    """``pattern``, along the true outputs and inputs of a weight that is stored as ``axes`` say."""

    pattern: Pattern
    axes: Axes

    @property
    def sparsity(self) -> float | None:
        return self.pattern.sparsity

    def arrange(self, tensor: Tensor) -> Shaped:
        parts, join = self.axes.split(tensor)
        arranged, restore = self.pattern.arrange_layers(parts)
        return arranged, lambda arranged: join(restore(arranged))
