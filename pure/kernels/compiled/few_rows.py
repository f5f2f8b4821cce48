"""The forward pass of a linear layer for a few rows, where a tile would be nearly empty and its schedule not pay."""

from typing import Any

import numpy as np

from .jit import kernel, part
from .threads import in_parallel
from .vectors import SIDE, all_below, filled, gather, leading, load, multiply_add, total

_WIDTH = (0, 0)
_LENGTH = SIDE * len(_WIDTH)
_WORK_A_THREAD = 1 << 14  # weights


@kernel
def multiply(out: Any, x: Any, row_starts: Any, columns: Any, values: Any, bias: Any) -> bool:
    """``out = x @ weight.T + bias``. Return whether every index was in range."""
    outputs = out.shape[1]
    grain = 1 + _WORK_A_THREAD * outputs // (len(values) * len(x) + 1)
    return in_parallel(_multiply, outputs, grain, (out, x, row_starts, columns, values, bias))


@part
def _multiply(start: int, stop: int, out: Any, x: Any, row_starts: Any, columns: Any, values: Any, bias: Any) -> bool:
    zero, inputs = values.dtype.type(0), x.shape[1]
    for sample in range(len(x)):
        row = x[sample]
        for output in range(np.uint64(start), np.uint64(stop)):
            entry, end = np.int64(row_starts[output]), np.int64(row_starts[output + np.uint64(1)])
            vector, rest = filled(zero, _WIDTH), bias[output] if len(bias) else zero
            while entry < end and entry + _LENGTH <= len(columns) and all_below(load(columns, entry, _WIDTH), inputs):
                weights, read = load(values, entry, _WIDTH), gather(row, columns, entry, _WIDTH)
                if end - entry <= _LENGTH:  # the last vector runs on into the next rows, which count as zeros
                    vector = multiply_add(leading(weights, end - entry), leading(read, end - entry), vector)
                    entry = end
                    break
                vector, entry = multiply_add(weights, read, vector), entry + _LENGTH
            while entry < end:
                if entry >= len(columns) or columns[entry] >= inputs:
                    return False
                rest += values[entry] * row[columns[entry]]
                entry += 1
            out[sample, output] = total(vector) + rest
    return True


@kernel
def multiply_transposed(out: Any, x: Any, row_starts: Any, columns: Any, values: Any, bias: Any) -> bool:
    """``out = x @ weight + bias``. Return whether every index was in range."""
    grain = 1 + _WORK_A_THREAD // (len(values) + 1)
    return in_parallel(_multiply_transposed, len(x), grain, (out, x, row_starts, columns, values, bias))


@part
def _multiply_transposed(
    start: int, stop: int, out: Any, x: Any, row_starts: Any, columns: Any, values: Any, bias: Any
) -> bool:
    for sample in range(start, stop):
        sums = out[sample]
        for output in range(len(sums)):
            sums[output] = bias[output] if len(bias) else 0
        for row in range(x.shape[1]):
            factor, end = x[sample, row], np.uint64(row_starts[row + 1])
            if end > np.uint64(len(columns)):
                return False
            for entry in range(np.uint64(row_starts[row]), end):
                column = columns[entry]
                if column >= len(sums):
                    return False
                sums[column] += factor * values[entry]
    return True
