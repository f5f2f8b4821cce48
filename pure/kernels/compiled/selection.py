"""The loops of a mask update for which torch has no fast operation."""

from typing import Any

import numpy
import torch
from numba.cpython.unsafe.numbers import trailing_zeros
from torch import Tensor

from ...masks.random.hashing import Hash, mix
from .arrays import array_of
from .jit import kernel, part

_LOW_BITS = numpy.uint64(0x7F7F7F7F7F7F7F7F)
_TOP_BITS_TOGETHER = numpy.uint64(0x0002040810204081)  # as a factor, it moves each byte's top bit into the top byte

_mix = part(mix)


@kernel
def _ranks(rising: Any, queries: Any, out: Any) -> None:
    rank = query = 0
    while rank < len(rising) and query < len(queries):  # with no branch on the data
        out[query] = rank
        is_below = rising[rank] < queries[query]
        rank += is_below
        query += not is_below
    out[query:] = rank


def ranks(rising: Tensor, queries: Tensor) -> Tensor:
    """``torch.searchsorted`` for queries that rise too, in int32."""
    out = torch.empty(len(queries), dtype=torch.int32, device="cpu")
    _ranks(array_of(rising), array_of(queries), array_of(out))
    return out


@kernel
def _true_indices(flags: Any, words: Any, out: Any) -> None:
    count = 0
    for run in range(len(words) // 8):
        bits = numpy.uint64(0)  # one for each of 64 flags
        for lane in range(8):
            word = words[8 * run + lane]
            nonzero_bytes = (((word & _LOW_BITS) + _LOW_BITS) | word) & ~_LOW_BITS
            bits |= (nonzero_bytes * _TOP_BITS_TOGETHER >> numpy.uint64(56)) << numpy.uint64(8 * lane)
        while bits and count < len(out):
            out[count] = 64 * run + trailing_zeros(bits)
            bits &= bits - numpy.uint64(1)
            count += 1
    for index in range(8 * len(words), len(flags)):
        if flags[index] and count < len(out):
            out[count] = index
            count += 1


def true_indices(flags: Tensor) -> Tensor:
    """``nonzero`` for a bool vector."""
    raw = array_of(flags.view(torch.uint8))
    words = numpy.require(raw[: len(raw) // 64 * 64].view("<u8"), requirements="A")
    out = torch.empty(int(numpy.count_nonzero(raw.view(numpy.bool_))), dtype=torch.int64, device="cpu")
    _true_indices(raw, words, array_of(out))
    return out


@kernel
def _scores(key: int, stride: int, start: int, out: Any) -> None:
    for index in range(len(out)):
        out[index] = _mix(numpy.int64(numpy.uint32((start + index) * stride + key))) >> 1


def fill_with_scores(out: Tensor, words: Hash, start: int) -> None:
    """Write :meth:`Hash.scores` of the indices from ``start`` on to a contiguous int32 vector."""
    _scores(int(words.key), int(words.stride), start, array_of(out))
