"""One layer's mask update and rescaling, as functions of plain tensors."""

import torch
from torch import Tensor

from .algorithms import GMP, RIGL, SET, Algorithm
from .masks.budgets import Budget
from .masks.candidates import MaskedLayer
from .masks.make import apply_mask, check_mask
from .masks.patterns import Pattern, Unstructured
from .plan import all_finite, next_masks
from .scalars import Scalar, Step, as_float


def rescale_kept(weight: Tensor, mask: Tensor) -> Tensor:
    """Prune ``weight``, and scale what is kept so that the layer has the mean square that it had before.

    >>> rescale_kept(torch.ones(4), torch.tensor([True, False, False, False]))
    tensor([2., 0., 0., 0.])
    """
    kept = apply_mask(weight, mask)
    before, after = (as_float(tensor).square().sum() for tensor in (weight, kept))
    ratio = torch.where(after > 0, before, 1) / torch.where(after > 0, after, 1)
    return (as_float(kept) * ratio.sqrt()).to(weight.dtype).to(weight.device)


def _one_layer(
    algorithm: Algorithm,
    weight: Tensor,
    grad: Tensor | None,
    mask: Tensor,
    sparsity: Scalar | None,
    drop_fraction: Scalar,
    pattern: Pattern | None,
    seed: Step = 0,
    step: Step = 0,
    name: str = "",
) -> Tensor:
    check_mask(mask, weight, "weight")
    if grad is not None:
        check_mask(mask, grad, "grad")
    layer = MaskedLayer(name, weight, grad, mask, pattern or Unstructured(), seed, step)
    return next_masks([layer], algorithm, Budget(sparsity), drop_fraction)[name]


def make_mask_gmp(weight: Tensor, sparsity: Scalar, *, pattern: Pattern | None = None) -> Tensor:
    """One update of gradual magnitude pruning: keep the largest weights at ``sparsity``."""
    return _one_layer(GMP, weight, None, torch.ones_like(weight, dtype=torch.bool), sparsity, 0, pattern)


def make_mask_set(
    weight: Tensor,
    mask: Tensor,
    sparsity: Scalar | None,
    drop_fraction: Scalar,
    seed: Step,
    step: Step = 0,
    *,
    name: str = "",
    pattern: Pattern | None = None,
) -> Tensor:
    """One update of SET: drop the smallest ``drop_fraction`` of the kept weights, then grow at random."""
    return _one_layer(SET, weight, None, mask, sparsity, drop_fraction, pattern, seed, step, name)


def make_mask_rigl(
    weight: Tensor,
    grad: Tensor,
    mask: Tensor,
    sparsity: Scalar | None,
    drop_fraction: Scalar = 0.3,
    *,
    pattern: Pattern | None = None,
) -> Tensor:
    """One update of RigL: drop the smallest kept weights, then grow where the dense gradient is largest.

    >>> weight, grad = torch.tensor([3.0, 1.0, 0.0, 0.0]), torch.tensor([0.0, 0.0, 1.0, -2.0])
    >>> make_mask_rigl(weight, grad, weight != 0, sparsity=0.5, drop_fraction=0.5).tolist()
    [True, False, False, True]
    """
    updated = _one_layer(RIGL, weight, grad, mask, sparsity, drop_fraction, pattern)
    return torch.where(all_finite([grad]), updated, mask)
