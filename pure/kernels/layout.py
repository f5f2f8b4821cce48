"""Where the kept weights of a matrix lie, and whether such a layout can be trusted."""

import weakref
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..torch_private import version_of

CORRUPT = "The sparse layout is corrupt: its indices must be int32 on the CPU, in range, in order, and agree."

# By the ids of a sound layout's tensors: their versions, and weak references to them.
_CHECKED: dict[tuple[int, ...], tuple[tuple[int, ...], list[Any]]] = {}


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
    sorted_columns, by_column = columns.sort(stable=True)
    column_starts = _starts(sorted_columns, inputs)
    return SparseLayout(
        _starts(rows, outputs), columns, column_starts, rows.index_select(0, by_column), by_column.int()
    )


def _starts(sorted_indices: Tensor, size: int) -> Tensor:
    wanted = sorted_indices.new_ones(size + 1).cumsum(0, dtype=sorted_indices.dtype) - 1  # batched, under vmap
    return torch.searchsorted(sorted_indices, wanted, out_int32=True)


def layout_positions(row_starts: Tensor, columns: Tensor, inputs: int) -> Tensor:
    """Undo :func:`sparse_layout`."""
    return torch.repeat_interleave(row_starts.diff().long(), output_size=len(columns)).mul_(inputs).add_(columns)


def is_in_range(starts: Tensor, indices: Tensor, limit: int) -> bool:
    """Whether ``starts`` cuts ``indices`` into lists, and all indices lie from 0 to below ``limit``."""
    if starts[0] != 0 or starts[-1] != len(indices) or (starts[1:] < starts[:-1]).any():
        return False
    return len(indices) == 0 or bool(indices.min() >= 0 and indices.max() < limit)


def is_layout(row_starts: Tensor, columns: Tensor, outputs: int, inputs: int) -> bool:
    """Whether these are the rows of a valid layout: in range, and rising within each row."""
    if (
        outputs < 0
        or row_starts.shape != (outputs + 1,)
        or columns.dim() != 1
        or not is_in_range(row_starts, columns, inputs)
    ):
        return False
    rises = columns.new_ones(len(columns) + 1, dtype=torch.bool)
    torch.gt(columns[1:], columns[:-1], out=rises[1:-1])
    return bool(rises.index_fill_(0, row_starts.long(), True).all())


def check_layout(layout: SparseLayout) -> None:
    """Raise a ``ValueError`` unless ``layout`` is sound. It is read again only after one of its tensors has changed.

    A write through ``.data`` goes unnoticed here, so each kernel also checks the range of whatever it reads.
    """
    key, versions = tuple(map(id, layout)), tuple(map(version_of, layout))
    if key in _CHECKED and _CHECKED[key][0] == versions:
        return
    if not _is_sound(layout):
        raise ValueError(CORRUPT)
    forget = partial(_CHECKED.pop, key)  # once a tensor is gone, another may get its id
    _CHECKED[key] = versions, [weakref.ref(one, forget) for one in layout]


def _is_sound(layout: SparseLayout) -> bool:
    row_starts, columns, column_starts, rows, by_column = layout
    if any(one.dtype != torch.int32 or one.dim() != 1 or not one.is_cpu for one in layout):
        return False
    outputs, inputs = len(row_starts) - 1, len(column_starts) - 1
    if not (is_layout(row_starts, columns, outputs, inputs) and is_layout(column_starts, rows, inputs, outputs)):
        return False
    if not is_in_range(column_starts, by_column, len(columns)):
        return False

    def owners(starts: Tensor) -> Tensor:
        return torch.repeat_interleave(starts.diff(), output_size=len(columns))

    same_columns = torch.equal(columns.index_select(0, by_column), owners(column_starts))
    return same_columns and torch.equal(owners(row_starts).index_select(0, by_column), rows)
