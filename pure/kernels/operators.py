"""The operator behind every sparse layer, and its derivative. It multiplies rows, or the windows of images."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from . import portable
from .layout import SparseLayout
from .window import axes_of


def is_supported(weight: Tensor) -> bool:
    """Whether the kernels take this dtype and device."""
    return weight.device.type == "cpu" and weight.dtype in (torch.float32, torch.float64)


def sparse_product(
    x: Tensor, values: Tensor, bias: Tensor | None, layout: SparseLayout, transposed: bool, window: list[int] | None
) -> Tensor:
    """Check what all layers have in common, and run the operator on a batch ``x``."""
    outputs = _outputs(list(layout), transposed)
    if values.shape != layout.columns.shape:
        raise ValueError(f"values has shape {tuple(values.shape)}, but the layout keeps {len(layout.columns)} weights.")
    if x.dtype != values.dtype or not is_supported(values):
        raise ValueError(
            f"The sparse kernel takes float32 or float64 on the CPU, but x is {x.dtype} and the weights are "
            f"{values.dtype} on {values.device}."
        )
    if bias is not None and bias.shape != (outputs,):
        raise ValueError(f"bias has shape {tuple(bias.shape)}, but the layout has {outputs} outputs.")
    return _forward_operator(x, values, bias, list(layout), transposed, window)


def _kernels() -> ModuleType:
    return portable


def _outputs(layout: list[Tensor], transposed: bool) -> int:
    return layout[2 if transposed else 0].shape[0] - 1


def _empty(x: Tensor, *shape: int) -> Tensor:
    """Images come out with their channels last if those of ``x`` are."""
    if x.dim() == 4 and x.stride(1) == 1 and x.shape[1] > 1:
        return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=torch.channels_last)
    return x.new_empty(shape)


def _empty_output(
    x: Tensor,
    values: Tensor,
    bias: Tensor | None,
    layout: list[Tensor],
    transposed: bool = False,
    window: list[int] | None = None,
) -> Tensor:
    image = [] if window is None else [axis.output_size(x.shape[2 + i]) for i, axis in enumerate(axes_of(window))]
    return _empty(x, x.shape[0], _outputs(layout, transposed), *image)


def _forward(
    x: Tensor,
    values: Tensor,
    bias: Tensor | None,
    layout: list[Tensor],
    transposed: bool = False,
    window: list[int] | None = None,
) -> Tensor:
    out = _empty_output(x, values, bias, layout, transposed, window)
    if out.numel():
        bias = None if bias is None else bias.detach()
        _kernels().forward(out, x.detach(), values.detach(), bias, SparseLayout(*layout), transposed, window)
    return out


def _empty_gradients(
    grad: Tensor,
    x: Tensor,
    values: Tensor,
    layout: list[Tensor],
    transposed: bool,
    window: list[int] | None,
    wanted: list[bool],
) -> list[Tensor]:
    shapes = (x.shape, values.shape, grad.shape[1:2])
    return [
        (_empty(x, *shape) if len(shape) > 1 else x.new_empty(shape)) if needed else x.new_empty(0)
        for shape, needed in zip(shapes, wanted, strict=True)
    ]


def _backward(
    grad: Tensor,
    x: Tensor,
    values: Tensor,
    layout: list[Tensor],
    transposed: bool,
    window: list[int] | None,
    wanted: list[bool],
) -> list[Tensor]:
    grads = _empty_gradients(grad, x, values, layout, transposed, window, wanted)
    if grad.numel() == 0:
        return [one.zero_() for one in grads]
    filled = [one if one.numel() else None for one in grads]
    _kernels().backward(filled, grad.detach(), x.detach(), values.detach(), SparseLayout(*layout), transposed, window)
    return grads


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, values, _, layout, ctx.transposed, ctx.window = inputs
    ctx.save_for_backward(x, values, *layout)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    x, values, *layout = ctx.saved_tensors
    wanted = list(ctx.needs_input_grad[:3])
    grads = _backward_operator(grad, x, values, layout, ctx.transposed, ctx.window, wanted)
    own = [one if needed else None for one, needed in zip(grads, wanted, strict=True)]
    return (*own, [None] * len(layout), None, None)[: len(ctx.needs_input_grad)]  # torch leaves out default arguments


_forward_operator = torch.library.custom_op("regrow::sparse_linear", _forward, mutates_args=())
_forward_operator.register_fake(_empty_output)
_forward_operator.register_autograd(_differentiate, setup_context=_save_for_backward)
_backward_operator = torch.library.custom_op("regrow::sparse_linear_backward", _backward, mutates_args=())
_backward_operator.register_fake(_empty_gradients)
