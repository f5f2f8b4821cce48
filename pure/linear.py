"""A linear layer that computes only its kept weights."""

from torch import Tensor

from .kernels.layout import SparseLayout
from .kernels.operators import sparse_product


def sparse_linear(
    x: Tensor, values: Tensor, layout: SparseLayout, bias: Tensor | None = None, *, transposed: bool = False
) -> Tensor:
    """Return ``x @ weight.T + bias`` for the weight with ``values`` at ``layout``, with no dense weight or gradient.

    With ``transposed`` it is ``x @ weight + bias``, for a weight that is stored as ``(inputs, outputs)``. It takes any
    leading dimensions, and float32 or float64 on the CPU. It compiles, and has a first derivative.

    >>> layout = sparse_layout(torch.tensor([1, 3]), outputs=2, inputs=3)
    >>> sparse_linear(torch.tensor([1.0, 2.0, 3.0]), torch.tensor([10.0, 100.0]), layout)
    tensor([ 20., 100.])
    """
    inputs = (layout.row_starts if transposed else layout.column_starts).numel() - 1
    if x.dim() == 0 or x.shape[-1] != inputs:
        raise ValueError(f"x has shape {tuple(x.shape)}, but the layout has {inputs} inputs.")
    if x.dim() == 2:
        return sparse_product(x, values, bias, layout, transposed, None)
    out = sparse_product(x.reshape(-1, inputs), values, bias, layout, transposed, None)
    return out.reshape(*x.shape[:-1], out.shape[1])
