"""The loops of a sparse layer's mask update for which torch has no fast operation."""

from typing import Any

import numpy
import torch
from numba.cpython.unsafe.numbers import trailing_zeros
from torch import Tensor

from ...masks.noise import mix
from .jit import kernel, part

_RUN = 64  # so many comparisons are made as vectors, and their results fill one word
_CHUNK = 1 << 16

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
    out = torch.empty(len(queries), dtype=torch.int32)
    _ranks(rising.contiguous().numpy(), queries.contiguous().numpy(), out.numpy())
    return out


@part
def _append_ones(word: Any, first: int, out: Any, count: int) -> int:
    while word:
        out[count] = first + trailing_zeros(word)
        word &= word - numpy.uint64(1)
        count += 1
    return count


@kernel
def _above(scores: Any, threshold: Any, among: Any, out: Any) -> int:
    count = 0
    for first in range(0, len(scores), _RUN):
        run, flags, word = scores[first : first + _RUN], among[first : first + _RUN], numpy.uint64(0)
        for lane in range(len(run)):
            word |= numpy.uint64((run[lane] > threshold) & (flags[lane] != 0)) << numpy.uint64(lane)
        count = _append_ones(word, first, out, count)
    return count


def above(scores: Tensor, threshold: Tensor, among: Tensor) -> Tensor:
    """The indices at which ``among & (scores > threshold)``, for two vectors of one length."""
    assert scores.shape == among.shape
    out, flags = torch.empty(len(scores), dtype=torch.int64), among.contiguous().view(torch.uint8)
    return out[: _above(scores.contiguous().numpy(), threshold.numpy()[()], flags.numpy(), out.numpy())]


@kernel
def _hashed_between(start: int, stop: int, key: int, stride: int, low: int, high: int, out: Any) -> int:
    count = 0
    for first in range(start, stop, _RUN):
        word = numpy.uint64(0)
        for lane in range(min(_RUN, stop - first)):
            hashed = numpy.uint32(_mix(numpy.int64(numpy.uint32((first + lane) * stride + key))))
            word |= numpy.uint64(numpy.uint32(hashed - low) <= numpy.uint32(high - low - 1)) << numpy.uint64(lane)
        count = _append_ones(word, first, out, count)
    return count


def hashed_between(size: int, key: int, stride: int, low: int, high: int) -> list[Tensor]:
    """In parts: the indices below ``size`` whose hash lies in ``[low, high)``, which is not empty."""
    out = torch.empty(_CHUNK, dtype=torch.int64)
    spans = ((start, min(start + _CHUNK, size)) for start in range(0, size, _CHUNK))
    return [out[: _hashed_between(*span, key, stride, low, high, out.numpy())].clone() for span in spans]
