"""Exact selection over scores that are never all in memory. Eager only: the work depends on the data."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from ...scalars import as_float
from ..positions import as_positions
from .best import keep_best
from .kernel import compared, count_true, likely_range, true_indices
from .sorting import ordered_bits

ReadPart: TypeAlias = Callable[[int], tuple[Tensor, Tensor | None]]
"""Gives the flat scores of a part, and which of them compete."""

_DIGIT = 16
_BINS = 1 << _DIGIT
_CHUNK = 1 << 18


def _histogram(score: Tensor, among: Tensor | None, shift: int, prefix: int | None) -> Tensor:
    """Count the digit at ``shift``, over the keys whose higher digits are ``prefix``."""
    counts = torch.zeros(_BINS, dtype=torch.int64)
    for start in range(0, len(score), _CHUNK):
        chunk = score[start : start + _CHUNK]
        if among is not None:
            chunk = chunk[among[start : start + _CHUNK].to(chunk.device)]
        keys = ordered_bits(as_float(chunk)) >> shift
        digits = keys + _BINS // 2 if prefix is None else keys[keys >> _DIGIT == prefix] & (_BINS - 1)
        counts += torch.bincount(digits, minlength=_BINS).cpu()
    return counts


def split_count(parts: int, read: ReadPart, count: int) -> list[int]:
    """Return how many of the best ``count`` scores of all parts lie in each part.

    Each part is read up to four times, one part at a time. Keeping each part's share of its best is then the same as
    one selection over all.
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


def fill_with_best(outs: Sequence[Tensor], read: ReadPart, count: int, eligible: int, sample: Tensor) -> None:
    """Write to ``outs`` each part's flags for the best ``count`` scores of all parts, of which ``eligible`` compete.

    ``sample`` has a few of those scores. If it is typical, each part is read once or twice. If not, that costs time.
    """
    low, high = likely_range(sample, share=min(max(count / max(eligible, 1), 0), 1))
    if not _fill_by_bracket(outs, read, count, low, high):
        for part, share in enumerate(split_count(len(outs), read, max(count, 0))):
            score, among = read(part)
            outs[part].copy_(keep_best(score, share, among))


def _fill_by_bracket(outs: Sequence[Tensor], read: ReadPart, count: int, low: float, high: float) -> bool:
    """Take scores above ``high``, then the best in between, then ties at ``low``. Say if that made ``count``."""
    scores, indices = [], []
    room = count
    space = sum(map(len, outs)) // 16  # for the scores in between
    for part, out in enumerate(outs):
        score, among = read(part)
        out.copy_(compared(torch.gt, score, high, among))
        indices.append(true_indices(compared(torch.gt, score, low, among).logical_xor_(out)))
        scores.append(score.index_select(0, indices[-1]))
        room -= count_true(out)
        space -= len(indices[-1])
        if room < 0 or space < 0:
            return False
    chosen = keep_best(torch.cat(scores), room)
    for out, between, flags in zip(outs, indices, chosen.split(list(map(len, indices))), strict=True):
        out.scatter_(0, between, flags)
    room -= count_true(chosen)
    for part, out in enumerate(outs):
        if not room:
            break
        score, among = read(part)
        tied = compared(torch.eq, score, low, among)
        if (found := count_true(tied)) > room:
            tied &= tied.cumsum(0, dtype=torch.int32) <= room
        out |= tied
        room -= min(found, room)
    return not room


def best_in_tiles(tiles: Iterable[tuple[Tensor, Tensor]], count: int) -> Tensor:
    """Return the rising flat positions of the best ``count`` scores, reading each tile once.

    A tile is its flat scores, without NaN, and which of them compete. Memory grows with ``count`` and one tile.
    """
    scores: list[Tensor] = []
    positions: list[Tensor] = []
    start, threshold = 0, None

    def keep_only_the_best() -> None:
        scores[:] = [torch.cat(scores)]
        best = as_positions(keep_best(scores[0], count))
        scores[:] = [scores[0].index_select(0, best)]
        positions[:] = [torch.cat(positions)]
        positions[:] = [positions[0].index_select(0, best)]

    for score, among in tiles:
        # A later score that only ties with the threshold is out, since the lower index wins.
        found = as_positions(among if threshold is None else compared(torch.gt, score, threshold, among))
        scores.append(score.index_select(0, found))
        positions.append(found + start)
        start += len(score)
        if sum(map(len, scores)) > min(2 * count, count + 4 * _CHUNK):
            keep_only_the_best()
            threshold = scores[0].min().item() if count else None
    keep_only_the_best()
    return positions[0]
