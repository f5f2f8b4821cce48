"""SET's growth in a sparse layer: the pruned positions with the best random scores, found without scoring them all.

Scores are spread evenly, so the best ones lie in a narrow range at the top. The hash has an inverse, which gives the
index of each value in that range. Where that is more work than hashing every index, those are hashed instead.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ..kernels.choice import uses_compiled
from .noise import PERIOD, Hash
from .positions import COMPILED_FROM, is_kept
from .selection import keep_best

_TILE = 1 << 15
_COMPILED_SPEED_UP = 10  # of hashing an index


def best_by_noise(kept: Tensor, count: int, size: int, hashes: list[Hash]) -> Tensor:
    """Return the rising positions below ``size`` of the best ``count`` random scores, of those that are not ``kept``.

    ``hashes`` has one for each ``PERIOD`` positions. The result is that of :func:`keep_best` over all scores.
    """
    pruned, found, high = size - len(kept), kept.new_empty(0), PERIOD
    while len(found) < min(count, pruned):
        missing = count - len(found)
        # Two hashes share a score, so the ends are even.
        low = max(high - 2 * math.ceil((missing + 4 * math.sqrt(missing)) / pruned * PERIOD / 2), 0)
        parts = (
            indices + block * PERIOD
            for block, one in enumerate(hashes)
            for indices in _hashed_between(one, min(size - block * PERIOD, PERIOD), low, high)
        )
        found = torch.cat([found, *parts])
        found = found if (found[1:] > found[:-1]).all() else found.sort().values
        found, high = found[~is_kept(found, kept)], low
    blocks = found.tensor_split(torch.searchsorted(found, torch.arange(1, len(hashes)) * PERIOD))
    scores = [
        one.scores(tile % PERIOD) for one, block in zip(hashes, blocks, strict=True) for tile in block.split(_TILE)
    ]
    return found[keep_best(torch.cat(scores), count)]


def _hashed_between(one: Hash, size: int, low: int, high: int) -> Iterator[Tensor]:
    """In parts: the indices below ``size`` whose hash lies in ``[low, high)``."""
    compiled = size >= COMPILED_FROM and uses_compiled()
    if (high - low) * (_COMPILED_SPEED_UP if compiled else 1) < size:
        for start in range(low, high, _TILE):
            indices = one.inverse(torch.arange(start, min(start + _TILE, high)))
            yield indices[indices < size]
    elif compiled:
        from ..kernels.compiled.selection import hashed_between

        yield from hashed_between(size, int(one.key), int(one.stride), low, high)
    else:
        for start in range(0, size, _TILE):
            hashed = one.of(torch.arange(start, min(start + _TILE, size)))
            yield ((hashed >= low) & (hashed < high)).nonzero().squeeze(1) + start
