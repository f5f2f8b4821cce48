"""Exact selection over scores that are never all in memory. Eager only: the work depends on the data."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from ..scalars import as_float
from .selection import keep_best
from .sorting import ordered_bits

_DIGIT = 16
_BINS = 1 << _DIGIT
_CHUNK = 1 << 18


def _histogram(score: Tensor, among: Tensor | None, shift: int, prefix: int | None) -> Tensor:
    """Count the digit at ``shift``, over the keys whose higher digits are ``prefix``."""
    counts = torch.zeros(_BINS, dtype=torch.int64)
    for start in range(0, len(score), _CHUNK):
        chunk = score[start : start + _CHUNK]
        keys = (
            ordered_bits(as_float(chunk if among is None else chunk[among[start : start + _CHUNK].to(chunk.device)]))
            >> shift
        )
        digits = keys + _BINS // 2 if prefix is None else keys[keys >> _DIGIT == prefix] & (_BINS - 1)
        counts += torch.bincount(digits, minlength=_BINS).cpu()
    return counts


def split_count(parts: int, read: Callable[[int], tuple[Tensor, Tensor | None]], count: int) -> list[int]:
    """Return how many of the best ``count`` scores of all parts lie in each part.

    ``read(i)`` gives the flat scores of part ``i`` and which of them compete. Each part is read up to four times,
    one part at a time. Keeping each part's share of its best is then the same as one selection over all.
    """
    taken = torch.zeros(parts, dtype=torch.int64)
    prefix = None
    for shift in range(64 - _DIGIT, -1, -_DIGIT):
        histograms = torch.stack([_histogram(*read(part), shift, prefix) for part in range(parts)])
        room = count - int(taken.sum())
        at_least = histograms.sum(0).flip(0).cumsum(0).flip(0)
        digit = max(int((at_least >= room).sum()) - 1, 0)
        taken += histograms[:, digit + 1 :].sum(1)
        tied = histograms[:, digit]
        prefix = digit - _BINS // 2 if prefix is None else (prefix << _DIGIT) + digit
        if not 0 < count - int(taken.sum()) < int(tied.sum()) or int(tied.count_nonzero()) == 1:
            break
    room_left = (count - taken.sum() - (tied.cumsum(0) - tied)).clamp(min=0)
    return (taken + torch.minimum(tied, room_left)).tolist()


def best_in_tiles(tiles: Iterable[tuple[Tensor, Tensor]], count: int) -> Tensor:
    """Return the rising flat positions of the best ``count`` scores, reading each tile once.

    A tile is its flat scores, without NaN, and which of them compete. Memory grows with ``count`` and one tile.
    """
    scores: list[Tensor] = []
    positions: list[Tensor] = []
    start, threshold = 0, None

    def keep_only_the_best() -> None:
        joined = torch.cat(scores)
        best = keep_best(joined, count).nonzero().squeeze(1)
        scores[:], positions[:] = [joined[best]], [torch.cat(positions)[best]]

    for score, among in tiles:
        # A later score that only ties with the threshold is out, since the lower index wins.
        found = (among if threshold is None else among & (score > threshold)).nonzero().squeeze(1)
        scores.append(score[found])
        positions.append(found + start)
        start += len(score)
        if sum(map(len, scores)) > 2 * count:
            keep_only_the_best()
            threshold = scores[0].min() if count else None
    keep_only_the_best()
    return positions[0]
