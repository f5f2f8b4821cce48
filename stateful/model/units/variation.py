"""Make inputs that show more of a model than its example does.

A dummy example hides faults. Attention over equal tokens, or over a single one, does not depend on its scale, and a
loop of one step never feeds its outputs back.
"""

from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..inputs import Inputs

_LENGTH = 3
_Axis = tuple[int, int]
"""The place of a tensor among the example's leaves, and one of its dimensions."""


def varied_example(example: Inputs, outputs_of: Callable[[Inputs], dict[str, Tensor]]) -> Inputs:
    """``example`` with longer axes of one and with random values, as far as the model takes them without a NaN."""

    def with_leaves(leaves: list[Any]) -> Inputs:
        remaining = iter(leaves)
        return example.map(lambda _: next(remaining))

    def is_taken(leaves: list[Any]) -> bool:
        try:
            return not any(one.isnan().any() for one in outputs_of(with_leaves(leaves)).values())
        except Exception:
            return False

    leaves = example.leaves()
    places = [place for place, one in enumerate(leaves) if _is_plain(one)]
    short = [(place, dim) for place in places for dim, size in enumerate(leaves[place].shape) if size == 1]
    for axes in dict.fromkeys(_sets_of(short)):
        still_short = [(place, dim) for place, dim in axes if leaves[place].shape[dim] == 1]
        longer = _lengthened(leaves, still_short)
        if still_short and is_taken(longer):
            leaves = longer
    generator = torch.Generator().manual_seed(0)
    for place in places:  # one at a time, since a mask or a probability does not take every value
        for values in _other_values(leaves[place], generator):
            changed = [*leaves[:place], values, *leaves[place + 1 :]]
            if is_taken(changed):
                leaves = changed
                break
    return with_leaves(leaves)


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
        longer[place] = torch.cat([longer[place]] * _LENGTH, dim)
    return longer


def _other_values(tensor: Tensor, generator: torch.Generator) -> Iterator[Tensor]:
    """Most integers stay, since they may be indices or sizes. ``OtherTokens`` varies those that are tokens."""
    drawn: dict[str, Any] = {"generator": generator, "device": "cpu"}
    if tensor.is_floating_point() or tensor.is_complex():
        yield torch.randn(tensor.shape, **drawn).to(tensor)
        yield torch.rand(tensor.shape, **drawn).to(tensor)
    elif tensor.dtype == torch.uint8:
        yield torch.randint(256, tensor.shape, **drawn).to(tensor)


class OtherTokens(TorchFunctionMode):
    """Looks up another token at each position. Only the lookup shows how many tokens the vocabulary has."""

    _has_routed = False  # after a router's choice, an index numbers an expert and not a token

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is nn.functional.embedding:
            args = (_shifted(args[0], len(args[1])), *args[1:])
        elif self._has_routed or func in (torch.topk, Tensor.topk):
            self._has_routed = True
        elif func is nn.functional.one_hot and args:
            args = (_shifted(args[0], args[1] if len(args) > 1 else kwargs.get("num_classes", -1)), *args[1:])
        elif func is Tensor.__getitem__ and isinstance(args[0], nn.Parameter) and args[0].dim() > 1:
            args = (args[0], _shifted(args[1], len(args[0])))
        return func(*args, **kwargs)


def _shifted(tokens: Any, count: int) -> Any:
    if count < 1 or not _is_plain(tokens) or tokens.dtype not in (torch.int32, torch.int64):
        return tokens
    return (tokens + torch.arange(tokens.numel(), device=tokens.device).view(tokens.shape)) % count
