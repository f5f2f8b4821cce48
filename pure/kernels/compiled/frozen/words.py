"""Vector instructions on words. A word is a float32, or an int32 that holds four int8 values.

Each has a form for AVX-512, one for AVX2, and a plain one that LLVM compiles for any processor.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ...frozen.packing import PANEL, WORD
from ..vectors import LANE, Vector, address_of, call, fetch_ahead, fused, shuffle, splat
from .processor import HAS_AVX2, HAS_AVX512, HAS_VBMI2, HAS_VNNI

BIAS = 128 if HAS_VNNI else 0
"""What :func:`biased` adds to each int8 value, since VNNI takes one of its factors unsigned."""

_BYTE, _SHORT, _INDEX = ir.IntType(8), ir.IntType(16), ir.IntType(64)
_AHEAD = 8192  # bytes of weights. The processor's own prefetching stops at the end of each page.
_MISSING = 0x80  # as an index, it makes pshufb write a zero


def _as(builder: Any, vector: Any, entry: Any) -> Any:
    """The same bits, as a vector of another integer type."""
    return builder.bitcast(vector, ir.VectorType(entry, vector.type.count * vector.type.element.width // entry.width))


def _joined(builder: Any, vectors: Sequence[Any]) -> Any:
    """One vector of a power of two of equally long ones."""
    while len(vectors) > 1:
        order = range(2 * vectors[0].type.count)
        vectors = [shuffle(builder, *pair, order) for pair in zip(vectors[::2], vectors[1::2], strict=True)]
    return vectors[0]


def _pieces(builder: Any, vector: Any, length: int) -> list[Any]:
    return [shuffle(builder, vector, vector, range(at, at + length)) for at in range(0, vector.type.count, length)]


def _by_register(builder: Any, emit: Callable[..., Any], words: int, *vectors: Any) -> Any:
    pieces = zip(*(_pieces(builder, vector, words) for vector in vectors), strict=True)
    return _joined(builder, [emit(builder, *piece) for piece in pieces])


def _dot_with_vnni(builder: Any, sums: Any, unsigned: Any, signed: Any) -> Any:
    return call(builder, "llvm.x86.avx512.vpdpbusd.512", sums.type, sums, unsigned, signed)


def _dot_with_avx2(builder: Any, sums: Any, first: Any, second: Any) -> Any:
    """The sign of ``second`` moves to ``first``. No value is then above 127, so the 16-bit sums cannot saturate."""
    first, second = _as(builder, first, _BYTE), _as(builder, second, _BYTE)
    sizes, signed = (call(builder, "llvm.x86.avx2.psign.b", first.type, one, second) for one in (second, first))
    pairs = call(builder, "llvm.x86.avx2.pmadd.ub.sw", ir.VectorType(_SHORT, 16), sizes, signed)
    return builder.add(sums, call(builder, "llvm.x86.avx2.pmadd.wd", sums.type, pairs, pairs.type([1] * 16)))


def _plain_dot(builder: Any, sums: Any, first: Any, second: Any) -> Any:
    """In 16 bits, where the sum of two products fits."""

    def halves(vector: Any, bits: int) -> tuple[Any, Any]:
        shift = vector.type([bits] * vector.type.count)
        return builder.ashr(builder.shl(vector, shift), shift), builder.ashr(vector, shift)

    factors = (halves(_as(builder, one, _SHORT), 8) for one in (first, second))
    pairs = builder.add(*map(builder.mul, *factors))
    return builder.add(sums, builder.add(*halves(_as(builder, pairs, LANE), 16)))


def _dot(builder: Any, sums: Any, first: Any, second: Any) -> Any:
    if sums.type.element != LANE:
        return fused(builder, first, second, sums)
    if HAS_VNNI:
        return _by_register(builder, _dot_with_vnni, 16, sums, first, second)
    return _by_register(builder, _dot_with_avx2 if HAS_AVX2 else _plain_dot, 8, sums, first, second)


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
    return result(panel, rows), lambda context, builder, _, args: _joined(builder, [args[0]] * len(rows))


def _row_addresses(context: Any, builder: Any, array: Any, args: Any, rows: int, length: int) -> list[Any]:
    """``args`` start with the array, an index, and the step from one row to the next."""
    indices = [builder.add(args[1], builder.mul(args[2], _INDEX(row))) for row in range(rows)]
    return [address_of(context, builder, array, args[0], index, length) for index in indices]


@intrinsic
def spread_rows(typing: Any, array: Any, index: Any, step: Any, rows: Any) -> Any:
    """For each item of ``rows``, a panel's vector that is filled with one entry: at ``index``, then ``step`` on."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        entries = [builder.load(one, align=1) for one in _row_addresses(context, builder, array, args, len(rows), 1)]
        return _joined(builder, [shuffle(builder, entry, entry, [0] * PANEL) for entry in entries])

    return Vector(array.dtype, PANEL * len(rows))(array, types.int64, types.int64, rows), generate


@intrinsic
def store_rows(typing: Any, array: Any, index: Any, step: Any, vector: Any) -> Any:
    """Write each row's panel of ``vector``: at ``index``, then ``step`` on."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        panels = _pieces(builder, args[3], PANEL)
        addresses = _row_addresses(context, builder, array, args, len(panels), PANEL)
        for panel, address in zip(panels, addresses, strict=True):
            builder.store(panel, address, align=1)
        return context.get_dummy_value()

    return types.none(array, types.int64, types.int64, vector), generate


def _expanded_at_once(builder: Any, entries: Any, bits: Any) -> Any:
    name = f"llvm.x86.avx512.mask.expand.v{entries.type.count}{entries.type.element.intrinsic_name}"
    flags = builder.bitcast(bits, ir.VectorType(cgutils.bool_t, entries.type.count))
    return call(builder, name, entries.type, entries, entries.type(None), flags)


def _expanded_by_table(builder: Any, entries: Any, bits: Any) -> Any:
    """Eight entries. For each byte of bits, a table has the index that each place takes its entry from."""
    table = builder.module.globals.get("regrow_expansions")
    if table is None:
        indices = [
            (byte & ((1 << place) - 1)).bit_count() if byte >> place & 1 else _MISSING
            for byte in range(256)
            for place in range(8)
        ]
        table = cgutils.global_constant(builder.module, "regrow_expansions", cgutils.make_bytearray(bytes(indices)))
    rows = builder.bitcast(table, ir.VectorType(_BYTE, 8).as_pointer())
    order = builder.load(builder.gep(rows, [builder.zext(bits, _INDEX)]), align=1)
    if HAS_AVX2 and entries.type.element == _BYTE:
        wide = [shuffle(builder, one, one.type(ir.Undefined), range(16)) for one in (entries, order)]
        return _pieces(builder, call(builder, "llvm.x86.ssse3.pshuf.b.128", wide[0].type, *wide), 8)[0]
    order = builder.sext(order, ir.VectorType(LANE, 8))
    if HAS_AVX2:
        moved = call(builder, "llvm.x86.avx2.permps", entries.type, entries, order)
    else:
        moved, within = entries, builder.and_(order, order.type([7] * 8))
        for place in map(LANE, range(8)):
            entry = builder.extract_element(entries, builder.extract_element(within, place))
            moved = builder.insert_element(moved, entry, place)
    return builder.select(builder.icmp_signed("<", order, order.type(None)), entries.type(None), moved)


@intrinsic
def next_words(typing: Any, values: Any, position: Any, bits: Any, step: Any) -> Any:
    """A word for each output of a panel, and the position after them. ``values`` is read a little beyond that.

    Their entries are the ``values`` from ``position`` on, where the ``step``-th set of ``bits`` has ones. If ``bits``
    is ``None``, they all are.
    """
    is_float = values.dtype == types.float32
    count = PANEL if is_float else PANEL * WORD
    words = Vector(types.float32 if is_float else types.int32, PANEL)
    at_once = HAS_AVX512 if is_float else HAS_VBMI2
    length, expand = (count // 2, _expanded_at_once) if at_once else (8, _expanded_by_table)
    result = types.Tuple([words, types.int64])

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        position, pieces = args[1], []
        for first in range(0, count, length):
            address = address_of(context, builder, values, args[0], position, length)
            if first % (count // 2) == 0:
                fetch_ahead(builder, address, _AHEAD, level=2)
            entries, taken = builder.load(address, align=1), _INDEX(length)
            if bits != types.none:
                index = builder.add(builder.mul(args[3], _INDEX(count // 8)), _INDEX(first // 8))
                address = address_of(context, builder, bits, args[2], index, length // 8)
                flags = builder.load(builder.bitcast(address, ir.IntType(length).as_pointer()), align=1)
                entries, taken = expand(builder, entries, flags), builder.ctpop(builder.zext(flags, _INDEX))
                if first == 0:
                    fetch_ahead(builder, address, _AHEAD, level=2)
            pieces.append(entries)
            position = builder.add(position, taken)
        vector = builder.bitcast(_joined(builder, pieces), context.get_value_type(words))
        return context.make_tuple(builder, result, [vector, position])

    return result(values, types.int64, bits, types.int64), generate


@intrinsic
def split_words(typing: Any, words: Any) -> Any:
    """From a word for each row, four lines of a byte for each row, in the order that :func:`add_pairs` undoes."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def interleaved(pair: Sequence[Any], entry: Any) -> list[Any]:
            return _unpacked(builder, [_as(builder, one, entry) for one in pair])

        by_feature = [lane + 4 * row + feature for lane in range(0, 64, 16) for feature in range(4) for row in range(4)]
        registers = [_as(builder, one, _BYTE) for one in _pieces(builder, args[0], 16)]
        registers = [shuffle(builder, one, one, by_feature) for one in registers]
        lines = []  # for each 64 rows, its four
        for at in range(0, len(registers), 4):
            first, second = (interleaved(registers[at + pair : at + pair + 2], _BYTE) for pair in (0, 2))
            lines.append([line for pair in zip(first, second, strict=True) for line in interleaved(pair, _INDEX)])
        return _as(builder, _joined(builder, [piece for line in zip(*lines, strict=True) for piece in line]), LANE)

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
        address = builder.bitcast(address_of(context, builder, weights, args[4], args[5], 1), _SHORT.as_pointer())
        words = [builder.bitcast(builder.gep(address, [_INDEX(back)]), LANE.as_pointer()) for back in (0, -1)]
        factors = [splat(builder, builder.load(word, align=1), 16) for word in words]
        inputs, others = [], []
        for pair in zip(*(_pieces(builder, _as(builder, line, _BYTE), 64) for line in lines), strict=True):
            for words_of_two_rows in _unpacked(builder, pair):  # each of the two factors picks one row
                inputs += [_as(builder, words_of_two_rows, LANE)] * 2
                others += factors
        return _dot(builder, args[0], _joined(builder, inputs), _joined(builder, others))

    return sums(sums, tile, types.int64, types.int64, weights, types.int64), generate
