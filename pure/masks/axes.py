"""Which dimensions of a stored weight are its layer's outputs and inputs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from torch import Tensor

from .shapers import Shaped, check_size

Dims: TypeAlias = int | tuple[int, ...]


@dataclass(frozen=True)
class Axes:
    """How a layer stores its weight. The default is ``(outputs, inputs, *kernel)``.

    Attributes:
        outputs: the dimension of the outputs, or several that are flattened in the given order, as heads are.
        inputs: the same for the inputs.
        stack: the dimensions, if any, that hold layers of their own, such as experts.
        groups: into how many groups the layer is split, as in a convolution. Of outputs and inputs, the one that is
            stored first runs over all groups, and the other over one.

    >>> Axes(stack=0, inputs=1, outputs=2).split(torch.empty(8, 16, 32))[0].shape
    torch.Size([8, 1, 32, 16])
    """

    outputs: Dims = 0
    inputs: Dims = 1
    stack: Dims = ()
    groups: int = 1

    def __post_init__(self) -> None:
        check_size("groups", self.groups)
        stack, outputs, inputs = self._named()
        dims = [*stack, *outputs, *inputs]
        whole = all(isinstance(dim, int) and not isinstance(dim, bool) and dim >= 0 for dim in dims)
        if not (whole and outputs and inputs) or len(set(dims)) < len(dims):
            raise ValueError(f"{self} must give outputs, inputs and stack different dimensions, counted from 0.")

    def _named(self) -> list[tuple[int, ...]]:
        return [dims if isinstance(dims, tuple) else (dims,) for dims in (self.stack, self.outputs, self.inputs)]

    def _groups_split_outputs(self) -> bool:
        _, outputs, inputs = self._named()
        return min(outputs) < min(inputs)

    def _order(self, ndim: int) -> list[int]:
        named = [dim for dims in self._named() for dim in dims]
        return named + [dim for dim in range(ndim) if dim not in named]

    def sizes(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Return ``(layers, groups, outputs of a group, inputs of a group, *kernel)`` for a weight of ``shape``."""
        named, order = self._named(), self._order(len(shape))
        if len(order) != len(shape):
            raise ValueError(f"{self} names a dimension that shape {tuple(shape)} does not have.")
        layers, outputs, inputs = [math.prod([shape[dim] for dim in dims]) for dims in named]
        by_outputs = self._groups_split_outputs()
        if (outputs if by_outputs else inputs) % self.groups:
            raise ValueError(f"Shape {tuple(shape)} does not divide into the groups of {self}.")
        outputs, inputs = (outputs // self.groups, inputs) if by_outputs else (outputs, inputs // self.groups)
        kernel = [shape[dim] for dim in order[sum([len(dims) for dims in named]) :]]
        return layers, self.groups, outputs, inputs, *kernel

    def split(self, tensor: Tensor) -> Shaped:
        """Return ``tensor`` in the shape that :meth:`sizes` gives, and the function that undoes that."""
        layers, groups, outputs, inputs, *kernel = self.sizes(tensor.shape)
        order, by_outputs = self._order(tensor.dim()), self._groups_split_outputs()
        moved = tensor.permute(order)

        def restore(parts: Tensor) -> Tensor:
            flat = (parts if by_outputs else parts.transpose(1, 2)).reshape(moved.shape)
            return flat.permute([order.index(dim) for dim in range(len(order))])

        if by_outputs:
            return moved.reshape(layers, groups, outputs, inputs, *kernel), restore
        return moved.reshape(layers, outputs, groups, inputs, *kernel).transpose(1, 2), restore

    def span(self, shape: Sequence[int]) -> int:
        """What ERK keeps weights in proportion to: the sum of the dimensions, for each layer of a stack."""
        if self.stack == ():
            return sum(shape)
        stack = self._named()[0]
        return self.sizes(shape)[0] * sum([size for dim, size in enumerate(shape) if dim not in stack])
