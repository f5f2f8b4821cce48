"""In-place work on tensors that may be sharded, in tiles that stay in the cache."""

import functools
import sys
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...pure.checks import SparsityWarning
from ...pure.kernels.choice import choose_kernels
from ...pure.masks.selection.sorting import INTEGER_OF_SIZE
from ...pure.torch_private import is_dispatch_mode_active, is_zero_tensor, without_negation

TILE = 1 << 19
"""Entries that one thread works on at a time: enough to hide the cost of a call, few enough to stay in the cache."""
SMALL = TILE // 8
"""Up to this many entries, the cost of a call counts for more than a pass over memory."""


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
    """All of ``tensor``. For a sharded one, every rank must ask, and gets it on the device that ranks talk through."""
    return _on_mesh(tensor.detach()).full_tensor() if is_sharded(tensor) else tensor.detach()


def is_offloaded(tensor: Any) -> bool:
    """Whether ``tensor`` is a shard that is kept off the device of its mesh, as on the CPU."""
    return is_sharded(tensor) and tensor.device.type != tensor.device_mesh.device_type


def _on_mesh(sharded: Any) -> Any:
    return sharded.to(sharded.device_mesh.device_type) if is_offloaded(sharded) else sharded


def placed_like(tensor: Any, like: Any, source_rank: int | None = None) -> Tensor:
    """Put ``tensor`` where ``like`` is: on its device, and if that is sharded, only this rank's shard.

    With a ``source_rank``, all shards are cut from that rank's tensor.
    """
    if not is_sharded(like):
        return whole(tensor).to(like.device)
    mesh, placements = like.device_mesh, like.placements
    if not is_sharded(tensor) or tensor.device_mesh != mesh:
        from torch.distributed.tensor import distribute_tensor

        tensor = whole(tensor).to(mesh.device_type).contiguous()
        tensor = distribute_tensor(tensor, mesh, placements, src_data_rank=source_rank if mesh.size() > 1 else None)
        tensor = tensor.clone()  # to let go of the whole tensor, of which the shard may be a view
    elif tensor.placements != placements:
        tensor = _on_mesh(tensor.detach()).redistribute(placements=placements)
    return tensor.to(like.device)


def local_mask_for(tensor: Any, mask: Any) -> Tensor:
    """The part of ``mask`` that covers this rank's part of ``tensor``, which need not be placed like its weight."""
    if is_sharded(tensor) and tensor.placements != mask.placements:
        from torch.distributed.tensor import Replicate

        placements = [Replicate() if placement.is_partial() else placement for placement in tensor.placements]
        mask = _on_mesh(mask).redistribute(placements=placements)
    return local(mask).to(tensor.device)


def tile_size() -> int:
    """How many entries the CPU works on at a time."""
    return TILE * torch.get_num_threads()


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
    dtype = INTEGER_OF_SIZE[tensor.element_size()]
    if is_zero_tensor(tensor):  # it has no memory, and needs no mask
        return torch.zeros(tensor.shape, dtype=dtype, device=tensor.device)
    return without_negation(tensor).view(dtype)


def mask_(tensors: Sequence[Tensor], mask: Tensor) -> None:
    """Zero each of ``tensors`` where ``mask`` is false, in place. The CPU reads the mask once for all of them."""
    if type(mask) is Tensor and mask.is_cpu and mask.numel() <= SMALL and all(map(_is_real_on_cpu, tensors)):
        # Several tensors share one conversion of the mask.
        factor = mask.to(INTEGER_OF_SIZE[tensors[0].element_size()]) if len(tensors) > 1 else mask
        for tensor in tensors:
            bits(tensor).mul_(factor)
        return
    local_mask = local(mask)
    on_cpu = []
    for tensor in tensors:
        own_mask = local_mask_for(tensor, mask)
        for part in _real_parts(local(tensor).detach()):
            if own_mask is local_mask and own_mask.is_cpu:
                on_cpu.append(bits(part))
            else:
                bits(part).mul_(own_mask)  # an accelerator converts the mask inside this one kernel
    if not on_cpu:
        return
    for factor, *parts in tiles([local_mask.view(torch.uint8), *on_cpu], tile_size()):
        for part in parts:
            factor = factor.to(part.dtype)
            part.mul_(factor)


def _real_parts(tensor: Tensor) -> Sequence[Tensor]:
    """Views of the real and the imaginary part, or a real tensor itself."""
    if not tensor.is_complex():
        return [tensor]
    if tensor.is_conj():
        tensor = tensor.conj()  # the same memory, without torch's lazy conjugation
    return torch.view_as_real(tensor).unbind(-1)


def check_kernels() -> bool:
    """Return whether the kernels are compiled. If they are not because Numba is broken, warn of that once."""
    compiled, warning = choose_kernels()
    if warning is not None:
        _warn_once(warning)
    return compiled


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, SparsityWarning, stacklevel=1)


def can_run_compiled() -> bool:
    """Whether compiled kernels may write to tensors now. A mode that watches torch's operations would not see it."""
    return not is_dispatch_mode_active() and check_kernels()


def mask_each_(groups: Sequence[Sequence[Tensor]], masks: Sequence[Tensor | None]) -> None:
    """:func:`mask_` for each group that has a mask. A compiled kernel takes all that it can, in one call."""
    pairs = [(group, mask) for group, mask in zip(groups, masks, strict=True) if mask is not None]
    left: Iterable[int] = range(len(pairs))
    if pairs and pairs[0][1].is_cpu and can_run_compiled():
        left = _masking().zero_pruned_(*zip(*pairs, strict=True))
    for index in left:
        mask_(*pairs[index])


def mask_one_(tensor: Tensor, mask: Tensor) -> None:
    """:func:`mask_each_` for one tensor."""
    if not (mask.is_cpu and can_run_compiled() and _masking().zero_pruned_in_(tensor, mask)):
        mask_([tensor], mask)


@functools.cache
def _masking() -> Any:
    """The module of the masking kernel. It needs Numba, and an import statement on each call would be slow."""
    from .compiled import masking

    return masking


def _is_real_on_cpu(tensor: Tensor) -> bool:
    return tensor.is_cpu and not tensor.is_complex()


def follow(param: Tensor, state: dict[str, Any]) -> None:
    """Move an optimizer's moments after their parameter, which ``model.to`` may have given a new dtype or device."""
    dtype, device = param.dtype, param.device
    for key, value in state.items():
        if isinstance(value, Tensor) and (value.dtype != dtype or value.device != device) and value.dim():
            state[key] = value.to(device, dtype if value.is_floating_point() else None)
