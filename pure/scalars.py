"""Values that may be Python numbers or tensors with no dimensions."""

from typing import Any, TypeAlias

import torch
from torch import Tensor

from .torch_private import is_batched, is_dispatch_mode_active, is_transformed

Scalar: TypeAlias = float | Tensor
Step: TypeAlias = int | Tensor

_LIBRARY = torch.library.Library("regrow", "FRAGMENT")
_LIBRARY.define("in_any_member(Tensor flag) -> Tensor")
_LIBRARY.impl("in_any_member", lambda flag: flag.any(), "CompositeExplicitAutograd")
torch.library.register_fake("regrow::in_any_member", lambda flag: flag.new_empty(()), lib=_LIBRARY)
torch.library.register_vmap("regrow::in_any_member", lambda info, dims, flag: (in_any_member(flag), None), lib=_LIBRARY)


def in_any_member(flag: Tensor) -> Tensor:
    """Whether ``flag`` is true for any member of an enclosing ``vmap``. All members get the one, unbatched, answer."""
    return torch.ops.regrow.in_any_member(flag)


def where_float64_works(tensor: Tensor) -> Tensor:
    """``tensor`` itself, or a copy on the CPU if its device has no float64, as Apple's has not."""
    if tensor.is_cpu or torch.compiler.is_compiling():
        return tensor
    try:
        torch.ones(1, dtype=torch.float64, device=tensor.device)
    except (TypeError, RuntimeError):
        return tensor.cpu()
    return tensor


def as_float(value: Scalar) -> Tensor:
    """Return ``value`` as a float64 tensor. From a device that has no float64, it comes to the CPU."""
    if not isinstance(value, Tensor):
        return torch.full((), value, dtype=torch.float64)
    return value if value.dtype == torch.float64 else where_float64_works(value).double()


def as_int(value: Step) -> Tensor:
    return value.long() if isinstance(value, Tensor) else torch.full((), value, dtype=torch.int64)


def is_traced(tensor: Tensor) -> bool:
    """Whether a compiler, a ``torch.func`` transform or autograd is following ``tensor``."""
    return torch.compiler.is_compiling() or tensor.requires_grad or is_transformed(tensor) or is_dispatch_mode_active()


def is_readable(value: Scalar) -> bool:
    """Whether Python can branch on ``value``: it is a number, or a tensor that is neither batched nor being traced."""
    if not isinstance(value, Tensor):
        return True
    return not (torch.compiler.is_compiling() or is_batched(value) or is_dispatch_mode_active() or value.is_meta)


def number(value: Scalar) -> Any:
    """Return ``value`` as a Python number where that loses no trace and waits for no device, else in float64."""
    if not isinstance(value, Tensor):
        return value
    return as_float(value) if is_traced(value) or not value.is_cpu else value.item()


def either(condition: bool | Tensor, yes: Scalar, no: Scalar) -> Any:
    """``yes if condition else no``, without reading a condition that is a tensor."""
    if isinstance(condition, Tensor):
        return torch.where(condition, as_float(yes), as_float(no))
    return yes if condition else no


def is_zero(value: Scalar | None) -> bool:
    """Whether ``value`` is the Python number zero, so that a term it multiplies can be left out."""
    return not isinstance(value, Tensor) and value == 0
