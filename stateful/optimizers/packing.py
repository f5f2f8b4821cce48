"""Moments that exist for the kept weights alone."""

from typing import NamedTuple

import torch
from torch import Tensor


class Kept(NamedTuple):
    """Which weights of a parameter are kept. With ``positions``, which are flat, its moments are packed."""

    mask: Tensor
    positions: Tensor | None


def kept_index(mask: Tensor) -> Tensor:
    """The flat positions that ``mask`` keeps, in int32 where they fit."""
    index = mask.reshape(-1).nonzero().squeeze(1)
    return index.int() if mask.numel() <= torch.iinfo(torch.int32).max else index


def pack(tensor: Tensor, kept: Kept | None) -> Tensor:
    """The kept entries of ``tensor``; all of it where nothing is packed."""
    if kept is None or kept.positions is None:
        return tensor
    return tensor.reshape(-1).index_select(0, kept.positions.to(tensor.device))


def unpack(values: Tensor, param: Tensor, kept: Kept | None) -> Tensor:
    """Undo :func:`pack`, with zeros where ``param`` is pruned."""
    if kept is None or kept.positions is None:
        return values
    return values.new_zeros(param.shape).put_(kept.positions.to(values.device, torch.int64), values)
