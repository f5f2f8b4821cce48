"""Adamax (Kingma and Ba, 2015), as ``torch.optim.Adamax`` defines it."""

import torch
from torch import Tensor

from ..scalars import Scalar, number
from .rule import Rule, State
from .terms import add_ratio, advance, average, descent, plus, times, zeros

_MOMENTS = ("exp_avg", "exp_inf")


def adamax_init(param: Tensor) -> State:
    """Make Adamax's state: zeros under ``"exp_avg"`` and ``"exp_inf"``. See :func:`~regrow.pure.adamax_update`."""
    return zeros(param, *_MOMENTS)


def adamax_update(
    param: Tensor,
    grad: Tensor,
    state: State,
    *,
    lr: Scalar = 2e-3,
    betas: tuple[Scalar, Scalar] = (0.9, 0.999),
    eps: Scalar = 1e-8,
    weight_decay: Scalar = 0.0,
    maximize: bool = False,
) -> tuple[Tensor, State]:
    """Take one step of Adamax. See :func:`~regrow.pure.adam_update` for the arguments and the result.

    Adamax is Adam with a decaying maximum ``u`` of the gradient's size as its denominator::

        m = β₁m + (1 - β₁)g
        u = max(β₂u, |g| + eps)
        p -= lr / (1 - β₁ ** step) * m / u

    References:
        Kingma and Ba, `Adam: A Method for Stochastic Optimization <https://arxiv.org/abs/1412.6980>`__, ICLR 2015.
    """
    state = advance(state, param, *_MOMENTS)
    grad = descent(param, grad, weight_decay, maximize)
    state["exp_avg"] = average(state["exp_avg"], grad, betas[0])
    state["exp_inf"] = torch.maximum(times(state["exp_inf"], betas[1]), plus(torch.abs(grad), eps))
    rate = lr / (1 - betas[0] ** number(state["step"]))
    return add_ratio(param, state["exp_avg"], state["exp_inf"], -rate), state


ADAMAX = Rule(adamax_init, adamax_update, sparsified=_MOMENTS)
"""Adamax as a :class:`~regrow.pure.Rule`. See :func:`~regrow.pure.adamax_update`."""
