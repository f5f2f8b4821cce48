"""What a whole step needs to work under ``torch.compile`` and ``vmap``, above all to skip an update that is not due."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from .scalars import is_readable

T = TypeVar("T")
Masks = dict[str, Tensor]
Compute = Callable[[], tuple[Tensor, Masks]]


def unaliased(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Copies for a compiled ``compute``, since ``torch.cond`` refuses inputs that share memory."""
    return {name: tensor.clone() for name, tensor in tensors.items()} if torch.compiler.is_compiling() else tensors


def _false(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """A rankless false, which ``vmap`` batches if it batches any of ``tensors``."""
    return torch.stack([tensor.new_zeros((), dtype=torch.bool, device=device) for tensor in tensors]).any()


def batched_alike(tree: T) -> T:
    """Copy nested tensors so that ``vmap`` batches all of them if it batches any."""
    false = _false(tree_leaves(tree), torch.device("cpu"))
    return tree_map(lambda tensor: torch.where(false.to(tensor.device), tensor, tensor), tree)


def _compiled(due: Tensor, compute: Compute, masks: Masks, reads: Sequence[Tensor]) -> tuple[Tensor, Masks]:
    """Under ``vmap``, ``torch.cond`` carries one output, which both branches must batch alike.

    So the results go through it as one row of flags, joined with a false that is batched if any input is.
    """
    sizes = [1] + [mask.numel() for mask in masks.values()]
    device = next(iter(masks.values())).device
    false = _false([*reads, *masks.values()], device)

    def update() -> Tensor:
        valid, new = compute()
        return false | torch.cat([flags.reshape(-1).to(device) for flags in [valid, *new.values()]])

    def skip() -> Tensor:
        return false | torch.zeros(sum(sizes), dtype=torch.bool, device=device)

    taken, *parts = torch.cond(due, update, skip).split(sizes)
    return taken.reshape(()), {name: part.reshape(masks[name].shape) for name, part in zip(masks, parts, strict=True)}


def masks_if(
    due: Tensor | bool, compute: Compute, masks: Masks, reads: Sequence[Tensor]
) -> tuple[Tensor | bool, Masks]:
    """Return whether the masks changed, and the masks. ``compute`` gives whether its masks count, and those.

    Where ``due`` is false nothing is computed, unless ``vmap`` gives each member its own ``due``. ``reads`` are the
    other tensors that ``compute`` uses.
    """
    if isinstance(due, Tensor) and torch.compiler.is_compiling():
        taken, new = _compiled(due, compute, masks, reads)
    elif (isinstance(due, Tensor) and not is_readable(due)) or due:
        valid, new = compute()
        taken = valid & due
    else:
        return False, masks
    return taken, {name: torch.where(taken, new[name], mask) for name, mask in masks.items()}
