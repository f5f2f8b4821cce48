"""SET's growth in a sparse layer: the pruned positions with the best random scores, found without scoring them all.

Scores are spread evenly, so the best ones lie in a narrow range at the top. The hash has an inverse, which gives the
index of each value in that range. Where that is more work than hashing every index, those are hashed instead.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ...kernels.choice import uses_compiled
from ..positions import COMPILED_FROM, as_positions, is_kept, where_true
from ..selection.best import keep_best
from ..selection.kernel import compared
from .hashing import PERIOD, Hash
from .noise import fill_scores

_TILE = 1 << 15
_SCORES = PERIOD // 2
_COMPILED_SPEED_UP = 8  # of scoring an index


def best_by_noise(kept: Tensor, count: int, size: int, hashes: list[Hash]) -> Tensor:
    """Return the rising positions below ``size`` of the best ``count`` random scores, of those that are not ``kept``.

    ``hashes`` has one for each ``PERIOD`` positions. The result is that of :func:`keep_best` over all scores.
    """
    pruned = size - len(kept)
    found = kept.new_empty(0)
    high = _SCORES
    while len(found) < min(count, pruned):
        missing = count - len(found)
        low = max(high - math.ceil((missing + 4 * math.sqrt(missing)) / pruned * _SCORES), 0)
        parts = (
            indices + block * PERIOD
            for block, one in enumerate(hashes)
            for indices in _scoring_between(one, min(size - block * PERIOD, PERIOD), low, high)
        )
        found = torch.cat([found, *parts])
        if not (found[1:] > found[:-1]).all():
            found = found.sort().values
        found = where_true(found, ~is_kept(found, kept))
        high = low
    blocks = found.tensor_split(torch.searchsorted(found, torch.arange(1, len(hashes)) * PERIOD))
    pairs = zip(hashes, blocks, strict=True)
    scores = torch.cat([one.scores(tile & (PERIOD - 1)).int() for one, block in pairs for tile in block.split(_TILE)])
    return where_true(found, keep_best(scores, count))


def _scoring_between(words: Hash, size: int, low: int, high: int) -> Iterator[Tensor]:
    """In parts: the indices below ``size`` whose score is at least ``low``, and below ``high``."""
    hashes = range(2 * low, 2 * high)  # a score is a hash without its last bit
    if len(hashes) * (_COMPILED_SPEED_UP if size >= COMPILED_FROM and uses_compiled() else 1) < size:
        for start in hashes[::_TILE]:
            indices = words.inverse(torch.arange(start, min(start + _TILE, hashes.stop)))
            yield where_true(indices, indices < size)
        return
    for start in range(0, size, 8 * _TILE):
        scores = fill_scores(torch.empty(min(8 * _TILE, size - start), dtype=torch.int32), words, start)
        yield as_positions(compared(torch.ge, scores, low, None if high == _SCORES else scores < high)) + start
