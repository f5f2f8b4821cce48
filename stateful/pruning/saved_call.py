"""The result of a call of a block, kept so that the call need not be made again."""

import copy
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ...pure.torch_private import tree_flatten, tree_leaves, tree_unflatten
from .model_state import refill


@dataclass
class _Argument:
    """Stands for an object that a block was given and has returned, such as a cache."""

    key: int | str


class SavedCall:
    """What a block returned, and what it left in the lists and dicts that it was given. Make it before the call.

    The model gets copies of the tensors, since it may write to them. A tensor that it has no more use for is dropped,
    and the model then gets zeros of that shape that take no memory.
    """

    def __init__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        containers = {key: value for key, value in _by_key(args, kwargs).items() if type(value) in (list, dict)}
        self._contents_before = {key: tree_leaves(value) for key, value in containers.items()}
        self._copies: dict[int, weakref.ref[Tensor]] = {}  # by the index of a leaf, what the model was last given
        self._is_one_dropped_tensor = False

    def record(self, output: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        arguments = _by_key(args, kwargs)
        changed = {}
        for key, before in self._contents_before.items():
            if list(map(id, tree_leaves(arguments[key]))) != list(map(id, before)):
                changed[key] = copy.copy(arguments[key])
        self._contents_before.clear()
        leaves, self._structure = tree_flatten((output, changed))
        objects = {id(value): _Argument(key) for key, value in arguments.items() if hasattr(value, "__dict__")}
        self._leaves: list[Any] = [objects.get(id(leaf), leaf) for leaf in leaves]
        for index, leaf in enumerate(leaves):
            if isinstance(leaf, Tensor):
                self._leaves[index] = leaf.clone()
                self._copies[index] = weakref.ref(leaf)

    def copies(self) -> list[Tensor]:
        """The tensors that the model was last given, unless they are dropped or gone."""
        tensors = [reference() for reference in self._copies.values()]
        return [tensor for tensor in tensors if tensor is not None]

    def repeat(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Do what the call did, for these arguments. Return its output."""
        if self._is_one_dropped_tensor:  # as for most blocks of a deep stack, which this keeps quick
            return self._leaves[0]
        arguments = _by_key(args, kwargs)
        leaves = [arguments[leaf.key] if isinstance(leaf, _Argument) else leaf for leaf in self._leaves]
        for index in self._copies:
            leaves[index] = leaves[index].clone()
            self._copies[index] = weakref.ref(leaves[index])
        output, changed = tree_unflatten(leaves, self._structure)
        for key, contents in changed.items():
            refill(arguments[key], contents)
        self._is_one_dropped_tensor = not self._copies and not changed and isinstance(output, Tensor)
        return output

    def drop_unused(self) -> None:
        """Drop each tensor whose last copy is gone. Whoever computes with a copy must keep it alive until then."""
        for index, reference in list(self._copies.items()):
            tensor = self._leaves[index]
            if reference() is None and not (tensor.is_nested or tensor.is_sparse):
                self._leaves[index] = tensor.new_zeros(()).expand(tensor.shape)
                del self._copies[index]


def _by_key(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[Any, Any]:
    """The arguments of a call that are no tensors, by position or name."""
    return {key: value for key, value in [*enumerate(args), *kwargs.items()] if not isinstance(value, Tensor)}
