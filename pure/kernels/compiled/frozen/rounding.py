"""Vector instructions that round float32 inputs to int8."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ..vectors import LANE, address_of, call


@intrinsic
def times(typing: Any, first: Any, second: Any) -> Any:
    return first(first, first), lambda context, builder, _, args: builder.fmul(*args)


@intrinsic
def larger_sizes(typing: Any, sizes: Any, floats: Any) -> Any:
    """Of each of the int32 ``sizes`` and the bits of a float without its sign, the larger."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = args[0].type
        bits = builder.and_(builder.bitcast(args[1], kind), kind([0x7FFFFFFF] * kind.count))
        return builder.select(builder.icmp_signed(">", bits, args[0]), bits, args[0])

    return sizes(sizes, floats), generate


@intrinsic
def highest(typing: Any, integers: Any) -> Any:
    name = f"llvm.vector.reduce.smax.v{integers.length}i32"
    return types.int32(integers), lambda context, builder, _, args: call(builder, name, LANE, args[0])


@intrinsic
def rounded(typing: Any, floats: Any) -> Any:
    """To the nearest whole number, or the even one of two. A sum with 1.5 * 2**23 has no room for a fraction."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        large = args[0].type([1.5 * 2**23] * floats.length)
        return builder.fsub(builder.fadd(args[0], large), large)

    return floats(floats), generate


@intrinsic
def store_as(typing: Any, array: Any, index: Any, floats: Any) -> Any:
    """Write ``floats`` from ``array[index]`` on. For an array of int8, they must be whole numbers in its range."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector, address = args[2], address_of(context, builder, array, args[0], args[1], floats.length)
        if array.dtype == types.int8:
            vector = builder.fptosi(vector, ir.VectorType(LANE, floats.length))
            vector = builder.trunc(vector, ir.VectorType(ir.IntType(8), floats.length))
        builder.store(vector, address, align=1)
        return context.get_dummy_value()

    return types.none(array, types.int64, floats), generate
