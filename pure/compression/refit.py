"""Refit a layer on the inputs that it keeps, by least squares.

With the kept inputs ``X``, what the others gave ``R``, and the errors ``E`` that earlier pruning has left in the
layer's outputs, the change ``D`` of the kept weights minimizes ``‖X Dᵀ - R - blend * E‖² + ridge * ‖D‖²``, with
weighted samples and scaled inputs. Held-out samples choose the blend and the ridge.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..one_shot.guided import fit_kept
from ..one_shot.precision import without_autocast
from ..one_shot.problem import cholesky
from ..scalars import where_float64_works
from .readers import covariances, input_deviations, with_ones

_RIDGES = (0.1, 1e-6, 1e-3, 0.01, 0.03, 0.3, 1.0)  # the first wins a tie, as when nothing is held out
_TRIAL_ROWS = 64


class _Sums(NamedTuple):
    """``XᵀX``, ``RᵀX`` and ``EᵀX`` of each matrix. The last input is the one for the offset."""

    inputs: Tensor
    lost: Tensor
    errors: Tensor


def kept_columns(flags: Tensor) -> Tensor:
    """From a flag for each input of each matrix, the indices of the kept ones. All matrices keep as many."""
    return flags.nonzero()[:, 1].reshape(len(flags), -1)


def refit_samples(matrices: Tensor, columns: Tensor, rows: Tensor, errors: Tensor) -> Tensor:
    """Each sample as its kept inputs, a one, ``R`` and ``E``. All tensors have the matrices first."""
    index = columns[:, None].expand(-1, rows.shape[1], -1)
    with without_autocast(rows.device):
        lost = rows.scatter(2, index, 0) @ matrices.to(rows.dtype).mT
    return torch.cat([with_ones(rows.gather(2, index)), lost, errors.to(rows.dtype)], 2)


def refit(
    matrices: Tensor, columns: Tensor, fitted: Tensor, held_out: Tensor, has_offset: bool
) -> tuple[Tensor, Tensor]:
    """Return the new matrices, which are zero outside ``columns``, and what to add to each output's offset.

    ``fitted`` and ``held_out`` are the products of the :func:`refit_samples` with their kept inputs and the one.
    Weights that are zero stay zero. On these samples, the error is never higher than with the kept weights as they are.
    """
    index = columns[:, None].expand(-1, matrices.shape[1], -1)
    kept = where_float64_works(matrices.gather(2, index)).double()
    moments = (fitted + held_out)[:, : columns.shape[1] + 1]
    count = moments[:, -1:, -1:].clamp(min=1e-30)
    mean = moments[:, -1:, :-1] / count * has_offset
    deviations = input_deviations(covariances(moments, has_offset) / count)
    fit, test = (_standardized(sums / count, mean, deviations, has_offset) for sums in (fitted, held_out))
    blend, ridge = _choose(fit, test)

    inputs, lost, errors = (first + second for first, second in zip(fit, test, strict=True))
    target = lost + blend * errors
    change = _solve(inputs, target, ridge)
    if not kept.all():
        is_free = with_ones(kept != 0)
        change = fit_kept(torch.zeros_like(change), is_free, inputs, target, _ridges(ridge, inputs), change)
    change = change * _best_step(change, inputs, lost + errors, 0)

    weight_change = change[..., :-1] / deviations
    offset = change[..., -1] - (weight_change * mean).sum(-1)
    refitted = (kept + weight_change).to(matrices.dtype).to(matrices.device)
    if not refitted.isfinite().all():  # the dtype cannot hold it
        refitted, offset = matrices.gather(2, index), torch.zeros_like(offset)
    return torch.zeros_like(matrices).scatter(2, index, refitted), offset.flatten()


def _standardized(sums: Tensor, mean: Tensor, deviations: Tensor, has_offset: bool) -> _Sums:
    """The sums for inputs less ``mean`` and divided by ``deviations``. Without an offset, the ones become zeros."""

    def along_last(values: Tensor) -> Tensor:
        of_ones = values[..., -1:]
        return torch.cat([(values[..., :-1] - of_ones * mean) / deviations, of_ones * has_offset], -1)

    sums = along_last(sums)
    inputs, outputs = sums.tensor_split([sums.shape[2]], 1)
    return _Sums(along_last(inputs.mT), *outputs.chunk(2, 1))


def _choose(fit: _Sums, test: _Sums) -> tuple[Tensor, Tensor]:
    """Each matrix's blend and ridge, by a trial on some of its rows."""
    rows = slice(None, None, max(fit.lost.shape[1] // _TRIAL_ROWS, 1))
    targets = torch.cat([fit.lost[:, rows], fit.errors[:, rows]], 1)
    wanted = (test.lost + test.errors)[:, rows]
    blends, losses = [], []
    for ridge in _RIDGES:
        unblended, step = _solve(fit.inputs, targets, targets.new_tensor(ridge)).chunk(2, 1)
        blend = _best_step(step, test.inputs, wanted - unblended @ test.inputs, 0.5)
        change = unblended + blend * step
        blends.append(blend)
        losses.append((change * (change @ test.inputs - 2 * wanted)).sum((1, 2), keepdim=True))
    best = torch.stack(losses).argmin(0)
    return torch.stack(blends).gather(0, best[None])[0], targets.new_tensor(_RIDGES)[best]


def _best_step(change: Tensor, inputs: Tensor, target: Tensor, default: float) -> Tensor:
    """The share of each matrix's ``change``, in [0, 1], that comes nearest to ``target``."""
    slope = (change * target).sum((1, 2), keepdim=True)
    curvature = (change * (change @ inputs)).sum((1, 2), keepdim=True)
    return torch.where(curvature > 0, slope / curvature, default).clamp(0, 1)


def _ridges(ridge: Tensor, inputs: Tensor) -> Tensor:
    """The ridge of each input, as ``(matrices, 1, inputs)``. The offset has next to none."""
    of_weights = ridge.expand(len(inputs), 1, inputs.shape[-1] - 1)
    return torch.cat([of_weights, torch.full_like(of_weights[..., :1], 1e-9)], -1)


def _solve(inputs: Tensor, target: Tensor, ridge: Tensor) -> Tensor:
    factors = cholesky(inputs + torch.diag_embed(_ridges(ridge, inputs)[:, 0]))
    return torch.cholesky_solve(target.mT, factors).mT
