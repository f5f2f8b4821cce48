"""Copy images into a tile and out of it, in transposed squares. Images in bfloat16 have tiles in float32."""

from typing import Any, NamedTuple

import numpy as np

from .jit import part
from .tiling import Indices, Planes
from .vectors import SIDE, copy_entry, copy_transposed

_LINE = 64  # bytes
SPARE = 16  # entries


class Placement(NamedTuple):
    """How a ``batch`` of images lies in tiles, ``per_tile`` at a time."""

    batch: int
    per_tile: int
    channel_places: Indices
    planes: Planes


def tile_size(placement: Placement, channels: int) -> int:
    """How many entries ``channels`` take, with room to start at a cache line."""
    return channels * placement.planes.phases * placement.planes.size + SPARE


@part
def aligned(memory: Any) -> slice:
    """Where the tile lies in ``memory`` of :func:`tile_size`."""
    skipped = -np.int64(memory.ctypes.data) % _LINE // memory.itemsize
    return slice(skipped, skipped + max(len(memory) - SPARE, 0))


@part
def clear(tile: Any, placement: Placement) -> None:
    """Zero what lies between the pixels. A linear layer's tile has no such gaps."""
    if placement.planes.phases * placement.planes.size > placement.per_tile:
        for index in range(len(tile)):
            tile[index] = 0


@part
def copy(
    tile: Any, data: Any, channels_last: bool, placement: Placement, first: int, start: int, stop: int, into_tile: bool
) -> None:
    """Copy the channels from ``start`` to ``stop`` of the images from ``first`` on. ``tile`` begins with ``start``."""
    places = placement.planes.places
    lanes = placement.per_tile
    all_channels = len(placement.channel_places)
    image_size = all_channels * len(places)
    present = min(lanes, placement.batch - first)
    channels = placement.channel_places[: stop - start]
    # The inner dimension is the one whose entries are neighbours in the data.
    if channels_last:
        outer = places
        inner = channels
        outer_stride = all_channels
        origin = first * image_size + start
    else:
        outer = channels
        inner = places
        outer_stride = len(places)
        origin = first * image_size + start * len(places)
    in_squares = present - present % SIDE if len(inner) >= SIDE else 0
    for line in range(len(outer)):
        at = origin + line * outer_stride
        place = outer[line]
        for lane in range(0, in_squares, SIDE):
            for entry in range(0, len(inner), SIDE):
                corner = min(entry, len(inner) - SIDE)  # the last square overlaps the one before
                in_data = evenly(at + lane * image_size + corner, image_size)
                in_tile = by_table(place + lane, inner, np.uint64(corner))
                if into_tile:
                    copy_transposed(tile, in_tile, data, in_data)
                else:
                    copy_transposed(data, in_data, tile, in_tile)
        for lane in range(in_squares, lanes if into_tile else present):
            for entry in range(len(inner)):
                single, in_line = place + inner[entry] + lane, at + lane * image_size + entry
                if not into_tile:
                    copy_entry(data, in_line, tile, single)
                elif lane < present:
                    copy_entry(tile, single, data, in_line)
                else:
                    tile[np.uint64(single)] = 0


@part
def evenly(at: int, step: int) -> tuple[int, ...]:
    return at, at + step, at + 2 * step, at + 3 * step, at + 4 * step, at + 5 * step, at + 6 * step, at + 7 * step


@part
def by_table(at: int, table: Indices, index: Any) -> tuple[Any, ...]:
    row = table[index:]
    return at + row[0], at + row[1], at + row[2], at + row[3], at + row[4], at + row[5], at + row[6], at + row[7]
