"""The dense weight of a sparse layer, built only when something asks for more than its shape, dtype or device.

The first such operation swaps the object for the built tensor, which is read-only.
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
    is_transformed,
    on_data_assignment,
    outside_transforms,
    tensor_without_data,
    tree_map,
)
from .read_only import LikeTensor, ReadOnly

_ATTRIBUTES = ("shape", "ndim", "dtype", "itemsize", "nbytes", "device", "layout", "requires_grad")
_FLAGS = ("is_cpu", "is_cuda", "is_meta", "is_mps", "is_nested", "is_quantized", "is_sparse", "is_xpu")
_METHODS = ("size", "dim", "ndimension", "numel", "nelement", "__len__", "element_size", "get_device")
READS_NO_VALUES = frozenset(
    [
        *(getattr(Tensor, name).__get__ for name in (*_ATTRIBUTES, *_FLAGS)),
        *(getattr(Tensor, name) for name in (*_METHODS, "is_floating_point", "is_complex", "register_hook")),
        *(torch.numel, torch.is_floating_point, torch.is_complex),
    ]
)


def dense_weight(values: Tensor, row_starts: Tensor, columns: Tensor, shape: torch.Size) -> Tensor:
    """A read-only copy of the weight as it is now, which autograd follows."""
    is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing() or type(values) not in (nn.Parameter, Tensor)
    if is_traced or is_transformed(values):
        return scatter_flat(values, layout_positions(row_starts, columns, shape[1:].numel()), shape).clone()
    on_data_assignment(_give_data)
    with outside_transforms():
        positions = partial(layout_positions, row_starts.clone(), columns.clone(), shape[1:].numel())
        return _Defer.apply(values, positions, shape)


class _LazyWeight(Tensor, metaclass=LikeTensor):
    """It has no storage. ``build`` returns the data, the same tensor each time."""

    build: Callable[[], Tensor]

    def data_to_use(self) -> Tensor:
        with as_plain_tensors(), torch.inference_mode(False):
            return self.build()

    @torch.compiler.disable
    def built(self) -> Tensor:
        with as_plain_tensors(), outside_transforms(), torch.inference_mode(False), torch.enable_grad():
            built = _Build.apply(self)
            built.__class__, built.is_weight = ReadOnly, True
            with contextlib.suppress(RuntimeError):  # an autograd.Function or a weak reference holds on to this one
                torch.utils.swap_tensors(self, built)
                return self
        return built

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in READS_NO_VALUES:
            with as_plain_tensors():
                return func(*args, **kwargs or {})
        return _call_with(cls.built, func, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For the few functions, such as ``torch.as_tensor``, that do not ask ``__torch_function__``."""
        return _call_with(cls.data_to_use, func, args, kwargs)


def _call_with(replace: Callable[[_LazyWeight], Tensor], func: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = tree_map(lambda one: replace(one) if type(one) is _LazyWeight else one, (args, kwargs or {}))
    return func(*args, **kwargs)


def _give_data(source: Tensor) -> None:
    """``other.data = source`` takes the storage of ``source`` without asking either of the two methods above."""
    if type(source) is _LazyWeight:
        source.data = source.data_to_use()


class _Defer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, positions: Callable[[], Tensor], shape: torch.Size) -> Tensor:
        ctx.positions, copied = positions, values.clone()
        lazy = tensor_without_data(_LazyWeight, shape, values)
        lazy.build = cache(lambda: scatter_flat(copied, positions(), shape).detach())
        return lazy

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.take(ctx.positions()), None, None


class _Build(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, lazy: _LazyWeight) -> Tensor:
        return lazy.data_to_use().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad
