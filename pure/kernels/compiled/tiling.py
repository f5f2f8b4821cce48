"""How a few images are laid out in a tile, so that one kept weight is one multiply-add of long vectors.

A tile is ordered by channel, row, column and image. Zeros lie between the rows and around them. A run of neighbouring
entries, which the kernels hold as one vector, is a chunk. For each chunk of an output channel, a kept weight then reads
a chunk of an input channel at a fixed distance, so no window is ever unfolded. With a stride, each input channel is
split into phases: the pixels whose row and column leave the same remainders. A linear layer is the case of one pixel.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..window import Axis

Indices = NDArray[np.int64]

_CACHE_LINE = 16  # in float32 entries


def arange(count: int) -> Indices:
    """``np.arange`` in int64, which is not its default on Windows with NumPy 1."""
    return np.arange(count, dtype=np.int64)


class Planes(NamedTuple):
    """How one tensor lies in a tile. A channel has ``phases`` planes of ``size`` entries."""

    places: Indices  # where in its channel each pixel of the first image lies
    chunks: Indices  # where in a plane the chunks start that cover all pixels, without overlap
    phases: int
    size: int


class Tiling(NamedTuple):
    """A tile of ``images``. For each tap of the kernel: the phase that it reads, and how far from an output's place."""

    images: int
    inputs: Planes
    outputs: Planes
    tap_phases: Indices
    tap_shifts: Indices


def best_tiling(batch: int, image: Sequence[int], axes: tuple[Axis, Axis], chunk: int) -> Tiling:
    """The tiling that wastes least. Small images need many in a tile, and a small batch few."""

    def cost(tiling: Tiling) -> float:
        penalty = 1.5 if tiling.images == 1 else 1 + tiling.images / 256  # for unaligned loads; for a larger tile
        return -(-batch // tiling.images) * len(tiling.outputs.chunks) * penalty

    most = chunk if math.prod(image) < 256 else 8
    counts = [chunk] if math.prod(image) == 1 else [count for count in (1, 8, 16, 32, 64) if count <= most]
    return min((_tiling(images, image, axes, chunk) for images in counts), key=cost)


def _tiling(images: int, image: Sequence[int], axes: tuple[Axis, Axis], chunk: int) -> Tiling:
    height, width = axes
    outputs = [axis.output_size(size) for axis, size in zip(axes, image, strict=True)]
    taps = [arange(axis.kernel) * axis.dilation - axis.before for axis in axes]
    steps = taps[1] // width.stride
    pitch = int(max(-(-image[1] // width.stride) - min(steps.min(), 0), outputs[1] + max(steps.max(), 0)))

    def split(rows: Indices, columns: Indices) -> tuple[Indices, Indices]:
        phases = (rows % height.stride)[:, None] * width.stride + columns % width.stride
        places = (rows // height.stride)[:, None] * pitch + columns // width.stride
        return phases.ravel(), places.ravel() * images

    tap_phases, tap_shifts = split(*taps)
    pixel_phases, input_places = split(arange(image[0]), arange(image[1]))
    margin = int(np.abs(tap_shifts).max())
    output_places = (arange(outputs[0])[:, None] * pitch + arange(outputs[1])).ravel() * images + margin
    input_places += margin
    input_chunks, output_chunks = _chunks(input_places, chunk), _chunks(output_places, chunk)
    size = int(max(input_chunks[-1], output_chunks[-1])) + chunk + margin
    if size > chunk:  # an odd number of cache lines, so that the channels do not compete for the same ones
        size = (-(-size // _CACHE_LINE) | 1) * _CACHE_LINE

    read, tap_phases = np.unique(tap_phases, return_inverse=True)
    # The pixels that no window covers share one last phase. Their gradient stays zero there, and a NaN reaches no sum.
    rows, columns = (np.isin(arange(image[i]), arange(outputs[i])[:, None] * axes[i].stride + taps[i]) for i in (0, 1))
    pixel_phases = np.where(np.outer(rows, columns).ravel(), np.searchsorted(read, pixel_phases), len(read))
    phases = max(len(read), int(pixel_phases.max()) + 1)
    inputs = Planes(input_places + pixel_phases * size, input_chunks, phases, size)
    return Tiling(images, inputs, Planes(output_places, output_chunks, 1, size), tap_phases, tap_shifts)


def _chunks(places: Indices, chunk: int) -> Indices:
    places = np.unique(places)
    following = np.searchsorted(places, places + chunk).tolist()
    firsts = [0]
    while following[firsts[-1]] < len(places):
        firsts.append(following[firsts[-1]])
    return places[firsts]
