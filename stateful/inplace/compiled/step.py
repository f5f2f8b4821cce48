"""An optimizer's step in one pass over weights, gradients and moments, around a loop from ``formula.py``."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from ....pure.kernels.compiled.jit import kernel, part
from ....pure.kernels.compiled.threads import in_parallel
from .addresses import (
    FIRST,
    INTEGERS,
    SIZE,
    array_at,
    call_loop,
    grain_for,
    make_table,
    memory_of,
    prefetch,
    scratch,
    total_of,
)
from .formula import Loop

# After the sizes, a table has the addresses of the weights, the gradients and each moment. It ends with these columns.
_MASK = -1
_POSITIONS, _KEPT = -2, -1  # for packed moments
_GATHERED = 32  # kept entries at a time: so few that memory is fetched while the loop computes
_AHEAD = 64  # kept entries that are prefetched

Step: TypeAlias = tuple[Callable[[], None], list[int]]
"""The call that steps the parameters in place, and the indices of those that the kernel cannot take."""


def prepare_step(loop: Loop, operands: Sequence[Sequence[Tensor]], masks: Sequence[Tensor] | None) -> Step:
    """Check ``[params, grads, *moments]``, for a loop of the first parameter's dtype. Nothing changes yet."""
    dtype = operands[0][0].dtype
    params, *others = (memory_of(tensors, dtype) for tensors in operands)
    addresses = [params.addresses, *(other.where_like(params) for other in others)]
    if masks is None:
        table, left = make_table(params.sizes, addresses, [0] * len(params.sizes))
    else:
        table, left = make_table(params.sizes, [*addresses, memory_of(masks, torch.bool).where_like(params)])
    launch = partial(_step, table, grain_for(table, dtype.itemsize), *loop, dtype.itemsize)
    return partial(_run, launch, operands, masks), left


def prepare_packed_step(loop: Loop, operands: Sequence[Sequence[Tensor]], positions: Sequence[Tensor]) -> Step:
    """Like :func:`prepare_step`, for moments that stand for the rising flat ``positions`` alone."""
    dtype = operands[0][0].dtype
    params, grads, *moments = (memory_of(tensors, dtype) for tensors in operands)
    kept = memory_of(positions, torch.int32)
    contiguous = params._replace(strides=[None] * len(positions))
    addresses = [one.where_like(contiguous) for one in (params, grads)] + [one.where_like(kept) for one in moments]
    table, left = make_table(params.sizes, [*addresses, kept.addresses], kept.sizes)
    if not _positions_fit(table):
        raise ValueError(
            "The positions of packed moments must rise, and lie within their parameter. If a parameter has been "
            "resized since sparsify, make the optimizer and call sparsify again."
        )
    launch = partial(_step_packed, table, grain_for(table, dtype.itemsize), *loop, INTEGERS[dtype.itemsize])
    return partial(_run, launch, operands, positions), left


def _run(launch: Callable[[], None], operands: Sequence[Sequence[Tensor]], kept_alive: object) -> None:
    """Tell autograd of the writes before they are made, so that an interrupt cannot leave a write unreported."""
    torch.autograd.graph.increment_version(list(chain(operands[0], *operands[2:])))
    launch()


@part
def _step_range(start: int, stop: int, table: np.ndarray, loop: int, numbers: np.ndarray, itemsize: int) -> None:
    """Step a range of the entries of all parameters, taken end to end."""
    addresses = scratch(len(table) - 1, loop)
    for row in range(table.shape[1]):
        low, high = max(start, 0), min(stop, table[SIZE, row])
        start, stop = start - table[SIZE, row], stop - table[SIZE, row]
        if low < high:
            addresses[0] = table[_MASK, row] + low if table[_MASK, row] else 0
            for column in range(FIRST, len(addresses)):
                addresses[column] = table[column, row] + low * itemsize
            call_loop(loop, high - low, addresses, numbers)


@kernel
def _step(table: np.ndarray, grain: int, loop: int, numbers: np.ndarray, itemsize: int) -> None:
    in_parallel(_step_range, total_of(table), grain, (table, loop, numbers, itemsize))


@part
def _count_below(positions: np.ndarray, bound: int) -> int:
    low, high = 0, len(positions)
    while low < high:
        middle = (low + high) // 2
        if positions[middle] < bound:
            low = middle + 1
        else:
            high = middle
    return low


@part
def _step_packed_range(start: int, stop: int, table: np.ndarray, loop: int, numbers: np.ndarray, like: Any) -> None:
    """Gather kept weights and their gradients, step them, and scatter them onto zeros."""
    addresses, gathered = scratch(len(table) - 2, loop), scratch(2 * _GATHERED, like)
    addresses[0] = 0
    addresses[1] = gathered.ctypes.data
    addresses[2] = addresses[1] + _GATHERED * gathered.itemsize
    for row in range(table.shape[1]):
        size = table[SIZE, row]
        low, high = max(start, 0), min(stop, size)
        start, stop = start - size, stop - size
        if low >= high:
            continue
        weights, grads = array_at(table[FIRST, row], size, like), array_at(table[FIRST + 1, row], size, like)
        positions = array_at(table[_POSITIONS, row], table[_KEPT, row], np.uint32(0))
        first = _count_below(positions, low) if low else 0
        last = _count_below(positions, high) if high < size else len(positions)
        while low < high:
            count = min(last - first, _GATHERED)
            end: Any = np.int64(positions[first + count]) if first + count < last else high
            for index in range(count):
                position = positions[np.uint64(first + index)]
                later = positions[np.uint64(min(first + index + _AHEAD, last - 1))] * gathered.itemsize
                prefetch(table[FIRST, row] + later)
                prefetch(table[FIRST + 1, row] + later)
                gathered[index], gathered[_GATHERED + index] = weights[position], grads[position]
            for column in range(3, len(addresses)):
                addresses[column] = table[column, row] + first * gathered.itemsize
            call_loop(loop, count, addresses, numbers)
            for entry in range(np.uint64(low), np.uint64(end)):
                weights[entry] = 0
            for index in range(count):
                weights[positions[np.uint64(first + index)]] = gathered[index]
            first = first + count
            low = end


@kernel
def _step_packed(table: np.ndarray, grain: int, loop: int, numbers: np.ndarray, like: Any) -> None:
    in_parallel(_step_packed_range, total_of(table), grain, (table, loop, numbers, like))


@kernel
def _positions_fit(table: np.ndarray) -> bool:
    corrupt = False
    for row in range(table.shape[1]):
        positions = array_at(table[_POSITIONS, row], table[_KEPT, row], np.int32(0))
        if len(positions):
            corrupt |= (positions[0] < 0) | (positions[-1] >= table[SIZE, row])
        for index in range(len(positions) - 1):
            corrupt |= positions[index] >= positions[index + 1]
    return not corrupt
