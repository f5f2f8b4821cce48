"""The eager kernel of selection. Its sizes depend on the data, so it runs behind the operator in ``selection``.

A mask needs only a threshold and the first few ties at it. A long row finds two values that bracket the threshold in
a sample, and ranks only what lies between them. A bracket that misses costs time, never exactness.
"""

import math

import torch
from torch import Tensor

_LONG_ROW = 1 << 13
_SHORT_ROW = 8
_BLOCK = 1 << 16


def count_true(flags: Tensor) -> int:
    """Count a bool tensor. Summing it as eight-byte words avoids widening each entry to int64."""
    flags = flags.reshape(-1)
    whole = flags.numel() // 1024 * 1024 if flags.storage_offset() % 8 == 0 and flags.is_contiguous() else 0
    if whole < _BLOCK // 4:
        return int(torch.count_nonzero(flags))
    lanes = flags[:whole].view(torch.int64).view(-1, 128, 1).sum(1)  # no byte passes 128, so none carries
    return int(lanes.view(torch.uint8).sum()) + int(torch.count_nonzero(flags[whole:]))


def _positions(flags: Tensor) -> Tensor:
    """``nonzero`` for a fresh flat tensor with few true entries: skip eight false ones at a time."""
    whole = flags.numel() // 8 * 8
    words = flags[:whole].view(torch.int64)
    busy = words.nonzero().squeeze(1)
    inside = words.index_select(0, busy).view(torch.bool).nonzero().squeeze(1)
    found = busy.index_select(0, inside >> 3).mul_(8).add_(inside & 7)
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
    if least < most:  # pad each row with as many winners as it lacks, so that one rank serves all
        low, high = (values.new_full((), extreme) for extreme in _extremes(values.dtype))
        lacking = torch.arange(most - least, device=values.device) < most - count
        values = torch.cat([values, torch.where(lacking, high, low)], dim=1)
    if most * 32 <= values.shape[1]:
        return values.topk(most, dim=1, sorted=False).values.amin(1, keepdim=True)
    return values.kthvalue(values.shape[1] + 1 - most, dim=1, keepdim=True).values


def _by_threshold(score: Tensor, count: Tensor, among: Tensor | None) -> Tensor:
    values = _lowered(score, among)
    threshold = _thresholds(values, count.clamp(min=1))
    mask = _within(score >= threshold, among)
    if torch.equal(mask.sum(1, keepdim=True, dtype=torch.int32), count):
        return mask
    mask = values > threshold
    for tier in (score == threshold, score != score):
        room = count - mask.sum(1, keepdim=True, dtype=torch.int32)
        if not room.any():
            break
        tied = _within(tier, among)
        mask |= tied & (tied.cumsum(1, dtype=torch.int32) <= room)
    return mask


def _by_pairs(score: Tensor, count: Tensor) -> Tensor:
    """Rank short rows without NaN by comparing each two columns."""
    mask = torch.empty(score.shape, dtype=torch.bool, device=score.device)
    width = score.shape[1]
    rows = _BLOCK // 4 if score.is_cpu else len(score)
    for part, wanted, out in zip(score.split(rows), count.split(rows), mask.split(rows), strict=True):
        columns = torch.stack(part.unbind(1))
        # A column starts as if each later one beat it; then each pair is settled.
        beaten = torch.arange(width - 1, -1, -1, dtype=score.dtype, device=score.device)[:, None].repeat(1, len(part))
        for first in range(width - 1):
            wins = torch.ge(columns[first], columns[first + 1 :], out=torch.empty_like(columns[first + 1 :]))
            beaten[first + 1 :] += wins
            beaten[first] -= wins.sum(0, dtype=score.dtype)
        torch.stack((beaten < wanted.T.to(score.dtype)).unbind(0), dim=1, out=out)
    return mask


def _with_first_ties(above: Tensor, reached: Tensor, room: int) -> Tensor:
    """Add to ``above`` the first ``room`` positions that only ``reached`` has."""
    tied = reached ^ above
    start, stop = 0, len(tied)
    while stop - start > _LONG_ROW:
        middle = (start + stop) // 16 * 8
        before = count_true(tied[start:middle])
        start, stop, room = (middle, stop, room - before) if before <= room else (start, middle, room)
    above[:start] = reached[:start]
    above[start:stop] |= tied[start:stop] & (tied[start:stop].cumsum(0) <= room)
    return above


def _bracket(score: Tensor, share: float, among: Tensor | None, rivals: int) -> tuple[Tensor, Tensor] | None:
    """Two sampled values that very likely lie on either side of the best ``share`` of the scores."""
    size = len(score)
    draws = min(int(rivals ** (2 / 3) * size / rivals), size // 8)
    stride = int(size * 0.6180339887) | 1  # a golden-ratio walk covers rows and columns evenly
    while math.gcd(stride, size) > 1:
        stride += 2
    picks = torch.arange(0, draws * stride, stride, device=score.device).remainder_(size)
    sample = score.index_select(0, picks)
    sample = _lowered(sample if among is None else sample[among.index_select(0, picks)], None)
    if len(sample) < 64:
        return None
    rank, margin = (1 - share) * len(sample), 3.5 * math.sqrt(len(sample) * share * (1 - share)) + 2
    lowest, highest = _extremes(score.dtype)
    low = sample.kthvalue(int(rank - margin)).values if rank - margin >= 1 else sample.new_full((), lowest)
    high = sample.kthvalue(int(rank + margin)).values if rank + margin < len(sample) else sample.new_full((), highest)
    return low, high


def _by_bracket(score: Tensor, count: int, among: Tensor | None) -> Tensor | None:
    """Select in one long row, or return ``None`` if the sample misled."""
    rivals = len(score) if among is None else count_true(among)
    if count == 0 or count >= rivals:
        return _within(torch.full(score.shape, count > 0, device=score.device), among)
    bracket = _bracket(score, count / rivals, among, rivals)
    if bracket is None:
        return None
    low, high = bracket
    sure = _within(score >= high, among)
    certain = count_true(sure)
    if certain > count:
        above = _within(score > high, among)
        room = count - count_true(above)
        return _with_first_ties(above, sure, room) if room >= 0 else None
    above = _within(score > low, among)
    possible = count_true(above)
    if possible < count:
        reached = _within(score >= low, among)
        return _with_first_ties(above, reached, count - possible) if count_true(reached) >= count else None
    between = _positions(above.logical_xor_(sure))
    room_left = torch.full((1, 1), count - certain, device=score.device)
    select = keep_best_rows if len(between) < len(score) // 4 else _by_threshold
    if len(between):
        sure.index_copy_(0, between, select(score.index_select(0, between)[None], room_left, None)[0])
    return sure


def keep_best_rows(score: Tensor, count: Tensor, among: Tensor | None) -> Tensor:
    """Keep the best ``count[i, 0]`` of ``score[i]``, for ``0 <= count <= score.shape[1]``."""
    rows, width = score.shape
    if score.numel() == 0:
        return torch.zeros(score.shape, dtype=torch.bool, device=score.device)
    if width <= _SHORT_ROW and among is None and not score.amax().isnan():
        return _by_pairs(score, count)
    if width < _LONG_ROW or (rows > 1 and (width < 4 * _LONG_ROW or not score.is_cpu)):
        return _by_threshold(score, count.int(), among)
    masks = []
    for row in range(rows):
        rivals = None if among is None else among[row]
        mask = _by_bracket(score[row], int(count[row]), rivals)
        if mask is None:
            mask = _by_threshold(score[row, None], count[row, None], None if rivals is None else rivals[None])[0]
        masks.append(mask)
    return masks[0][None] if rows == 1 else torch.stack(masks)
