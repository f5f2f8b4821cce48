"""What a whole step needs to work under ``torch.compile`` and ``vmap``, above all to skip an update that is not due."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from .masks.selection.best import batch_first
from .scalars import is_readable
from .torch_private import tree_leaves, tree_map

T = TypeVar("T")
Masks = dict[str, Tensor]
Compute = Callable[[], tuple[Tensor, Masks]]


def unaliased(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Copies for a compiled ``compute``, since ``torch.cond`` refuses inputs that share memory."""
    return {name: tensor.clone() for name, tensor in tensors.items()} if torch.compiler.is_compiling() else tensors


def _batched_false(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """A 0-dim False that has the vmap dimensions of all ``tensors``."""
    return torch.stack([tensor.new_zeros((), dtype=torch.bool, device=device) for tensor in tensors]).any()


def batched_alike(tree: T) -> T:
    """Copy nested tensors so that all of them have the same vmap dimensions."""
    false = _batched_false(tree_leaves(tree), torch.device("cpu"))
    return tree_map(lambda tensor: torch.where(false.to(tensor.device), tensor, tensor), tree)


def _flip(mask: Tensor, flips: Tensor) -> Tensor:
    return (mask.view(torch.uint8) ^ flips).contiguous().view(torch.bool)


def _flip_batched(info: Any, dims: tuple[int | None, ...], *tensors: Tensor) -> tuple[Tensor, int]:
    return torch.ops.regrow.flip(*batch_first(info.batch_size, dims, tensors)), 0


# Compiled CPU code writes bools one at a time, which costs more than the rest of a step. So an operator writes masks.
_LIBRARY = torch.library.Library("regrow", "FRAGMENT")
_LIBRARY.define("flip(Tensor mask, Tensor flips) -> Tensor")
_LIBRARY.impl("flip", _flip, "CompositeExplicitAutograd")
torch.library.register_fake("regrow::flip", lambda mask, flips: mask.new_empty(mask.shape), lib=_LIBRARY)
torch.library.register_vmap("regrow::flip", _flip_batched, lib=_LIBRARY)


def _compiled(due: Tensor, compute: Compute, masks: Masks, reads: Sequence[Tensor]) -> tuple[Tensor, Masks]:
    """Under ``vmap``, ``torch.cond`` takes one output only, so the changed bits of all masks are one row of bytes.

    That row is ORed with a batched False, so that both branches have the same vmap dimensions.
    """
    sizes = [1] + [mask.numel() for mask in masks.values()]
    device = next(iter(masks.values())).device
    false, old = _batched_false([*reads, *masks.values()], device).byte(), unaliased(masks)

    def update() -> Tensor:
        valid, new = compute()
        flips = [valid, *((new[name] ^ mask) & valid.to(mask.device) for name, mask in old.items())]
        return false | torch.cat([flags.reshape(-1).to(device, torch.uint8) for flags in flips])

    def skip() -> Tensor:
        return false | torch.zeros(sum(sizes), dtype=torch.uint8, device=device)

    taken, *parts = torch.cond(due, update, skip).split(sizes)
    return taken.reshape(()).bool(), {
        name: torch.ops.regrow.flip(mask, part.reshape(mask.shape).to(mask.device))
        for (name, mask), part in zip(masks.items(), parts, strict=True)
    }


def masks_if(
    due: Tensor | bool, compute: Compute, masks: Masks, reads: Sequence[Tensor]
) -> tuple[Tensor | bool, Masks]:
    """Return whether the masks were updated, and the masks. ``compute`` gives whether its update is valid, and masks.

    Where ``due`` is false nothing is computed, unless ``vmap`` gives each member its own ``due``. ``reads`` are the
    other tensors that ``compute`` uses.
    """
    if isinstance(due, Tensor) and torch.compiler.is_compiling():
        return _compiled(due, compute, masks, reads)
    if is_readable(due) and not due:
        return False, masks
    valid, new = compute()
    taken = valid & due
    return taken, {name: torch.where(taken.to(mask.device), new[name], mask) for name, mask in masks.items()}
