"""A linear layer that computes only its kept weights."""

from torch import Tensor

from .layout import SparseLayout
from .operators import sparse_product
from .results import count_outputs


def sparse_linear(
    x: Tensor, values: Tensor, layout: SparseLayout, bias: Tensor | None = None, *, transposed: bool = False
) -> Tensor:
    """Apply a linear layer that stores and multiplies only its kept weights.

    The result is ``x @ weight.T + bias``, but no dense weight or weight gradient is made. It has a first derivative,
    and runs under ``torch.compile`` but not ``vmap``. :class:`~regrow.stateful.SparseLinear` is the module.

    Args:
        x: The input, ``(..., inputs)``, on the CPU, in float32, float64 or bfloat16. The result has its dtype.
        values: The kept weights, in the order of the positions that made ``layout``, in the dtype of ``x``. For
            bfloat16 they are float32, as the sums are.
        layout: Where the kept weights lie, from :func:`~regrow.pure.sparse_layout`.
        bias: One value for each output, if any.
        transposed: Compute ``x @ weight + bias``, for a weight that is stored as ``(inputs, outputs)``.

    Example:
        >>> from regrow.pure import sparse_layout, sparse_linear
        >>> layout = sparse_layout(torch.tensor([1, 3]), outputs=2, inputs=3)  # [[0, 10, 0], [100, 0, 0]]
        >>> sparse_linear(torch.tensor([1.0, 2.0, 3.0]), torch.tensor([10.0, 100.0]), layout)
        tensor([ 20., 100.])
    """
    inputs = count_outputs(layout, not transposed)
    if x.dim() == 0 or x.shape[-1] != inputs:
        raise ValueError(f"x has shape {tuple(x.shape)}, but the layout has {inputs} inputs.")
    if x.dim() == 2:
        return sparse_product(x, values, bias, layout, transposed, None)
    out = sparse_product(x.reshape(-1, inputs), values, bias, layout, transposed, None)
    return out.reshape(*x.shape[:-1], out.shape[1])
