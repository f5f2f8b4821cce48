"""Masks from scores. ``True`` keeps a weight, and scores rank as given, sign included."""

import torch
from torch import Tensor

from ..scalars import Scalar, Step, as_int
from .random.noise import noise
from .selection.best import keep_best, kept_at, share_of
from .structure.patterns import NOfM
from .structure.shapers import ScoreFlattener, Shaped, Shaper


def check_mask(mask: Tensor, like: Tensor, name: str) -> None:
    if mask.shape != like.shape:
        raise ValueError(f"The mask has shape {tuple(mask.shape)}, but {name} has shape {tuple(like.shape)}.")
    if mask.dtype != torch.bool:
        raise ValueError(f"The mask of {name} is {mask.dtype}, but must be torch.bool.")


def _shape(tensor: Tensor, score_shaper: Shaper | None) -> Shaped:
    shaper = ScoreFlattener() if score_shaper is None else score_shaper
    return shaper(tensor)


def apply_mask(tensor: Tensor, mask: Tensor) -> Tensor:
    """Return a copy of ``tensor`` that is exactly zero where ``mask``, a bool tensor of the same shape, is false.

    Unlike ``tensor * mask``, this also clears NaN and infinity.

    Example:
        >>> from regrow.pure import apply_mask
        >>> apply_mask(torch.tensor([1.0, torch.nan]), torch.tensor([True, False]))
        tensor([1., 0.])
    """
    check_mask(mask, tensor, "the tensor")
    return torch.where(mask, tensor, tensor.new_zeros(()))


def make_mask_topk_sparsity(score: Tensor, sparsity: Scalar, score_shaper: Shaper | None = None) -> Tensor:
    """Make a bool mask in the shape of ``score`` that prunes the lowest scores. ``True`` keeps a weight.

    Of ``n`` scores, ``floor(sparsity * n + 0.5)`` are pruned. Of equal scores the one with the lower index is kept, and
    NaN ranks below everything.

    Args:
        score: A score for each weight. The sign counts, so pass ``weight.abs()`` to prune by magnitude.
        sparsity: The share to prune, from 0 to 1.
        score_shaper: A :class:`~regrow.pure.ScoreShaper`, to treat groups of entries separately. By default the whole
            tensor is one group.

    Example:
        >>> from regrow.pure import make_mask_topk_sparsity
        >>> make_mask_topk_sparsity(torch.tensor([[1.0, 2.0], [0.0, -1.0]]), 0.25).tolist()
        [[True, True], [True, False]]
    """
    shaped, unshape = _shape(score, score_shaper)
    return unshape(keep_best(shaped, kept_at(sparsity, shaped.shape[-1])))


def after_drop(kept: Tensor, drop_fraction: Scalar) -> Tensor:
    return kept - share_of(drop_fraction, kept, "drop_fraction").to(kept.device)


def make_mask_drop_minimum(
    score: Tensor, mask: Tensor, drop_fraction: Scalar, score_shaper: Shaper | None = None
) -> tuple[Tensor, Tensor]:
    """Drop the lowest-scoring ``drop_fraction`` of the weights that ``mask`` keeps: the first half of an update.

    Return the new mask, and the number of weights that each group still keeps, which
    :func:`~regrow.pure.make_mask_grow_maximum` takes as ``mask_nonzero``. See
    :func:`~regrow.pure.make_mask_topk_sparsity` for ``score`` and ``score_shaper``.

    Example:
        >>> from regrow.pure import make_mask_drop_minimum
        >>> make_mask_drop_minimum(torch.tensor([3.0, 1.0, 9.0]), torch.tensor([True, True, False]), 0.5)
        (tensor([ True, False, False]), tensor(1))
    """
    check_mask(mask, score, "score")
    shaped, unshape = _shape(score, score_shaper)
    shaped_mask = _shape(mask, score_shaper)[0]
    kept = after_drop(shaped_mask.sum(-1), drop_fraction)
    return unshape(keep_best(shaped, kept, shaped_mask)), kept


def make_mask_grow_maximum(
    score: Tensor, mask: Tensor, sparsity: Scalar, mask_nonzero: Step | None = None, score_shaper: Shaper | None = None
) -> Tensor:
    """Add the highest-scoring pruned weights to ``mask`` until it has ``sparsity``: the second half of an update.

    No weight is dropped, so a mask that is denser already stays as it is. ``mask_nonzero`` is the number of weights
    that each group keeps now, or one number for all, and saves counting them. See
    :func:`~regrow.pure.make_mask_topk_sparsity` for ``score`` and ``score_shaper``.

    Example:
        >>> from regrow.pure import make_mask_grow_maximum
        >>> mask = torch.tensor([True, False, False, False])
        >>> make_mask_grow_maximum(torch.tensor([0.0, 1.0, 9.0, 2.0]), mask, sparsity=0.5).tolist()
        [True, False, True, False]
    """
    check_mask(mask, score, "score")
    shaped, unshape = _shape(score, score_shaper)
    shaped_mask = _shape(mask, score_shaper)[0]
    kept = shaped_mask.sum(-1) if mask_nonzero is None else as_int(mask_nonzero)
    if kept.numel() != 1 and kept.shape != shaped_mask.shape[:-1]:
        raise ValueError(
            f"mask_nonzero has shape {tuple(kept.shape)}, but must be one number, or one for each group of scores, in "
            f"the shape {tuple(shaped.shape[:-1])}."
        )
    missing = kept_at(sparsity, shaped.shape[-1]) - (kept.reshape(()) if kept.numel() == 1 else kept)
    return unshape(shaped_mask | keep_best(shaped, missing, ~shaped_mask))


def make_mask_n_of_m(score: Tensor, n: Step, m: int) -> Tensor:
    """Make an N:M mask, which keeps the ``n`` highest scores of every ``m`` consecutive inputs.

    ``score`` is ``(outputs, inputs, *kernel)``, and its sign counts. The number of inputs must be a multiple of ``m``.

    Example:
        >>> from regrow.pure import make_mask_n_of_m
        >>> make_mask_n_of_m(torch.tensor([[1.0, 4.0, 3.0, 2.0]]), 2, 4).tolist()
        [[False, True, True, False]]

    References:
        Mishra et al., 2021, cited in full at :class:`~regrow.pure.NOfM`.
    """
    runs, restore = NOfM(m if isinstance(n, Tensor) else n, m).arrange(score)
    return restore(keep_best(runs[..., 0], n)[..., None]).contiguous()


def make_mask_random(like: Tensor, sparsity: Scalar, seed: Step, score_shaper: Shaper | None = None) -> Tensor:
    """Make a random mask with an exact count, in the shape and on the device of ``like``, whose values are not read.

    ``seed`` is an int or a 0-dim tensor. The same seed and shape give the same mask, and torch's generator is not used.
    See :func:`~regrow.pure.make_mask_topk_sparsity` for ``sparsity`` and ``score_shaper``.

    Example:
        >>> from regrow.pure import make_mask_random
        >>> int(make_mask_random(torch.empty(10, 10), 0.9, seed=0).sum())
        10
    """
    return make_mask_topk_sparsity(noise(like, seed), sparsity, score_shaper)
