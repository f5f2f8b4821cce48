"""The shapes and memory formats of a sparse product's results, on which all its forms must agree."""

from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from ..torch_private import suggest_memory_format
from .window import Window, axes_of

Wanted: TypeAlias = Sequence[bool]
"""Whether the gradients of ``x``, of ``values`` and of the bias are wanted. One that is not has no entries."""


def count_outputs(layout: Sequence[Tensor], transposed: bool) -> int:
    """How many features or channels the product has."""
    row_starts, _, column_starts, _, _ = layout
    return (column_starts if transposed else row_starts).numel() - 1


def empty_output(x: Tensor, layout: Sequence[Tensor], transposed: bool = False, window: Window = None) -> Tensor:
    """Memory for the product of the batch ``x``."""
    outputs = count_outputs(layout, transposed)
    if window is None:
        return x.new_empty(x.shape[0], outputs)
    height, width = axes_of(window)
    return _empty(x, (x.shape[0], outputs, height.output_size(x.shape[2]), width.output_size(x.shape[3])))


def empty_gradients(grad: Tensor, x: Tensor, values: Tensor, wanted: Wanted) -> list[Tensor]:
    """Memory for the gradients of ``x``, of ``values`` and of the bias."""
    forms = ((x, x.shape), (values, values.shape), (values, grad.shape[1:2]))
    return [_empty(like, shape if needed else (0,)) for (like, shape), needed in zip(forms, wanted, strict=True)]


def _empty(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Images come out in the memory format that torch's convolution chooses for ``x``."""
    if len(shape) == 4 and x.stride(1) <= x.stride(3):  # otherwise x is channels first, and the slow call is spared
        return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=suggest_memory_format(x))
    return x.new_empty(shape)
