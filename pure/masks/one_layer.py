"""One layer's mask update and rescaling, as functions of plain tensors."""

import torch
from torch import Tensor

from ..algorithms import GMP, RIGL, SET, Algorithm
from ..plan import all_finite, next_masks
from ..scalars import Scalar, Step, as_float
from .budgets.shares import Budget, share_out
from .candidates import MaskedLayer
from .make import apply_mask, check_mask
from .structure.patterns import Pattern, Unstructured


def rescale_kept(weight: Tensor, mask: Tensor) -> Tensor:
    """Prune ``weight`` by the bool ``mask``, and scale the kept entries so that the tensor keeps its mean square.

    Pruning a freshly initialized layer at random shrinks the variance of its outputs, and this restores it::

        weight * mask * sqrt(sum(weight²) / sum((weight * mask)²))

    Example:
        >>> from regrow.pure import rescale_kept
        >>> rescale_kept(torch.ones(4), torch.tensor([True, False, False, False]))
        tensor([2., 0., 0., 0.])
    """
    kept = apply_mask(weight, mask)
    before, after = (as_float(tensor).square().sum() for tensor in (weight, kept))
    ratio = torch.where(after > 0, before, 1) / torch.where(after > 0, after, 1)
    return (as_float(kept) * ratio.sqrt()).to(weight.dtype).to(weight.device)


def _updated(layer: MaskedLayer, algorithm: Algorithm, sparsity: Scalar | None, drop_fraction: Scalar) -> Tensor:
    check_mask(layer.kept, layer.weight, "weight")
    shares = share_out([layer], Budget(sparsity, may_empty=True))
    return next_masks([layer], algorithm, shares, drop_fraction)[layer.name]


def make_mask_gmp(weight: Tensor, sparsity: Scalar, *, pattern: Pattern | None = None) -> Tensor:
    """Make the mask of one :data:`~regrow.pure.GMP` update, which prunes a layer's ``weight`` to ``sparsity``.

    The mask is true where a weight is kept: at the largest absolute values that ``pattern`` allows, if one is given.

    Example:
        >>> from regrow.pure import make_mask_gmp
        >>> make_mask_gmp(torch.tensor([1.0, -4.0, 3.0, 2.0]), 0.5).tolist()
        [False, True, True, False]

    References:
        Zhu and Gupta, 2017, cited in full at :data:`~regrow.pure.GMP`.
    """
    dense = torch.ones_like(weight, dtype=torch.bool)
    return _updated(MaskedLayer("", weight, None, dense, pattern or Unstructured()), GMP, sparsity, 0)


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
    """Make the mask of one :data:`~regrow.pure.SET` update: drop the smallest kept weights, then grow at random.

    The positions that grow follow from ``seed``, the ``step`` of the update, and the parameter's ``name``. A weight
    that has just been dropped may be grown again. See :func:`~regrow.pure.make_mask_rigl` for the other arguments.

    Example:
        >>> from regrow.pure import make_mask_set
        >>> weight = torch.tensor([3.0, 1.0, 0.0, 0.0])
        >>> mask = make_mask_set(weight, weight != 0, sparsity=None, drop_fraction=0.5, seed=0)
        >>> bool(mask[0]), int(mask.sum())
        (True, 2)

    References:
        Mocanu et al., 2018, cited in full at :data:`~regrow.pure.SET`.
    """
    layer = MaskedLayer(name, weight, None, mask, pattern or Unstructured(), seed, step)
    return _updated(layer, SET, sparsity, drop_fraction)


def make_mask_rigl(
    weight: Tensor,
    grad: Tensor,
    mask: Tensor,
    sparsity: Scalar | None,
    drop_fraction: Scalar = 0.3,
    *,
    pattern: Pattern | None = None,
) -> Tensor:
    """Make the mask of one :data:`~regrow.pure.RIGL` update: drop the smallest weights, then grow by gradient.

    A weight that has just been dropped may be grown again. If ``grad`` holds NaN or infinity, the mask stays as it
    is. If it is all zero, there is nothing to grow by, and ``drop_fraction`` is not applied. Where a pattern ranks
    rows or runs of weights separately, each is judged by its own gradient.

    Args:
        weight: One layer's weight.
        grad: The dense gradient: that of the pruned weights too.
        mask: The present mask, true where a weight is kept.
        sparsity: The sparsity of the new mask. With ``None`` it keeps as many weights as ``mask``.
        drop_fraction: The share of the kept weights to drop. More are dropped if ``sparsity`` needs that.
        pattern: The :class:`~regrow.pure.Pattern` that the mask must have. By default it is unstructured.

    Example:
        >>> from regrow.pure import make_mask_rigl
        >>> weight, grad = torch.tensor([3.0, 1.0, 0.0, 0.0]), torch.tensor([0.0, 0.0, 1.0, -2.0])
        >>> make_mask_rigl(weight, grad, weight != 0, sparsity=0.5, drop_fraction=0.5).tolist()
        [True, False, False, True]

    References:
        Evci et al., 2020, cited in full at :data:`~regrow.pure.RIGL`.
    """
    check_mask(mask, grad, "grad")
    updated = _updated(MaskedLayer("", weight, grad, mask, pattern or Unstructured()), RIGL, sparsity, drop_fraction)
    return torch.where(all_finite([grad]), updated, mask)
