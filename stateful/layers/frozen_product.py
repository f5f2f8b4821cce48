"""What a frozen layer does when it is called."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from ...pure.kernels.convolution import check_images, window_axes
from ...pure.kernels.frozen.definition import frozen_product
from ...pure.kernels.frozen.packing import Packed
from ...pure.kernels.frozen.product import few_rows_limit, prepared
from ...pure.kernels.window import Window
from ...pure.torch_private import is_forward_mode, is_unobserved, suggest_memory_format

_NO_DERIVATIVE = "A frozen layer has no derivative. Train the model that was given to freeze, and freeze it again."


class FrozenProduct:
    """A packed weight, with the kernels that have been prepared for it. ``layer`` has a convolution's settings."""

    def __init__(self, layer: nn.Module, packed: Packed, channels_last: bool) -> None:
        self.packed, self.channels_last = packed, channels_last
        self._inputs = packed.shape[1]
        self._window: Window = None
        self._most_few_rows: float = 0
        if len(packed.shape) == 2:
            self._most_few_rows = few_rows_limit(packed)
            return
        settings: Any = layer
        self._is_1d = len(settings.kernel_size) == 1
        stride, padding, dilation = settings.stride, settings.padding, settings.dilation
        if self._is_1d:  # an image with one row
            stride, dilation = (1, *stride), (1, *dilation)
            padding = padding if isinstance(padding, str) else (0, *padding)
        down, across = window_axes(packed.shape[2:], stride, padding, dilation)
        self._padding_mode, self._sides = settings.padding_mode, (across.before, across.after, down.before, down.after)
        if self._padding_mode != "zeros":
            down, across = (axis._replace(before=0, after=0) for axis in (down, across))
        self._axes, self._window = (down, across), [*down, *across]

    def __call__(self, input: Tensor) -> Tensor:
        """With few rows, Python's steps take as long as the kernel. So the usual case takes few."""
        if input.requires_grad:
            return _NoBackward.apply(self, input)
        if input.dtype is not torch.float32 or not input.is_cpu:
            if not (input.is_cpu and input.is_floating_point()):
                raise ValueError(f"A frozen layer takes floats on the CPU, but got {input.dtype} on {input.device}.")
            return self(input.float()).to(input.dtype)
        if self._window is not None:
            return self._convolve(input[..., None, :])[..., 0, :] if self._is_1d else self._convolve(input)
        shape = input.shape
        if not shape or shape[-1] != self._inputs:
            raise ValueError(f"The input has shape {tuple(shape)}, but the frozen layer has {self._inputs} inputs.")
        if is_dynamo_compiling() or not is_unobserved(input) or not (rows := shape.numel() // self._inputs):
            return self._by_definition(input)
        return self._on_few_rows(input) if rows <= self._most_few_rows else self._on_many_rows(input)

    def _convolve(self, x: Tensor) -> Tensor:
        if self._padding_mode != "zeros":
            x = functional.pad(x, self._sides, self._padding_mode)
        check_images(x, self._inputs, self._axes)
        if x.dim() == 3:
            return self._on_images(x[None])[0].contiguous()
        out = self._on_images(x)
        return out if self.channels_last else out.contiguous(memory_format=suggest_memory_format(x))

    def _on_images(self, x: Tensor) -> Tensor:
        if is_dynamo_compiling() or not is_unobserved(x) or not len(x):
            return self._by_definition(x)
        return self._on_many_rows(x)

    def _by_definition(self, x: Tensor) -> Tensor:
        """A tracer or a transform must see each operation."""
        if is_forward_mode():
            raise RuntimeError(_NO_DERIVATIVE)
        return frozen_product(x, self.packed, self._window)

    @cached_property
    def _on_few_rows(self) -> Callable[[Tensor], Tensor]:
        return prepared(self.packed, None, for_few_rows=True)

    @cached_property
    def _on_many_rows(self) -> Callable[[Tensor], Tensor]:
        return prepared(self.packed, self._window, for_few_rows=False)


class _NoBackward(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(product: FrozenProduct, x: Tensor) -> Tensor:
        return product(x.detach()).detach()  # autograd would forbid writing to a view

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> None:
        raise RuntimeError(_NO_DERIVATIVE)
