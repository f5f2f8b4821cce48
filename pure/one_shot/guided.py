"""The guided solver: fit a layer to the dense model's outputs, as far as held-out samples bear that out."""

import torch
from torch import Tensor

from ..masks.structure.patterns import Pattern
from ..scalars import Scalar
from .admm import choose_gradually, input_scale
from .guidance import GuidedStatistics
from .problem import Problem
from .solving import Solution, as_operator, solve

_RIDGES = (0.1, 0.01, 0.3, 1.0, 3.0)  # the first wins a tie, as when nothing is held out
_TRIAL_ROWS = 32
_FITTING_ROUNDS = 10
_LEAST_GRADIENT = 0.1  # of an output, as a share of the mean, so that no row is emptied for what this data lacks
_LEAST_SQUARE = 0.5  # of an input, as a share of the median


def prune_guided(
    weight: Tensor, statistics: GuidedStatistics, sparsity: Scalar | None = None, pattern: Pattern | None = None
) -> tuple[Tensor, Tensor]:
    """Prune one layer so that it gives the dense model's outputs, on the inputs that the pruned layers before it give.

    See :func:`~regrow.pure.prune_sparsegpt` for the other arguments and the result. Each input is divided by the
    root of its mean square plus half the median of those. In the terms of :class:`~regrow.pure.GuidedStatistics`, the
    solver then seeks the ``W'`` with the required zeros that minimizes::

        ‖√S (X (W' - W)ᵀ - blend * E)‖² + ridge * ‖W' - W‖²

    A trial on some of the rows chooses the blend in [0, 1] and the ridge: it fits without the held-out samples, and is
    judged on them. Fifteen rounds of ADMM then choose the mask, with each row's scores scaled by the fourth root of
    its summed squared gradient. Conjugate gradients fit the kept weights. Weights that are zero stay zero.
    :func:`~regrow.stateful.prune` applies this to a whole model.

    Example:
        Earlier pruning has halved the inputs, so the kept weight doubles:

        >>> from regrow.pure import GuidedStatistics, prune_guided
        >>> weight, x = torch.tensor([[0.01, 1.0]]), torch.eye(2).repeat(4, 1)
        >>> e = (2 * x) @ weight.T - x @ weight.T
        >>> statistics = GuidedStatistics(x.T @ x, e.T @ x, x[6:].T @ x[6:], e[6:].T @ x[6:], torch.zeros(1))
        >>> prune_guided(weight, statistics, 0.5)[0].round(decimals=1)
        tensor([[0., 2.]])

    References:
        The dense target is that of `GPTAQ <https://github.com/Intelligent-Computing-Lab-Yale/GPTAQ>`__, ICML 2025.
        Weighing samples by their gradients follows GuidedQuant, and aiming at residual sums K-prune.
    """
    if not isinstance(statistics, GuidedStatistics):
        raise TypeError("statistics must be a regrow.pure.GuidedStatistics. For XᵀX alone, use prune_admm.")
    return solve(_OPERATOR, weight, statistics.inputs, sparsity, pattern, guidance=statistics)


def _guided(problem: Problem) -> Solution:
    errors, held_out_inputs, held_out_errors, gradients = problem.guidance
    scale = input_scale(_with_floor(problem.diagonal))
    weight = problem.matrices * scale
    inputs = problem.statistics / scale / scale.mT
    errors = errors / problem.divisor / scale
    row_scale = _row_scale(gradients)
    nonzero = problem.matrices != 0

    rows = slice(None, None, max(weight.shape[1] // _TRIAL_ROWS, 1))
    blend, ridge = _choose(
        weight[:, rows],
        (problem.best(weight.abs() * row_scale) & nonzero)[:, rows],
        inputs,
        errors[:, rows],
        held_out_inputs / problem.divisor / scale / scale.mT,
        held_out_errors[:, rows] / problem.divisor / scale,
    )
    errors = blend * errors
    change, mask = choose_gradually(problem, weight, inputs, ridge, errors, row_scale)
    change = fit_kept(weight, mask & nonzero, inputs, errors, ridge, change)
    return problem.matrices + change / scale, mask


def _with_floor(mean_squares: Tensor) -> Tensor:
    """An input that is faint in these samples may be strong in others, so the ridge must keep its weights small too."""
    is_alive = mean_squares > 0
    median = torch.where(is_alive, mean_squares, torch.nan).nanmedian(-1, keepdim=True).values
    return torch.where(is_alive, mean_squares + _LEAST_SQUARE * median, 0)


def _row_scale(gradients: Tensor) -> Tensor:
    mean = gradients.mean(1, keepdim=True)
    return torch.where(mean.isfinite() & (mean > 0), gradients / mean + _LEAST_GRADIENT, 1) ** 0.25


def _choose(
    weight: Tensor, mask: Tensor, inputs: Tensor, errors: Tensor, held_out_inputs: Tensor, held_out_errors: Tensor
) -> tuple[Tensor, Tensor]:
    """The blend and the ridge whose fit to the other samples comes nearest to the dense outputs on those held out."""
    inputs, errors = inputs - held_out_inputs, errors - held_out_errors
    blends, losses = [], []
    for ridge in _RIDGES:
        unblended = fit_kept(weight, mask, inputs, torch.zeros_like(errors), ridge)
        step = fit_kept(torch.zeros_like(weight), mask, inputs, errors, ridge)
        # The fit is unblended + blend * step, so the held-out error is a parabola in the blend.
        slope = (step * (held_out_errors - unblended @ held_out_inputs)).sum()
        curvature = (step * (step @ held_out_inputs)).sum()
        blend = torch.where(curvature > 0, slope / curvature, 1).clamp(0, 1)
        change = unblended + blend * step
        blends.append(blend)
        losses.append((change * (change @ held_out_inputs - 2 * held_out_errors)).sum())
    best = torch.stack(losses).argmin()
    return torch.stack(blends)[best], weight.new_tensor(_RIDGES)[best]


def fit_kept(
    weight: Tensor, mask: Tensor, inputs: Tensor, errors: Tensor, ridge: Scalar, start: Tensor | None = None
) -> Tensor:
    """The change of ``weight`` that zeroes it outside ``mask`` and best makes up for the errors.

    Each row is a least-squares problem of its own. Conjugate gradients solve them all with one product a round.
    """
    change = torch.where(mask, 0 if start is None else start, -weight)
    residual = direction = (errors - change @ inputs - ridge * change) * mask
    size = residual.square().sum(-1, keepdim=True)
    for _ in range(_FITTING_ROUNDS):
        image = (direction @ inputs + ridge * direction) * mask
        step = _ratio(size, (direction * image).sum(-1, keepdim=True))
        change = change + step * direction
        residual = residual - step * image
        size, earlier_size = residual.square().sum(-1, keepdim=True), size
        direction = residual + _ratio(size, earlier_size) * direction
    return change


def _ratio(numerator: Tensor, denominator: Tensor) -> Tensor:
    return torch.where(denominator > 0, numerator / denominator, 0)


_OPERATOR = as_operator("guided", _guided)
