"""Scale and round the inputs of a frozen layer, as its definition says. They are written as int8 or as float32."""

from typing import Any

import numpy as np

from ...frozen.definition import BLOCK, LEAST
from ...frozen.packing import LARGEST
from ..jit import part
from ..vectors import SIDE, filled, load, prefetch
from .rounding import highest, larger_sizes, rounded, store_as, times

_WIDTH = (0, 0)
_LENGTH = SIDE * len(_WIDTH)
_STEP = np.float32(1 / LARGEST)
_LEAST = np.float32(LEAST)


@part
def round_rows(start: int, stop: int, source: Any, scales: Any, x: Any, input_scales: Any, rounds: bool) -> None:
    """Fill these rows of ``source`` from those of ``x``, and of ``scales`` with the scale of each block."""
    for row in range(start, stop):
        for block in range(scales.shape[1]):
            own = slice(block * BLOCK, (block + 1) * BLOCK)
            for ahead in range(0, BLOCK, _LENGTH):
                prefetch(x[row], (block + 4) * BLOCK + ahead)
            values, factors = x[row][own], input_scales[own]
            scales[row, block] = scale = _scale(_largest(values, factors), rounds)
            _write(source[row][own], values, factors, scale, rounds)


@part
def round_images(
    start: int, stop: int, source: Any, scales: Any, x: Any, input_scales: Any, rounds: bool, top: int, left: int
) -> None:
    """The same for images with their channels last, with one scale for each. ``source`` has padding around them.

    ``input_scales`` is repeated for each pixel of a row.
    """
    _, height, width, channels = x.shape
    for image in range(start, stop):
        largest = np.int32(0)
        for row in range(height):
            largest = max(largest, _largest(x[image, row].reshape(-1), input_scales))
        scales[image, 0] = scale = _scale(largest, rounds)
        for row in range(height):
            target = source[image, top + row, left : left + width].reshape(-1)
            _write(target, x[image, row].reshape(-1), input_scales, scale, rounds)
            if source.shape[3] > channels:
                _spread_pixels(target, channels, source.shape[3])


@part
def _spread_pixels(row: Any, channels: int, padded: int) -> None:
    """Move the pixels at the start of ``row`` apart, to ``padded`` channels each."""
    for pixel in range(len(row) // padded - 1, -1, -1):
        for channel in range(padded - 1, -1, -1):
            value = row[np.uint64(pixel * channels + channel)] if channel < channels else 0
            row[np.uint64(pixel * padded + channel)] = value


@part
def _largest(values: Any, factors: Any) -> Any:
    """The bits of the largest size. As integers they compare as the floats do, with NaN above all."""
    whole = len(values) - len(values) % _LENGTH
    sizes = filled(np.int32(0), _WIDTH)
    for index in range(0, whole, _LENGTH):
        sizes = larger_sizes(sizes, times(load(values, index, _WIDTH), load(factors, index, _WIDTH)))
    largest = highest(sizes)
    for index in range(whole, len(values)):
        largest = max(largest, np.int32(np.float32(values[index] * factors[index]).view(np.int32) & 0x7FFFFFFF))
    return largest


@part
def _scale(largest: Any, rounds: bool) -> Any:
    size = np.int32(largest).view(np.float32)
    if not size < np.inf:
        return np.float32(np.nan)
    return max(size, _LEAST) * _STEP if rounds else np.float32(1)


@part
def _write(target: Any, values: Any, factors: Any, scale: Any, rounds: bool) -> None:
    """With a value that is not finite, all are written as zeros. The scale then makes the outputs NaN."""
    if np.isnan(scale):
        for index in range(len(values)):
            target[index] = 0
        return
    inverse = np.float32(1) / scale
    whole = len(values) - len(values) % _LENGTH
    for index in range(0, whole, _LENGTH):
        vector = times(load(values, index, _WIDTH), load(factors, index, _WIDTH))
        store_as(target, index, rounded(times(vector, filled(inverse, _WIDTH))) if rounds else vector)
    for index in range(whole, len(values)):
        value = values[index] * factors[index]
        target[index] = np.rint(value * inverse) if rounds else value
