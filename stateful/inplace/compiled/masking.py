"""Zero the pruned entries of many tensors in one call."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from ....pure.kernels.compiled.jit import kernel, part
from ....pure.kernels.compiled.threads import in_parallel
from .addresses import FIRST, INTEGERS, SIZE, address_of, array_at, grain_for, make_table, memory_of, prefetch, total_of

_MASK = 2
_LANES = 32
_AHEAD = 1024  # entries that are prefetched


def zero_pruned_(groups: Sequence[Sequence[Tensor]], masks: Sequence[Tensor]) -> Sequence[int]:
    """Zero each group's tensors where its mask is false. Return the indices of the groups that are not yet done."""
    tensors = list(chain.from_iterable(groups))
    dtype = tensors[0].dtype
    if dtype.itemsize not in INTEGERS:
        return range(len(groups))
    owners = [index for index, group in enumerate(groups) for _ in group]
    flags = memory_of(masks, torch.bool).at(owners)
    columns, left = make_table(flags.sizes, [memory_of(tensors, dtype).where_like(flags), flags.addresses])
    torch.autograd.graph.increment_version(tensors)
    _zero_pruned(columns, grain_for(columns, dtype.itemsize), INTEGERS[dtype.itemsize])
    return sorted({owners[index] for index in left})


def zero_pruned_in_(tensor: Tensor, mask: Tensor) -> bool:
    """:func:`zero_pruned_` for one tensor, with less work in Python. Return whether the kernel could take it."""
    dtype = tensor.dtype
    size = mask.numel()
    address, flags = address_of(tensor, dtype), address_of(mask, torch.bool)
    contiguous = address and flags and tensor.is_contiguous() and mask.is_contiguous()
    if not (contiguous and tensor.numel() == size and dtype.itemsize in INTEGERS):
        return not zero_pruned_([[tensor]], [mask])
    torch.autograd.graph.increment_version(tensor)
    columns = np.array((size, address, flags), dtype=np.int64)[:, None]
    _zero_pruned(columns, grain_for(columns, dtype.itemsize), INTEGERS[dtype.itemsize])
    return True


@intrinsic
def _zero_lanes(typing: Any, values: Any, flags: Any, start: Any) -> Any:
    """Mask ``_LANES`` entries. Often they are masked already, and then nothing is written, which is faster."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def place(index: int) -> ir.Value:
            data = context.make_array(signature.args[index])(context, builder, arguments[index]).data
            vector = ir.VectorType(data.type.pointee, _LANES)
            return builder.bitcast(builder.gep(data, [arguments[2]]), vector.as_pointer())

        before, kept = (builder.load(place(index), align=1) for index in (0, 1))
        after = builder.select(cgutils.is_not_null(builder, kept), before, before.type(None))
        changed = builder.bitcast(builder.icmp_unsigned("!=", before, after), ir.IntType(_LANES))
        with builder.if_then(cgutils.is_not_null(builder, changed)):
            builder.store(after, place(0), align=1)
        return context.get_dummy_value()

    return types.none(values, flags, types.int64), generate


@part
def _zero_range(start: int, stop: int, table: np.ndarray, like: Any) -> None:
    """Mask a range of the entries of all tensors, taken end to end."""
    for row in range(table.shape[1]):
        size = table[SIZE, row]
        low, high = max(start, 0), min(stop, size)
        start, stop = start - size, stop - size
        values, flags = array_at(table[FIRST, row], size, like), array_at(table[_MASK, row], size, np.uint8(0))
        while low + _LANES <= high:
            for line in range(0, _LANES * values.itemsize, 64):
                prefetch(table[FIRST, row] + (low + _AHEAD) * values.itemsize + line)
            prefetch(table[_MASK, row] + low + _AHEAD)
            _zero_lanes(values, flags, low)
            low += _LANES
        while low < high:
            if not flags[low]:
                values[low] = 0
            low += 1


@kernel
def _zero_pruned(table: np.ndarray, grain: int, like: Any) -> None:
    in_parallel(_zero_range, total_of(table), grain, (table, like))
