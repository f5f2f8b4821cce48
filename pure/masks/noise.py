"""Random scores without a generator: an integer hash of seed, step, layer name and flat index.

Resumed runs depend on these numbers, so they are part of the checkpoint format and never change.
"""

import zlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..scalars import Step, as_int

PERIOD = 1 << 32
"""Indices that lie this far apart have the same hash."""
_WORD = PERIOD - 1
_MULTIPLIER = 0x45D9F3B
_INVERSE_MULTIPLIER = pow(_MULTIPLIER, -1, PERIOD)
_TILE = 1 << 15

_LIBRARY = torch.library.Library("regrow", "FRAGMENT")
_LIBRARY.define(
    "noise(Tensor seed_and_step, str name, SymInt start, SymInt size, Device device) -> Tensor",
    tags=[torch.Tag.cudagraph_unsafe],  # it reads the seed and the step on the host
)


def mix(word: Any, multiplier: int = _MULTIPLIER) -> Any:
    """Scramble 32-bit words, held in int64 so that nothing overflows. The inverse of the multiplier undoes it."""
    word = (((word >> 16) ^ word) * multiplier) & _WORD
    word = (((word >> 16) ^ word) * multiplier) & _WORD
    return (word >> 16) ^ word


class Hash(NamedTuple):
    """A permutation of the 32-bit words, for one seed, step and name. Its fields are integers, or tensors of them."""

    key: Any
    stride: Any

    @classmethod
    def for_layer(cls, seed: Any, step: Any, name: str) -> "Hash":
        key = mix(mix((seed & _WORD) ^ 0x9E3779B9) ^ ((seed >> 32) & _WORD))
        key = mix(mix(key ^ (step & _WORD)) ^ zlib.crc32(name.encode()))
        return cls(key, (mix(key ^ 0x5BD1E995) >> 2) | 1)  # so that one key's sequence is no shifted copy of another's

    def of(self, index: Tensor) -> Tensor:
        return mix((index * self.stride + self.key) & _WORD)

    def scores(self, index: Tensor) -> Tensor:
        return (self.of(index) >> 1).int()

    def inverse(self, hashed: Tensor) -> Tensor:
        """The index below ``PERIOD`` that has each hash."""
        factor = (pow(self.stride, -1, PERIOD) + PERIOD // 2) % PERIOD - PERIOD // 2  # small, so that nothing overflows
        return ((mix(hashed, _INVERSE_MULTIPLIER) - self.key) * factor) & _WORD


def _noise_fake(seed_and_step: Tensor, name: str, start: int, size: int, device: torch.device) -> Tensor:
    return seed_and_step.new_empty((*seed_and_step.shape[:-1], size), dtype=torch.int32, device=device)


def _noise(seed_and_step: Tensor, name: str, start: int, size: int, device: torch.device) -> Tensor:
    out = _noise_fake(seed_and_step, name, start, size, device)
    words = Hash.for_layer(seed_and_step[..., :1], seed_and_step[..., 1:], name)
    tile = max((_TILE if out.is_cpu else _TILE << 9) // max(words.key.numel(), 1), 1)
    # As a rankless tensor, one key on the CPU goes to any device's kernels without a copy.
    placed = Hash(*(word.reshape(()) if word.numel() == 1 else word.to(device) for word in words))
    for first in range(0, size, tile):
        index = torch.arange(start + first, start + min(first + tile, size), device=device)
        out[..., first : first + tile] = placed.scores(index)
    return out


def _noise_batched(info: Any, dims: tuple[int, ...], seed_and_step: Tensor, *others: Any) -> tuple[Tensor, int]:
    return torch.ops.regrow.noise(seed_and_step.movedim(dims[0], 0), *others), 0


_LIBRARY.impl("noise", _noise, "CompositeExplicitAutograd")
torch.library.register_fake("regrow::noise", _noise_fake, lib=_LIBRARY)
torch.library.register_vmap("regrow::noise", _noise_batched, lib=_LIBRARY)


def noise(like: Tensor, seed: Step, step: Step = 0, name: str = "", start: int = 0) -> Tensor:
    """Return int32 scores from 0 up in the shape of ``like``, for the flat indices from ``start`` on."""
    seed_and_step = torch.stack([as_int(seed), as_int(step).to(as_int(seed).device)])
    return torch.ops.regrow.noise(seed_and_step, name, start, like.numel(), like.device).reshape(like.shape)
