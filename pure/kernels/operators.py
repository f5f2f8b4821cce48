"""The operator behind every sparse layer, and its derivative. It multiplies rows, or the windows of images."""

import functools
import importlib
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..torch_private import is_forward_mode, is_unobserved
from . import portable
from .choice import uses_compiled
from .layout import SparseLayout, check_layout
from .results import Wanted, count_outputs, empty_gradients, empty_output
from .window import Window


def is_supported(weight: Tensor) -> bool:
    """Whether the kernels take this dtype and device."""
    return weight.is_cpu and weight.dtype in (torch.float32, torch.float64)


def dtype_under_autocast(of_weights: torch.dtype, autocast: torch.dtype) -> torch.dtype:
    """That of a sparse layer's input and output. Its weights and sums keep their own, and it has no float16."""
    return torch.bfloat16 if (of_weights, autocast) == (torch.float32, torch.bfloat16) else of_weights


def sparse_product(
    x: Tensor, values: Tensor, bias: Tensor | None, layout: SparseLayout, transposed: bool, window: list[int] | None
) -> Tensor:
    """Check what all layers have in common, and run the operator on a batch ``x``."""
    if values.shape != layout.columns.shape:
        raise ValueError(f"values has shape {tuple(values.shape)}, but the layout keeps {len(layout.columns)} weights.")
    has_a_kernel = x.dtype == values.dtype or (x.dtype, values.dtype) == (torch.bfloat16, torch.float32)
    if not has_a_kernel or not is_supported(values) or not x.is_cpu:
        raise ValueError(
            f"The sparse kernel takes float32 or float64 on the CPU, but x is {x.dtype} on {x.device} and the weights "
            f"are {values.dtype} on {values.device}. With float32 weights, x may also be bfloat16."
        )
    if bias is not None:
        outputs = count_outputs(layout, transposed)
        if bias.shape != (outputs,):
            raise ValueError(f"bias has shape {tuple(bias.shape)}, but the layout has {outputs} outputs.")
        if bias.dtype != values.dtype:
            bias = bias.to(values.dtype)
    if is_forward_mode():  # in which torch takes the derivative of a custom operator to be zero
        return portable.dense_product(x, values, bias, layout, transposed, window)
    if _needs_operator(x, values):
        if torch.jit.is_tracing():
            _refuse_onnx()
        return _forward_operator(x, values, bias, list(layout), transposed, window)
    needs_grad = values.requires_grad or x.requires_grad or (bias is not None and bias.requires_grad)
    if needs_grad and torch.is_grad_enabled():
        return _Product.apply(x, values, bias, layout, transposed, window)
    return _forward(x, values, bias, layout, transposed, window)


def _needs_operator(*tensors: Tensor) -> bool:
    """Whether a compiler, tracer or transform must see an operator. Calling one costs more than a small product."""
    return torch.compiler.is_compiling() or not all(map(is_unobserved, tensors))


def _kernels(tensors: Sequence[Tensor]) -> tuple[ModuleType, SparseLayout]:
    """The kernels to use, and the layout, checked."""
    layout = tensors if isinstance(tensors, SparseLayout) else SparseLayout(*tensors)
    check_layout(layout)
    if uses_compiled():
        return _compiled(), layout
    return portable, layout


@functools.cache
def _compiled() -> ModuleType:
    return importlib.import_module(".compiled.layers", __package__)


def _fake_forward(x: Tensor, values: Tensor, bias: Tensor | None, *others: Any) -> Tensor:
    _refuse_onnx()
    return empty_output(x, *others)


def _refuse_onnx() -> None:
    """The exporter's own message would only name an unknown operator."""
    if torch.onnx.is_in_onnx_export():
        raise RuntimeError("ONNX has no operator for a sparse layer: call to_dense_layers(model), and export that.")


def _forward(
    x: Tensor,
    values: Tensor,
    bias: Tensor | None,
    layout: Sequence[Tensor],
    transposed: bool = False,
    window: Window = None,
) -> Tensor:
    kernels, layout = _kernels(layout)
    return kernels.forward(x, values, bias, layout, transposed, window)


def _fake_backward(grad: Tensor, x: Tensor, values: Tensor, *others: Any) -> list[Tensor]:
    return empty_gradients(grad, x, values, wanted=others[-1])


def _backward(
    grad: Tensor, x: Tensor, values: Tensor, layout: Sequence[Tensor], transposed: bool, window: Window, wanted: Wanted
) -> list[Tensor]:
    kernels, layout = _kernels(layout)
    if grad.numel() == 0:
        return [one.zero_() for one in empty_gradients(grad, x, values, wanted)]
    return kernels.backward(grad, x, values, layout, transposed, window, wanted)


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor | None) -> None:
    x, values, _, layout, ctx.transposed, ctx.window = inputs
    ctx.save_for_backward(x, values, *layout)
    ctx.sizes = _sizes(x, values, *layout)


def _sizes(*tensors: Tensor) -> list[tuple[torch.Size, torch.dtype]]:
    return [(tensor.shape, tensor.dtype) for tensor in tensors]


def _gradients(ctx: Any, grad: Tensor) -> list[Tensor | None]:
    """The gradients of ``x``, ``values`` and the bias."""
    if is_forward_mode():
        raise NotImplementedError("For a forward-mode derivative, run a sparse layer's forward pass in that mode too.")
    x, values, *layout = ctx.saved_tensors
    if ctx.sizes != _sizes(x, values, *layout):  # autograd does not notice an assignment to .data
        raise ValueError("The input, weights or layout of a sparse layer changed in shape or dtype before backward.")
    wanted = ctx.needs_input_grad[:3]
    # The operator refuses a second derivative, which the plain function would silently leave out.
    backward = _backward_operator if torch.is_grad_enabled() or _needs_operator(grad) else _backward
    grads = backward(grad, x, values, layout, ctx.transposed, ctx.window, wanted)
    return [one if needed else None for one, needed in zip(grads, wanted, strict=True)]


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    """One gradient for each of the operator's arguments."""
    gradients = (*_gradients(ctx, grad), [None] * len(SparseLayout._fields), None, None)
    return gradients[: len(ctx.needs_input_grad)]  # torch leaves out the arguments that have their default value


class _Product(torch.autograd.Function):
    """The product and its derivative for eager calls, which saves the cost of dispatching an operator."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        _save_for_backward(ctx, inputs, None)
        return _forward(*inputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
        return *_gradients(ctx, *grads), None, None, None


_forward_operator = torch.library.custom_op("regrow::sparse_linear", _forward, mutates_args=())
_forward_operator.register_fake(_fake_forward)
_forward_operator.register_autograd(_differentiate, setup_context=_save_for_backward)
_backward_operator = torch.library.custom_op("regrow::sparse_linear_backward", _backward, mutates_args=())
_backward_operator.register_fake(_fake_backward)
