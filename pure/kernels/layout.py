"""Where the kept weights of a matrix lie."""

from typing import NamedTuple

import torch
from torch import Tensor

CORRUPT = "The sparse layout is corrupt: its indices are out of range, out of order, or disagree with each other."


class SparseLayout(NamedTuple):
    """Where the kept weights of an ``(outputs, inputs)`` matrix lie: by rows, and again by columns. All int32."""

    row_starts: Tensor
    columns: Tensor
    column_starts: Tensor
    rows: Tensor
    by_column: Tensor


def sparse_layout(positions: Tensor, outputs: int, inputs: int) -> SparseLayout:
    """Return the layout of the kept weights at the rising flat ``positions``: ``mask.flatten().nonzero()[:, 0]``."""
    rows, columns = (positions // inputs).int(), (positions % inputs).int()
    by_column = torch.argsort(columns, stable=True)

    def starts(indices: Tensor, size: int) -> Tensor:
        return indices.new_zeros(size + 1).scatter_add(0, indices.long() + 1, torch.ones_like(indices)).cumsum(0).int()

    return SparseLayout(starts(rows, outputs), columns, starts(columns, inputs), rows[by_column], by_column.int())


def layout_positions(row_starts: Tensor, columns: Tensor, inputs: int) -> Tensor:
    """Undo :func:`sparse_layout`."""
    return torch.repeat_interleave(row_starts.diff().long(), output_size=len(columns)) * inputs + columns


def is_layout(row_starts: Tensor, columns: Tensor, outputs: int, inputs: int) -> bool:
    """Whether these are the rows of a valid layout: in range, and rising within each row."""
    if row_starts.shape != (outputs + 1,) or row_starts[0] != 0 or row_starts[-1] != len(columns):
        return False
    if (row_starts.diff() < 0).any() or ((columns < 0) | (columns >= inputs)).any():
        return False
    return bool((layout_positions(row_starts, columns, inputs).diff() > 0).all())
