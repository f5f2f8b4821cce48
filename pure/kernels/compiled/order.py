"""The order in which a kernel visits the kept weights. It is worked out on each call, from the rows of the layout.

A kernel fills target planes from a source tile: outputs from inputs, or in the backward pass the other way round. The
target channels are cut into parts, which threads share out. The source channels are cut into blocks that stay in the
first-level cache. A segment is the weights that lead from one block to one target plane. They are copied segment by
segment, so that the kernel reads them as one stream.
"""

from typing import Any, NamedTuple

import numpy as np

from .jit import kernel, part
from .threads import in_parallel
from .tiling import Indices, arange
from .vectors import SIDE

_SEGMENT = 18  # weights; shorter segments lose more to mispredicted branches than the cache gives
_PART = 512  # channels


class Reading(NamedTuple):
    """What the rows and columns of the matrix are in one pass. A weight reads the source tile at its offsets' sum."""

    row_offsets: Indices
    column_offsets: Indices
    column_planes: Indices  # the target plane of each column; empty if the rows are the targets


class Cuts(NamedTuple):
    """How the work is cut up. That follows from sizes alone."""

    parts: Indices  # the first channel of each part, and the end
    segments: Indices  # for each part and block, the segment of the part's first plane; those of its others follow
    planes: int  # how many target planes there are
    threads: int


class Order(NamedTuple):
    """The weights by segment. Each has a slot, and a segment's slots are padded to a multiple of four."""

    starts: Any  # the first slot of each segment
    stops: Any  # the slot after its last
    slots: Any  # the slot of each entry of the values
    offsets: Any  # offsets[2 * slot] is where a weight reads the source tile
    weights: Any  # the same memory, as floats: weights[2 * slot + 1] is the weight's value


def make_cuts(reading: Reading, channels: int, phases: int, kept: int, threads: int) -> Cuts:
    """Cut up ``channels`` targets of ``phases`` planes each, so that every thread gets the same number of parts."""
    blocks = arange(max(round(kept / (channels * phases * _SEGMENT)), 1))
    count = -(-channels // (_PART * threads)) * threads
    parts = np.minimum(-(-arange(count + 1) * channels // (count * SIDE)) * SIDE, channels)
    if len(reading.column_planes):  # either way, the weights of neighbouring rows get neighbouring segments
        segments = (parts[:-1, None] + blocks * channels) * phases
    else:
        segments = parts[:-1, None] * len(blocks) + np.diff(parts)[:, None] * blocks
    return Cuts(parts, segments, channels * phases, threads)


def empty_order(cuts: Cuts, values: Any) -> Order:
    segments = cuts.planes * cuts.segments.shape[1]
    weights = np.empty(2 * (len(values) + 3 * segments), values.dtype)
    indices = np.empty(2 * segments + len(values), np.uint32)
    offsets = weights.view(np.int32 if values.itemsize == 4 else np.int64)
    return Order(indices[:segments], indices[segments : 2 * segments], indices[2 * segments :], offsets, weights)


@kernel
def fill_order(order: Order, cuts: Cuts, reading: Reading, row_starts: Any, columns: Any, values: Any) -> bool:
    """Put the weights in order. Return false, before any index is used, if one is out of range."""
    falls = 0
    highest = np.uint32(0)
    for row in range(len(row_starts) - 1):
        falls += row_starts[row] > row_starts[np.uint64(row + 1)]
    for entry in range(len(columns)):
        highest = columns[entry] if columns[entry] > highest else highest
    if falls or row_starts[0] or row_starts[-1] != len(columns) or highest >= len(reading.column_offsets):
        return False
    parts, blocks = cuts.segments.shape
    arguments = (order, cuts, reading, row_starts, columns, values)
    if len(reading.column_planes):
        in_parallel(_sort_by_columns, blocks, -(-blocks // cuts.threads), arguments)
    else:
        in_parallel(_split_rows, parts, parts // cuts.threads, arguments)
    return True


@part
def _split_rows(
    start: int, stop: int, order: Order, cuts: Cuts, reading: Reading, row_starts: Any, columns: Any, values: Any
) -> None:
    """Each part's rows are cut where their columns pass from one block to the next."""
    starts, stops, slots, offsets, weights = order
    column_offsets = reading.column_offsets
    blocks = cuts.segments.shape[1]
    one = np.uint64(1)
    for index in range(start, stop):
        first = cuts.parts[index]
        last = cuts.parts[index + 1]
        segment = np.uint64(cuts.segments[index, 0])
        slot = row_starts[first] + np.uint64(3) * segment
        for block in range(blocks):
            end_of_block = len(column_offsets) * (block + 1) // blocks
            for row in range(np.uint64(first), np.uint64(last)):
                # Until it is filled in, a segment's start holds the entry at which the row's last block ended.
                entry = np.uint64(starts[segment] if block else row_starts[row])
                end = row_starts[row + one]
                starts[segment] = begin = slot
                while entry < end and columns[entry] < end_of_block:
                    offsets[slot + slot], weights[slot + slot + one] = column_offsets[columns[entry]], values[entry]
                    slots[entry] = slot
                    entry, slot = entry + one, slot + one
                if block + 1 < blocks:
                    starts[segment + np.uint64(last - first)] = entry
                stops[segment] = slot
                _pad(offsets, slot)
                slot, segment = slot + ((begin - slot) & np.uint64(3)), segment + one


@part
def _sort_by_columns(
    start: int, stop: int, order: Order, cuts: Cuts, reading: Reading, row_starts: Any, columns: Any, values: Any
) -> None:
    """A counting sort of each block of rows."""
    row_offsets, column_offsets, column_planes = reading
    _, _, slots, offsets, weights = order
    rows = len(row_offsets)
    blocks = cuts.segments.shape[1]
    planes = cuts.planes
    one = np.uint64(1)
    for block in range(start, stop):
        first, last = rows * block // blocks, rows * (block + 1) // blocks
        starts, stops = order.starts[block * planes :], order.stops[block * planes :]
        for plane in range(planes):
            stops[plane] = 0
        for entry in range(np.uint64(row_starts[first]), np.uint64(row_starts[last])):
            stops[np.uint64(column_planes[columns[entry]])] += 1
        free = row_starts[first] + 3 * block * planes
        for plane in range(planes):
            count = np.int64(stops[plane])
            starts[plane] = stops[plane] = free
            _pad(offsets, np.uint64(free + count))
            free += (count + 3) & -4
        for row in range(first, last):
            row_offset = row_offsets[row]
            for entry in range(np.uint64(row_starts[row]), np.uint64(row_starts[row + 1])):
                column = columns[entry]
                own = np.uint64(column_planes[column])
                slot = np.uint64(stops[own])
                slots[entry] = slot
                stops[own] = slot + one
                offsets[slot + slot] = row_offset + column_offsets[column]
                weights[slot + slot + one] = values[entry]


@part
def _pad(offsets: Any, slot: Any) -> None:
    """The slots after a segment are read too, four at a time, and so must point into the tile."""
    for padding in range(3):
        offsets[slot + slot + np.uint64(2 * padding)] = 0
