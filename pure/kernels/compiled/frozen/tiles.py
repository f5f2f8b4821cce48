"""A frozen layer on many rows, of which a tile holds up to 128. A convolution has a row for each of its windows.

Each thread transposes the rounded inputs of a tile into lines. One kept word is then one multiply-add of long vectors.
"""

from typing import Any, NamedTuple

import numpy as np

from ...frozen.packing import WORD
from ...window import Axis
from ..jit import part
from ..tiles import aligned, by_table, evenly
from ..vectors import SIDE, copy_transposed, filled, load, multiply_add, prefetch, store
from .streams import BLOCK_WORDS, Stream
from .words import add_dots, add_pairs, as_floats, biased, split_words

PART = 256  # outputs, whose sums for a tile stay in the second-level cache
_CACHE_LINE = 16  # words
_AHEAD = 1024  # entries of the stream
_AT_ONCE = 32  # words of a run
_SHARE = 16  # outputs. Threads take multiples of it, so that they write to different cache lines.


class Source(NamedTuple):
    """Rounded images, with their padding. A linear layer's rows are images of one pixel."""

    words: Any  # flat, with SIDE more at the end
    shape: tuple[int, int, int, int]  # images, height, width, and the words of a pixel
    scales: Any  # with a row for each image
    blocks_a_scale: int
    down: Axis
    across: Axis


class Scratch(NamedTuple):
    """Each has a row for each thread."""

    lines: Any
    scales: Any
    totals: Any
    row_starts: Any


@part
def multiply_share(
    first_thread: int,
    last_thread: int,
    out: Any,
    source: Source,
    stream: Stream,
    pairs: Any,
    scratch: Scratch,
    width: Any,
) -> None:
    """The outputs of all tiles are laid end to end, and each thread takes an equal stretch of them.

    ``pairs`` is ``None`` unless the stream has pairs. ``width`` has an item for each ``SIDE`` rows of a tile.
    """
    height, (rows, outputs), threads = SIDE * len(width), out.shape, len(scratch.lines)
    lines, totals = scratch.lines[first_thread], scratch.totals[first_thread]
    lines, totals = lines[aligned(lines)], totals[aligned(totals)]
    scales, row_starts = scratch.scales[first_thread], scratch.row_starts[first_thread]
    shares = -(-outputs // _SHARE)
    total = -(-rows // height) * shares
    start, stop = total * first_thread // threads, total * last_thread // threads
    for tile in range(start // shares, -(-stop // shares)):
        own = out[tile * height : (tile + 1) * height]
        _locate(row_starts, scales, source, tile * height, rows)
        _fill(lines, row_starts, source, pairs, width)
        end = min((stop - tile * shares) * _SHARE, outputs)
        for first in range(max(start - tile * shares, 0) * _SHARE, end, PART):
            last = min(first + PART, end)
            _multiply(totals, lines, scales, source.blocks_a_scale, stream, pairs, own, first, last, width)
            _write(own, totals, height, first, last)


@part
def _locate(row_starts: Any, scales: Any, source: Source, first: int, rows: int) -> None:
    """Find the window and the scales of each row of a tile. The last tile repeats its last row."""
    _, (images, height, width, words), all_scales, _, down, across = source
    across_count = (width - across.dilation * (across.kernel - 1) - 1) // across.stride + 1
    image, place = divmod(first, rows // images)
    y, x = divmod(place, across_count)
    for row in range(len(row_starts)):
        row_starts[row] = ((image * height + y * down.stride) * width + x * across.stride) * words
        for index in range(all_scales.shape[1]):
            scales[index * len(row_starts) + row] = all_scales[image, index]
        if first + row + 1 < rows:
            x, place = x + 1, place + 1
            if x == across_count:
                x, y = 0, y + 1
            if place * images == rows:
                image, place, y = image + 1, 0, 0


@part
def _fill(lines: Any, row_starts: Any, source: Source, pairs: Any, width: Any) -> None:
    """Copy runs of neighbouring words. A run's last square spills into lines that are filled later, or spare."""
    words, (_, _, image_width, per_pixel), _, _, down, across = source
    height = SIDE * len(width)
    together = across.kernel if across.dilation == 1 else 1  # pixels in a run
    done = 0
    for y in range(down.kernel):
        for x in range(0, across.kernel, together):
            run = (y * down.dilation * image_width + x * across.dilation) * per_pixel
            for start in range(0, together * per_pixel, _AT_ONCE):
                count = min(together * per_pixel - start, _AT_ONCE)
                for row in range(0, height, SIDE):
                    for word in range(0, count, SIDE):
                        in_source = by_table(run + start + word, row_starts, np.uint64(row))
                        copy_transposed(lines, evenly(done + word * height + row, height), words, in_source)
                for _ in range(count):
                    line = biased(load(lines, done, width))
                    if pairs is not None:
                        line = split_words(line)
                    store(lines, done, line)
                    done += height


@part
def _multiply(
    totals: Any,
    tile: Any,
    scales: Any,
    blocks_a_scale: int,
    stream: Stream,
    pairs: Any,
    out: Any,
    first: int,
    last: int,
    width: Any,
) -> None:
    """Fill ``totals`` with a line for each output from ``first`` to ``last``, and prefetch for ``out``."""
    starts, offsets, weights, lines, affine = stream
    height, outputs = SIDE * len(width), affine.shape[1]
    flat = out.reshape(-1)
    blocks = len(offsets) // outputs
    for block in range(blocks):
        inputs = tile[block * BLOCK_WORDS * height :]
        scale = load(scales, block // blocks_a_scale * height, width)
        for output in range(first, last):
            segment = np.uint64(block * outputs + output)
            sums = filled(offsets[segment], width)
            entry, end = np.uint64(starts[segment]), np.uint64(starts[segment + np.uint64(1)])
            while entry < end:  # a range would take two more instructions
                if pairs is None:
                    sums = add_dots(sums, load(inputs, lines[entry] * height, width), filled(weights[entry], width))
                else:
                    one, other = lines[entry + entry], lines[entry + entry + np.uint64(1)]
                    sums = add_pairs(sums, inputs, one * (height // WORD), other * (height // WORD), weights, entry)
                entry += np.uint64(1)
            prefetch(lines, (1 if pairs is None else 2) * starts[segment] + _AHEAD)
            prefetch(weights, starts[segment] + _AHEAD)
            for line in range(2):  # a large layer's weights push the next block out of the cache
                prefetch(inputs, BLOCK_WORDS * height + (2 * (output - first) + line) * _CACHE_LINE)
            at = (output - first) * height
            total = load(totals, at, width) if block else filled(np.float32(0), width)
            total = multiply_add(as_floats(sums), scale, total)
            if block == blocks - 1:
                total = multiply_add(total, filled(affine[0, output], width), filled(affine[1, output], width))
                for row in range(output % _SHARE, len(out), _SHARE):
                    prefetch(flat, row * outputs + output)
            store(totals, at, total)


@part
def _write(out: Any, totals: Any, height: int, first: int, last: int) -> None:
    rows, outputs = out.shape
    flat = out.reshape(-1)
    whole_rows, whole = rows - rows % SIDE, last - (last - first) % SIDE
    for row in range(0, whole_rows, SIDE):
        for output in range(first, whole, SIDE):
            in_totals = evenly((output - first) * height + row, height)
            copy_transposed(flat, evenly(row * outputs + output, outputs), totals, in_totals)
    for row in range(rows):
        for output in range(whole if row < whole_rows else first, last):
            flat[np.uint64(row * outputs + output)] = totals[np.uint64((output - first) * height + row)]
