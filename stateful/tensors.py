"""In-place work on tensors that may be sharded, in tiles that stay in the cache."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

TILE = 1 << 19
"""Entries that one thread works on at a time: enough to hide the cost of a call, few enough to stay in the cache."""
SMALL = TILE // 8
"""Up to this many entries, the cost of a call counts for more than a pass over memory."""

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def is_sharded(tensor: Any) -> bool:
    """Whether ``tensor`` is a ``DTensor``. There can be none before its slow module is imported."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> Tensor:
    """This rank's part of ``tensor``, sharing its memory."""
    if not is_sharded(tensor):
        return tensor
    with torch.no_grad():
        return tensor.to_local()


def whole(tensor: Any) -> Tensor:
    """All of ``tensor``. For a sharded one, every rank must ask."""
    tensor = tensor.detach()
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def placed_like(tensor: Any, like: Any) -> Tensor:
    """Put ``tensor`` where ``like`` is: on its device, and if that is sharded, only this rank's shard."""
    if not is_sharded(like):
        return whole(tensor).to(like.device)
    if is_sharded(tensor) and (tensor.device_mesh, tensor.placements) == (like.device_mesh, like.placements):
        return tensor
    from torch.distributed.tensor import distribute_tensor

    # The clone lets go of the whole tensor, of which the shard may be a view.
    return distribute_tensor(
        whole(tensor).to(like.device), like.device_mesh, like.placements, src_data_rank=None
    ).clone()


def cut_from_rank0(tensor: Tensor, like: Any) -> Tensor:
    """Shard the first rank's ``tensor`` as ``like`` is."""
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor.to(like.device).contiguous(), like.device_mesh, like.placements).clone()


def tile_size(tensor: Tensor) -> int:
    """How many entries to work on at a time. An accelerator wants few, large launches."""
    return TILE * torch.get_num_threads() if tensor.is_cpu else TILE << 6


def tiles(tensors: Sequence[Tensor], size: int) -> list[tuple[Tensor, ...]]:
    """Cut tensors of one shape, in any layouts, into matching views of about ``size`` entries."""
    first = tensors[0]
    if first.numel() <= size:
        return [tuple(tensors)]
    if all(tensor.is_contiguous() for tensor in tensors):
        return list(zip(*(tensor.view(-1).split(size) for tensor in tensors), strict=True))
    dim = max(range(first.dim()), key=lambda dim: first.stride(dim) * (first.shape[dim] > 1))
    rows = max(size * first.shape[dim] // first.numel(), 1)
    return list(zip(*(tensor.split(rows, dim) for tensor in tensors), strict=True))


def bits(tensor: Tensor) -> Tensor:
    """View a real tensor as integers. Their product with 0 or 1 is an exact mask: fast as ``mul_``, yet clears NaN."""
    return tensor.view(_INTEGERS[tensor.element_size()])


def mask_(tensors: Sequence[Tensor], mask: Tensor) -> None:
    """Zero each of ``tensors`` where ``mask`` is false, in place, reading the mask once."""
    if type(mask) is Tensor and mask.numel() <= SMALL and not any(map(Tensor.is_complex, tensors)):
        factor = mask
        for tensor in map(bits, tensors):
            if factor.dtype != tensor.dtype:
                factor = factor.to(tensor.dtype)
            tensor.mul_(factor)
        return
    mask = local(mask)
    targets: list[Tensor] = []
    for tensor in tensors:
        tensor = local(tensor).detach()
        targets += map(bits, torch.view_as_real(tensor).unbind(-1)) if tensor.is_complex() else [bits(tensor)]
    for flags, *parts in tiles([mask.view(torch.uint8), *targets], tile_size(mask)):
        factor = flags
        for part in parts:
            factor = factor.to(part.dtype)
            part.mul_(factor)


def follow(param: Tensor, state: dict[str, Any]) -> None:
    """Move an optimizer's moments after their parameter, which ``model.to`` may have given a new dtype or device."""
    dtype, device = param.dtype, param.device
    for key, value in state.items():
        if isinstance(value, Tensor) and (value.dtype != dtype or value.device != device) and value.dim():
            state[key] = value.to(device, dtype if value.is_floating_point() else None)
