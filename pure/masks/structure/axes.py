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
    """Which dimensions of a stored weight are its layer's outputs and inputs.

    Patterns and one-shot solvers need this for a weight that is not stored as ``(outputs, inputs, *kernel)``, which
    is the default. Give it to :class:`~regrow.pure.OnAxes`, or declare it on your own module, as
    :doc:`/reference/models` shows. Dimensions that are not named belong to the kernel.

    Attributes:
        outputs: The dimension of the outputs. A tuple names several, such as heads and their width, which are
            flattened in that order.
        inputs: The dimension or dimensions of the inputs.
        stack: The dimensions, if any, that index separate layers, such as the experts of a mixture.
        groups: The number of groups, as in a grouped convolution. Of outputs and inputs, the one that is stored
            first runs over all groups, and the other over one group.

    Example:
        Eight experts, each stored as 16 inputs by 32 outputs:

        >>> from regrow.pure import Axes
        >>> Axes(stack=0, inputs=1, outputs=2).sizes((8, 16, 32))
        (8, 1, 32, 16)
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
        """Read a stored ``shape`` as ``(layers, groups, outputs of a group, inputs of a group, *kernel)``."""
        named, order = self._named(), self._order(len(shape))
        if len(order) != len(shape):
            raise ValueError(f"{self} names a dimension that shape {tuple(shape)} does not have.")
        layers, outputs, inputs = [math.prod([shape[dim] for dim in dims]) for dims in named]
        by_outputs = self._groups_split_outputs()
        if (outputs if by_outputs else inputs) % self.groups:
            raise ValueError(f"Shape {tuple(shape)} does not divide into the groups of {self}.")
        kernel = [shape[dim] for dim in order[sum([len(dims) for dims in named]) :]]
        if by_outputs:
            return layers, self.groups, outputs // self.groups, inputs, *kernel
        return layers, self.groups, outputs, inputs // self.groups, *kernel

    def split(self, tensor: Tensor) -> Shaped:
        """Return the stored ``tensor`` in the shape that :meth:`sizes` gives, and a function that undoes this."""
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
        """Compute the number to which the ERK budget makes the kept count of a weight proportional.

        That is the sum of its stored ``shape``. For a stack, it is that sum for one layer times the number of layers.
        """
        if self.stack == ():
            return sum(shape)
        stack = self._named()[0]
        return self.sizes(shape)[0] * sum([size for dim, size in enumerate(shape) if dim not in stack])
