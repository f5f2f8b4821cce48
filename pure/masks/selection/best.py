"""The one exact selection that every mask comes from, and the rounding of its counts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...scalars import Scalar, Step, as_float, as_int, in_any_member, is_readable
from .kernel import keep_best_eagerly

# A Library, unlike torch.library.custom_op, adds no Python layers to a call and does not import the compiler.
# The tag says that the operator reads values on the host, so that the compiler keeps it out of CUDA graphs.
_LIBRARY = torch.library.Library("regrow", "FRAGMENT")
_LIBRARY.define("keep_best(Tensor score, Tensor count, Tensor? among) -> Tensor", tags=[torch.Tag.cudagraph_unsafe])


def _keep_best_fake(score: Tensor, count: Tensor, among: Tensor | None) -> Tensor:
    return torch.empty(score.shape, dtype=torch.bool, device=score.device)


def batch_first(size: int, dims: Sequence[int | None], tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
    """For an operator's vmap rule: give each tensor the batch as its first dimension."""

    def leading(tensor: Tensor, dim: int | None) -> Tensor:
        return tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)

    return [None if tensor is None else leading(tensor, dim) for tensor, dim in zip(tensors, dims, strict=True)]


def _keep_best_batched(info: Any, dims: tuple[int | None, ...], *tensors: Tensor | None) -> tuple[Tensor, int]:
    return torch.ops.regrow.keep_best(*batch_first(info.batch_size, dims, tensors)), 0


_LIBRARY.impl("keep_best", keep_best_eagerly, "CompositeExplicitAutograd")
torch.library.register_fake("regrow::keep_best", _keep_best_fake, lib=_LIBRARY)
torch.library.register_vmap("regrow::keep_best", _keep_best_batched, lib=_LIBRARY)


def comparable(score: Tensor) -> Tensor:
    """Return ``score`` without its gradient, in a dtype that torch can rank, and with the same order."""
    if score.is_complex():
        raise ValueError(f"score is {score.dtype}, but must be real: pass its abs().")
    if score.dtype.itemsize == 1:
        return score.detach().to(torch.float32)
    return score.detach()


def keep_best(score: Tensor, count: Step, among: Tensor | None = None) -> Tensor:
    """Keep the best ``count`` scores along the last dimension, of those where ``among`` is true.

    The lower index wins a tie, NaN ranks below everything, and ``-0.0`` equals ``0.0``. ``count`` is one number, or
    one for each competition.
    """
    count = as_int(count)
    counts = count if count.shape == score.shape[:-1] else count.expand(score.shape[:-1])
    return torch.ops.regrow.keep_best.default(comparable(score), counts, among)


def check_at_most_one(fraction: Tensor, name: str) -> None:
    """Refuse a share above 1, such as a percentage, in any member of a sweep. Compiled code cannot check."""
    if torch.compiler.is_compiling():
        return
    too_large = fraction > 1 + 1e-6
    if not is_readable(too_large):
        too_large = in_any_member(too_large)
    if is_readable(too_large) and too_large:
        found = f"{fraction.item():.6g}" if is_readable(fraction) else "above 1 in a member of the sweep"
        raise ValueError(f"{name} is {found}, but must be a number in [0, 1].")


def share_of(fraction: Scalar, total: Step, name: str) -> Tensor:
    """Return ``floor(fraction * total + 0.5)``, worked out in float64.

    A tensor below 0 counts as 0, as when a schedule has run out. One above 1 is refused, or counts as 1 where reading
    it would wait for a device or break a compiled graph.
    """
    if isinstance(fraction, Tensor):
        if fraction.numel() != 1:
            raise ValueError(f"{name} has shape {tuple(fraction.shape)}, but must be one number.")
        if fraction.is_cpu:
            check_at_most_one(fraction, name)
        fraction = as_float(fraction).detach().reshape(()).nan_to_num(0.0).clamp(0, 1)
    elif not 0 <= fraction <= 1:
        raise ValueError(f"{name} is {fraction}, but must be a number in [0, 1].")
    else:
        fraction = float(fraction)
    return as_float(fraction * (as_float(total) if isinstance(total, Tensor) else total) + 0.5).long()


def kept_at(sparsity: Scalar, total: int) -> Tensor:
    """How many of ``total`` candidates stay at ``sparsity``."""
    return total - share_of(sparsity, total, "sparsity")
