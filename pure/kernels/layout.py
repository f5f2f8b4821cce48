"""Where the kept weights of a matrix lie, and whether such a layout can be trusted."""

import weakref
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..torch_private import version_of

CORRUPT = (
    "The sparse layout is corrupt: its indices must be int32 on the CPU, in range, in order, and the same by rows as "
    "by columns. Make it with sparse_layout, from distinct positions in rising order, and do not edit it."
)

# By the ids of a sound layout's tensors: their versions, and weak references to them.
_CHECKED: dict[tuple[int, ...], tuple[tuple[int, ...], list[Any]]] = {}


class SparseLayout(NamedTuple):
    """Where the kept weights of an ``(outputs, inputs)`` matrix lie. :func:`~regrow.pure.sparse_layout` makes one.

    It holds the indices twice, as int32 tensors: in compressed sparse row (CSR) form, which is the order of the
    values, and in compressed sparse column (CSC) form. It is checked when it is first used.

    Attributes:
        row_starts: Where each row begins in ``columns``, followed by the number of kept weights.
        columns: The column of each kept weight, row by row.
        column_starts: Where each column begins in ``rows``, followed by the number of kept weights.
        rows: The row of each kept weight, column by column.
        by_column: For each entry of ``rows``, the index of that weight among the values.

    Example:
        >>> from regrow.pure import sparse_layout
        >>> layout = sparse_layout(torch.tensor([1, 3]), outputs=2, inputs=3)
        >>> layout.row_starts.tolist(), layout.columns.tolist(), layout.by_column.tolist()
        ([0, 1, 2], [1, 0], [1, 0])
    """

    row_starts: Tensor
    columns: Tensor
    column_starts: Tensor
    rows: Tensor
    by_column: Tensor


def sparse_layout(positions: Tensor, outputs: int, inputs: int) -> SparseLayout:
    """Index the kept weights, for :func:`~regrow.pure.sparse_linear` and :func:`~regrow.pure.sparse_conv2d`.

    Args:
        positions: The flat indices of the kept weights, in rising order: ``mask.flatten().nonzero()[:, 0]``.
        outputs: The number of rows of the matrix.
        inputs: The number of columns. For a convolution, the input channels times the kernel's height and width.

    Example:
        >>> from regrow.pure import sparse_layout, sparse_linear
        >>> weight = torch.tensor([[0.0, 2.0, 0.0], [3.0, 0.0, 0.0]])
        >>> positions = weight.flatten().nonzero()[:, 0]
        >>> sparse_linear(torch.ones(3), weight.flatten()[positions], sparse_layout(positions, *weight.shape))
        tensor([2., 3.])
    """
    rows, columns = (positions // inputs).int(), (positions % inputs).int()
    sorted_columns, by_column = columns.sort(stable=True)
    column_starts = _starts(sorted_columns, inputs)
    return SparseLayout(
        _starts(rows, outputs), columns, column_starts, rows.index_select(0, by_column), by_column.int()
    )


def _starts(sorted_indices: Tensor, size: int) -> Tensor:
    wanted = sorted_indices.new_ones(size + 1).cumsum(0, dtype=sorted_indices.dtype) - 1  # an arange that vmap batches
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
    has_shapes = outputs >= 0 and row_starts.shape == (outputs + 1,) and columns.dim() == 1
    if not has_shapes or not is_in_range(row_starts, columns, inputs):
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
