"""The dense weight of a sparse layer, built only when something asks for more than its shape, dtype or device.

Some models, such as T5, ask for a weight's dtype in every forward pass. The first operation that needs the values
swaps the object for the built tensor, which is read-only.
"""

import contextlib
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from ...pure.kernels.layout import layout_positions
from ...pure.masks.compressed import scatter_flat
from ...pure.torch_private import (
    as_plain_tensors,
    checks_data_assignment,
    is_transformed,
    outside_transforms,
    tensor_without_data,
    tree_map,
)
from .read_only import ReadOnly

_ASKS_FOR_DEVICE = frozenset(
    getattr(Tensor, name).__get__ for name in ("device", "is_cpu", "is_cuda", "is_meta", "is_mps", "is_xpu")
)
_ATTRIBUTES = ("shape", "ndim", "dtype", "itemsize", "nbytes", "layout", "requires_grad")
_FLAGS = ("is_nested", "is_quantized", "is_sparse")
_METHODS = ("size", "dim", "ndimension", "numel", "nelement", "__len__", "element_size", "get_device")
READS_NO_VALUES = _ASKS_FOR_DEVICE | {
    *(getattr(Tensor, name).__get__ for name in (*_ATTRIBUTES, *_FLAGS)),
    *(getattr(Tensor, name) for name in (*_METHODS, "is_floating_point", "is_complex", "register_hook")),
    *(torch.numel, torch.is_floating_point, torch.is_complex),
}


def dense_weight(values: Tensor, row_starts: Tensor, columns: Tensor, shape: torch.Size) -> Tensor:
    """A read-only copy of the weight as it is now, which autograd follows."""
    width = shape[1:].numel()
    is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing() or type(values) not in (nn.Parameter, Tensor)
    if is_traced or is_transformed(values):
        return scatter_flat(values, layout_positions(row_starts, columns, width), shape).clone()
    with outside_transforms():
        positions = partial(layout_positions, row_starts.clone(), columns.clone(), width)
        return _Defer.apply(values, positions, shape)


class _LazyWeight(ReadOnly):
    """A read-only tensor that has no storage yet.

    Attributes:
        kept: a copy of the kept weights, on the device that the dense weight will have.
        build: returns the dense weight, the same tensor each time.
    """

    kept: Tensor
    build: Callable[[], Tensor]

    def data_to_use(self) -> Tensor:
        with as_plain_tensors(), torch.inference_mode(False):
            return self.build()

    @torch.compiler.disable
    def built(self) -> Tensor:
        with as_plain_tensors(), outside_transforms(), torch.inference_mode(False), torch.enable_grad():
            built = _Build.apply(self)
            built.__class__ = ReadOnly
            built.is_weight = True
            with contextlib.suppress(RuntimeError):  # an autograd.Function or a weak reference holds on to this one
                torch.utils.swap_tensors(self, built)
                return self
        return built

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _ASKS_FOR_DEVICE:
            return func(args[0].kept)
        if func in READS_NO_VALUES:
            with as_plain_tensors():
                return func(*args, **kwargs or {})
        return _call_with(cls.built, func, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For the few functions, such as ``torch.as_tensor``, that do not ask ``__torch_function__``."""
        if func is torch.ops.prim.device.default:
            return args[0].kept.device
        if checks_data_assignment(func):  # which comes here only in inference mode
            return False
        return _call_with(cls.data_to_use, func, args, kwargs)


def _call_with(replace: Callable[[_LazyWeight], Tensor], func: Any, args: Any, kwargs: Any) -> Any:
    """Call ``func`` with ``replace(weight)`` in place of each lazy weight among its arguments."""
    args, kwargs = tree_map(lambda one: replace(one) if type(one) is _LazyWeight else one, (args, kwargs or {}))
    return func(*args, **kwargs)


class _Defer(torch.autograd.Function):
    """From the kept weights to the lazy weight."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, positions: Callable[[], Tensor], shape: torch.Size) -> Tensor:
        ctx.positions = positions
        lazy = tensor_without_data(_LazyWeight, shape, values.dtype)
        lazy.kept = kept = values.clone()
        lazy.build = cache(lambda: scatter_flat(kept, positions(), shape).detach())
        return lazy

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.take(ctx.positions()), None, None


class _Build(torch.autograd.Function):
    """From the lazy weight to the dense one."""

    @staticmethod
    def forward(ctx: Any, lazy: _LazyWeight) -> Tensor:
        return lazy.data_to_use().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad
