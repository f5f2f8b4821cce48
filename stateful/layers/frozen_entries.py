"""A frozen layer's entries in a ``state_dict``."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...pure.kernels.frozen.packing import Packed, why_damaged

VERSION = 1
HEADER = "frozen_header"  # int64: the version, whether images come out with their channels last, and the shape
_TENSORS = tuple(f"frozen_{field}" for field in Packed._fields[1:])
KEYS = (HEADER, *_TENSORS)


def to_entries(packed: Packed, channels_last: bool) -> dict[str, Tensor]:
    header = torch.tensor([VERSION, channels_last, *packed.shape], device="cpu")
    return dict(zip(KEYS, (header, *packed[1:]), strict=True))


def from_entries(state: Mapping[str, Any], prefix: str) -> tuple[Packed, bool]:
    """Undo :func:`to_entries`, in memory of its own. A ``ValueError`` says what is wrong with the entries."""
    name = f"The frozen layer {prefix.removesuffix('.')!r}" if prefix else "The frozen layer"
    header = state.get(prefix + HEADER)
    if not isinstance(header, Tensor) or header.dtype != torch.int64 or header.dim() != 1 or len(header) < 2:
        raise ValueError(f"{name} is damaged: it has no valid {HEADER!r}.")
    version, channels_last, *shape = header.tolist()
    if version != VERSION:
        raise ValueError(f"{name} has format version {version}, and this regrow reads {VERSION}. Upgrade regrow.")
    if missing := [key for key in _TENSORS if not isinstance(state.get(prefix + key), Tensor)]:
        raise ValueError(f"{name} is damaged: it lacks the tensor {missing[0]!r}.")
    packed = Packed(tuple(shape), *(state[prefix + key].detach().to("cpu", copy=True) for key in _TENSORS))
    if why := why_damaged(packed):
        raise ValueError(f"{name} is damaged: {why}.")
    return packed, bool(channels_last)
