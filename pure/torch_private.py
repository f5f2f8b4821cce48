"""The private APIs of torch that regrow calls, each for want of a public one. Check a new torch against this file.

Two classes also override private methods that torch calls: ``_load_from_state_dict`` in ``SparseLayer``, and
``_update_lr`` in ``HyperParameterScheduler``, which keeps that base class's ``_step_count`` and ``_last_lr`` too.
"""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack as outside_transforms
from torch._prims_common import suggest_memory_format
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

# The names that this file only passes on.
__all__ = ["TorchDispatchMode", "outside_transforms", "suggest_memory_format"]
__all__ += ["tree_flatten", "tree_leaves", "tree_map", "tree_unflatten"]

F = TypeVar("F", bound=Callable[..., Any])

grouped_mm = torch._grouped_mm
"""What ``functional.grouped_mm`` calls, and thus what a ``TorchFunctionMode`` sees of it."""

request_amx = torch.cpu._init_amx
"""Ask the operating system to let this process use AMX, and return whether it may."""

HANDLES_GRAD_SCALING = "_step_supports_amp_scaling"
"""An optimizer with this attribute true is stepped by ``GradScaler`` even after an overflow, and skips by itself."""


def is_transformed(tensor: Tensor) -> bool:
    """Whether a ``torch.func`` transform or forward-mode autograd is following ``tensor``."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor) or is_forward_mode()


def is_unobserved(tensor: Tensor) -> bool:
    """Whether no subclass, mode, tracer or transform follows what is done with ``tensor``. It calls no Python."""
    return type(tensor) in (Tensor, torch.nn.Parameter) and not (
        torch._C._len_torch_dispatch_stack()
        or torch._C._get_tracing_state()
        or torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        or torch.autograd.forward_ad._current_level >= 0
    )


def is_forward_mode() -> bool:
    """Whether this is inside ``torch.func.jvp``, ``jacfwd`` or a ``dual_level``."""
    return torch.autograd.forward_ad._current_level >= 0


def is_zero_tensor(tensor: Tensor) -> bool:
    """Whether ``tensor`` is all zero and has no memory, as the gradient of ``sgn`` is. It cannot be written to."""
    return tensor._is_zerotensor()


def without_negation(tensor: Tensor) -> Tensor:
    """A view of what is in the memory of ``tensor``, which torch may negate each time that it reads it."""
    return torch._neg_view(tensor) if tensor.is_neg() else tensor


def is_batched(tensor: Tensor) -> bool:
    """Whether some enclosing ``vmap`` gives each member its own value of ``tensor``."""
    functorch = torch._C._functorch
    while functorch.is_functorch_wrapped_tensor(tensor):
        if functorch.is_batchedtensor(tensor):
            return True
        tensor = functorch.get_unwrapped(tensor)
    return False


def is_dispatch_mode_active() -> bool:
    """Whether a mode such as ``make_fx``'s sees each operation."""
    return torch._C._len_torch_dispatch_stack() > 0


def version_of(tensor: Tensor) -> int:
    """A number that in-place writes raise, except those through ``.data``. Inference tensors have none, and give -1."""
    try:
        return tensor._version
    except RuntimeError:
        return -1


def buffers_by_name(module: torch.nn.Module) -> dict[str, Any]:
    """A module's own buffers. Reading one as an attribute first raises an error, which takes microseconds."""
    return module._buffers


def coo_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and values of a COO tensor as they are. Coalescing first could hide an index that is out of range."""
    return tensor._indices(), tensor._values()


def tensor_without_data(cls: type[Tensor], shape: torch.Size, dtype: torch.dtype) -> Any:
    """A tensor of a subclass that has no storage, and whose ``__torch_dispatch__`` answers for it and names its device.

    Underneath it is a meta tensor, so torch refuses ``other.data = tensor``, which would take the missing storage.
    """
    return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device("meta"), dispatch_device=True)


def checks_data_assignment(operator: Any) -> bool:
    """Whether ``operator`` is the one by which torch asks if ``tensor.data = other`` is allowed."""
    return operator is torch.ops.aten._has_compatible_shallow_copy_type.default


def constant_when_compiled(function: F) -> F:
    """``torch.compiler.assume_constant_result``, without its import of the compiler, which takes seconds."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def as_plain_tensors() -> Any:
    """A context in which the ``__torch_function__`` of subclasses is not called."""
    return torch._C.DisableTorchFunctionSubclass()


def without_function_modes() -> Any:
    """A context in which no ``TorchFunctionMode`` sees a call."""
    return torch._C.DisableTorchFunction()


def foreach(operation: str) -> Callable[..., Any]:
    """The form of an operation, such as ``"add_"``, that takes lists of tensors."""
    return getattr(torch, f"_foreach_{operation}")


def takes_hooks(optimizer: torch.optim.Optimizer, kind: str) -> bool:
    """Whether hooks of ``kind``, such as ``step_pre``, can be registered. Some optimizers skip torch's ``__init__``."""
    return hasattr(optimizer, f"_optimizer_{kind}_hooks")


def state_dict_hooks(optimizer: torch.optim.Optimizer, kind: str) -> Iterable[Callable[..., Any]]:
    """An optimizer's hooks: ``kind`` is ``state_dict_pre``, ``state_dict_post``, or either after ``load_``."""
    return list(getattr(optimizer, f"_optimizer_{kind}_hooks").values())
