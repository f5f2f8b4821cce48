"""A layer that comes pruned is never made denser: its count of weights is a limit for the rest of the run."""

import torch
from torch import Tensor

from .masks.candidates import MaskedLayer, count_kept
from .masks.limits import INCIDENTAL_ZEROS, weights_in_a_step
from .scalars import as_int, is_readable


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


def why_refills(layer: MaskedLayer, mask: Tensor) -> str | None:
    """If ``mask`` keeps more weights than the layer came pruned to, as another pattern may, a message to say so."""
    size = layer.shape.numel()
    nonzero, kept = (count_kept(flags.reshape(-1)) for flags in (layer.dense_weight() != 0, layer.whole(mask)))
    refills = _is_pruned(nonzero, size) & (kept - nonzero > int(INCIDENTAL_ZEROS * size))
    if len(layer.shape) < 2 or not is_readable(refills) or not refills:
        return None
    return (
        f"{layer.name!r} is pruned to {1 - int(nonzero) / size:.1%} already, but a mask with this pattern prunes only "
        f"{1 - int(kept) / size:.1%}, so training would fill in zeros. Leave the pattern out, or set keep_zeros=False."
    )


def _is_pruned(nonzero: Tensor, size: int) -> Tensor:
    """Whether a layer with ``nonzero`` of ``size`` weights has been pruned. One that is all zero is new, not pruned."""
    return (nonzero > 0) & (size - nonzero > int(INCIDENTAL_ZEROS * size))
