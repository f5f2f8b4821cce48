"""A sparse layer's dense ``weight`` and ``mask``. They are copies, so they refuse writes, which would be lost.

Some models, such as T5, ask for a weight's dtype in every forward pass. So the weight is lazy: it is built by the first
operation that needs more than its shape, dtype or device.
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
    tree_leaves,
    tree_map,
    version_of,
)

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
_SETS_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_SETS_REQUIRES_GRAD = (Tensor.requires_grad.__set__, Tensor.requires_grad_)  # type: ignore[attr-defined]
_REFUSAL = (
    "A sparse or frozen layer's weight and mask are read-only copies. Change a sparse layer's parameter 'values', or "
    "call to_dense_layers(model) first. For a tensor of your own, take weight.clone()."
)


class ReadOnly(Tensor):
    """Its views are read-only too. Whatever else is computed from it is an ordinary tensor.

    Make it outside inference mode, in which torch counts no writes.
    """

    is_weight = False  # whether this is what layer.weight returned, and not a view of that

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with as_plain_tensors():
            guarded = _guarded_among(tree_leaves((args, kwargs)))
            if args and type(args[0]) is ReadOnly:
                if func == _SETS_DATA or (func in _SETS_REQUIRES_GRAD and args[0].is_weight):
                    raise RuntimeError(_REFUSAL)
                if func is Tensor.__deepcopy__:
                    return args[0].detach().clone().requires_grad_(args[0].requires_grad)
                if func in (Tensor.__repr__, Tensor.__reduce_ex__):  # so that a file opens without regrow
                    args = args[0].as_subclass(Tensor), *args[1:]
            versions = [version_of(tensor) for tensor in guarded]
            result = func(*args, **kwargs or {})
            if versions != [version_of(tensor) for tensor in guarded]:  # it is not too late: only a copy has changed
                raise RuntimeError(_REFUSAL)
            if func in (Tensor.numpy, Tensor.__array__) and guarded:
                result.flags.writeable = result.flags.owndata
            return _with_read_only_views(result, guarded)


def _guarded_among(arguments: list[Any]) -> list[Tensor]:
    """``nn.Parameter(layer.weight)`` keeps the class of its argument, but is the user's own, and may be trained."""
    for one in arguments:
        if type(one) is ReadOnly and isinstance(one, nn.Parameter):
            one.__class__ = nn.Parameter  # type: ignore[assignment]
    return [one for one in arguments if type(one) is ReadOnly]


def _with_read_only_views(result: Any, guarded: list[Tensor]) -> Any:
    """Make each tensor in ``result`` read-only that shares its memory with one of ``guarded``."""
    storages = {tensor.untyped_storage().data_ptr() for tensor in guarded}

    def is_view(value: Any) -> bool:
        if type(value) is not Tensor or value.layout != torch.strided or is_transformed(value):
            return False
        return value.numel() > 0 and value.untyped_storage().data_ptr() in storages

    if not any(map(is_view, tree_leaves(result))):
        return result
    return tree_map(lambda value: value.as_subclass(ReadOnly) if is_view(value) else value, result)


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
    """A read-only tensor that has no storage yet. It is swapped for the built one."""

    like: Tensor  # on the device that the dense weight will have
    build: Callable[[], Tensor]  # returns the dense weight, the same tensor each time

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
            return func(args[0].like)
        if func in READS_NO_VALUES:
            with as_plain_tensors():
                return func(*args, **kwargs or {})
        return _call_with(cls.built, func, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For the few functions, such as ``torch.as_tensor``, that do not ask ``__torch_function__``."""
        if func is torch.ops.prim.device.default:
            return args[0].like.device
        if checks_data_assignment(func):  # which comes here only in inference mode
            return False
        return _call_with(cls.data_to_use, func, args, kwargs)


def lazy_weight(shape: torch.Size, like: Tensor, build: Callable[[], Tensor]) -> Tensor:
    """A read-only tensor with the dtype and device of ``like``. ``build`` is called when its values are first used."""
    lazy = tensor_without_data(_LazyWeight, shape, like.dtype)
    lazy.like, lazy.build = like, cache(build)
    return lazy


def _call_with(replace: Callable[[_LazyWeight], Tensor], func: Any, args: Any, kwargs: Any) -> Any:
    """Call ``func`` with ``replace(weight)`` in place of each lazy weight among its arguments."""
    args, kwargs = tree_map(lambda one: replace(one) if type(one) is _LazyWeight else one, (args, kwargs or {}))
    return func(*args, **kwargs)


class _Defer(torch.autograd.Function):
    """From the kept weights to the lazy weight."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, positions: Callable[[], Tensor], shape: torch.Size) -> Tensor:
        ctx.positions = positions
        kept = values.clone()
        return lazy_weight(shape, kept, lambda: scatter_flat(kept, positions(), shape).detach())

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
