"""Lamb (You et al., 2020)."""

import torch
from torch import Tensor

from ..scalars import Scalar
from .adam import adam_direction, adam_init
from .rule import Rule, State
from .terms import add_scaled, descent, times


def lamb_init(param: Tensor) -> State:
    """Make the state that Lamb starts from, for one parameter. See :func:`~regrow.pure.lamb_update`.

    Returns:
        Zeros under ``"exp_avg"`` and ``"exp_avg_sq"``, and a ``"step"`` of 0.
    """
    return adam_init(param)


def lamb_update(
    param: Tensor,
    grad: Tensor,
    state: State,
    *,
    lr: Scalar = 1e-3,
    betas: tuple[Scalar, Scalar] = (0.9, 0.999),
    eps: Scalar = 1e-6,
    weight_decay: Scalar = 0.0,
    maximize: bool = False,
) -> tuple[Tensor, State]:
    """Take one step of Lamb. See :func:`~regrow.pure.sgd_update` for the first three arguments and the result.

    Lamb scales Adam's step for each tensor by the size of that tensor, which suits very large batches. With ``m̂`` and
    ``v̂`` as in :func:`~regrow.pure.adam_update`::

        u = m̂ / (√v̂ + eps) + weight_decay * p
        p -= lr * ‖p‖ / ‖u‖ * u

    The ratio of the norms is not clipped, and counts as 1 where either norm is zero.

    Args:
        lr: The learning rate.
        betas: The decay rates of the averages of the gradient and of its square.
        eps: Added to the denominator, to keep it from zero.
        weight_decay: This multiple of the parameter is added to Adam's step, before that is scaled.
        maximize: Whether to climb the gradient instead of descending it.

    Example:
        >>> from regrow.pure import lamb_init, lamb_update
        >>> param, grad = torch.ones(2), torch.tensor([3.0, -4.0])
        >>> param, state = lamb_update(param, grad, lamb_init(param), lr=0.1)
        >>> param
        tensor([0.9000, 1.1000])

    References:
        You et al., `Large Batch Optimization for Deep Learning: Training BERT in 76 Minutes
        <https://arxiv.org/abs/1904.00962>`__, ICLR 2020.
    """
    denominator, correction, state = adam_direction(descent(param, grad, 0, maximize), state, betas, eps)
    direction = descent(param, times(state["exp_avg"] / denominator, correction), weight_decay, False)
    wide = torch.promote_types(param.dtype, torch.float32)
    size, length = (torch.linalg.vector_norm(tensor, dtype=wide) for tensor in (param, direction))
    trusted = (size > 0) & (length > 0)
    trust = torch.where(trusted, size, 1) / torch.where(trusted, length, 1)
    return add_scaled(param, direction, -lr * trust), state


LAMB = Rule(lamb_init, lamb_update, sparsified=("exp_avg", "exp_avg_sq"), elementwise=False)
"""Lamb as a :class:`~regrow.pure.Rule`. See :func:`~regrow.pure.lamb_update`."""
