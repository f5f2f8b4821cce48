"""Moments that exist for the kept weights alone."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ...pure.masks.kernel import count_true
from ...pure.masks.packed import carry_over
from ..tensors import SMALL

_GATHER_BELOW_DENSITY = 0.21  # the density below which gathering and scattering is faster


class Kept(NamedTuple):
    """Which weights of a parameter are kept.

    With their flat ``positions`` a step visits them alone; if ``packed``, the moments hold them alone too.
    """

    mask: Tensor
    positions: Tensor | None
    packed: bool


def make_kept(mask: Tensor, packed: bool) -> Kept:
    """List the positions for packed state, and wherever visiting them beats a pass over every weight."""
    large = type(mask) is Tensor and mask.is_cpu and mask.numel() > SMALL and mask.is_contiguous()
    if not packed and not (large and count_true(mask) <= _GATHER_BELOW_DENSITY * mask.numel()):
        return Kept(mask, None, packed)
    positions = mask.reshape(-1).nonzero().squeeze(1)
    return Kept(mask, positions.int() if mask.numel() <= torch.iinfo(torch.int32).max else positions, packed)


def packed_at(kept: Kept | None) -> Tensor | None:
    """The positions that the moments hold, or ``None`` where they are whole."""
    return kept.positions if kept is not None and kept.packed else None


def pack(tensor: Tensor, kept: Kept | None) -> Tensor:
    """The kept entries of ``tensor``; all of it where nothing is packed."""
    if (positions := packed_at(kept)) is None:
        return tensor
    return tensor.reshape(-1).index_select(0, positions.to(tensor.device))


def unpack(values: Tensor, param: Tensor, kept: Kept | None) -> Tensor:
    """Undo :func:`pack`, with zeros where ``param`` is pruned."""
    if (positions := packed_at(kept)) is None:
        return values
    return values.new_zeros(param.shape).put_(positions.to(values.device, torch.int64), values)


def repack(param: Tensor, old: Kept | None, new: Kept | None) -> Callable[[Tensor], Tensor]:
    """Return what takes a moment from one form to the other. From packed to packed, it is never whole."""
    before, after = packed_at(old), packed_at(new)
    if before is None or after is None:
        return lambda values: pack(unpack(values, param, old), new)
    move = carry_over(before.to(after.device), after)
    return lambda values: move(values.to(after.device)).to(values.device)
