"""Skip a mask update that is not due: in eager mode, under ``torch.compile`` and under ``vmap``."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .scalars import is_readable

Masks = dict[str, Tensor]
Compute = Callable[[], tuple[Tensor, Masks]]


def unaliased(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Copies for a compiled ``compute``, since ``torch.cond`` refuses inputs that share memory."""
    return {name: tensor.clone() for name, tensor in tensors.items()} if torch.compiler.is_compiling() else tensors


def _compiled(due: Tensor, compute: Compute, masks: Masks, reads: Sequence[Tensor]) -> tuple[Tensor, Masks]:
    """Under ``vmap``, ``torch.cond`` carries one output, which both branches must batch alike.

    So the results go through it as one row of flags, joined with a false that is batched if any input is.
    """
    sizes = [1] + [mask.numel() for mask in masks.values()]
    device = next(iter(masks.values())).device
    false = torch.zeros((), dtype=torch.bool, device=device)
    for tensor in (*reads, *masks.values()):
        false = false | tensor.new_zeros((), dtype=torch.bool, device=device)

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
