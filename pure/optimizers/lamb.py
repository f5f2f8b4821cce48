"""Lamb (You et al., 2020)."""

import torch
from torch import Tensor

from ..scalars import Scalar
from .adam import adam_direction, adam_init
from .rule import Rule, State
from .terms import add_scaled, descent, times


def lamb_init(param: Tensor) -> State:
    """Return Adam's state."""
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
    """Take one step: ``u = m̂ / (√v̂ + eps) + weight_decay * p;  p -= lr * ‖p‖ / ‖u‖ * u``.

    The ratio of the norms counts as 1 where either is zero.

    >>> param = torch.full((2,), 2.0)
    >>> lamb_update(param, torch.tensor([3.0, -4.0]), lamb_init(param), lr=0.1)[0]
    tensor([1.8000, 2.2000])
    """
    denominator, correction, state = adam_direction(descent(param, grad, 0, maximize), state, betas, eps)
    direction = descent(param, times(state["exp_avg"] / denominator, correction), weight_decay, False)
    wide = torch.promote_types(param.dtype, torch.float32)
    size, length = (torch.linalg.vector_norm(tensor, dtype=wide) for tensor in (param, direction))
    trusted = (size > 0) & (length > 0)
    trust = torch.where(trusted, size, 1) / torch.where(trusted, length, 1)
    return add_scaled(param, direction, -lr * trust), state


LAMB = Rule(lamb_init, lamb_update, sparsified=("exp_avg", "exp_avg_sq"), elementwise=False)
