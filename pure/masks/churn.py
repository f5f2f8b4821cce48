"""How much a mask has changed."""

import torch
from torch import Tensor

from ..scalars import as_float
from .candidates import count_kept
from .positions import is_kept


def mask_churn(before: Tensor, after: Tensor) -> Tensor:
    """Return the share of the weights that the mask ``after`` keeps which the earlier mask ``before`` had pruned.

    It shows whether an algorithm that regrows is still changing a layer. Both masks are bool tensors of one shape. The
    result is a float64 scalar, which is 0 after pruning alone, and if ``after`` keeps nothing.

    Example:
        >>> from regrow.pure import mask_churn
        >>> mask_churn(before=torch.tensor([True, True, False]), after=torch.tensor([True, False, True])).item()
        0.5
    """
    if before.dtype != torch.bool or after.dtype != torch.bool or before.shape != after.shape:
        raise ValueError(
            f"before and after must be bool masks of one shape, but are {before.dtype} of {tuple(before.shape)} and "
            f"{after.dtype} of {tuple(after.shape)}."
        )
    grown, kept = count_kept((after & ~before).flatten()), count_kept(after.flatten())
    return as_float(grown) / as_float(kept).clamp(min=1)


def kept_churn(before: Tensor, after: Tensor) -> Tensor:
    """:func:`mask_churn` for two masks, or for a sparse layer's positions at two times, with no dense mask made."""
    if after.dtype == torch.bool:
        return mask_churn(before, after)
    was_kept = is_kept(after, before)
    return mask_churn(was_kept, torch.ones_like(was_kept))
