"""Make inputs that show more of a model than its example does.

A dummy example hides faults. Attention over equal tokens, or over a single one, does not depend on its scale, and a
loop of one step never feeds its outputs back.
"""

from collections import UserDict
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ....pure.torch_private import tree_flatten, tree_map, tree_unflatten

_LENGTH = 3
_Axis = tuple[int, int]
"""The place of a tensor in the flattened example, and one of its dimensions."""


def cloned_example(example: Any) -> Any:
    """A copy of the tensors in ``example``, for a model that may write to its input."""
    plain = dict(example) if isinstance(example, UserDict) else example  # as a tokenizer returns it
    return tree_map(lambda one: one.clone() if isinstance(one, Tensor) else one, plain)


def varied_example(example: Any, outputs_of: Callable[[Any], dict[str, Tensor]]) -> Any:
    """``example`` with longer axes of one and with random values, as far as the model takes them without a NaN."""

    def is_taken(leaves: list[Any]) -> bool:
        try:
            return not any(one.isnan().any() for one in outputs_of(tree_unflatten(leaves, structure)).values())
        except Exception:
            return False

    leaves, structure = tree_flatten(cloned_example(example))
    places = [place for place, one in enumerate(leaves) if _is_plain(one)]
    generator = torch.Generator().manual_seed(0)
    short = [(place, dim) for place in places for dim, size in enumerate(leaves[place].shape) if size == 1]
    for axes in dict.fromkeys(_sets_of(short)):
        if any(leaves[place].shape[dim] == 1 for place, dim in axes) and is_taken(longer := _lengthened(leaves, axes)):
            leaves = longer
    for place in places:  # one at a time, since a mask or a probability does not take every value
        others = ([*leaves[:place], one, *leaves[place + 1 :]] for one in _other_values(leaves[place], generator))
        leaves = next(filter(is_taken, others), leaves)
    return tree_unflatten(leaves, structure)


def _is_plain(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested


def _sets_of(axes: list[_Axis]) -> Iterator[tuple[_Axis, ...]]:
    """Axes that may have to grow together: all, then the same dimension of every tensor, then each alone."""
    yield tuple(axes)
    for dim in sorted({dim for _, dim in axes}):
        yield tuple(axis for axis in axes if axis[1] == dim)
    yield from ((axis,) for axis in axes)


def _lengthened(leaves: list[Any], axes: Collection[_Axis]) -> list[Any]:
    longer = list(leaves)
    for place, dim in axes:
        if longer[place].shape[dim] == 1:
            longer[place] = torch.cat([longer[place]] * _LENGTH, dim)
    return longer


def _other_values(tensor: Tensor, generator: torch.Generator) -> Iterator[Tensor]:
    """Most integers stay, since they may be indices or sizes. ``OtherRows`` varies those that are tokens."""
    drawn: dict[str, Any] = {"generator": generator, "device": "cpu"}
    if tensor.is_floating_point() or tensor.is_complex():
        yield torch.randn(tensor.shape, **drawn).to(tensor)
        yield torch.rand(tensor.shape, **drawn).to(tensor)
    elif tensor.dtype == torch.uint8:
        yield torch.randint(256, tensor.shape, **drawn).to(tensor)


class OtherRows(TorchFunctionMode):
    """Tables give other rows at each position. Only at the lookup is it known which tokens exist."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is nn.functional.embedding:
            args = (_shifted(args[0], len(args[1])), *args[1:])
        elif func is nn.functional.one_hot and args:
            args = (_shifted(args[0], args[1] if len(args) > 1 else kwargs.get("num_classes", -1)), *args[1:])
        elif func is Tensor.__getitem__ and isinstance(args[0], nn.Parameter) and args[0].dim() > 1:
            args = (args[0], _shifted(args[1], len(args[0])))
        return func(*args, **kwargs)


def _shifted(tokens: Any, count: int) -> Any:
    if count < 1 or not _is_plain(tokens) or tokens.dtype not in (torch.int32, torch.int64):
        return tokens
    return (tokens + torch.arange(tokens.numel(), device=tokens.device).view(tokens.shape)) % count
