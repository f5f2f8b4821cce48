"""Lion (Chen et al., 2023)."""

import torch
from torch import Tensor

from ..scalars import Scalar
from .rule import Rule, State
from .terms import add_scaled, advance, average, decayed, descent, zeros


def lion_init(param: Tensor) -> State:
    """Return the state ``{"step", "exp_avg"}``."""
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
    """Take one step: ``p -= lr * (sign(β₁m + (1 - β₁)g) + weight_decay * p);  m = β₂m + (1 - β₂)g``.

    >>> param = torch.ones(2)
    >>> lion_update(param, torch.tensor([3.0, -4.0]), lion_init(param), lr=0.1)[0]
    tensor([0.9000, 1.1000])
    """
    state = advance(state, param, "exp_avg")
    grad = descent(param, grad, 0, maximize)
    direction = torch.sign(average(state["exp_avg"], grad, betas[0]))
    state["exp_avg"] = average(state["exp_avg"], grad, betas[1])
    return add_scaled(decayed(param, lr, weight_decay), direction, -lr), state


LION = Rule(lion_init, lion_update, sparsified=("exp_avg",))
