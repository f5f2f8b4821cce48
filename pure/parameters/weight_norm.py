"""Weight normalization for a direction that may be pruned."""

import torch
from torch import Tensor


def normalized_weight(gain: Tensor, direction: Tensor) -> Tensor:
    """Return ``gain * direction / |direction|``, with one norm for each entry of ``gain``.

    Where pruning has left a norm of zero, 1 stands in for it. The result is then zero and not NaN, and it still has a
    gradient, by which weights can grow there again.
    """
    dims = _dims_of_norm(gain, direction)
    norm = torch.linalg.vector_norm(direction, dim=dims, keepdim=True) if len(dims) > 0 else direction.abs()
    return direction * (gain / torch.where(norm == 0, torch.ones_like(norm), norm))


def to_saved_form(gain: Tensor, direction: Tensor) -> tuple[Tensor, Tensor]:
    """Return a gain and a direction from which torch's own formula computes zeros, not NaN, for each empty row.

    Such a row gets a gain of 0, and a first entry of 1. Its last entry holds the true gain, which a resumed run needs
    once weights grow there again.
    """
    empty = (direction != 0).sum_to_size(gain.shape) == 0
    if not empty.any():
        return gain, direction
    return gain.masked_fill(empty, 0), torch.where(empty, _stand_in(gain, direction), direction)


def from_saved_form(gain: Tensor, direction: Tensor) -> tuple[Tensor, Tensor]:
    """Undo :func:`to_saved_form`."""
    places = _places_in_row(gain, direction)
    true_gain = torch.where(places == places.numel() - 1, direction, 0).sum_to_size(gain.shape)
    empty = (gain == 0) & ((direction != _stand_in(true_gain, direction)).sum_to_size(gain.shape) == 0)
    if not empty.any():
        return gain, direction
    return torch.where(empty, true_gain, gain), direction.masked_fill(empty, 0)


def _stand_in(gain: Tensor, direction: Tensor) -> Tensor:
    """The direction whose every row is ``[1, 0, ..., 0, gain]``."""
    places = _places_in_row(gain, direction)
    return torch.where(places == 0, 1, torch.where(places == places.numel() - 1, gain, 0))


def _places_in_row(gain: Tensor, direction: Tensor) -> Tensor:
    """Number the entries that share one norm, in a shape that broadcasts to ``direction``."""
    dims = _dims_of_norm(gain, direction)
    shape = torch.Size(size if dim in dims else 1 for dim, size in enumerate(direction.shape))
    return torch.arange(shape.numel(), device=direction.device).reshape(shape)


def _dims_of_norm(gain: Tensor, direction: Tensor) -> list[int]:
    return [dim for dim in range(direction.dim()) if not gain.dim() or gain.shape[dim] == 1]
