"""A layer that comes pruned is never made denser: its count of weights is a limit for the rest of the run."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ...scalars import as_int, is_readable
from ..candidates import count_kept
from ..compressed import Layer, resizable
from .limits import INCIDENTAL_ZEROS, weights_in_a_step


def limits_before(layers: Sequence[Layer]) -> dict[str, Tensor]:
    """How many weights each masked layer may keep: all, or if it is pruned, as many as cover what is left of it."""
    limits = {}
    for layer in resizable(layers):
        if layer.shape.numel():
            nonzero = layer.dense_weight() != 0
            units = count_kept(layer.pattern.unit_mask(nonzero)[0]).amax()
            covering = units * weights_in_a_step(layer.shape, layer.pattern)
            is_pruned = _is_pruned(count_kept(nonzero.reshape(-1)), layer.shape.numel())
            limits[layer.name] = torch.where(is_pruned, covering, layer.shape.numel()).cpu()
    return limits


def limits_after(layers: Sequence[Layer], first_masks: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The masked layers' limits once they have their first masks, which keep more if the user gave them so."""
    limits = {}
    for layer in resizable(layers):
        limits[layer.name] = as_int(layer.shape.numel())
        if layer.most_kept is not None:
            kept = count_kept(layer.whole(first_masks[layer.name]).reshape(-1)).cpu()
            limits[layer.name] = torch.maximum(as_int(layer.most_kept), kept)
    return limits


def why_refills(name: str, weight: Tensor, mask: Tensor) -> str | None:
    """If ``weight`` is pruned and ``mask`` keeps more than is left of it, the message that says so."""
    size = weight.numel()
    nonzero, kept = count_kept((weight != 0).reshape(-1)), count_kept(mask.reshape(-1))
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
