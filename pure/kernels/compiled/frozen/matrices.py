"""A frozen linear layer in int8 with Intel's AMX, which multiplies dense matrices faster than all but a few zeros save.

A panel is laid out as AMX takes a weight. So the kernel expands one block of it at a time, and keeps no second form.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ...frozen.definition import BLOCK
from ...frozen.packing import PANEL, WORD
from ..jit import part
from ..vectors import address_of, call, filled, load, multiply_add, store
from .expansion import next_words
from .registers import BYTE, INDEX
from .words import PANEL_WIDTH, as_floats

STEP = 16
"""A register of AMX has this many rows of this many words."""
ROWS = 2 * STEP
"""The rows that are multiplied at once. The inputs must be padded to a multiple of these, and of ``STEP`` words."""
CHUNK = 4 * ROWS
"""The rows that share one expansion of the weights. Their sums stay in the first-level cache."""

_BLOCK_WORDS = BLOCK // WORD
_SCRATCH = CHUNK * PANEL
# Registers 0 to 3 hold sums, for two halves of the rows by two halves of a panel. Those halves are in the others.
_HALVES_OF_SUMS = [(0, 0), (0, 1), (1, 0), (1, 1)]
_INPUTS, _WEIGHTS = 4, 6
# The first palette. Then, for eight of 16 registers, the bytes of a row and the number of rows.
_SHAPES = bytes([1] + [0] * 15 + [STEP * WORD, 0] * 8 + [0] * 16 + [STEP] * 8 + [0] * 8)


def _emit(builder: Any, name: str, registers: list[int], *args: Any) -> None:
    call(builder, f"llvm.x86.{name}", ir.VoidType(), *map(BYTE, registers), *args)


def _place(context: Any, builder: Any, kind: Any, array: Any, index: Any, stride: Any) -> tuple[Any, Any]:
    """The address of a register's contents, whose rows are ``stride`` words apart, and that stride in bytes."""
    address_of(context, builder, kind, array, builder.add(index, builder.mul(stride, INDEX(STEP - 1))), STEP)
    first = address_of(context, builder, kind, array, index, STEP)
    return builder.bitcast(first, cgutils.voidptr_t), builder.mul(stride, INDEX(WORD))


@intrinsic
def _take_registers(typing: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        shapes = cgutils.global_constant(builder.module, "regrow_register_shapes", cgutils.make_bytearray(_SHAPES))
        _emit(builder, "ldtilecfg", [], builder.bitcast(shapes, cgutils.voidptr_t))

    return types.none(), generate


@intrinsic
def _release_registers(typing: Any) -> Any:
    return types.none(), lambda context, builder, *_: _emit(builder, "tilerelease", [])


@intrinsic
def _add_products(typing: Any, words: Any, index: Any, stride: Any, weights: Any, start: Any) -> Any:
    """Add to the sums the product of ``STEP`` words: of ``ROWS`` rows from ``index`` on, and of a panel."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        for sums, (down, across) in enumerate(_HALVES_OF_SUMS):
            if not across:
                first = builder.add(args[1], builder.mul(args[2], INDEX(down * STEP)))
                inputs = _place(context, builder, words, args[0], first, args[2])
                _emit(builder, "tileloaddt164", [_INPUTS + down], *inputs)
            if not down:
                first = builder.add(args[4], INDEX(across * STEP))
                panel = _place(context, builder, weights, args[3], first, INDEX(PANEL))
                _emit(builder, "tileloadd64", [_WEIGHTS + across], *panel)
            _emit(builder, "tdpbssd", [sums, _INPUTS + down, _WEIGHTS + across])

    return types.none(words, types.int64, types.int64, weights, types.int64), generate


@intrinsic
def _move_sums(typing: Any, target: Any) -> Any:
    """Write the sums to ``target``, a panel for each row, and clear them."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        for sums, (down, across) in enumerate(_HALVES_OF_SUMS):
            first = INDEX((down * PANEL + across) * STEP)
            _emit(builder, "tilestored64", [sums], *_place(context, builder, target, args[0], first, INDEX(PANEL)))
            _emit(builder, "tilezero", [sums])

    return types.none(target), generate


@intrinsic
def _on_the_stack(typing: Any, like: Any) -> Any:
    """An array of ``_SCRATCH`` values of this type, from the start of a cache line."""
    kind = types.Array(like, 1, "C")

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        room, array = cgutils.alloca_once(builder, args[0].type, _SCRATCH), context.make_array(kind)(context, builder)
        room.align = STEP * WORD
        context.populate_array(
            array, data=room, shape=[INDEX(_SCRATCH)], strides=[INDEX(WORD)], itemsize=WORD, meminfo=None
        )
        return array._getvalue()

    return kind(like), generate


@part
def multiply_matrices(
    start: int,
    stop: int,
    out: Any,
    words: Any,
    scales: Any,
    length: int,
    values: Any,
    bits: Any,
    starts: Any,
    affine: Any,
) -> None:
    """There is an item for each chunk of rows and each panel. A row of the weight has ``length`` words."""
    weights, sums, totals = _on_the_stack(np.int32(0)), _on_the_stack(np.int32(0)), _on_the_stack(np.float32(0))
    inputs, stride = words.reshape(-1), words.shape[1]
    _take_registers()
    for item in range(start, stop):
        chunk, panel = divmod(item, len(starts))
        first, position = chunk * CHUNK, starts[panel]
        height = min(CHUNK, len(out) - first)
        for row in range(height):
            store(totals, row * PANEL, filled(np.float32(0), PANEL_WIDTH))
        for block in range(scales.shape[1]):
            offset = block * _BLOCK_WORDS
            count = min(_BLOCK_WORDS, length - offset)
            for word in range(count):  # any words beyond these meet inputs that are zero
                expanded, position = next_words(values, position, bits, panel * length + offset + word)
                store(weights, word * PANEL, expanded)
            for top in range(0, height, ROWS):
                for word in range(0, count, STEP):
                    _add_products(inputs, (first + top) * stride + offset + word, stride, weights, word * PANEL)
                _move_sums(sums)
                for row in range(top, min(top + ROWS, height)):
                    own = as_floats(load(sums, (row - top) * PANEL, PANEL_WIDTH))
                    scale = filled(scales[np.uint64(first + row), np.uint64(block)], PANEL_WIDTH)
                    store(totals, row * PANEL, multiply_add(own, scale, load(totals, row * PANEL, PANEL_WIDTH)))
        _write_panel(out[first : first + height], totals, affine, panel * PANEL)
    _release_registers()


@part
def _write_panel(out: Any, totals: Any, affine: Any, column: int) -> None:
    scale, bias, flat = load(affine[0], column, PANEL_WIDTH), load(affine[1], column, PANEL_WIDTH), out.reshape(-1)
    height, width = out.shape
    for row in range(height):
        result = multiply_add(load(totals, row * PANEL, PANEL_WIDTH), scale, bias)
        if column + PANEL <= width:
            store(flat, row * width + column, result)
        else:
            store(totals, 0, result)
            for output in range(column, width):
                out[row, output] = totals[output - column]
