"""Tensors that refuse writes. A sparse layer's ``weight`` and ``mask`` are copies, so a write to them would be lost."""

from typing import Any

import torch
from torch import Tensor, nn

from ...pure.torch_private import as_plain_tensors, is_transformed, tree_leaves, tree_map, version_of

_SETS_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_SETS_REQUIRES_GRAD = (Tensor.requires_grad.__set__, Tensor.requires_grad_)  # type: ignore[attr-defined]
_REFUSAL = (
    "A sparse layer's weight and mask are read-only copies. Change or freeze the layer's parameter 'values', or call "
    "to_dense_layers(model) first. For a tensor of your own, take weight.clone()."
)


class ReadOnly(Tensor):
    """Its views are read-only too. Whatever else is computed from it is an ordinary tensor.

    Make it outside inference mode, in which torch counts no writes.

    Attributes:
        is_weight: whether this is what ``layer.weight`` returned, and not a view of that.
    """

    is_weight = False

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
