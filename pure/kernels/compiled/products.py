"""The forward and backward pass of a sparse layer, tile by tile.

Each sum belongs to one target channel, and so to one thread, and is taken in an order that the layout alone decides.
"""

from typing import Any, NamedTuple

import numpy as np

from .jit import kernel, part
from .order import Cuts, Order
from .threads import in_parallel
from .tiles import Placement, aligned, clear, copy
from .vectors import SIDE, add_four_dots, filled, load, multiply_add, store, total


class Pass(NamedTuple):
    """A pass fills ``target`` from ``source``. Batches are flat arrays, and an empty array is not wanted.

    Forward, ``source`` is the input. Backward, it is the output's gradient and ``target`` the input's, and there are
    also the gradients of the bias and of the weights, for which it takes ``x``. The flags say "channels last".
    """

    source: Any
    target: Any
    x: Any
    source_last: bool
    target_last: bool
    x_last: bool
    bias: Any
    grad_values: Any
    grad_bias: Any


class Scratch(NamedTuple):
    """A pass's memory: a ``source`` tile, ``target`` and ``x`` tiles for each thread, and a sum for each slot."""

    source: Any
    target: Any
    x: Any
    sums: Any


@kernel
def run_pass(
    work: Pass, source: Placement, target: Placement, cuts: Cuts, order: Order, memory: Scratch, width: Any
) -> None:
    sources, targets, xs, sums = memory
    scratch = Scratch(sources[aligned(sources)], targets[aligned(targets)], xs[aligned(xs)], sums)
    for first in range(0, source.batch, source.per_tile):
        in_parallel(_pack, cuts.threads, 1, (cuts.threads, work, source, scratch.source, first, width))
        in_parallel(_multiply, cuts.threads, 1, (work, target, cuts, order, scratch, first, width))
    kept = len(work.grad_values)
    in_parallel(_collect, kept, kept // cuts.threads + 1, (work.grad_values, scratch.sums, order.slots))


@part
def _pack(
    first_thread: int, last_thread: int, threads: int, work: Pass, source: Placement, tile: Any, first: int, width: Any
) -> None:
    """Copy a tile of the source, and add each channel's sum to the bias's gradient."""
    channels = len(source.channel_places)
    size = source.planes.phases * source.planes.size
    chunks = source.planes.chunks
    share = -(-channels // (SIDE * threads)) * SIDE
    start, stop = min(first_thread * share, channels), min(last_thread * share, channels)
    if first == 0:
        clear(tile[start * size : stop * size], source)
    copy(tile[start * size :], work.source, work.source_last, source, first, start, stop, np.bool_(True))
    ones = filled(tile.dtype.type(1), width)
    zero = tile.dtype.type(0)
    grad_bias = work.grad_bias
    if len(grad_bias) == 0:
        return
    for channel in range(start, stop):
        vector = filled(zero, width)
        for index in range(len(chunks)):
            vector = multiply_add(load(tile, channel * size + chunks[index], width), ones, vector)
        grad_bias[channel] = total(vector) + (grad_bias[channel] if first else zero)


@part
def _multiply(
    first_thread: int,
    last_thread: int,
    work: Pass,
    placement: Placement,
    cuts: Cuts,
    order: Order,
    scratch: Scratch,
    first: int,
    width: Any,
) -> None:
    """Compute one tile of the target channels that belong to the threads from ``first_thread`` to ``last_thread``."""
    parts, segments, _, threads = cuts
    starts, stops, _, offsets, weights = order
    _, chunks, phases, size = placement.planes
    source = scratch.source
    sums = scratch.sums
    bias = work.bias
    zero = weights.dtype.type(0)
    one = np.uint64(1)
    own = slice(len(scratch.target) // threads * first_thread, len(scratch.target) // threads * (first_thread + 1))
    target, x = scratch.target[own], scratch.x[own]
    if first == 0:
        clear(x, placement)
    for index in range(len(segments) // threads * first_thread, len(segments) // threads * last_thread):
        start, stop = parts[index], parts[index + 1]
        if len(sums):
            copy(x, work.x, work.x_last, placement, first, start, stop, np.bool_(True))
        for chunk in chunks:
            for block in range(segments.shape[1]):
                segment = np.uint64(segments[index, block])
                for plane in range((stop - start) * phases):
                    at = plane * size + chunk
                    begin = np.uint64(starts[segment])
                    end = np.uint64(stops[segment])
                    segment += one
                    if len(work.target):
                        if block:
                            vector = load(target, at, width)
                        else:
                            vector = filled(bias[start + plane] if len(bias) else zero, width)
                        for slot in range(begin, end):
                            read = load(source, chunk + offsets[slot + slot], width)
                            vector = multiply_add(filled(weights[slot + slot + one], width), read, vector)
                        store(target, at, vector)
                    if len(sums):
                        vector = load(x, at, width)
                        for slot in range(begin, end, np.uint64(4)):
                            four = (
                                load(source, chunk + offsets[slot + slot], width),
                                load(source, chunk + offsets[slot + slot + np.uint64(2)], width),
                                load(source, chunk + offsets[slot + slot + np.uint64(4)], width),
                                load(source, chunk + offsets[slot + slot + np.uint64(6)], width),
                            )
                            add_four_dots(sums, np.int64(slot), vector, four)
        if len(work.target):
            copy(target, work.target, work.target_last, placement, first, start, stop, np.bool_(False))


@part
def _collect(start: int, stop: int, grad_values: Any, sums: Any, slots: Any) -> None:
    for entry in range(np.uint64(start), np.uint64(stop)):
        grad_values[entry] = sums[slots[entry]]
