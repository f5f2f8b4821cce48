"""Copies of a model that take next to no memory, since each weight is computed when an operator reads it."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ....pure.torch_private import TorchDispatchMode, tree_map
from .resizing import copy_to_run


class DeferredCopy(TorchDispatchMode):
    """A copy of ``model`` in which each key of ``changes`` is replaced by what its function makes of it.

    The copy is ``self.model``, and runs only within ``with self``. In place of a changed weight it holds a placeholder,
    which has the right shape and dtype, and one entry of memory.
    """

    def __init__(self, model: nn.Module, changes: Mapping[Tensor, Callable[[Tensor], Tensor]]) -> None:
        super().__init__()
        self._deferred: dict[int, tuple[Tensor, Callable[[], Tensor]]] = {}  # by the address of the placeholder
        tensors: dict[Tensor, Tensor] = {}
        for tensor, change in changes.items():
            if isinstance(tensor, nn.Parameter) and tensor.dim() > 1 and _has_address(tensor):
                like = change(torch.empty_like(tensor, device="meta"))
                placeholder = tensor.new_full((), torch.nan, dtype=like.dtype).expand(like.shape)
                self._deferred[placeholder.data_ptr()] = placeholder, partial(change, tensor.detach())
                tensors[tensor] = placeholder
            else:
                tensors[tensor] = change(tensor.detach())
        self.model = copy_to_run(model, tensors)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map(self._computed, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _computed(self, value: Any) -> Any:
        if _has_address(value) and value.data_ptr() in self._deferred:
            _, compute = self._deferred[value.data_ptr()]
            return compute()
        return value


def _has_address(value: Any) -> bool:
    is_plain = type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided and not value.is_nested
    return is_plain and value.is_floating_point() and value.numel() > 0
