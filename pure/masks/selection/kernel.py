"""The eager kernel of selection. Its sizes depend on the data, so it runs behind the operator in ``best``.

A mask needs only a threshold and the first few ties at it. A long row finds two values that bracket the threshold in
a sample, and ranks only what lies between them. A bracket that misses costs time, never exactness.

An accelerator sorts instead, except in a row so long that the sort would take too much memory.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .sorting import keep_best_by_sorting

_LONG_ROW = 1 << 13
_SHORT_ROW = 8
_BLOCK = 1 << 16
_LARGEST_SORT = 1 << 26  # scores that an accelerator sorts at once, which takes about 2 GB


def count_true(flags: Tensor) -> int:
    """Count a bool tensor. Summing it as eight-byte words avoids widening each entry to int64."""
    if flags.numel() < 2 * _BLOCK or flags.storage_offset() % 8 or not flags.is_contiguous():
        return int(torch.count_nonzero(flags))
    flags = flags.view(-1)
    whole = len(flags) // 1024 * 1024
    lanes = flags[:whole].view(torch.int64).view(-1, 128, 1).sum(1)  # no byte passes 128, so none carries
    return int(lanes.view(torch.uint8).sum()) + int(torch.count_nonzero(flags[whole:]))


def compared(compare: Callable[..., Tensor], score: Tensor, threshold: float, among: Tensor | None) -> Tensor:
    """``compare(score, threshold) & among`` for one row. torch vectorizes it only with a float result."""
    if score.is_cpu and len(score) >= _BLOCK:
        flags = torch.empty(score.shape, dtype=torch.bool)
        scratch, limit = score.new_empty(min(4 * _BLOCK, len(score))), score.new_full((), threshold)
        for part, out in zip(score.split(len(scratch)), flags.split(len(scratch)), strict=True):
            result = compare(part, limit, out=scratch[: len(part)])
            out.copy_(result.view(torch.int16) if result.element_size() == 2 else result)
    else:
        flags = compare(score, threshold)
    return _within(flags, among)


def true_indices(flags: Tensor) -> Tensor:
    """``nonzero`` for a fresh flat tensor with few true entries: skip eight false ones at a time."""
    whole = flags.numel() // 8 * 8
    if whole < _BLOCK:
        return flags.nonzero().squeeze(1)
    words = flags[:whole].view(torch.int64)
    nonzero_words = words.bool().nonzero().squeeze(1)
    inside = words.index_select(0, nonzero_words).view(torch.bool).nonzero().squeeze(1)
    found = nonzero_words.index_select(0, inside >> 3).mul_(8).add_(inside & 7)
    return found if whole == flags.numel() else torch.cat([found, flags[whole:].nonzero().squeeze(1) + whole])


def _extremes(dtype: torch.dtype) -> tuple[float, float]:
    return (-math.inf, math.inf) if dtype.is_floating_point else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def _lowered(score: Tensor, among: Tensor | None) -> Tensor:
    """Give NaN, and what does not compete, the lowest value."""
    if score.is_floating_point():
        score = score.nan_to_num(-math.inf, math.inf, -math.inf)
    return score if among is None else torch.where(among, score, _extremes(score.dtype)[0])


def _within(flags: Tensor, among: Tensor | None) -> Tensor:
    return flags if among is None else flags.logical_and_(among)


def _thresholds(values: Tensor, count: Tensor) -> Tensor:
    """The ``count``-th largest value of each row, for counts from 1."""
    least, most = int(count.min()), int(count.max())
    if least < most:  # pad with the highest value, so that one top-k serves rows with different k
        low, high = (values.new_full((), extreme) for extreme in _extremes(values.dtype))
        padded = torch.arange(most - least, device=values.device) < most - count
        values = torch.cat([values, torch.where(padded, high, low)], dim=1)
    return _ranked(values, most)


def _ranked(values: Tensor, rank: int) -> Tensor:
    """The ``rank``-th largest along the last dimension. An unsorted ``topk`` finds it sooner than ``kthvalue``."""
    if 2 * rank <= values.shape[-1]:
        return values.topk(rank, sorted=False).values.amin(-1, keepdim=True)
    return values.topk(values.shape[-1] + 1 - rank, largest=False, sorted=False).values.amax(-1, keepdim=True)


def _by_threshold(score: Tensor, count: Tensor, among: Tensor | None) -> Tensor:
    values = score if among is None and not score.amax().isnan() else _lowered(score, among)
    threshold = _thresholds(values, count.clamp(min=1))
    if among is None and score.shape[1] < 1 << 24:
        reached = torch.ge(score, threshold, out=torch.empty_like(score))
        if (reached.sum(1, True, dtype=torch.float32) == count).all():
            return reached.bool()
    mask = values > threshold
    for tier in (score == threshold, score != score):  # ties fill the room that is left, and then NaN does
        room = count - mask.sum(1, keepdim=True, dtype=torch.int32)
        if not room.any():
            break
        tied = _within(tier, among)
        mask |= tied & (tied.cumsum(1, dtype=torch.int32) <= room)
    return mask


def _by_pairs(score: Tensor, count: Tensor) -> Tensor:
    """Rank short rows without NaN by comparing each two columns."""
    mask = torch.empty(score.shape, dtype=torch.bool, device=score.device)
    width, rows = score.shape[1], _BLOCK // 4
    for part, wanted, out in zip(score.split(rows), count.split(rows), mask.split(rows), strict=True):
        columns = torch.stack(part.unbind(1))
        # beaten[i] counts the columns that outrank column i. It starts as if all later ones did.
        beaten = torch.arange(width - 1, -1, -1, dtype=score.dtype, device=score.device)[:, None].repeat(1, len(part))
        for first in range(width - 1):
            wins = torch.ge(columns[first], columns[first + 1 :], out=torch.empty_like(columns[first + 1 :]))
            beaten[first + 1 :] += wins
            beaten[first] -= wins.sum(0, dtype=score.dtype)
        torch.stack((beaten < wanted.T.to(score.dtype)).unbind(0), dim=1, out=out)
    return mask


def _with_first_ties(above: Tensor, reached: Tensor, room: int) -> Tensor:
    """Add to the flags ``score > threshold`` the first ``room`` ties, given ``reached = score >= threshold``."""
    tied = reached ^ above
    start, stop = 0, len(tied)
    while stop - start > _LONG_ROW:
        middle = (start + stop) // 16 * 8
        before = count_true(tied[start:middle])
        if before <= room:
            start, room = middle, room - before
        else:
            stop = middle
    above[:start] = reached[:start]
    above[start:stop] |= tied[start:stop] & (tied[start:stop].cumsum(0) <= room)
    return above


def sampling_stride(size: int, eligible: int) -> int:
    """How far apart the sampled ones of ``size`` scores lie."""
    stride = max(int(eligible ** (1 / 3)), 8)
    while math.gcd(stride, size) > 1:  # coprime with the size, so the sample has every column of a weight
        stride += 1
    return stride


def _sample(score: Tensor, among: Tensor | None, eligible: int) -> Tensor:
    stride = sampling_stride(len(score), eligible)
    return _lowered(score[::stride] if among is None else score[::stride][among[::stride]], None)


def _value_at(sample: Tensor, rank: float) -> float:
    if 1 <= rank < len(sample):
        return sample.kthvalue(int(rank)).values.item()
    lowest, highest = _extremes(sample.dtype)
    return lowest if rank < 1 else highest


def likely_range(sample: Tensor, share: float) -> tuple[float, float]:
    """Two values between which the threshold of the best ``share`` of the sampled scores very likely lies."""
    sample = _lowered(sample, None)
    rank = (1 - share) * len(sample)
    margin = 3.5 * math.sqrt(len(sample) * share * (1 - share)) + 2
    return _value_at(sample, rank - margin), _value_at(sample, rank + margin)


def _bracket(
    score: Tensor, count: int, among: Tensor | None, eligible: int, sample: Tensor
) -> tuple[float, float, Tensor, Tensor | None]:
    """Return ``low`` and ``high``, which very likely lie around the threshold, and the flags ``score >= high``.

    The last result is ``score >= low``, where that has been worked out already.
    """
    share = count / eligible
    rank = (1 - share) * len(sample)
    guess = _value_at(sample, rank)
    if count_true(sample == guess) != 1:  # with ties, a count says little of how far off the guess is
        low, high = likely_range(sample, share)
        return low, high, compared(torch.ge, score, high, among), None
    reached = compared(torch.ge, score, guess, among)
    excess = (count_true(reached) - count) * len(sample) / eligible
    other = _value_at(sample, rank + excess + math.copysign(4 * math.sqrt(abs(excess)) + 8, excess))
    if excess < 0:
        return other, guess, reached, None
    return guess, other, compared(torch.ge, score, other, among), reached


def _by_rank(score: Tensor, count: int) -> Tensor:
    """Select in one row without NaN, for a count from 1."""
    threshold = _ranked(score, count)
    reached = score >= threshold
    if count_true(reached) == count:
        return reached
    above = score > threshold
    return _with_first_ties(above, reached, count - count_true(above))


def _by_bracket(score: Tensor, count: int, among: Tensor | None) -> Tensor | None:
    """Select in one long row, or return ``None`` if the threshold lies outside the bracket."""
    eligible = len(score) if among is None else count_true(among)
    if count <= 0 or count >= eligible:
        return _within(torch.full(score.shape, count > 0, device=score.device), among)
    sample = _sample(score, among, eligible)
    if len(sample) < 64:
        return None
    low, high, surely_kept, maybe_kept = _bracket(score, count, among, eligible, sample)
    certain = count_true(surely_kept)
    if certain >= count:
        above = compared(torch.gt, score, high, among)
        room = count - count_true(above)
        return _with_first_ties(above, surely_kept, room) if room >= 0 else None
    if maybe_kept is None:
        maybe_kept = compared(torch.gt, score, low, among)
        if (room := count - count_true(maybe_kept)) > 0:
            reached = compared(torch.ge, score, low, among)
            return _with_first_ties(maybe_kept, reached, room) if count_true(reached) >= count else None
    between = true_indices(maybe_kept.logical_xor_(surely_kept))
    scores, room = score.index_select(0, between), count - certain
    chosen = _by_bracket(scores, room, None) if 4 * _LONG_ROW <= len(scores) < len(score) // 4 else None
    return surely_kept.scatter_(0, between, _by_rank(scores, room) if chosen is None else chosen)


def _in_row(score: Tensor, count: int, among: Tensor | None) -> Tensor:
    if among is None and 0 < count <= len(score) < 2 * _LONG_ROW:  # too short to gain by a sample
        reached = score >= _ranked(score, count)
        if count_true(reached) == count:
            return reached
    mask = _by_bracket(score, count, among)
    if mask is None:
        counts = torch.full((1, 1), count, dtype=torch.int32, device=score.device)
        return _by_threshold(score[None], counts, None if among is None else among[None])[0]
    return mask


def _in_parts(select: Callable[..., Tensor], size: int, score: Tensor, count: Tensor, among: Tensor | None) -> Tensor:
    """Call ``select`` on rows of about ``size`` scores at a time."""
    rows = max(size // score.shape[1], 1)
    parts = [slice(start, start + rows) for start in range(0, len(score), rows)]
    masks = [select(score[part], count[part], None if among is None else among[part]) for part in parts]
    return masks[0] if len(masks) == 1 else torch.cat(masks)


def keep_best_eagerly(score: Tensor, count: Tensor, among: Tensor | None) -> Tensor:
    """Keep the best ``count`` along the last dimension, where ``count`` has the shape of the other dimensions."""
    shape, width = score.shape, score.shape[-1]
    rows = shape[:-1].numel()
    if rows == 0 or width == 0:
        return torch.zeros(shape, dtype=torch.bool, device=score.device)
    among = None if among is None else among.to(score.device)
    if not score.is_cpu and width <= _LARGEST_SORT:
        flags = None if among is None else among.reshape(rows, width)
        mask = _in_parts(keep_best_by_sorting, _LARGEST_SORT, score.reshape(rows, width), count.reshape(rows), flags)
        return mask.view(shape)
    if rows == 1 and width >= _LONG_ROW:
        return _in_row(score.reshape(-1), int(count), None if among is None else among.reshape(-1)).view(shape)
    score = score.reshape(rows, width).contiguous()
    among = None if among is None else among.reshape(rows, width).contiguous()
    count = count.to(score.device).clamp(0, width).reshape(rows, 1).int()
    if width <= _SHORT_ROW and among is None and not score.amax().isnan():
        return _by_pairs(score, count).view(shape)
    if width < 2 * _LONG_ROW:
        return _in_parts(_by_threshold, 4 * _BLOCK, score, count, among).view(shape)
    masks = [_in_row(score[row], int(count[row]), None if among is None else among[row]) for row in range(rows)]
    return torch.cat(masks).view(shape)
