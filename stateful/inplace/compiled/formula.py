"""Turn a list of torch's elementwise operations into one vectorized loop.

The loop is written as LLVM IR, which compiles in a tenth of a second. Each operation rounds where torch's CPU kernel
does, and nothing is left for the compiler to fuse or reorder, so an entry's result is the same wherever it lies.
"""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from ....pure.kernels.compiled.vectors import splat
from .addresses import LOOP

_FLOATS = {torch.float32: ir.FloatType(), torch.float64: ir.DoubleType()}
_VECTOR_BYTES = 32
_INDEX = ir.IntType(64)


Operation: TypeAlias = tuple[str, tuple[int, ...], tuple[float, ...], Mapping[str, float]]
"""``torch.name(*operands, *numbers, **keywords)``. An operand is the index of an input, or of an earlier result."""


class Loop(NamedTuple):
    """The function at ``address`` takes a count of entries, an array of addresses, and ``numbers``.

    The addresses are those of a mask and of each input. Results are zero where the mask is, unless its address is 0.
    """

    address: int
    numbers: np.ndarray


class _Formula(NamedTuple):
    """All that the machine code depends on. A call is an operation with a count in place of its numbers."""

    dtype: torch.dtype
    inputs: int
    calls: tuple[tuple[str, tuple[int, ...], int, tuple[str, ...]], ...]
    results: tuple[tuple[int, int], ...]


class _Lanes:
    """A vector of floats. Arithmetic on it emits instructions."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder, self.value = builder, value

    def _emit(self, instruction: Callable[..., ir.Value], *operands: "_Lanes | float") -> "_Lanes":
        kind = self.value.type
        values = [one.value if isinstance(one, _Lanes) else kind([float(one)] * kind.count) for one in operands]
        return _Lanes(self.builder, instruction(*values))

    def __add__(self, other: "_Lanes | float") -> "_Lanes":
        return self._emit(self.builder.fadd, self, other)

    def __sub__(self, other: "_Lanes | float") -> "_Lanes":
        return self._emit(self.builder.fsub, self, other)

    def __mul__(self, other: "_Lanes | float") -> "_Lanes":
        return self._emit(self.builder.fmul, self, other)

    def __truediv__(self, other: "_Lanes | float") -> "_Lanes":
        return self._emit(self.builder.fdiv, self, other)

    def __rtruediv__(self, other: float) -> "_Lanes":
        return self._emit(self.builder.fdiv, other, self)

    def __neg__(self) -> "_Lanes":
        return self._emit(self.builder.fneg, self)

    def intrinsic(self, name: str, *others: "_Lanes | float") -> "_Lanes":
        kind = self.value.type
        signature = ir.FunctionType(kind, [kind] * (1 + len(others)))
        name = f"llvm.{name}.v{kind.count}{kind.element.intrinsic_name}"
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return self._emit(lambda *values: self.builder.call(function, values), self, *others)

    def choose(self, comparison: str, other: "_Lanes | float", yes: "_Lanes | float", no: "_Lanes | float") -> "_Lanes":
        """``yes`` where the comparison with ``other`` holds, which with a NaN it never does."""

        def select(left: ir.Value, right: ir.Value, *choices: ir.Value) -> ir.Value:
            return self.builder.select(self.builder.fcmp_ordered(comparison, left, right), *choices)

        return self._emit(select, self, other, yes, no)


@functools.cache
def _torch_fuses() -> bool:
    """Whether torch rounds ``x + alpha * y`` once, as it does on processors that have such an instruction."""
    y = torch.full((64,), 1 + 2**-13, dtype=torch.float32, device="cpu")
    return bool(torch.add(-(y * y), y, alpha=1 + 2**-13).all())


def _add_product(x: _Lanes, y: _Lanes, z: _Lanes | float) -> _Lanes:
    return y.intrinsic("fma", z, x) if _torch_fuses() else x + y * z


def _lerp(start: _Lanes, end: _Lanes, weight: _Lanes) -> _Lanes:
    """Interpolate from whichever of ``start`` and ``end`` is nearer, as ``torch.lerp`` does."""
    size = weight.intrinsic("fabs")
    return _add_product(size.choose("<", 0.5, start, end), end - start, size.choose("<", 0.5, weight, weight - 1))


def _extreme(comparison: str, x: _Lanes, other: _Lanes) -> _Lanes:
    """The maximum or the minimum, which is NaN if either operand is."""
    return x.choose("==", x, x.choose(comparison, other, x, other), x)


_OPERATIONS: dict[str, Callable[..., _Lanes]] = {
    "add": lambda x, other, alpha=1: _add_product(x, other, alpha),
    "sub": lambda x, other, alpha=1: _add_product(x, -other, alpha),
    "mul": lambda x, other: x * other,
    "div": lambda x, other: x / other,
    "maximum": functools.partial(_extreme, ">"),
    "minimum": functools.partial(_extreme, "<"),
    "clamp_min": lambda x, min: _extreme(">", x, min),
    "clamp_max": lambda x, max: _extreme("<", x, max),
    "lerp": _lerp,
    "addcmul": lambda x, y, z, value=1: _add_product(x, y * value, z),
    "addcdiv": lambda x, y, z, value=1: x + y * value / z,
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "rsqrt": lambda x: 1 / x.intrinsic("sqrt"),
    "reciprocal": lambda x: 1 / x,
    "neg": lambda x: -x,
    "abs": lambda x: x.intrinsic("fabs"),
    "sign": lambda x: x.choose(">", 0, 1, x.choose("<", 0, -1, 0)),
}
_KEYWORDS = {"other", "alpha", "value", "weight", "min", "max"}
_libraries: list[Any] = []  # they own the machine code


def compile_loop(
    dtype: torch.dtype, inputs: int, operations: Sequence[Operation], results: Mapping[int, int]
) -> Loop | None:
    """Return the loop that overwrites some inputs by ``results``, or ``None`` for a dtype or operation that it lacks.

    Operations that differ only in their numbers, such as a learning rate, are compiled once.
    """
    calls = tuple((name, operands, len(numbers), tuple(keywords)) for name, operands, numbers, keywords in operations)
    address = _compile(_Formula(dtype, inputs, calls, tuple(results.items())))
    numbers = [number for *_, positional, keywords in operations for number in (*positional, *keywords.values())]
    return None if address is None else Loop(address, np.array(numbers, dtype=np.float64))


@functools.cache
def _compile(formula: _Formula) -> int | None:
    served = (name in _OPERATIONS and _KEYWORDS.issuperset(keywords) for name, *_, keywords in formula.calls)
    if formula.dtype not in _FLOATS or not all(served):
        return None
    with global_compiler_lock:
        library = cpu_target.target_context.codegen().create_library("formula")
        _libraries.append(library)
        name = f"regrow_formula_{len(_libraries)}"
        module = library.create_ir_module(name)
        _emit_function(ir.Function(module, LOOP, name), formula)
        library.add_ir_module(module)
        return library.get_pointer_to_function(name)


def _emit_function(function: ir.Function, formula: _Formula) -> None:
    """Emit a loop over whole vectors and one over the remaining entries, once with a mask and once without."""
    builder = ir.IRBuilder(function.append_basic_block())
    element = _FLOATS[formula.dtype]
    count, addresses, coefficients = function.args

    def read(array: ir.Value, length: int) -> list[ir.Value]:
        return [builder.load(builder.gep(array, [_INDEX(index)])) for index in range(length)]

    mask, *starts = read(addresses, 1 + formula.inputs)
    inputs = [builder.inttoptr(start, element.as_pointer()) for start in starts]
    numbers = read(coefficients, sum(positional + len(keywords) for *_, positional, keywords in formula.calls))
    numbers = [builder.fptrunc(number, element) for number in numbers]
    width = _VECTOR_BYTES // formula.dtype.itemsize
    whole = builder.and_(count, _INDEX(-width))
    with builder.if_else(cgutils.is_not_null(builder, mask)) as branches:
        for branch, masked in zip(branches, (True, False), strict=True):
            with branch:
                flags = builder.inttoptr(mask, cgutils.voidptr_t) if masked else None
                for start, stop, lanes in ((_INDEX(0), whole, width), (whole, count, 1)):
                    with cgutils.for_range_slice(builder, start, stop, _INDEX(lanes)) as (index, _):
                        _emit_entries(builder, formula, inputs, flags, numbers, index, lanes)
    builder.ret_void()


def _emit_entries(
    builder: ir.IRBuilder,
    formula: _Formula,
    inputs: list[ir.Value],
    flags: ir.Value | None,
    numbers: list[ir.Value],
    index: ir.Value,
    lanes: int,
) -> None:
    """Load ``lanes`` entries of each input from ``index`` on, make the calls, and store the results."""
    vector = ir.VectorType(_FLOATS[formula.dtype], lanes)

    def place(array: ir.Value) -> ir.Value:
        return builder.bitcast(builder.gep(array, [index]), ir.VectorType(array.type.pointee, lanes).as_pointer())

    values = [_Lanes(builder, builder.load(place(array), align=1)) for array in inputs]
    unread = (_Lanes(builder, splat(builder, number, lanes)) for number in numbers)
    for name, operands, positional, keywords in formula.calls:
        arguments = [*(values[operand] for operand in operands), *itertools.islice(unread, positional)]
        values.append(_OPERATIONS[name](*arguments, **{keyword: next(unread) for keyword in keywords}))
    kept = None if flags is None else cgutils.is_not_null(builder, builder.load(place(flags), align=1))
    for target, result in formula.results:
        value = values[result].value if kept is None else builder.select(kept, values[result].value, vector(None))
        builder.store(value, place(inputs[target]), align=1)
