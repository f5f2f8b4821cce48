"""The integer hash behind random scores. Resumed runs depend on it, so it is part of the checkpoint format."""

import zlib
from typing import Any, NamedTuple

from torch import Tensor

PERIOD = 1 << 32
"""Indices that lie this far apart have the same hash."""
_WORD = PERIOD - 1
_MULTIPLIER = 0x45D9F3B
_INVERSE_MULTIPLIER = pow(_MULTIPLIER, -1, PERIOD)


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

    def scores(self, index: Tensor) -> Tensor:
        """Each index's hash, without its last bit."""
        return mix((index * self.stride + self.key) & _WORD) >> 1

    def inverse(self, hashed: Tensor) -> Tensor:
        """The index below ``PERIOD`` that has each hash."""
        factor = (pow(self.stride, -1, PERIOD) + PERIOD // 2) % PERIOD - PERIOD // 2  # small, so that nothing overflows
        return ((mix(hashed, _INVERSE_MULTIPLIER) - self.key) * factor) & _WORD
