"""Lion (Chen et al., 2023)."""

import torch
from torch import Tensor

from ..scalars import Scalar
from .rule import Rule, State
from .terms import add_scaled, advance, average, decayed, descent, zeros


def lion_init(param: Tensor) -> State:
    """Make Lion's state: zeros under ``"exp_avg"``. See :func:`~regrow.pure.lion_update`."""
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
    """Take one step of Lion. See :func:`~regrow.pure.sgd_update` for the shared arguments and the result.

    Lion moves every entry by the same distance, and keeps one moving average ``m``. Its weight decay is decoupled, as
    in AdamW. With ``betas`` as ``(β₁, β₂)``::

        p -= lr * (sign(β₁m + (1 - β₁)g) + weight_decay * p)
        m = β₂m + (1 - β₂)g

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
