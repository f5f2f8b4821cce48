"""Find the layers that a mask update leaves without a weight."""

from collections.abc import Mapping

from torch import Tensor

from ...pure.masks.candidates import any_kept, stacked
from ..replicas import Replicas
from ..tensors import local
from .base import Change, SparseWeight


def emptied_by(changes: Mapping[SparseWeight, Change], replicas: Replicas) -> list[SparseWeight]:
    """The weights that keep something now, and nothing after ``changes``."""
    empty = _empty({weight: change.param_mask for weight, change in changes.items()}, replicas)
    empty_before = _empty({weight: weight.param_mask() for weight in empty}, replicas)
    return [weight for weight in empty if weight not in empty_before]


def _empty(masks: Mapping[SparseWeight, Tensor | None], replicas: Replicas) -> list[SparseWeight]:
    """The weights whose masks keep nothing on any rank. The host waits once for all of them."""
    flags = {weight: any_kept(local(mask).reshape(-1)) for weight, mask in masks.items() if mask is not None}
    by_rank = replicas.gather(stacked(list(flags.values())).tolist()) if flags else []
    return [weight for weight, *keeps in zip(flags, *by_rank, strict=True) if not any(keeps)]
