"""Masks from scores. ``True`` keeps a weight, and scores rank as given, sign included."""

import torch
from torch import Tensor

from ..scalars import Scalar, Step, as_int
from .noise import noise
from .patterns import NOfM
from .selection import keep_best, kept_at, share_of
from .shapers import ScoreFlattener, Shaped, Shaper


def check_mask(mask: Tensor, like: Tensor, name: str) -> None:
    """Refuse a mask that is not bool, or has another shape than the tensor called ``name``."""
    if mask.shape != like.shape:
        raise ValueError(f"The mask has shape {tuple(mask.shape)}, but {name} has shape {tuple(like.shape)}.")
    if mask.dtype != torch.bool:
        raise ValueError(f"The mask of {name} is {mask.dtype}, but must be torch.bool.")


def _shape(tensor: Tensor, score_shaper: Shaper | None) -> Shaped:
    return (ScoreFlattener() if score_shaper is None else score_shaper)(tensor)


def apply_mask(tensor: Tensor, mask: Tensor) -> Tensor:
    """Return ``tensor`` with exact zeros where ``mask`` is false, even over NaN or infinity."""
    check_mask(mask, tensor, "the tensor")
    return torch.where(mask, tensor, tensor.new_zeros(()))


def make_mask_topk_sparsity(score: Tensor, sparsity: Scalar, score_shaper: Shaper | None = None) -> Tensor:
    """Prune the lowest ``sparsity`` of each competition.

    >>> make_mask_topk_sparsity(torch.tensor([[1.0, 2.0], [0.0, -1.0]]), 0.25).tolist()
    [[True, True], [True, False]]
    """
    shaped, unshape = _shape(score, score_shaper)
    return unshape(keep_best(shaped, kept_at(sparsity, shaped.shape[-1])))


def after_drop(kept: Tensor, drop_fraction: Scalar) -> Tensor:
    """How many of ``kept`` connections are left after a drop."""
    return kept - share_of(drop_fraction, kept, "drop_fraction").to(kept.device)


def make_mask_drop_minimum(
    score: Tensor, mask: Tensor, drop_fraction: Scalar, score_shaper: Shaper | None = None
) -> tuple[Tensor, Tensor]:
    """Drop the lowest ``drop_fraction`` of the kept connections. Also return how many each competition still has."""
    check_mask(mask, score, "score")
    shaped, unshape = _shape(score, score_shaper)
    shaped_mask = _shape(mask, score_shaper)[0]
    kept = after_drop(shaped_mask.sum(-1), drop_fraction)
    return unshape(keep_best(shaped, kept, shaped_mask)), kept


def make_mask_grow_maximum(
    score: Tensor,
    mask: Tensor,
    sparsity: Scalar,
    mask_nonzero: Step | None = None,
    score_shaper: Shaper | None = None,
) -> Tensor:
    """Add the best pruned positions until each competition is at ``sparsity``; never drop one.

    ``mask_nonzero`` saves counting: it is how many each competition has, or one number for all.
    """
    check_mask(mask, score, "score")
    shaped, unshape = _shape(score, score_shaper)
    shaped_mask = _shape(mask, score_shaper)[0]
    kept = shaped_mask.sum(-1) if mask_nonzero is None else as_int(mask_nonzero)
    if kept.numel() != 1 and kept.shape != shaped_mask.shape[:-1]:
        raise ValueError(
            f"mask_nonzero has shape {tuple(kept.shape)}, but the competitions have shape {tuple(shaped.shape[:-1])}."
        )
    missing = kept_at(sparsity, shaped.shape[-1]) - (kept.reshape(()) if kept.numel() == 1 else kept)
    return unshape(shaped_mask | keep_best(shaped, missing, ~shaped_mask))


def make_mask_n_of_m(score: Tensor, n: Step, m: int) -> Tensor:
    """Keep the best ``n`` of every ``m`` consecutive inputs: columns of a matrix, input channels of a convolution.

    >>> make_mask_n_of_m(torch.tensor([[1.0, 4.0, 3.0, 2.0]]), 2, 4).tolist()
    [[False, True, True, False]]
    """
    runs, restore = NOfM(m if isinstance(n, Tensor) else n, m).arrange(score)
    return restore(keep_best(runs[..., 0], n)[..., None]).contiguous()


def make_mask_random(like: Tensor, sparsity: Scalar, seed: Step, score_shaper: Shaper | None = None) -> Tensor:
    """Prune ``sparsity`` of each competition at random. The mask depends on ``seed`` and the shape alone."""
    return make_mask_topk_sparsity(noise(like, seed), sparsity, score_shaper)
