"""The two forms of what a weight keeps: a bool mask, and the rising flat positions of its true entries, in int64."""

from collections.abc import Sequence

import torch
from torch import Tensor


def as_positions(kept: Tensor) -> Tensor:
    """Either form as positions."""
    return kept.reshape(-1).nonzero().squeeze(1) if kept.dtype == torch.bool else kept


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


def is_kept(positions: Tensor, kept: Tensor) -> Tensor:
    """For each of ``positions``, whether ``kept``, in either form, has it."""
    if kept.dtype == torch.bool:
        return kept.take(positions)
    if not len(kept):
        return torch.zeros_like(positions, dtype=torch.bool)
    return kept.index_select(0, torch.searchsorted(kept, positions).clamp_(max=len(kept) - 1)) == positions


def padded(positions: Tensor, spare: Tensor) -> Tensor:
    """``positions``, and the first others of ``spare`` until there are as many as ``spare`` has."""
    others = spare[~is_kept(spare, positions)]
    return torch.cat([positions, others[: max(len(spare) - len(positions), 0)]]).sort().values
