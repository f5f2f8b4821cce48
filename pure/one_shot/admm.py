"""ADMM: choose the mask gradually, while the kept weights are fitted to the layer's outputs."""

import torch
from torch import Tensor

from ..masks.selection.best import keep_best, share_of
from ..masks.structure.patterns import Pattern
from ..scalars import Scalar
from .problem import Problem, cholesky
from .solving import Solution, as_operator, solve

_ROUNDS = 20
_CHOOSING_ROUNDS = 15
_RIDGE = 0.1
# Mean squares of an input, as shares of that of all inputs.
_FAINTEST = 1e-8  # a fainter input counts as this, which bounds the corrections of its weights
_DEAD = 1e-20  # for an input that is always zero, so that its weights are pruned first


def prune_admm(
    weight: Tensor, statistics: Tensor, sparsity: Scalar | None = None, pattern: Pattern | None = None
) -> tuple[Tensor, Tensor]:
    """Prune one layer by ADMM: choose the mask gradually, and fit the kept weights so that the outputs change least.

    See :func:`~regrow.pure.prune_sparsegpt` for the arguments, the result and an example.

    The inputs are scaled so that ``diag H`` is 1, and 0.1 is added to that diagonal. Starting from ``V = W`` and
    ``U = 0``, the alternating direction method of multipliers then takes twenty rounds of::

        Z = mask * (V + U)
        U += V - Z
        V = (W H + Z - U) (H + I)⁻¹

    Each of the first fifteen rounds chooses the mask anew by ``abs(V + U)``, at the sparsity times
    ``1 - (1 - round / 15)³``. A round prunes only weights that the pattern would also prune at the full sparsity. The
    result is ``mask * (V + U)``, scaled back. Weights that are zero are pruned first, and stay zero.
    :func:`~regrow.stateful.prune` applies this to a whole model.

    References:
        Boža, `Fast and Effective Weight Update for Pruned Large Language Models <https://arxiv.org/abs/2401.02938>`__,
        TMLR 2024.
    """
    return solve(_OPERATOR, weight, statistics, sparsity, pattern)


def _admm(problem: Problem) -> Solution:
    scale = input_scale(problem.diagonal)
    inputs = problem.statistics / scale / scale.mT
    change, mask = choose_gradually(problem, problem.matrices * scale, inputs, _RIDGE, rounds=_ROUNDS)
    return problem.matrices + change / scale, mask


def input_scale(diagonal: Tensor) -> Tensor:
    """The root mean square of each input. Dividing the inputs by it gives their statistics a diagonal of 1."""
    return torch.where(diagonal > 0, diagonal.clamp(min=_FAINTEST), _DEAD).sqrt()


def choose_gradually(
    problem: Problem,
    weight: Tensor,
    inputs: Tensor,
    ridge: Scalar,
    errors: Tensor | None = None,
    row_scale: Scalar = 1,
    rounds: int = _CHOOSING_ROUNDS,
) -> Solution:
    """The rounds of ADMM, for a ``weight`` and statistics that are scaled. Return the weight's change, and the mask."""
    damped = inputs.clone()
    damped.diagonal(0, -2, -1).add_(ridge + 1)
    inverse = torch.cholesky_inverse(cholesky(damped))
    del damped
    pull = 0 if errors is None else errors @ inverse  # towards the dense model's outputs
    nonzero = problem.matrices != 0
    total = weight + pull  # V + U
    for number in range(1, rounds + 1):
        if number <= _CHOOSING_ROUNDS:
            share = 1 - (1 - number / _CHOOSING_ROUNDS) ** 3
            mask = _partly_pruned(problem, total.abs() * nonzero * row_scale, share)
        dual = torch.where(mask & nonzero, 0, total)
        # Z is total - dual, and W H (H + I)⁻¹ is W - W (H + I)⁻¹.
        change = (total - 2 * dual - weight) @ inverse + dual + pull
        total = weight + change
    return change, mask


def _partly_pruned(problem: Problem, score: Tensor, share: float) -> Tensor:
    """Of the units that the whole sparsity would prune, prune the lowest ``share``, wherever they are in the layer."""
    means, to_mask = problem.units(score)
    pruned = ~keep_best(means, problem.kept)
    count = share_of(share, means.numel() - len(means) * problem.kept, "share")
    return to_mask(~keep_best(-means.flatten(), count, pruned.flatten()).reshape(means.shape))


_OPERATOR = as_operator("admm", _admm)
