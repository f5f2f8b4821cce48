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
_LANE = ir.IntType(32)


class _Vector(types.Type):
    def __init__(self, dtype: Any, length: int) -> None:
        self.dtype, self.length = dtype, length
        super().__init__(f"vector({dtype}, {length})")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: _Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.dtype).get_value_type(), vector.length))


def _address(context: Any, builder: Any, kind: Any, array: Any, index: Any, length: int) -> Any:
    """A pointer to ``length`` entries from ``index`` on."""
    assert (kind.ndim, kind.layout) == (1, "C")
    fields = context.make_array(kind)(context, builder, array)
    if context.enable_boundscheck:
        for end in (index, builder.add(index, index.type(length - 1))):
            cgutils.do_boundscheck(context, builder, end, fields.nitems, 0)
    entry = context.get_data_type(kind.dtype)
    return builder.bitcast(builder.gep(fields.data, [index]), ir.VectorType(entry, length).as_pointer())


def _shuffle(builder: Any, first: Any, second: Any, order: Sequence[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(_LANE, len(order))(list(order)))


def splat(builder: Any, value: Any, length: int) -> Any:
    """Emit the instructions for a vector of ``length`` copies of ``value``."""
    one = builder.insert_element(ir.VectorType(value.type, 1)(None), value, _LANE(0))
    return _shuffle(builder, one, one, [0] * length)


def _multiply_add(builder: Any, first: Any, second: Any, addend: Any) -> Any:
    vector = addend.type
    name = f"llvm.fmuladd.v{vector.count}{vector.element.intrinsic_name}"
    function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(vector, [vector] * 3), name)
    return builder.call(function, [first, second, addend])


def _halved(builder: Any, vector: Any) -> Any:
    half = vector.type.count // 2
    return builder.fadd(*(_shuffle(builder, vector, vector, range(at, at + half)) for at in (0, half)))


def _total(builder: Any, vector: Any) -> Any:
    while vector.type.count > 1:
        vector = _halved(builder, vector)
    return builder.extract_element(vector, _LANE(0))


@intrinsic
def filled(typing: Any, value: Any, width: Any) -> Any:
    """A vector of ``value``. ``width`` is a tuple, so that it is known when compiling: one item for each ``SIDE``."""
    vector = _Vector(value, SIDE * len(width))
    return vector(value, width), lambda context, builder, _, args: splat(builder, args[0], vector.length)


@intrinsic
def load(typing: Any, array: Any, index: Any, width: Any) -> Any:
    """The vector of ``width`` that starts at ``array[index]``."""
    vector = _Vector(array.dtype, SIDE * len(width))

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, array, args[0], args[1], vector.length), align=1)

    return vector(array, types.int64, width), generate


@intrinsic
def store(typing: Any, array: Any, index: Any, vector: Any) -> Any:
    """Write ``vector`` from ``array[index]`` on."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(args[2], _address(context, builder, array, args[0], args[1], vector.length), align=1)
        return context.get_dummy_value()

    return types.none(array, types.int64, vector), generate


@intrinsic
def gather(typing: Any, array: Any, indices: Any, index: Any, width: Any) -> Any:
    """The entries of ``array`` at the uint32 ``indices`` from ``index`` on. On many CPUs, AVX2's gather is slower."""
    vector = _Vector(array.dtype, SIDE * len(width))

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        result = context.get_value_type(vector)(None)
        long = ir.IntType(64)
        for lane in range(0, vector.length, 2):  # loads are what limits it, so one fetches two indices
            address = _address(context, builder, indices, args[1], builder.add(args[2], long(lane)), 2)
            both = builder.load(builder.bitcast(address, long.as_pointer()), align=1)
            halves = [builder.and_(both, long(0xFFFFFFFF)), builder.lshr(both, long(32))]
            for half, at in enumerate(halves if sys.byteorder == "little" else halves[::-1]):
                entry = builder.load(_address(context, builder, array, args[0], at, 1))
                result = builder.insert_element(result, builder.extract_element(entry, _LANE(0)), _LANE(lane + half))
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
        lanes = ir.VectorType(_LANE, vector.length)(list(range(vector.length)))
        kept = builder.icmp_signed("<", lanes, splat(builder, args[1], vector.length))
        return builder.select(kept, args[0], args[0].type(None))

    return vector(vector, types.int32), generate


@intrinsic
def multiply_add(typing: Any, first: Any, second: Any, addend: Any) -> Any:
    """``first * second + addend``."""
    return addend(addend, addend, addend), lambda context, builder, _, args: _multiply_add(builder, *args)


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
            own, *rest = (_shuffle(builder, one, one, range(at, at + SIDE)) for one in whole)
            dots = [
                _multiply_add(builder, own, other, dots[number]) if dots else builder.fmul(own, other)
                for number, other in enumerate(rest)
            ]
        for low, high, _ in _ROUNDS[:2]:
            pairs = zip(dots[::2], dots[1::2], strict=True)
            dots = [builder.fadd(_shuffle(builder, *pair, low), _shuffle(builder, *pair, high)) for pair in pairs]
        address = _address(context, builder, sums, args[0], args[1], 4)
        builder.store(builder.fadd(builder.load(address, align=1), _halved(builder, dots[0])), address, align=1)
        return context.get_dummy_value()

    return types.none(sums, types.int64, vector, types.UniTuple(vector, 4)), generate


@intrinsic
def copy_transposed(typing: Any, target: Any, target_starts: Any, source: Any, source_starts: Any) -> Any:
    """Copy a square whose rows start at ``source_starts``, so that its columns start at ``target_starts``."""
    starts = types.UniTuple(types.int64, SIDE)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def rows_of(kind: Any, array: Any, indices: Any) -> list[Any]:
            return [_address(context, builder, kind, array, at, SIDE) for at in cgutils.unpack_tuple(builder, indices)]

        rows = [builder.load(address, align=1) for address in rows_of(source, args[2], args[3])]
        # Three rounds interleave single entries, pairs and halves. These are the shuffles that CPUs have.
        for low, high, distance in _ROUNDS:
            for at in (at for at in range(SIDE) if not at & distance):
                pair = rows[at], rows[at + distance]
                rows[at], rows[at + distance] = _shuffle(builder, *pair, low), _shuffle(builder, *pair, high)
        for address, at in zip(rows_of(target, args[0], args[1]), (0, 2, 1, 3, 4, 6, 5, 7), strict=True):
            builder.store(rows[at], address, align=1)
        return context.get_dummy_value()

    return types.none(target, starts, source, starts), generate


_ROUNDS = [
    ((0, 8, 1, 9, 4, 12, 5, 13), (2, 10, 3, 11, 6, 14, 7, 15), 1),
    ((0, 1, 8, 9, 4, 5, 12, 13), (2, 3, 10, 11, 6, 7, 14, 15), 2),
    ((0, 1, 2, 3, 8, 9, 10, 11), (4, 5, 6, 7, 12, 13, 14, 15), 4),
]
