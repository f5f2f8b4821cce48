"""Lion (Chen et al., 2023)."""

import torch
from torch import Tensor

from ..scalars import Scalar
from .rule import Rule, State
from .terms import add_scaled, advance, average, decayed, descent, zeros


def lion_init(param: Tensor) -> State:
    """Make the state that Lion starts from, for one parameter. See :func:`~regrow.pure.lion_update`.

    Returns:
        Zeros under ``"exp_avg"``, and a ``"step"`` of 0.
    """
    return zeros(param, "exp_avg")


def lion_update(
    param: Tensor,
    grad: Tensor,
    state: State,
    *,
    lr: Scalar = 1e-4,
    betas: tuple[Scalar, Scalar] = (0.9, 0.99),
    weight_decay: Scalar = 0.0,
    maximize: bool = False,
) -> tuple[Tensor, State]:
    """Take one step of Lion. See :func:`~regrow.pure.sgd_update` for the first three arguments and the result.

    Lion moves every entry by the same distance, and keeps one moving average ``m``::

        p -= lr * (sign(β₁m + (1 - β₁)g) + weight_decay * p)
        m = β₂m + (1 - β₂)g

    Args:
        lr: The learning rate.
        betas: The weight of the average in the step's direction, and the average's decay rate.
        weight_decay: Each step multiplies the parameter by ``1 - lr * weight_decay``.
        maximize: Whether to climb the gradient instead of descending it.

    Example:
        >>> from regrow.pure import lion_init, lion_update
        >>> param, grad = torch.ones(2), torch.tensor([3.0, -4.0])
        >>> param, state = lion_update(param, grad, lion_init(param), lr=0.1)
        >>> param
        tensor([0.9000, 1.1000])

    References:
        Chen et al., `Symbolic Discovery of Optimization Algorithms <https://arxiv.org/abs/2302.06675>`__, 2023.
    """
    state = advance(state, param, "exp_avg")
    grad = descent(param, grad, 0, maximize)
    direction = torch.sign(average(state["exp_avg"], grad, betas[0]))
    state["exp_avg"] = average(state["exp_avg"], grad, betas[1])
    return add_scaled(decayed(param, lr, weight_decay), direction, -lr), state


LION = Rule(lion_init, lion_update, sparsified=("exp_avg",))
"""Lion as a :class:`~regrow.pure.Rule`. See :func:`~regrow.pure.lion_update`."""
