"""LoRA under a mask, and what a saved adapter holds of the weights that it was trained on.

A layer computes with ``W + mask * (B A)``, as in PERP (Zimmer et al. 2023) and SQFT (Muñoz et al. 2024). The mask is
where ``W`` is not zero, so a layer needs no tensor for it.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .bits import packed, unpacked

_SAMPLE_SIZE = 1024
_SAMPLE_TOLERANCE = 0.01  # rounding to bfloat16 changes a sample by a fifth of this
_UNDERFLOWS = 1e-4  # the share of the kept weights that a cast to float16 may turn into zeros


def masked_update(weight: Tensor, a: Tensor, b: Tensor, scaling: float) -> Tensor:
    """``scaling * B A`` where ``weight``, of the shape ``(outputs, inputs, *kernel)``, is not zero."""
    update = (b.flatten(1) * scaling) @ a.flatten(1)
    return torch.where(weight != 0, update.reshape(weight.shape), 0)


def with_update(weight: Tensor, update: Tensor) -> Tensor:
    """The sum in the weight's dtype, with exactly the weight's zeros: an entry that cancels stays a tiny number."""
    total = (weight + update).to(weight.dtype)
    return torch.where((total == 0) & (weight != 0), torch.finfo(weight.dtype).tiny, total)


class WeightRecord(NamedTuple):
    """Enough of a pruned weight to prune it again, and to tell it from another."""

    bits: Tensor  # one for each entry that is not zero
    sample: Tensor  # evenly spaced entries, in float32


def record_of(weight: Tensor) -> WeightRecord:
    return WeightRecord(packed(weight != 0), _sample_of(weight))


def recorded_mask(record: WeightRecord, weight: Tensor) -> Tensor:
    """The mask of ``record``, in the shape of ``weight`` and on its device."""
    return unpacked(record.bits.to(weight.device), weight.shape)


def why_not_recorded(record: WeightRecord, weight: Tensor) -> str | None:
    """Why pruning ``weight`` by the recorded mask does not give the recorded weight, in any dtype."""
    if record.bits.shape != ((weight.numel() + 7) // 8,):
        return "has another shape"
    mask = recorded_mask(record, weight)
    if (mask & (weight == 0)).count_nonzero() > _UNDERFLOWS * weight.numel():
        return "has its zeros in other places"
    saved = record.sample.to(weight.device, torch.float32)
    found = _sample_of(weight) * _sample_of(mask)
    if (found - saved).norm() > _SAMPLE_TOLERANCE * saved.norm():
        return "has other values"
    return None


def _sample_of(weight: Tensor) -> Tensor:
    count = min(_SAMPLE_SIZE, weight.numel())
    positions = torch.arange(count, device=weight.device) * (weight.numel() - 1) // max(count - 1, 1)
    return weight.flatten()[positions].float()
