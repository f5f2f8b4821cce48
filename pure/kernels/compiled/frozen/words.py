"""Vector instructions on words. A word is a float32, or an int32 that holds four int8 values.

Each has a form for AVX-512, one for AVX2, and a plain one that LLVM compiles for any processor.
"""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ...frozen.packing import PANEL, WORD
from ..vectors import LANE, SHORT, SIDE, Vector, address_of, call, fused, shuffle, splat
from .processor import HAS_AVX2, HAS_VNNI
from .registers import BYTE, INDEX, by_register, joined, pieces_of, viewed_as

BIAS = 128 if HAS_VNNI else 0
"""What :func:`biased` adds to each int8 value, since VNNI takes one of its factors unsigned."""
PANEL_WIDTH = (0,) * (PANEL // SIDE)
"""The ``width`` of a vector that has a word for each output of a panel."""


def _dot_with_vnni(builder: Any, sums: Any, unsigned: Any, signed: Any) -> Any:
    return call(builder, "llvm.x86.avx512.vpdpbusd.512", sums.type, sums, unsigned, signed)


def _dot_with_avx2(builder: Any, sums: Any, first: Any, second: Any) -> Any:
    """The sign of ``second`` moves to ``first``. No value is then above 127, so the 16-bit sums cannot saturate."""
    first, second = viewed_as(builder, first, BYTE), viewed_as(builder, second, BYTE)
    sizes, signed = (call(builder, "llvm.x86.avx2.psign.b", first.type, one, second) for one in (second, first))
    pairs = call(builder, "llvm.x86.avx2.pmadd.ub.sw", ir.VectorType(SHORT, 16), sizes, signed)
    return builder.add(sums, call(builder, "llvm.x86.avx2.pmadd.wd", sums.type, pairs, pairs.type([1] * 16)))


def _plain_dot(builder: Any, sums: Any, first: Any, second: Any) -> Any:
    """In 16 bits, where the sum of two products fits."""

    def halves(vector: Any, bits: int) -> tuple[Any, Any]:
        shift = vector.type([bits] * vector.type.count)
        return builder.ashr(builder.shl(vector, shift), shift), builder.ashr(vector, shift)

    factors = (halves(viewed_as(builder, one, SHORT), 8) for one in (first, second))
    pairs = builder.add(*map(builder.mul, *factors))
    return builder.add(sums, builder.add(*halves(viewed_as(builder, pairs, LANE), 16)))


def _dot(builder: Any, sums: Any, first: Any, second: Any) -> Any:
    if sums.type.element != LANE:
        return fused(builder, first, second, sums)
    if HAS_VNNI:
        return by_register(builder, _dot_with_vnni, 16, sums, first, second)
    return by_register(builder, _dot_with_avx2 if HAS_AVX2 else _plain_dot, 8, sums, first, second)


@intrinsic
def add_dots(typing: Any, sums: Any, first: Any, second: Any) -> Any:
    """Add to each of ``sums`` the dot product of a word of ``first``, which is :func:`biased`, and of ``second``."""
    return sums(sums, sums, sums), lambda context, builder, _, args: _dot(builder, *args)


@intrinsic
def biased(typing: Any, words: Any) -> Any:
    """With ``BIAS`` added to each int8 value. Floats stay as they are."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if words.dtype == types.float32:
            return args[0]
        return builder.xor(args[0], args[0].type([BIAS * 0x01010101] * words.length))

    return words(words), generate


@intrinsic
def as_floats(typing: Any, sums: Any) -> Any:
    floats = Vector(types.float32, sums.length)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return args[0] if sums == floats else builder.sitofp(args[0], context.get_value_type(floats))

    return floats(sums), generate


@intrinsic
def for_each_row(typing: Any, panel: Any, rows: Any) -> Any:
    """A copy of a panel's vector for each item of the tuple ``rows``."""
    result = Vector(panel.dtype, panel.length * len(rows))
    return result(panel, rows), lambda context, builder, _, args: joined(builder, [args[0]] * len(rows))


def _row_addresses(context: Any, builder: Any, array: Any, args: Any, rows: int, length: int) -> list[Any]:
    """``args`` start with the array, an index, and the step from one row to the next."""
    indices = [builder.add(args[1], builder.mul(args[2], INDEX(row))) for row in range(rows)]
    return [address_of(context, builder, array, args[0], index, length) for index in indices]


@intrinsic
def spread_rows(typing: Any, array: Any, index: Any, step: Any, rows: Any) -> Any:
    """For each item of ``rows``, a panel's vector that is filled with one entry: at ``index``, then ``step`` on."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        entries = [builder.load(one, align=1) for one in _row_addresses(context, builder, array, args, len(rows), 1)]
        return joined(builder, [shuffle(builder, entry, entry, [0] * PANEL) for entry in entries])

    return Vector(array.dtype, PANEL * len(rows))(array, types.int64, types.int64, rows), generate


@intrinsic
def store_rows(typing: Any, array: Any, index: Any, step: Any, vector: Any) -> Any:
    """Write each row's panel of ``vector``: at ``index``, then ``step`` on."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        panels = pieces_of(builder, args[3], PANEL)
        addresses = _row_addresses(context, builder, array, args, len(panels), PANEL)
        for panel, address in zip(panels, addresses, strict=True):
            builder.store(panel, address, align=1)
        return context.get_dummy_value()

    return types.none(array, types.int64, types.int64, vector), generate


@intrinsic
def split_words(typing: Any, words: Any) -> Any:
    """From a word for each row, four lines of a byte for each row, in the order that :func:`add_pairs` undoes."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def interleaved(pair: Sequence[Any], entry: Any) -> list[Any]:
            return _unpacked(builder, [viewed_as(builder, one, entry) for one in pair])

        by_feature = [lane + 4 * row + feature for lane in range(0, 64, 16) for feature in range(4) for row in range(4)]
        registers = [viewed_as(builder, one, BYTE) for one in pieces_of(builder, args[0], 16)]
        registers = [shuffle(builder, one, one, by_feature) for one in registers]
        lines = []  # for each 64 rows, its four
        for at in range(0, len(registers), 4):
            first, second = (interleaved(registers[at + pair : at + pair + 2], BYTE) for pair in (0, 2))
            lines.append([line for pair in zip(first, second, strict=True) for line in interleaved(pair, INDEX)])
        return viewed_as(builder, joined(builder, [piece for line in zip(*lines, strict=True) for piece in line]), LANE)

    return words(words), generate


def _unpacked(builder: Any, pair: Sequence[Any]) -> list[Any]:
    """Entries of two vectors in turn: one vector from the low half of each 16 bytes, and one from the high half."""
    first, second = pair
    count, half = first.type.count, 64 // first.type.element.width
    low = [lane + place + side for lane in range(0, count, 2 * half) for place in range(half) for side in (0, count)]
    return [shuffle(builder, first, second, [place + start for place in low]) for start in (0, half)]


@intrinsic
def add_pairs(typing: Any, sums: Any, tile: Any, first: Any, second: Any, weights: Any, index: Any) -> Any:
    """Add to each row's sum its bytes in the lines ``first`` and ``second`` of a tile, times two weights.

    These are the low bytes of ``weights[index]``. The high bytes of that word, and of the one before it, are zero.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lines = [
            builder.load(address_of(context, builder, tile, args[1], at, sums.length // WORD), align=1)
            for at in args[2:4]
        ]
        address = builder.bitcast(address_of(context, builder, weights, args[4], args[5], 1), SHORT.as_pointer())
        words = [builder.bitcast(builder.gep(address, [INDEX(back)]), LANE.as_pointer()) for back in (0, -1)]
        factors = [splat(builder, builder.load(word, align=1), 16) for word in words]
        inputs, others = [], []
        for pair in zip(*(pieces_of(builder, viewed_as(builder, line, BYTE), 64) for line in lines), strict=True):
            for words_of_two_rows in _unpacked(builder, pair):  # each of the two factors picks one row
                inputs += [viewed_as(builder, words_of_two_rows, LANE)] * 2
                others += factors
        return _dot(builder, args[0], joined(builder, inputs), joined(builder, others))

    return sums(sums, tile, types.int64, types.int64, weights, types.int64), generate
