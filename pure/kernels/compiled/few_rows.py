"""The forward pass of a linear layer for a few rows, where ordering the weights would cost more than the product.

These kernels read the layout as it is, and check each index as they go. Each returns whether all were in range.
"""

from typing import Any

import numpy as np

from .jit import kernel, part
from .threads import in_parallel
from .vectors import SIDE, all_below, filled, gather, leading, load, multiply_add, store, total

MOST_ROWS = 32
_ONE_BY_ONE = 2  # rows; more are taken as vectors
_WIDTH = (0, 0)
_LENGTH = SIDE * len(_WIDTH)
_WORK_A_THREAD = 1 << 14  # weights


def multiply(out: Any, x: Any, row_starts: Any, columns: Any, values: Any, bias: Any, transposed: bool) -> bool:
    """``out = x @ weight.T + bias``, or if ``transposed``, ``x @ weight + bias``. An empty ``bias`` adds nothing."""
    grain = 1 + _WORK_A_THREAD * len(row_starts) // (len(values) + 1)
    if len(x) <= _ONE_BY_ONE:
        if transposed:
            return _spread_rows(out, x, row_starts, columns, values, bias)
        return _gather_rows(out, x, row_starts, columns, values, bias, grain)
    inputs = np.zeros((x.shape[1], _LENGTH), x.dtype)
    sums = np.empty((out.shape[1], _LENGTH), x.dtype)
    for first in range(0, len(x), _LENGTH):
        rows = x[first : first + _LENGTH]
        inputs[:, : len(rows)] = rows.T
        sums[:] = bias[:, None] if len(bias) else 0
        if not _add_vectors(sums.ravel(), inputs.ravel(), row_starts, columns, values, transposed, grain):
            return False
        out[first : first + _LENGTH] = sums.T[: len(rows)]
    return True


@kernel
def _gather_rows(out: Any, x: Any, row_starts: Any, columns: Any, values: Any, bias: Any, grain: int) -> bool:
    return in_parallel(_gather, out.shape[1], grain, (out, x, row_starts, columns, values, bias))


@part
def _gather(start: int, stop: int, out: Any, x: Any, row_starts: Any, columns: Any, values: Any, bias: Any) -> bool:
    zero = values.dtype.type(0)
    inputs = x.shape[1]
    for sample in range(len(x)):
        row = x[sample]
        for output in range(np.uint64(start), np.uint64(stop)):
            entry, end = np.int64(row_starts[output]), np.int64(row_starts[output + np.uint64(1)])
            vector = filled(zero, _WIDTH)
            rest = bias[output] if len(bias) else zero
            while entry < end and entry + _LENGTH <= len(columns) and all_below(load(columns, entry, _WIDTH), inputs):
                weights = load(values, entry, _WIDTH)
                read = gather(row, columns, entry, _WIDTH)
                if end - entry <= _LENGTH:  # the last vector runs on into the next rows, which count as zeros
                    vector = multiply_add(leading(weights, end - entry), leading(read, end - entry), vector)
                    entry = end
                    break
                vector = multiply_add(weights, read, vector)
                entry = entry + _LENGTH
            while entry < end:
                if entry >= len(columns) or columns[entry] >= inputs:
                    return False
                rest += values[entry] * row[columns[entry]]
                entry += 1
            out[sample, output] = total(vector) + rest
    return True


@kernel
def _spread_rows(out: Any, x: Any, row_starts: Any, columns: Any, values: Any, bias: Any) -> bool:
    for sample in range(len(x)):
        sums = out[sample]
        for output in range(len(sums)):
            sums[output] = bias[output] if len(bias) else 0
        for row in range(x.shape[1]):
            factor = x[sample, row]
            end = np.uint64(row_starts[row + 1])
            if end > np.uint64(len(columns)):
                return False
            for entry in range(np.uint64(row_starts[row]), end):
                column = columns[entry]
                if column >= len(sums):
                    return False
                sums[column] += factor * values[entry]
    return True


@kernel
def _add_vectors(sums: Any, x: Any, row_starts: Any, columns: Any, values: Any, transposed: bool, grain: int) -> bool:
    """If ``transposed``, all rows of the matrix add to the same sums, so one thread takes them."""
    rows = len(row_starts) - 1
    return in_parallel(_add, rows, rows if transposed else grain, (sums, x, row_starts, columns, values, transposed))


@part
def _add(
    start: int, stop: int, sums: Any, x: Any, row_starts: Any, columns: Any, values: Any, transposed: bool
) -> bool:
    limit = len(sums if transposed else x) // _LENGTH
    for row in range(start, stop):
        begin, end = np.uint64(row_starts[row]), np.uint64(row_starts[row + 1])
        if end > np.uint64(len(columns)):
            return False
        own = load(x if transposed else sums, row * _LENGTH, _WIDTH)
        for entry in range(begin, end):
            at = np.int64(columns[entry]) * _LENGTH
            weight = filled(values[entry], _WIDTH)
            if columns[entry] >= limit:
                return False
            if transposed:
                store(sums, at, multiply_add(weight, own, load(sums, at, _WIDTH)))
            else:
                own = multiply_add(weight, load(x, at, _WIDTH), own)
        if not transposed:
            store(sums, row * _LENGTH, own)
    return True
