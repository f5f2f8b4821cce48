"""Wanda: prune by weight times input norm."""

from torch import Tensor

from ..masks.selection.best import keep_best
from ..masks.structure.patterns import Pattern
from ..scalars import Scalar
from .problem import Problem
from .solving import Solution, as_operator, solve

_DEAD = 1e-20  # the mean square of an input that is always zero, so that its weights still rank by magnitude


def prune_wanda(
    weight: Tensor, statistics: Tensor, sparsity: Scalar | None = None, pattern: Pattern | None = None
) -> tuple[Tensor, Tensor]:
    """Prune one layer by Wanda: rank each weight by its magnitude times the norm of its input.

    See :func:`~regrow.pure.prune_sparsegpt` for the arguments and the result. Here the diagonal of ``statistics`` is
    enough, since the score is::

        abs(W) * sqrt(diag H)

    Without a pattern, each output row is ranked separately and keeps the same number of weights. If the layer's count
    does not divide evenly, the rows with the best next weight keep one more. What a row cannot use of its count, since
    its other weights are zero, goes to the best weights of the other rows. The kept weights are not changed.
    :func:`~regrow.stateful.prune` applies this to a whole model.

    Example:
        The first input is three times as large, so its smaller weight matters more:

        >>> from regrow.pure import input_statistics, prune_wanda
        >>> prune_wanda(torch.tensor([[1.0, 2.0]]), input_statistics(torch.tensor([[3.0, 1.0]])), 0.5)
        (tensor([[1., 0.]]), tensor([[ True, False]]))

    References:
        Sun et al., `A Simple and Effective Pruning Approach for Large Language Models
        <https://arxiv.org/abs/2306.11695>`__, 2023.
    """
    return solve(_OPERATOR, weight, statistics, sparsity, pattern, needs_all=False)


def _wanda(problem: Problem) -> Solution:
    score = problem.matrices.abs() * problem.diagonal.clamp(min=_DEAD).sqrt()
    if problem.positions is not None:
        return problem.matrices, problem.best(score)
    rows = score.shape[:-1].numel()
    mask = keep_best(score, problem.kept // rows)
    next_best = keep_best(score, 1, ~mask)
    one_more = keep_best(score.flatten(), problem.kept % rows, next_best.flatten())
    chosen = (mask.flatten() | one_more) & (problem.matrices != 0).flatten()
    chosen |= keep_best(score.flatten(), problem.kept - chosen.sum(), ~chosen)
    return problem.matrices, chosen.reshape(mask.shape)


_OPERATOR = as_operator("wanda", _wanda)
