"""Expand a packed weight: move each kept value to the place of its bit, with zeros in between."""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ...frozen.packing import PANEL, WORD
from ..vectors import LANE, SHORT, Vector, address_of, call, fetch_ahead, shuffle
from .processor import HAS_AVX2, HAS_AVX512, HAS_VBMI2
from .registers import BYTE, INDEX, by_register, joined, viewed_as

_AHEAD = 8192  # bytes of weights. The processor's own prefetching stops at the end of each page.
_MISSING = 0x80  # as an index, it makes pshufb write a zero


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
    rows = builder.bitcast(table, ir.VectorType(BYTE, 8).as_pointer())
    order = builder.load(builder.gep(rows, [builder.zext(bits, INDEX)]), align=1)
    order = builder.sext(order, ir.VectorType(LANE, 8))
    if HAS_AVX2:
        moved = call(builder, "llvm.x86.avx2.permps", entries.type, entries, order)
    else:
        moved, within = entries, builder.and_(order, order.type([7] * 8))
        for place in map(LANE, range(8)):
            entry = builder.extract_element(entries, builder.extract_element(within, place))
            moved = builder.insert_element(moved, entry, place)
    return builder.select(builder.icmp_signed("<", order, order.type(None)), entries.type(None), moved)


def _pshufb(builder: Any, entries: Any, indices: Any) -> Any:
    """Within each 16 bytes, the entries that the low four bits of ``indices`` name."""
    return call(builder, "llvm.x86.avx2.pshuf.b", entries.type, entries, indices)


def _looked_up(builder: Any, table: Sequence[int], indices: Any) -> Any:
    return by_register(builder, _pshufb, 32, indices.type([*table] * (indices.type.count // 16)), indices)


def _times(builder: Any, vector: Any, entry: Any, factors: Sequence[int]) -> Any:
    """The bytes of ``vector``, taken as numbers of the type ``entry``, times ``factors`` in turn."""
    numbers = viewed_as(builder, vector, entry)
    repeated = numbers.type([*factors] * (numbers.type.count // len(factors)))
    return viewed_as(builder, builder.mul(numbers, repeated), BYTE)


def _expanded_by_counting(builder: Any, entries: Any, bits: Any) -> Any:
    """The 128 bytes of a panel's words, in four registers of AVX2. Each half of a register is expanded apart.

    A byte's index is the number of bits that are set before its own: in the earlier words of its half, and in its word.
    """
    # A nibble has a word's bits. All 32 fit in one register, each in the same half as its word.
    bits = builder.bitcast(bits, ir.VectorType(BYTE, 16))
    order = [4 * register + 2 * half + byte for half in (0, 1) for register in range(4) for byte in (0, 1)]
    pairs = builder.zext(shuffle(builder, bits, bits, order), ir.VectorType(SHORT, 16))
    pairs = builder.or_(pairs, builder.shl(pairs, pairs.type([4] * 16)))
    nibbles = viewed_as(builder, builder.and_(pairs, pairs.type([0x0F0F] * 16)), BYTE)
    places = [16 * half + 4 * register + word for register in range(4) for half in (0, 1) for word in range(4)]

    counts = _looked_up(builder, [nibble.bit_count() for nibble in range(16)], nibbles)
    earlier = _times(builder, counts, LANE, [0x01010100])  # in each four bytes, the sum of those before
    earlier = shuffle(builder, earlier, earlier, [place for place in places for _ in range(WORD)])

    # Each byte gets its word's nibble, shifted so that its own bit has the value 8.
    zero = 32  # the place of the second vector's first byte
    twice = shuffle(builder, nibbles, nibbles.type(None), [at for place in places for at in (place, zero, place, zero)])
    shifted = _times(builder, twice, SHORT, [0x0408, 0x0102])
    within = _looked_up(builder, [(one & 7).bit_count() if one & 8 else _MISSING for one in range(16)], shifted)
    return by_register(builder, _pshufb, 32, entries, builder.add(earlier, within))


def _method(is_float: bool) -> tuple[Callable[..., Any], int, int]:
    """How this processor expands, how many entries it takes at once, and how many of those come from one load."""
    if HAS_AVX512 if is_float else HAS_VBMI2:
        length = 16 if is_float else 64
        return _expanded_at_once, length, length
    if HAS_AVX2 and not is_float:
        return _expanded_by_counting, PANEL * WORD, 16
    return _expanded_by_table, 8, 8


@intrinsic
def next_words(typing: Any, values: Any, position: Any, bits: Any, step: Any) -> Any:
    """A word for each output of a panel, and the position after them. ``values`` is read a little beyond that.

    Their entries are the ``values`` from ``position`` on, where the ``step``-th set of ``bits`` has ones. If ``bits``
    is ``None``, they all are.
    """
    is_float, is_dense = values.dtype == types.float32, bits == types.none
    count = PANEL if is_float else PANEL * WORD
    words = Vector(types.float32 if is_float else types.int32, PANEL)
    expand, at_once, a_load = _method(is_float)
    result = types.Tuple([words, types.int64])

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def bits_at(first: int, length: int) -> Any:
            index = builder.add(builder.mul(args[3], INDEX(count // 8)), INDEX(first // 8))
            address = address_of(context, builder, bits, args[2], index, length // 8)
            return builder.bitcast(address, ir.IntType(length).as_pointer())

        position, pieces = args[1], []
        for start in range(0, count, at_once):
            loads = []
            for first in range(start, start + at_once, a_load):
                address = address_of(context, builder, values, args[0], position, a_load)
                if first % (count // 2) == 0:
                    fetch_ahead(builder, address, _AHEAD, level=2)
                loads.append(builder.load(address, align=1))
                taken = INDEX(a_load)
                if not is_dense:
                    taken = builder.ctpop(builder.zext(builder.load(bits_at(first, a_load), align=1), INDEX))
                position = builder.add(position, taken)
            entries = joined(builder, loads)
            if not is_dense:
                entries = expand(builder, entries, builder.load(bits_at(start, at_once), align=1))
                if start == 0:
                    fetch_ahead(builder, bits_at(0, at_once), _AHEAD, level=2)
            pieces.append(entries)
        vector = builder.bitcast(joined(builder, pieces), context.get_value_type(words))
        return context.make_tuple(builder, result, [vector, position])

    return result(values, types.int64, bits, types.int64), generate
