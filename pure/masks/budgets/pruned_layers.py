"""A layer that comes pruned is never made denser: its count of weights is a limit for the rest of the run."""

import torch
from torch import Tensor

from ...scalars import as_int, is_readable
from ..candidates import MaskedLayer, count_kept
from .limits import INCIDENTAL_ZEROS, weights_in_a_step


def most_kept(layer: MaskedLayer) -> Tensor:
    """How many weights the layer may keep: all, or if it is pruned, as many as its pattern needs to cover the rest."""
    nonzero, size = layer.dense_weight() != 0, layer.shape.numel()
    if size == 0:
        return as_int(0)
    covering = count_kept(layer.pattern.unit_mask(nonzero)[0]).amax() * weights_in_a_step(layer.shape, layer.pattern)
    return torch.where(_is_pruned(count_kept(nonzero.reshape(-1)), size), covering, size).cpu()


def most_kept_after(layer: MaskedLayer, first_mask: Tensor) -> Tensor:
    """The layer's limit once it has its first mask. A mask that the user gave may keep more than the weights did."""
    if layer.most_kept is None:
        return as_int(layer.shape.numel())
    return torch.maximum(as_int(layer.most_kept), count_kept(layer.whole(first_mask).reshape(-1)).cpu())


def why_refills(name: str, weight: Tensor, mask: Tensor) -> str | None:
    """If ``weight`` is pruned and ``mask`` keeps more than is left of it, the message that says so."""
    size, nonzero, kept = weight.numel(), count_kept((weight != 0).reshape(-1)), count_kept(mask.reshape(-1))
    refills = _is_pruned(nonzero, size) & (kept - nonzero > int(INCIDENTAL_ZEROS * size))
    if weight.dim() < 2 or not is_readable(refills) or not refills:
        return None
    return (
        f"{name!r} is pruned to {1 - int(nonzero) / size:.1%}, but its first mask prunes only "
        f"{1 - int(kept) / size:.1%}, so training would fill in zeros. Load pruned weights before sparsify, and give "
        "them no pattern but their own. Or set keep_zeros=False."
    )


def _is_pruned(nonzero: Tensor, size: int) -> Tensor:
    """Whether a layer with ``nonzero`` of ``size`` weights has been pruned. One that is all zero is new, not pruned."""
    return (nonzero > 0) & (size - nonzero > int(INCIDENTAL_ZEROS * size))
