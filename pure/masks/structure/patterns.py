"""Patterns: which weights are kept or pruned as one unit, and which units compete.

A weight is taken as ``(outputs, inputs, *kernel)``; :class:`OnAxes` serves one that is stored in another way.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ...scalars import where_float64_works
from .axes import Axes
from .shapers import Shaped, check_divides, check_size, in_groups


class Pattern(ABC):
    """The base class of sparsity patterns, which say what structure a mask has.

    A pattern divides a weight into *units*, whose weights are kept or pruned together, and sorts the units into
    *competitions*. Units are ranked only within their competition, and each competition keeps the same number. Under
    2:4, a unit is one weight and a competition is a run of four. See :doc:`/reference/patterns`.

    A subclass needs only :meth:`arrange`.

    Example:
        Keep or prune whole columns:

        >>> from regrow.pure import Pattern, make_mask_gmp
        >>> class Columns(Pattern):
        ...     def arrange(self, tensor):
        ...         return tensor.T[None], lambda arranged: arranged[0].T
        >>> make_mask_gmp(torch.tensor([[1.0, 4.0], [3.0, 2.0]]), 0.5, pattern=Columns()).int().tolist()
        [[0, 1], [0, 1]]
    """

    @abstractmethod
    def arrange(self, tensor: Tensor) -> Shaped:
        """Return ``tensor`` as ``(competitions, units, weights of a unit)``, and a function that undoes this.

        The tensor is one layer's weight, score or mask, as ``(outputs, inputs, *kernel)``. Only move its entries: it
        may have any dtype, and may be on the meta device.
        """

    def arrange_layers(self, parts: Tensor) -> Shaped:
        """Do what :meth:`arrange` does, for a weight that holds a stack of layers or the groups of a convolution.

        ``parts`` is ``(layers, groups, outputs, inputs, *kernel)``. By default each layer is arranged separately.
        """
        layers = [self.arrange(layer.flatten(0, 1)) for layer in parts.unbind()]

        def restore(arranged: Tensor) -> Tensor:
            pairs = zip(layers, arranged.chunk(len(layers)), strict=True)
            return torch.stack([undo(part) for (_, undo), part in pairs]).reshape(parts.shape)

        return torch.cat([arranged for arranged, _ in layers]), restore

    @property
    def sparsity(self) -> float | None:
        """The sparsity that the pattern implies, such as 0.5 for 2:4, or ``None`` if it allows any."""
        return None

    def unit_scores(self, score: Tensor) -> Tensor:
        """Average ``score`` into ``(competitions, units)``. From a device without float64, means come to the CPU."""
        arranged = self.arrange(score.detach())[0]
        if arranged.shape[-1] == 1:
            return arranged[..., 0]
        return where_float64_works(arranged).mean(-1, dtype=torch.float64)

    def unit_mask(self, mask: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """Flag the ``(competitions, units)`` in which ``mask`` keeps a weight, with a function from flags to a mask."""
        arranged, restore = self.arrange(mask)
        units = arranged[..., 0] if arranged.shape[-1] == 1 else arranged.any(-1)
        return units, lambda flags: restore(flags[..., None].expand(arranged.shape)).contiguous()


def arranged_shape(shape: Sequence[int], pattern: Pattern) -> torch.Size:
    """Return ``(competitions, units, weights of a unit)`` for a weight of ``shape``."""
    return pattern.arrange(torch.empty(shape, device="meta"))[0].shape


def _check_runs(count: int, side: str, size: int, parts: str) -> None:
    if count % size:
        raise ValueError(f"The {count} {side} of a group or a layer do not divide into {parts}.")


def _as_one_layer(pattern: Pattern, parts: Tensor) -> Shaped:
    """Arrange the outputs of all layers and groups as those of one layer."""
    arranged, restore = pattern.arrange(parts.flatten(0, 2))
    return arranged, lambda arranged: restore(arranged).reshape(parts.shape)


@dataclass(frozen=True)
class Unstructured(Pattern):
    """The default pattern: a layer's single weights are all ranked together. See :class:`~regrow.pure.Pattern`."""

    def arrange(self, tensor: Tensor) -> Shaped:
        return tensor.reshape(1, tensor.numel(), 1), lambda arranged: arranged.reshape(tensor.shape)

    def arrange_layers(self, parts: Tensor) -> Shaped:
        return self.arrange(parts)


@dataclass(frozen=True)
class NOfM(Pattern):
    """N:M sparsity: ``n`` of every ``m`` consecutive inputs are kept. In a config it is written ``"2:4"``.

    The inputs are a matrix's columns, or a convolution's input channels. Their number must be a multiple of ``m``.

    Example:
        >>> from regrow.pure import NOfM, make_mask_gmp
        >>> weight = torch.tensor([[8.0, 7.0, 6.0, 1.0], [5.0, 2.0, 3.0, 4.0]])
        >>> make_mask_gmp(weight, 0.5, pattern=NOfM(2, 4)).int().tolist()
        [[1, 1, 0, 0], [1, 0, 0, 1]]

    References:
        Mishra et al., `Accelerating Sparse Deep Neural Networks <https://arxiv.org/abs/2104.08378>`__, 2021.
    """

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
    """Block sparsity: whole blocks are kept or pruned, ranked by their mean score. In a config it is written ``"4x4"``.

    A block spans ``rows`` outputs and ``columns`` inputs, with whole kernels in a convolution. The blocks must tile the
    weight exactly. See :class:`~regrow.pure.NOfM` for an example of a pattern in use.
    """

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
    """Whole output channels, the rows of a weight, are kept or pruned, ranked by their mean score.

    Their biases stay, so the channels cannot be removed afterwards. For that, use :class:`~regrow.pure.Units`. See
    :class:`~regrow.pure.NOfM` for an example of a pattern in use.
    """

    def arrange(self, tensor: Tensor) -> Shaped:
        check_divides(tensor, 0, 1, "channels")
        channels = tensor.reshape(1, tensor.shape[0], tensor.shape[1:].numel())
        return channels, lambda arranged: arranged.reshape(tensor.shape)

    def arrange_layers(self, parts: Tensor) -> Shaped:
        return _as_one_layer(self, parts)


@dataclass(frozen=True)
class _Groups(Pattern):
    _DIM: ClassVar[int]  # 0 for groups of outputs, and 1 for groups of inputs
    num_groups: int | None = None

    def __post_init__(self) -> None:
        if self.num_groups is not None:
            check_size("num_groups", self.num_groups)

    def arrange(self, tensor: Tensor) -> Shaped:
        check_divides(tensor, self._DIM, 1, "groups")
        groups, restore = in_groups(tensor, self._DIM, self.num_groups or max(tensor.shape[self._DIM], 1))
        return groups[..., None], lambda arranged: restore(arranged[..., 0])

    def arrange_layers(self, parts: Tensor) -> Shaped:
        """Each layer has its own groups, along the outputs or inputs of all the groups of its convolution."""
        dim = 2 + self._DIM
        length = parts.shape[1] * parts.shape[dim]
        count = self.num_groups or max(length, 1)
        _check_runs(length, "inputs" if self._DIM else "outputs", count, f"{count} groups")
        moved = parts.transpose(2, dim)
        runs = moved.reshape(len(parts) * count, moved.shape[1:].numel() // count, 1)
        return runs, lambda arranged: arranged.reshape(moved.shape).transpose(2, dim)


class OutputGroups(_Groups):
    """Balanced outputs: each of ``num_groups`` equal groups of consecutive outputs keeps the same number of weights.

    With ``None`` each output is a group, which gives a constant fan-in. See :class:`~regrow.pure.NOfM` for an example
    of a pattern in use.
    """

    _DIM = 0


class InputGroups(_Groups):
    """Balanced inputs: each of ``num_groups`` equal groups of consecutive inputs keeps the same number of weights.

    With ``None`` each input is a group, which gives a constant fan-out. See :class:`~regrow.pure.OutputGroups`.
    """

    _DIM = 1


@dataclass(frozen=True)
class Transposed(Pattern):
    """Apply ``pattern`` to a weight that is stored as ``(inputs, outputs, ...)``. See :class:`~regrow.pure.OnAxes`."""

    pattern: Pattern

    @property
    def sparsity(self) -> float | None:
        return self.pattern.sparsity

    def arrange(self, tensor: Tensor) -> Shaped:
        arranged, restore = self.pattern.arrange(tensor.transpose(0, 1))
        return arranged, lambda arranged: restore(arranged).transpose(0, 1)


@dataclass(frozen=True)
class OnAxes(Pattern):
    """Apply ``pattern`` to a weight stored in any layout, such as a stack of experts or a grouped convolution.

    The pattern is in terms of the layer's true outputs and inputs, and ``axes`` says where those lie.
    :func:`~regrow.stateful.sparsify` does this by itself for the modules that it knows.

    Example:
        >>> from regrow.pure import Axes, NOfM, OnAxes, make_mask_gmp
        >>> experts = torch.rand(3, 4, 2)  # three layers, each of 4 inputs by 2 outputs
        >>> mask = make_mask_gmp(experts, 0.5, pattern=OnAxes(NOfM(2, 4), Axes(stack=0, inputs=1, outputs=2)))
        >>> mask.sum(1).tolist()
        [[2, 2], [2, 2], [2, 2]]
    """

    pattern: Pattern
    axes: Axes

    @property
    def sparsity(self) -> float | None:
        return self.pattern.sparsity

    def arrange(self, tensor: Tensor) -> Shaped:
        parts, join = self.axes.split(tensor)
        arranged, restore = self.pattern.arrange_layers(parts)
        return arranged, lambda arranged: join(restore(arranged))
