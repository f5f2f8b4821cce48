"""Weight normalization for a direction that may be pruned."""

import torch
from torch import Tensor


def normalized_weight(gain: Tensor, direction: Tensor) -> Tensor:
    """Return ``gain * direction / |direction|``, with one norm for each entry of ``gain``.

    Where pruning has left a norm of zero, 1 stands in for it. The result is then zero and not NaN, and it still has a
    gradient, by which weights can grow there again.
    """
    dims = [dim for dim in range(direction.dim()) if not gain.dim() or gain.shape[dim] == 1]
    norm = torch.linalg.vector_norm(direction, dim=dims, keepdim=True) if len(dims) > 0 else direction.abs()
    return direction * (gain / torch.where(norm == 0, torch.ones_like(norm), norm))
