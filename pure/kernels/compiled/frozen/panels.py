"""A frozen linear layer on a few rows. That is bound by memory, so the kernel reads the packed weight as it is."""

from typing import Any

import numpy as np

from ...frozen.definition import BLOCK
from ...frozen.packing import PANEL
from ..jit import part
from ..tiles import aligned
from ..vectors import filled, load, multiply_add, store
from .expansion import next_words
from .words import BIAS, PANEL_WIDTH, add_dots, as_floats, biased, for_each_row, spread_rows, store_rows


@part
def undo_bias(offsets: Any, source: Any) -> None:
    """For each block of each row of int8 inputs, find the start of its sums that makes up for biased weights."""
    for row in range(len(source)):
        for block in range(offsets.shape[1]):
            offsets[row, block] = -BIAS * _sum(source[row][block * BLOCK : (block + 1) * BLOCK])


@part
def _sum(values: Any) -> Any:
    total = np.int32(0)
    for index in range(np.uint64(len(values))):
        total = np.int32(total + values[index])
    return total


@part
def multiply_panels(
    start: int,
    stop: int,
    out: Any,
    words: Any,
    scales: Any,
    offsets: Any,
    per_block: int,
    values: Any,
    bits: Any,
    starts: Any,
    affine: Any,
    rows: Any,
) -> None:
    """A vector has the outputs of one panel for each item of the tuple ``rows``. ``starts`` are those of the panels."""
    (height, width), length, blocks = out.shape, words.shape[1], scales.shape[1]
    words_flat, scales_flat, offsets_flat = words.reshape(-1), scales.reshape(-1), offsets.reshape(-1)
    out_flat = out.reshape(-1)
    for panel in range(start, stop):
        scale = for_each_row(load(affine[0], panel * PANEL, PANEL_WIDTH), rows)
        bias = for_each_row(load(affine[1], panel * PANEL, PANEL_WIDTH), rows)
        for row in range(0, height, len(rows)):
            position = starts[panel]
            total = for_each_row(filled(np.float32(0), PANEL_WIDTH), rows)
            for block in range(blocks):
                sums = spread_rows(offsets_flat, row * blocks + block, blocks, rows)
                for word in range(block * per_block, min((block + 1) * per_block, length)):
                    weights, position = next_words(values, position, bits, panel * length + word)
                    inputs = spread_rows(words_flat, row * length + word, length, rows)
                    sums = add_dots(sums, for_each_row(biased(weights), rows), inputs)
                total = multiply_add(
                    as_floats(sums), spread_rows(scales_flat, row * blocks + block, blocks, rows), total
                )
            store_rows(out_flat, row * width + panel * PANEL, width, multiply_add(total, scale, bias))


@part
def expand_and_multiply_panels(
    first_thread: int,
    last_thread: int,
    expanded: Any,
    expanded_starts: Any,
    inputs: tuple[Any, ...],
    values: Any,
    bits: Any,
    starts: Any,
    affine: Any,
    rows: Any,
) -> None:
    """Expand each panel once, into the thread's row of ``expanded``, and multiply it by all rows as a dense one.

    ``expanded_starts`` are all zero. ``inputs`` has the arguments of :func:`multiply_panels` before ``values``.
    """
    own, panels, threads = expanded[first_thread], len(starts), len(expanded)
    own, length = own[aligned(own)], inputs[1].shape[1]
    for panel in range(panels * first_thread // threads, panels * last_thread // threads):
        position = starts[panel]
        for word in range(length):
            weights, position = next_words(values, position, bits, panel * length + word)
            store(own, word * PANEL, weights)
        multiply_panels(panel, panel + 1, *inputs, own.view(values.dtype), None, expanded_starts, affine, rows)
