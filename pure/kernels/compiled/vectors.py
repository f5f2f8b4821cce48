"""Vector instructions for Numba. A vector of any length is one value, which LLVM spreads over the CPU's registers.

Loads and stores take an index into a flat, contiguous array. They check it only where Numba's bounds checks are on.
"""

import sys
from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

SIDE = 8
"""The length of the shortest vector, and the side of the squares that :func:`copy_transposed` takes."""
LANE = ir.IntType(32)
SHORT = ir.IntType(16)


class Vector(types.Type):
    """Numba's type of ``length`` entries of ``dtype``."""

    def __init__(self, dtype: Any, length: int) -> None:
        self.dtype, self.length = dtype, length
        super().__init__(f"vector({dtype}, {length})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.dtype).get_value_type(), vector.length))


def address_of(context: Any, builder: Any, kind: Any, array: Any, index: Any, length: int) -> Any:
    """A pointer to ``length`` entries from ``index`` on."""
    assert (kind.ndim, kind.layout) == (1, "C")
    fields = context.make_array(kind)(context, builder, array)
    if context.enable_boundscheck:
        for end in (index, builder.add(index, index.type(length - 1))):
            cgutils.do_boundscheck(context, builder, end, fields.nitems, 0)
    entry = context.get_data_type(kind.dtype)
    return builder.bitcast(builder.gep(fields.data, [index]), ir.VectorType(entry, length).as_pointer())


def shuffle(builder: Any, first: Any, second: Any, order: Sequence[int]) -> Any:
    """Emit a vector of the entries at ``order`` among those of ``first`` and ``second``."""
    return builder.shuffle_vector(first, second, ir.VectorType(LANE, len(order))(list(order)))


def splat(builder: Any, value: Any, length: int) -> Any:
    """Emit the instructions for a vector of ``length`` copies of ``value``."""
    one = builder.insert_element(ir.VectorType(value.type, 1)(None), value, LANE(0))
    return shuffle(builder, one, one, [0] * length)


def call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    """Emit a call of one of LLVM's intrinsics."""
    kind = ir.FunctionType(result, [one.type for one in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def fused(builder: Any, first: Any, second: Any, addend: Any) -> Any:
    """Emit ``first * second + addend``."""
    vector = addend.type
    return call(builder, f"llvm.fmuladd.v{vector.count}{vector.element.intrinsic_name}", vector, first, second, addend)


def fetch_ahead(builder: Any, address: Any, distance: int, level: int = 1) -> None:
    """Emit a prefetch of what lies ``distance`` bytes on, into this ``level`` of the cache. No address is an error."""
    ahead = builder.gep(builder.bitcast(address, cgutils.voidptr_t), [ir.IntType(64)(distance)])
    call(builder, "llvm.prefetch.p0", ir.VoidType(), ahead, LANE(0), LANE(4 - level), LANE(1))


def _halved(builder: Any, vector: Any) -> Any:
    half = vector.type.count // 2
    return builder.fadd(*(shuffle(builder, vector, vector, range(at, at + half)) for at in (0, half)))


def _total(builder: Any, vector: Any) -> Any:
    while vector.type.count > 1:
        vector = _halved(builder, vector)
    return builder.extract_element(vector, LANE(0))


@intrinsic
def filled(typing: Any, value: Any, width: Any) -> Any:
    """A vector of ``value``. ``width`` is a tuple, so that it is known when compiling: one item for each ``SIDE``."""
    vector = Vector(value, SIDE * len(width))
    return vector(value, width), lambda context, builder, _, args: splat(builder, args[0], vector.length)


@intrinsic
def load(typing: Any, array: Any, index: Any, width: Any) -> Any:
    """The vector of ``width`` that starts at ``array[index]``."""
    vector = Vector(array.dtype, SIDE * len(width))

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(address_of(context, builder, array, args[0], args[1], vector.length), align=1)

    return vector(array, types.int64, width), generate


@intrinsic
def store(typing: Any, array: Any, index: Any, vector: Any) -> Any:
    """Write ``vector`` from ``array[index]`` on."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(args[2], address_of(context, builder, array, args[0], args[1], vector.length), align=1)
        return context.get_dummy_value()

    return types.none(array, types.int64, vector), generate


@intrinsic
def prefetch(typing: Any, array: Any, index: Any) -> Any:
    """Have ``array[index]`` brought into the second-level cache. The index may be out of range."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(array)(context, builder, args[0]).data
        fetch_ahead(builder, builder.gep(data, [args[1]]), 0, level=2)
        return context.get_dummy_value()

    return types.none(array, types.int64), generate


@intrinsic
def gather(typing: Any, array: Any, indices: Any, index: Any, width: Any) -> Any:
    """The entries of ``array`` at the uint32 ``indices`` from ``index`` on. On many CPUs, AVX2's gather is slower."""
    vector = Vector(array.dtype, SIDE * len(width))

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        result = context.get_value_type(vector)(None)
        long = ir.IntType(64)
        for lane in range(0, vector.length, 2):  # loads are what limits it, so one fetches two indices
            address = address_of(context, builder, indices, args[1], builder.add(args[2], long(lane)), 2)
            both = builder.load(builder.bitcast(address, long.as_pointer()), align=1)
            halves = [builder.and_(both, long(0xFFFFFFFF)), builder.lshr(both, long(32))]
            for half, at in enumerate(halves if sys.byteorder == "little" else halves[::-1]):
                entry = builder.load(address_of(context, builder, array, args[0], at, 1))
                result = builder.insert_element(result, builder.extract_element(entry, LANE(0)), LANE(lane + half))
        return result

    return vector(array, indices, types.int64, width), generate


@intrinsic
def all_below(typing: Any, vector: Any, limit: Any) -> Any:
    """Whether every entry of a vector of uint32 is below ``limit``."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        beyond = builder.icmp_unsigned(">=", args[0], splat(builder, args[1], vector.length))
        return cgutils.is_null(builder, builder.bitcast(beyond, ir.IntType(vector.length)))

    return types.boolean(vector, types.uint32), generate


@intrinsic
def leading(typing: Any, vector: Any, count: Any) -> Any:
    """The first ``count`` entries, and zeros after them."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes = ir.VectorType(LANE, vector.length)(list(range(vector.length)))
        kept = builder.icmp_signed("<", lanes, splat(builder, args[1], vector.length))
        return builder.select(kept, args[0], args[0].type(None))

    return vector(vector, types.int32), generate


@intrinsic
def multiply_add(typing: Any, first: Any, second: Any, addend: Any) -> Any:
    """``first * second + addend``."""
    return addend(addend, addend, addend), lambda context, builder, _, args: fused(builder, *args)


@intrinsic
def total(typing: Any, vector: Any) -> Any:
    """The sum of the entries, in a fixed order."""
    return vector.dtype(vector), lambda context, builder, _, args: _total(builder, args[0])


@intrinsic
def add_four_dots(typing: Any, sums: Any, index: Any, vector: Any, others: Any) -> Any:
    """Add the dot products of ``vector`` with four ``others`` to ``sums[index:][:4]``. They share their last steps."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        dots: list[Any] = []
        for at in range(0, vector.length, SIDE):
            whole = [args[2], *cgutils.unpack_tuple(builder, args[3])]
            own, *rest = (shuffle(builder, one, one, range(at, at + SIDE)) for one in whole)
            dots = [
                fused(builder, own, other, dots[number]) if dots else builder.fmul(own, other)
                for number, other in enumerate(rest)
            ]
        for low, high, _ in _ROUNDS[:2]:
            pairs = zip(dots[::2], dots[1::2], strict=True)
            dots = [builder.fadd(shuffle(builder, *pair, low), shuffle(builder, *pair, high)) for pair in pairs]
        address = address_of(context, builder, sums, args[0], args[1], 4)
        builder.store(builder.fadd(builder.load(address, align=1), _halved(builder, dots[0])), address, align=1)
        return context.get_dummy_value()

    return types.none(sums, types.int64, vector, types.UniTuple(vector, 4)), generate


def _widened(builder: Any, vector: Any) -> Any:
    """Floats from a vector of int16, which holds the bits of bfloat16 values. Floats stay as they are."""
    if vector.type.element != SHORT:
        return vector
    count = vector.type.count
    bits = builder.zext(vector, ir.VectorType(LANE, count))
    return builder.bitcast(builder.shl(bits, bits.type([16] * count)), ir.VectorType(ir.FloatType(), count))


def _store_rounded(builder: Any, floats: Any, address: Any) -> None:
    """Where the memory is of int16, write the nearest bfloat16, or the even one of two."""
    if address.type.pointee.element == SHORT:
        count = floats.type.count
        bits = builder.bitcast(floats, ir.VectorType(LANE, count))
        one, sixteen, below_half, nan = (bits.type([number] * count) for number in (1, 16, 0x7FFF, 0x7FC0))
        is_odd = builder.and_(builder.lshr(bits, sixteen), one)
        nearest = builder.lshr(builder.add(bits, builder.add(below_half, is_odd)), sixteen)
        nearest = builder.select(builder.fcmp_unordered("uno", floats, floats), nan, nearest)
        floats = builder.trunc(nearest, address.type.pointee)
    builder.store(floats, address, align=1)


@intrinsic
def copy_entry(typing: Any, target: Any, target_index: Any, source: Any, source_index: Any) -> Any:
    """Copy one entry. Here and in :func:`copy_transposed`, an array of int16 stands for one of bfloat16."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        entry = _widened(builder, builder.load(address_of(context, builder, source, args[2], args[3], 1), align=1))
        _store_rounded(builder, entry, address_of(context, builder, target, args[0], args[1], 1))
        return context.get_dummy_value()

    return types.none(target, types.int64, source, types.int64), generate


@intrinsic
def copy_transposed(typing: Any, target: Any, target_starts: Any, source: Any, source_starts: Any) -> Any:
    """Copy a square whose rows start at ``source_starts``, so that its columns start at ``target_starts``."""
    starts = types.UniTuple(types.int64, SIDE)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def rows_of(kind: Any, array: Any, indices: Any) -> list[Any]:
            return [
                address_of(context, builder, kind, array, at, SIDE) for at in cgutils.unpack_tuple(builder, indices)
            ]

        rows = [_widened(builder, builder.load(address, align=1)) for address in rows_of(source, args[2], args[3])]
        # Three rounds interleave single entries, pairs and halves. These are the shuffles that CPUs have.
        for low, high, distance in _ROUNDS:
            for at in (at for at in range(SIDE) if not at & distance):
                pair = rows[at], rows[at + distance]
                rows[at], rows[at + distance] = shuffle(builder, *pair, low), shuffle(builder, *pair, high)
        for address, at in zip(rows_of(target, args[0], args[1]), (0, 2, 1, 3, 4, 6, 5, 7), strict=True):
            _store_rounded(builder, rows[at], address)
        return context.get_dummy_value()

    return types.none(target, starts, source, starts), generate


_ROUNDS = [
    ((0, 8, 1, 9, 4, 12, 5, 13), (2, 10, 3, 11, 6, 14, 7, 15), 1),
    ((0, 1, 8, 9, 4, 5, 12, 13), (2, 3, 10, 11, 6, 7, 14, 15), 2),
    ((0, 1, 2, 3, 8, 9, 10, 11), (4, 5, 6, 7, 12, 13, 14, 15), 4),
]
