"""Hand many tensors to one call of a kernel, as a table of their addresses.

Making a NumPy array of each would take longer than the work on a small one. An address has no bounds, so every one
comes from :func:`address_of` or :func:`memory_of`, and the caller keeps the tensors alive while the kernel runs.
"""

import contextlib
import functools
from collections.abc import Sequence
from itertools import compress, count
from operator import attrgetter, not_
from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from ....pure.kernels.choice import PLAIN_TYPES
from ....pure.kernels.compiled.jit import part

SIZE, FIRST = 0, 1
"""The columns that each table starts with: a count of entries, and the address of a tensor that is written to."""
LOOP = ir.FunctionType(ir.VoidType(), [ir.IntType(64), ir.IntType(64).as_pointer(), ir.DoubleType().as_pointer()])
INTEGERS = {1: np.int8(0), 2: np.int16(0), 4: np.int32(0), 8: np.int64(0)}
"""By its size in bytes, a value that tells a kernel how wide an entry is."""

_DTYPE, _IS_CPU = attrgetter("dtype"), attrgetter("is_cpu")
_GRAIN = 1 << 15  # entries that are worth a thread
_ALL = 1 << 62


class Memory(NamedTuple):
    """Where each of some tensors lies."""

    addresses: list[int]  # 0 for a tensor that a kernel cannot take
    sizes: list[int]  # the counts of entries
    strides: list[tuple[int, ...] | None]  # None if contiguous, since strides are then arbitrary along a size of one

    def where_like(self, other: "Memory") -> list[int]:
        """The addresses, with 0 for each tensor whose entries do not lie as those of its counterpart."""
        if self.sizes == other.sizes and self.strides == other.strides:
            return self.addresses
        pairs = zip(zip(*self, strict=True), zip(*other, strict=True), strict=True)
        return [own[0] if own[1:] == theirs[1:] else 0 for own, theirs in pairs]

    def at(self, indices: Sequence[int]) -> "Memory":
        """The memory of the tensors at ``indices``, which may repeat."""
        columns: list[list[Any]] = [list(map(column.__getitem__, indices)) for column in self]
        return Memory(*columns)


def address_of(tensor: Tensor, dtype: torch.dtype) -> int:
    """Where a plain tensor of ``dtype`` starts in the CPU's memory; for any other, 0.

    A tensor that torch negates lazily is not plain. A lazy conjugate is: only masking takes complex tensors.
    """
    if type(tensor) not in PLAIN_TYPES or tensor.dtype is not dtype or not tensor.is_cpu or tensor.is_neg():
        return 0
    try:
        return tensor.data_ptr()
    except RuntimeError:  # it has no memory of its own, as within torch.func
        return 0


def memory_of(tensors: Sequence[Tensor], dtype: torch.dtype) -> Memory:
    """Where ``tensors`` lie. A kernel can take those that have an address, and no gaps between their entries."""
    addresses = _all_addresses(tensors, dtype) or [address_of(tensor, dtype) for tensor in tensors]
    strides: list[tuple[int, ...] | None] = [None] * len(tensors)
    not_contiguous = compress(count(), map(not_, map(Tensor.is_contiguous, tensors)))  # faster than a comprehension
    for index in not_contiguous:
        strides[index] = tensors[index].stride()
        addresses[index] *= _is_permuted(tensors[index].shape, strides[index])
    return Memory(addresses, list(map(Tensor.numel, tensors)), strides)


def _all_addresses(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[int] | None:
    """:func:`address_of` for the usual case that every tensor has one, without a loop in Python."""
    are_plain = PLAIN_TYPES.issuperset(map(type, tensors)) and not any(map(Tensor.is_neg, tensors))
    if are_plain and set(map(_DTYPE, tensors)) == {dtype} and all(map(_IS_CPU, tensors)):
        with contextlib.suppress(RuntimeError):
            return list(map(Tensor.data_ptr, tensors))
    return None


@functools.lru_cache(maxsize=1024)
def _is_permuted(shape: torch.Size, strides: tuple[int, ...]) -> bool:
    """Whether some order of the dimensions is contiguous."""
    span = 1
    for stride, length in sorted(zip(strides, shape, strict=True)):
        if length > 1 and stride != span:
            return False
        span *= length
    return True


def make_table(
    sizes: Sequence[int], addresses: Sequence[Sequence[int]], *others: Sequence[int]
) -> tuple[np.ndarray, list[int]]:
    """Return ``table[column, row]``, and the indices of the rows left out for lack of one of their ``addresses``."""
    columns = np.array([sizes, *addresses, *others], dtype=np.int64)
    if all(map(all, addresses)):
        return columns, []
    whole = columns[FIRST : FIRST + len(addresses)].all(axis=0)
    return np.ascontiguousarray(columns[:, whole]), np.flatnonzero(~whole).tolist()


def grain_for(columns: np.ndarray, itemsize: int) -> int:
    """How many entries a thread takes at least. If the first tensors share memory, one thread takes all, in order."""
    if columns.shape[1] > 1 and torch.get_num_threads() > 1:
        starts = columns[FIRST]
        if (np.sort(starts)[1:] < np.sort(starts + columns[SIZE] * itemsize)[:-1]).any():
            return _ALL
    return _GRAIN


@part
def total_of(columns: np.ndarray) -> int:
    """The entries of all rows."""
    total = 0
    for row in range(columns.shape[1]):
        total += columns[SIZE, row]
    return total


def _make_array(context: Any, builder: Any, kind: Any, first: ir.Value, size: ir.Value) -> ir.Value:
    slot = cgutils.alloca_once(builder, context.get_value_type(kind))
    itemsize = context.get_constant(types.intp, context.get_abi_sizeof(first.type.pointee))
    array = context.make_array(kind)(context, builder, ref=slot)
    context.populate_array(array, data=first, shape=[size], strides=[itemsize], itemsize=itemsize, meminfo=None)
    return builder.load(slot)


@intrinsic
def array_at(typing: Any, address: Any, size: Any, like: Any) -> Any:
    """The ``size`` entries at ``address``, as an array of the type of ``like``."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        first = builder.inttoptr(values[0], context.get_data_type(like).as_pointer())
        return _make_array(context, builder, signature.return_type, first, values[1])

    return types.Array(like, 1, "C")(types.int64, types.int64, like), generate


@intrinsic
def scratch(typing: Any, size: Any, like: Any) -> Any:
    """A short array on the stack, of the type of ``like``."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        first = builder.alloca(context.get_data_type(like), values[0])
        return _make_array(context, builder, signature.return_type, first, values[0])

    return types.Array(like, 1, "C")(types.int64, like), generate


@intrinsic
def prefetch(typing: Any, address: Any) -> Any:
    """Start to load a cache line. This never faults, whatever the address."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        number = cgutils.int32_t
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, number, number, number])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        to_read, into_every_cache, as_data = number(0), number(3), number(1)
        builder.call(function, [builder.inttoptr(values[0], cgutils.voidptr_t), to_read, into_every_cache, as_data])
        return context.get_dummy_value()

    return types.none(types.int64), generate


@intrinsic
def call_loop(typing: Any, loop: Any, count: Any, addresses: Any, numbers: Any) -> Any:
    """Call the function of type ``LOOP`` at the address ``loop``, with the memory of two arrays."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        arrays = [context.make_array(signature.args[at])(context, builder, values[at]).data for at in (2, 3)]
        builder.call(builder.inttoptr(values[0], LOOP.as_pointer()), [values[1], *arrays])
        return context.get_dummy_value()

    return types.none(types.int64, types.int64, addresses, numbers), generate
