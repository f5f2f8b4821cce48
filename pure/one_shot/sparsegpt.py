"""SparseGPT: prune column by column, and correct the later columns."""

import torch
from torch import Tensor
from torch.nn import functional

from ..masks.selection.best import keep_best
from ..masks.structure.patterns import Pattern
from ..scalars import Scalar
from .problem import Problem, cholesky, identity_like
from .solving import Solution, as_operator, solve

_BLOCK = 128
_DAMPING = 0.01
_DEAD = 1e-10  # the importance of an input that is always zero, so that its weights are pruned first


def prune_sparsegpt(
    weight: Tensor, statistics: Tensor, sparsity: Scalar | None = None, pattern: Pattern | None = None
) -> tuple[Tensor, Tensor]:
    """Prune one layer by SparseGPT: go through the columns, and correct the later ones for each pruned weight.

    With ``U`` upper triangular::

        UᵀU = (H + 0.01 mean(diag H) I)⁻¹
        score = abs(W) / diag U
        W[i] -= W[i, j] * U[j] / U[j, j]    for each pruned weight (i, j), column by column

    The mask is chosen from the corrected weights, for 128 columns at a time or for each run of N:M. Under any other
    pattern it is chosen once, at the start. Weights that are zero are pruned first, and stay zero.
    :func:`~regrow.stateful.prune` applies this to a whole model.

    Args:
        weight: The trained weight, ``(outputs, inputs, *kernel)``, or stored as a :class:`~regrow.pure.Transposed` or
            :class:`~regrow.pure.OnAxes` pattern says.
        statistics: ``H = XᵀX`` over the layer's inputs, from :func:`~regrow.pure.input_statistics`.
        sparsity: The share of the weights to prune. Leave it out with an N:M pattern.
        pattern: The :class:`~regrow.pure.Pattern` that the mask must have. By default it is unstructured.

    Returns:
        The pruned weight, and its bool mask.

    Example:
        The two inputs are always equal, so the kept weight takes over the pruned one:

        >>> from regrow.pure import input_statistics, prune_sparsegpt
        >>> prune_sparsegpt(torch.tensor([[0.1, 2.0]]), input_statistics(torch.ones(1, 2)), 0.5)[0].round(decimals=2)
        tensor([[0.0000, 2.1000]])

    References:
        Frantar and Alistarh, `SparseGPT: Massive Language Models Can Be Accurately Pruned in One-Shot
        <https://arxiv.org/abs/2301.00774>`__, ICML 2023.
    """
    return solve(_OPERATOR, weight, statistics, sparsity, pattern)


def _sparsegpt(problem: Problem) -> Solution:
    width = problem.matrices.shape[-1]
    # A convolution's columns go by kernel position first, so that a run of N:M is consecutive.
    order = torch.arange(width, device=problem.matrices.device).reshape(-1, problem.kernel).T.flatten()
    undo = order.argsort()
    solved = problem.matrices[..., order]
    factor = _inverse_factor(problem.statistics[:, order][..., order])
    pivots = factor.diagonal(0, -2, -1)
    factor = factor / pivots[..., None]
    importance = torch.where(problem.diagonal[..., order] > 0, 1 / pivots[:, None], _DEAD)

    is_adaptive = problem.run or problem.positions is None
    chosen = None if is_adaptive else problem.best((solved.abs() * importance)[..., undo])[..., order]
    run = problem.run or _BLOCK
    nonzero = solved != 0
    kept_before = _kept_before_each_column(nonzero, problem.kept)

    def choose(block: Tensor, start: int) -> Tensor:
        """The mask of the run that begins with ``block``, whose first column is column ``start``."""
        stop = min(start + run, width)
        if chosen is not None:
            return chosen[..., start:stop]
        score = block[..., : stop - start].abs() * importance[..., start:stop] * nonzero[..., start:stop]
        if problem.run:
            return keep_best(score, problem.kept)
        return keep_best(score.flatten(), kept_before[stop] - kept_before[start]).reshape(score.shape)

    size = max(_BLOCK // run, 1) * run
    masks = []
    for start in range(0, width, size):
        stop = min(start + size, width)
        block = solved[..., start:stop].mT.contiguous()  # each column in one piece of memory
        errors = torch.empty_like(block)
        for index, column in enumerate(range(start, stop)):
            if column % run == 0:
                masks.append(choose(block[:, index:].mT, column))
                staying = masks[-1] & nonzero[..., column : column + run]
            errors[:, index] = torch.where(staying[..., column % run], 0, block[:, index])
            block[:, index:].addcmul_(factor[:, column, column:stop, None], errors[:, None, index], value=-1)
        solved[..., start:stop] = block.mT
        solved[..., stop:] -= errors.mT @ factor[:, start:stop, stop:]
    return solved[..., undo], torch.cat(masks, -1)[..., undo]


def _kept_before_each_column(nonzero: Tensor, kept: Tensor) -> Tensor:
    """How many weights the columns before each one keep. ``kept`` is spread over the nonzeros, then over the zeros."""
    per_column = nonzero.sum((0, 1))
    nonzeros = functional.pad(per_column.cumsum(0), [1, 0])
    zeros = functional.pad((nonzero[..., 0].numel() - per_column).cumsum(0), [1, 0])
    kept_nonzeros = torch.minimum(kept, nonzeros[-1])
    kept_zeros = kept - kept_nonzeros
    return kept_nonzeros * nonzeros // nonzeros[-1].clamp(min=1) + kept_zeros * zeros // zeros[-1].clamp(min=1)


def _inverse_factor(statistics: Tensor) -> Tensor:
    """``U`` in one factorization: it is the inverse of the Cholesky factor that is taken from the last column back."""
    identity = identity_like(statistics)
    upper = cholesky((statistics + _DAMPING * identity).flip(-2, -1)).flip(-2, -1)
    return torch.linalg.solve_triangular(upper, identity, upper=True)


_OPERATOR = as_operator("sparsegpt", _sparsegpt)
