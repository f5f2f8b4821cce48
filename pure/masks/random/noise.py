"""Random scores without a generator: an integer hash of seed, step, layer name and flat index.

Resumed runs depend on these numbers, so they are part of the checkpoint format and never change.
"""

from typing import Any

import torch
from torch import Tensor

from ...scalars import Step, as_int
from ..positions import is_worth_compiling
from .hashing import Hash

_TILE = 1 << 15

_LIBRARY = torch.library.Library("regrow", "FRAGMENT")
_LIBRARY.define(
    "noise(Tensor seed_and_step, str name, SymInt start, SymInt size, Device device) -> Tensor",
    tags=[torch.Tag.cudagraph_unsafe],  # it reads the seed and the step on the host
)


def _noise_fake(seed_and_step: Tensor, name: str, start: int, size: int, device: torch.device) -> Tensor:
    return seed_and_step.new_empty((*seed_and_step.shape[:-1], size), dtype=torch.int32, device=device)


def fill_scores(out: Tensor, words: Hash, start: int) -> Tensor:
    """Write the scores of the indices from ``start`` on along the last dimension of ``out``, and return it."""
    if out.dim() == 1 and is_worth_compiling(out):
        from ...kernels.compiled.selection import fill_with_scores

        fill_with_scores(out, words, start)
        return out
    rows, size = out.shape[:-1].numel(), out.shape[-1]
    at_once = _TILE if out.is_cpu else _TILE << 9
    tile = max(at_once // max(rows, 1), 1)
    for first in range(0, size, tile):
        index = torch.arange(start + first, start + min(first + tile, size), device=out.device)
        out[..., first : first + tile] = words.scores(index)
    return out


def _noise(seed_and_step: Tensor, name: str, start: int, size: int, device: torch.device) -> Tensor:
    words = Hash.for_layer(seed_and_step[..., :1], seed_and_step[..., 1:], name)
    # As a 0-dim tensor, one key on the CPU goes to any device's kernels without a copy.
    placed = Hash(*(word.reshape(()) if word.numel() == 1 else word.to(device) for word in words))
    return fill_scores(_noise_fake(seed_and_step, name, start, size, device), placed, start)


def _noise_batched(info: Any, dims: tuple[int, ...], seed_and_step: Tensor, *others: Any) -> tuple[Tensor, int]:
    return torch.ops.regrow.noise(seed_and_step.movedim(dims[0], 0), *others), 0


_LIBRARY.impl("noise", _noise, "CompositeExplicitAutograd")
torch.library.register_fake("regrow::noise", _noise_fake, lib=_LIBRARY)
torch.library.register_vmap("regrow::noise", _noise_batched, lib=_LIBRARY)


def noise(like: Tensor, seed: Step, step: Step = 0, name: str = "", start: int = 0) -> Tensor:
    """Return int32 scores from 0 up in the shape of ``like``, for the flat indices from ``start`` on."""
    seed_and_step = torch.stack([as_int(seed), as_int(step).to(as_int(seed).device)])
    return torch.ops.regrow.noise(seed_and_step, name, start, like.numel(), like.device).reshape(like.shape)
