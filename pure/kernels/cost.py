"""Whether a sparse layer trains faster than a dense one. A model decides, not a timing, so that all ranks agree."""

import math
from collections.abc import Sequence
from typing import NamedTuple

_PER_KEPT_WEIGHT = 2.5
_PER_FEATURE = 55.0
_PER_CALL = 2e6
_PER_KEPT_WEIGHT_AND_CALL = 20.0


class Use(NamedTuple):
    """One call of a layer: the shapes ``(rows, features)``, or ``(images, channels, height, width)``."""

    input: tuple[int, ...]
    output: tuple[int, ...]


def is_faster_than_dense(size: int, kept: int, uses: Sequence[Use]) -> bool:
    """Whether a layer that keeps ``kept`` of ``size`` weights gains over ``uses``, forward and backward."""
    sparse = dense = 0.0
    for use in uses:
        places = math.prod(use.output) // max(use.output[1], 1)
        sparse += _PER_CALL + kept * (_PER_KEPT_WEIGHT_AND_CALL + _PER_KEPT_WEIGHT * places)
        sparse += _PER_FEATURE * (math.prod(use.input) + math.prod(use.output))
        dense += size * places
    return sparse < dense
