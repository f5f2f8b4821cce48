"""A linear layer that stores and computes only its kept weights."""

import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor

_BATCH_TILE = 128
_CACHE = 1 << 19  # bytes of activations that stay in a core's cache beside the streaming weights

# The cost of a forward and backward pass, in dense weights for one sample; fitted with tests/benchmarks/layer.py.
# A model, not a timing, decides, so that every rank and every resumed run converts the same layers. For the same
# reason, other numbers here need a migration: a checkpoint fits only the layers that its run converted.
_PER_KEPT_WEIGHT = 2.5
_PER_FEATURE = 55.0
_PER_CALL = 2e6
_PER_KEPT_WEIGHT_AND_CALL = 20.0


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


def _transposed(matrix: Tensor) -> Tensor:
    """The transpose, laid out anew. A channel shuffle is the one vectorized transpose that torch has on the CPU."""
    rows, columns = matrix.shape
    if min(rows, columns) < 8:
        return matrix.T.contiguous()
    pixel = matrix.contiguous().view(1, 1, 1, rows * columns).permute(0, 3, 1, 2)
    return torch.native_channel_shuffle(pixel, rows).reshape(columns, rows)


def _product(x: Tensor, starts: Tensor, indices: Tensor, values: Tensor, bias: Tensor | None = None) -> Tensor:
    """``x`` times a sparse matrix. With ``x`` transposed, an output is a weighted sum of rows: an embedding bag."""
    rows = _BATCH_TILE if x.shape[1] * _BATCH_TILE * x.element_size() <= _CACHE else _BATCH_TILE // 2
    out = x.new_empty(len(x), len(starts) - 1)
    for start in range(0, len(x), rows):
        bags = torch.embedding_bag(
            _transposed(x[start : start + rows]), indices, starts, False, 0, False, values, True
        )[0]
        if bias is None:
            out[start : start + rows] = _transposed(bags)
        else:
            torch.add(_transposed(bags), bias, out=out[start : start + rows])
    return out


def _sampled_product(grad: Tensor, x: Tensor, row_starts: Tensor, columns: Tensor) -> Tensor:
    """``grad.T @ x`` at the kept positions alone."""
    values = x.new_zeros(len(columns))
    with warnings.catch_warnings(action="ignore"):  # torch calls its CSR tensors beta
        shape = (grad.shape[1], x.shape[1])
        sampled = torch.sparse_csr_tensor(row_starts, columns, values, shape, check_invariants=False)
    for grad_tile, x_tile in zip(grad.split(2 * _BATCH_TILE), x.split(2 * _BATCH_TILE), strict=True):
        torch.sparse.sampled_addmm(sampled, _transposed(grad_tile), _transposed(x_tile).T, out=sampled)
    return values


@torch.library.custom_op("regrow::sparse_linear", mutates_args=())
def _forward(x: Tensor, values: Tensor, bias: Tensor | None, layout: list[Tensor]) -> Tensor:
    return _product(x.detach(), layout[0], layout[1], values.detach(), None if bias is None else bias.detach())


@_forward.register_fake
def _forward_fake(x: Tensor, values: Tensor, bias: Tensor | None, layout: list[Tensor]) -> Tensor:
    return x.new_empty(x.shape[0], layout[0].shape[0] - 1)


@torch.library.custom_op("regrow::sparse_linear_backward", mutates_args=())
def _backward(
    grad: Tensor, x: Tensor, values: Tensor, layout: list[Tensor], for_x: bool, for_values: bool
) -> tuple[Tensor, Tensor]:
    row_starts, columns, column_starts, rows, by_column = layout
    if len(x) == 0 or len(values) == 0:
        grad_x, grad_values = _backward_fake(grad, x, values, layout, for_x, for_values)
        return grad_x.zero_(), grad_values.zero_()
    grad, x, values = grad.detach(), x.detach(), values.detach()
    return (
        _product(grad, column_starts, rows, values.index_select(0, by_column)) if for_x else x.new_empty(0),
        _sampled_product(grad, x, row_starts, columns) if for_values else x.new_empty(0),
    )


@_backward.register_fake
def _backward_fake(
    grad: Tensor, x: Tensor, values: Tensor, layout: list[Tensor], for_x: bool, for_values: bool
) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape if for_x else (0,)), values.new_empty(values.shape if for_values else (0,))


def _save_for_backward(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor | None, list[Tensor]], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0], inputs[1], *inputs[3])


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    x, values, *layout = ctx.saved_tensors
    for_x, for_values, for_bias = ctx.needs_input_grad[:3]
    grad_x, grad_values = _backward(grad, x, values, layout, for_x, for_values)
    grad_bias = grad.sum(0) if for_bias else None
    return grad_x if for_x else None, grad_values if for_values else None, grad_bias, [None] * len(layout)


_forward.register_autograd(_differentiate, setup_context=_save_for_backward)


def sparse_linear(x: Tensor, values: Tensor, layout: SparseLayout, bias: Tensor | None = None) -> Tensor:
    """Return ``x @ weight.T + bias`` for the weight with ``values`` at ``layout``, with no dense weight or gradient.

    It takes any leading dimensions, and float32 or float64 on the CPU. It compiles, and has a first derivative.

    >>> layout = sparse_layout(torch.tensor([1, 3]), outputs=2, inputs=3)
    >>> sparse_linear(torch.tensor([1.0, 2.0, 3.0]), torch.tensor([10.0, 100.0]), layout)
    tensor([ 20., 100.])
    """
    outputs, inputs = layout.row_starts.shape[0] - 1, layout.column_starts.shape[0] - 1
    if x.dim() == 0 or x.shape[-1] != inputs:
        raise ValueError(f"x has shape {tuple(x.shape)}, but the layout has {inputs} inputs.")
    if values.shape != layout.columns.shape:
        raise ValueError(f"values has shape {tuple(values.shape)}, but the layout keeps {len(layout.columns)} weights.")
    if x.dtype != values.dtype or not is_supported(values):
        raise ValueError(
            f"The sparse kernel takes float32 or float64 on the CPU, but x is {x.dtype} and the weights are "
            f"{values.dtype} on {values.device}."
        )
    if bias is not None and bias.shape != (outputs,):
        raise ValueError(f"bias has shape {tuple(bias.shape)}, but the layout has {outputs} outputs.")
    return _forward(x.reshape(-1, inputs), values, bias, list(layout)).reshape(*x.shape[:-1], outputs)


def is_supported(weight: Tensor) -> bool:
    """Whether the kernel takes this dtype and device."""
    return weight.device.type == "cpu" and weight.dtype in (torch.float32, torch.float64)


def is_faster_than_dense(shape: torch.Size, kept: int, batch_size: int) -> bool:
    """Whether, by the cost model, the kernel trains a weight of ``shape`` faster than a dense layer does."""
    call = _PER_CALL + _PER_KEPT_WEIGHT_AND_CALL * kept
    return _PER_KEPT_WEIGHT * kept + _PER_FEATURE * sum(shape) + call / batch_size < shape.numel()
