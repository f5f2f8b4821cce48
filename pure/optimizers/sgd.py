"""Stochastic gradient descent with momentum, as ``torch.optim.SGD`` defines it."""

import torch
from torch import Tensor

from ..scalars import Scalar, as_float, is_zero, number
from .rule import Rule, State
from .terms import add_scaled, advance, descent, times, zeros


def sgd_init(param: Tensor, momentum: Scalar | None = None) -> State:
    """Return the state ``{"step", "momentum_buffer"}``; ``momentum=0`` leaves the buffer out."""
    return zeros(param) if is_zero(momentum) else zeros(param, "momentum_buffer")


def sgd_update(
    param: Tensor,
    grad: Tensor,
    state: State,
    *,
    lr: Scalar = 1e-3,
    momentum: Scalar = 0.0,
    dampening: Scalar = 0.0,
    weight_decay: Scalar = 0.0,
    nesterov: bool = False,
    maximize: bool = False,
) -> tuple[Tensor, State]:
    """Take one step: ``b = momentum * b + (1 - dampening) * g;  p -= lr * (g + momentum * b if nesterov else b)``.

    The first step, and a step without momentum, is not damped.

    >>> param = torch.ones(2)
    >>> sgd_update(param, torch.tensor([3.0, -4.0]), sgd_init(param), lr=0.1, momentum=0.9)[0]
    tensor([0.7000, 1.4000])
    """
    grad = descent(param, grad, weight_decay, maximize)
    if is_zero(momentum):
        return add_scaled(param, grad, -lr), advance(state, param)
    state = advance(state, param, "momentum_buffer")
    share: Scalar = 1
    if not is_zero(dampening):
        share = number(torch.where((state["step"] > 1) & (momentum != 0), 1 - as_float(dampening), 1.0))
    buffer = state["momentum_buffer"] = add_scaled(times(state["momentum_buffer"], momentum), grad, share)
    return add_scaled(param, add_scaled(grad, buffer, momentum) if nesterov else buffer, -lr), state


SGD = Rule(sgd_init, sgd_update, sparsified=("momentum_buffer",), init_options=("momentum",))
