"""The sparse products in torch's own operations. A convolution is a product with its unfolded windows."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from .layout import CORRUPT, SparseLayout, is_in_range, layout_positions
from .results import Wanted, empty_gradients, empty_output
from .window import Window, axes_of

_BATCH_TILE = 128
_CACHE = 1 << 19  # bytes of activations that stay in a core's cache beside the streaming weights
_UNFOLDED = 1 << 20  # how many entries of unfolded windows exist at a time, unless one image has more


def forward(
    x: Tensor, values: Tensor, bias: Tensor | None, layout: SparseLayout, transposed: bool, window: Window
) -> Tensor:
    """The product of the batch ``x``."""
    if x.dtype != values.dtype:
        return forward(x.to(values.dtype), values, bias, layout, transposed, window).to(x.dtype)
    matrix = _matrix(values.detach(), layout, transposed)
    x = x.detach()
    if bias is not None:
        bias = bias.detach()
    if window is None:
        return _multiply(x, *matrix, bias)
    out = empty_output(x, layout, transposed, window)
    if out.numel() == 0:
        return out
    for images in _image_ranges(out, layout):
        rows = _multiply(_unfolded(x[images], window), *matrix, bias)
        out[images] = rows.view(-1, *out.shape[2:], out.shape[1]).permute(0, 3, 1, 2)
    return out


def backward(
    grad: Tensor, x: Tensor, values: Tensor, layout: SparseLayout, transposed: bool, window: Window, wanted: Wanted
) -> list[Tensor]:
    """The gradients of ``x``, of ``values`` and of the bias."""
    if x.dtype != values.dtype:
        wide = grad.to(values.dtype), x.to(values.dtype)
        grad_x, *others = backward(*wide, values, layout, transposed, window, wanted)
        return [grad_x.to(x.dtype), *others]
    grad, x, values = grad.detach(), x.detach(), values.detach()
    if not is_in_range(layout.row_starts, layout.columns, len(layout.column_starts) - 1):
        raise ValueError(CORRUPT)  # of the operations here, the sampled product alone does not check its indices
    grad_x, grad_values, grad_bias = empty_gradients(grad, x, values, wanted)
    matrix = _matrix(values, layout, not transposed) if grad_x.numel() else None
    if grad_bias.numel():
        torch.sum(grad, 0 if window is None else (0, 2, 3), out=grad_bias)
    if window is None:
        if matrix is not None:
            grad_x = _multiply(grad, *matrix)
        if grad_values.numel():
            grad_values = _sampled_product(x, grad, layout) if transposed else _sampled_product(grad, x, layout)
        return [grad_x, grad_values, grad_bias]
    grad_values.zero_()
    for images in _image_ranges(grad, layout):
        rows = grad[images].permute(0, 2, 3, 1).reshape(-1, grad.shape[1])
        if matrix is not None:
            grad_x[images] = _folded(_multiply(rows, *matrix), grad_x[images].shape, window)
        if grad_values.numel():
            grad_values += _sampled_product(rows, _unfolded(x[images], window), layout)
    return [grad_x, grad_values, grad_bias]


def dense_product(
    x: Tensor, values: Tensor, bias: Tensor | None, layout: SparseLayout, transposed: bool, window: Window
) -> Tensor:
    """The forward pass through the dense weight, of which torch knows every derivative."""
    outputs, inputs = len(layout.row_starts) - 1, len(layout.column_starts) - 1
    positions = layout_positions(layout.row_starts, layout.columns, inputs)
    weight = values.new_zeros(outputs * inputs).scatter(0, positions, values).view(outputs, inputs)
    weight, bias = weight.to(x.dtype), bias if bias is None else bias.to(x.dtype)
    if window is None:
        return functional.linear(x, weight.T if transposed else weight, bias)
    kernel, stride, dilation, (top, left), (bottom, right) = zip(*axes_of(window), strict=True)
    padded = functional.pad(x, (left, right, top, bottom))
    return functional.conv2d(padded, weight.view(outputs, -1, *kernel), bias, stride, 0, dilation)


def _matrix(values: Tensor, layout: SparseLayout, transposed: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The starts, indices and values of each row of the matrix, or of its transpose."""
    if transposed:
        return layout.column_starts, layout.rows, values.index_select(0, layout.by_column)
    return layout.row_starts, layout.columns, values


def _transposed(matrix: Tensor) -> Tensor:
    """The transpose, laid out anew. A channel shuffle is the one vectorized transpose that torch has on the CPU."""
    rows, columns = matrix.shape
    if min(rows, columns) < 8:
        return matrix.T.contiguous()
    pixel = matrix.contiguous().view(1, 1, 1, rows * columns).permute(0, 3, 1, 2)
    return torch.native_channel_shuffle(pixel, rows).reshape(columns, rows)


def _multiply(x: Tensor, starts: Tensor, indices: Tensor, values: Tensor, bias: Tensor | None = None) -> Tensor:
    """``x`` times a sparse matrix. With ``x`` transposed, an output is a weighted sum of rows: an embedding bag."""
    out = x.new_empty(len(x), len(starts) - 1)
    if out.numel() == 0:
        return out
    rows = _BATCH_TILE if x.shape[1] * _BATCH_TILE * x.element_size() <= _CACHE else _BATCH_TILE // 2
    for start in range(0, len(x), rows):
        tile = _transposed(x[start : start + rows])
        bags = torch.embedding_bag(tile, indices, starts, False, 0, False, values, include_last_offset=True)[0]
        if bias is None:
            out[start : start + rows] = _transposed(bags)
        else:
            torch.add(_transposed(bags), bias, out=out[start : start + rows])
    return out


def _sampled_product(left: Tensor, right: Tensor, layout: SparseLayout) -> Tensor:
    """``left.T @ right``, at the kept positions alone."""
    values = left.new_zeros(len(layout.columns))
    shape = (left.shape[1], right.shape[1])
    with warnings.catch_warnings(action="ignore"):  # torch calls its CSR tensors beta
        sampled = torch.sparse_csr_tensor(layout.row_starts, layout.columns, values, shape, check_invariants=False)
    for left_tile, right_tile in zip(left.split(2 * _BATCH_TILE), right.split(2 * _BATCH_TILE), strict=True):
        torch.sparse.sampled_addmm(sampled, _transposed(left_tile), _transposed(right_tile).T, out=sampled)
    return values


def _image_ranges(out: Tensor, layout: SparseLayout) -> list[slice]:
    images = max(_UNFOLDED // (out.shape[2:].numel() * (len(layout.column_starts) - 1)), 1)
    return [slice(start, start + images) for start in range(0, len(out), images)]


def _unfolded(x: Tensor, window: Sequence[int]) -> Tensor:
    """A row for each place of the window in each image."""
    kernel, stride, dilation, (top, left), (bottom, right) = zip(*axes_of(window), strict=True)
    windows = functional.unfold(functional.pad(x, (left, right, top, bottom)), kernel, dilation, 0, stride)
    return windows.mT.reshape(-1, windows.shape[1])


def _folded(windows: Tensor, shape: torch.Size, window: Sequence[int]) -> Tensor:
    """Add up rows like those of :func:`_unfolded`, into images of ``shape``."""
    kernel, stride, dilation, (top, left), (bottom, right) = zip(*axes_of(window), strict=True)
    padded = (top + shape[2] + bottom, left + shape[3] + right)
    images = functional.fold(windows.view(shape[0], -1, windows.shape[1]).mT, padded, kernel, dilation, 0, stride)
    return images[..., top : top + shape[2], left : left + shape[3]]
