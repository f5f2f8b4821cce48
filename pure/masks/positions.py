"""The two forms of what a weight keeps: a bool mask, and the rising flat positions of its true entries, in int64."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..kernels.choice import uses_compiled

COMPILED_FROM = 1 << 15
_CHUNK = 1 << 20


def is_worth_compiling(tensor: Tensor) -> bool:
    """Whether to give ``tensor`` to a compiled loop, which takes a moment to load."""
    return tensor.numel() >= COMPILED_FROM and type(tensor) is Tensor and tensor.is_cpu and uses_compiled()


def as_positions(kept: Tensor) -> Tensor:
    """Either form as positions."""
    if kept.dtype != torch.bool:
        return kept
    if is_worth_compiling(kept):
        from ..kernels.compiled.selection import true_indices

        return true_indices(kept.reshape(-1))
    return kept.reshape(-1).nonzero().squeeze(1)


def as_dense_mask(kept: Tensor, shape: Sequence[int]) -> Tensor:
    """Either form as a mask."""
    if kept.dtype == torch.bool:
        return kept
    mask = torch.zeros(tuple(shape), dtype=torch.bool, device=kept.device)
    mask.view(-1).index_fill_(0, kept, True)
    return mask


def are_positions(value: object, size: int) -> bool:
    """Whether ``value`` holds positions in a weight of ``size`` entries."""
    if not isinstance(value, Tensor) or (value.dtype, value.layout, value.dim()) != (torch.int64, torch.strided, 1):
        return False
    return not len(value) or bool(value[0] >= 0 and value[-1] < size and (value[1:] > value[:-1]).all())


def ranks(rising: Tensor, queries: Tensor) -> Tensor:
    """For each of the rising ``queries``, how many of ``rising`` lie below it."""
    fits_int32 = len(rising) < 1 << 31
    if fits_int32 and len(queries) >= len(rising) // 16 and is_worth_compiling(queries):
        from ..kernels.compiled import selection

        return selection.ranks(rising, queries)
    return torch.searchsorted(rising, queries, out_int32=fits_int32)


def look_up(positions: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
    """For each of the rising ``positions``: an index into ``kept``, which is not empty, and whether it stands there."""
    found = ranks(kept, positions).clamp_(max=len(kept) - 1)
    parts = zip(found.split(_CHUNK), positions.split(_CHUNK), strict=True)
    there = [kept.index_select(0, at) == wanted for at, wanted in parts]
    return found, there[0] if len(there) == 1 else torch.cat(there)


def is_kept(positions: Tensor, kept: Tensor) -> Tensor:
    """For each of the rising ``positions``, whether ``kept``, in either form, has it."""
    if kept.dtype == torch.bool:
        return kept.take(positions)
    return look_up(positions, kept)[1] if len(kept) else torch.zeros_like(positions, dtype=torch.bool)


def where_true(tensor: Tensor, flags: Tensor) -> Tensor:
    """``tensor[flags]`` for vectors, but faster."""
    return tensor.index_select(0, as_positions(flags))


def merged(first: Tensor, second: Tensor) -> Tensor:
    """The positions of both, which have none in common."""
    both = first.new_empty(len(first) + len(second))
    for own, other in ((first, second), (second, first)):
        below = ranks(other, own)
        for start in range(0, len(own), _CHUNK):
            part = slice(start, min(start + _CHUNK, len(own)))
            both.scatter_(0, torch.arange(part.start, part.stop).add_(below[part]), own[part])
    return both


def padded(positions: Tensor, spare: Tensor) -> Tensor:
    """``positions``, and the first others of ``spare`` until there are as many as ``spare`` has."""
    others = spare[~is_kept(spare, positions)]
    return merged(positions, others[: max(len(spare) - len(positions), 0)])
