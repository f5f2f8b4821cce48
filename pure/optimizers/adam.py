"""Adam (Kingma and Ba, 2015), and AdamW, which decouples its weight decay (Loshchilov and Hutter, 2019)."""

import torch
from torch import Tensor

from ..scalars import Scalar, number
from .rule import Rule, State
from .terms import add_ratio, advance, average, average_square, decayed, descent, plus, root, times, zeros


def _moments(amsgrad: bool) -> tuple[str, ...]:
    return ("exp_avg", "exp_avg_sq", "max_exp_avg_sq") if amsgrad else ("exp_avg", "exp_avg_sq")


def adam_init(param: Tensor, amsgrad: bool = False) -> State:
    """Return the state ``{"step", "exp_avg", "exp_avg_sq"}``, and ``"max_exp_avg_sq"`` with ``amsgrad``."""
    return zeros(param, *_moments(amsgrad))


def adam_direction(
    grad: Tensor, state: State, betas: tuple[Scalar, Scalar], eps: Scalar, amsgrad: bool = False
) -> tuple[Tensor, Scalar, State]:
    """Move the moments. Return ``d``, ``c`` and the state, where ``m̂ / (√v̂ + eps)`` is ``c * exp_avg / d``."""
    state = advance(state, grad, *_moments(amsgrad))
    step = number(state["step"])
    state["exp_avg"] = average(state["exp_avg"], grad, betas[0])
    second = state["exp_avg_sq"] = average_square(state["exp_avg_sq"], grad, betas[1])
    if amsgrad:
        second = state["max_exp_avg_sq"] = torch.maximum(state["max_exp_avg_sq"], second)
    unbias = (1 - betas[1] ** step) ** 0.5
    if second.dtype == torch.float16:  # there eps * unbias can round to zero
        return plus(times(root(second), 1 / unbias), eps), 1 / (1 - betas[0] ** step), state
    return plus(root(second), eps * unbias), unbias / (1 - betas[0] ** step), state


def adam_update(
    param: Tensor,
    grad: Tensor,
    state: State,
    *,
    lr: Scalar = 1e-3,
    betas: tuple[Scalar, Scalar] = (0.9, 0.999),
    eps: Scalar = 1e-8,
    weight_decay: Scalar = 0.0,
    amsgrad: bool = False,
    maximize: bool = False,
    decoupled_weight_decay: bool = False,
) -> tuple[Tensor, State]:
    """Take one step: ``p -= lr * m̂ / (√v̂ + eps)``, where ``m̂`` and ``v̂`` are unbiased averages of ``g`` and ``g²``.

    >>> param = torch.ones(2)
    >>> adam_update(param, torch.tensor([3.0, -4.0]), adam_init(param), lr=0.1)[0]
    tensor([0.9000, 1.1000])
    """
    grad = descent(param, grad, 0 if decoupled_weight_decay else weight_decay, maximize)
    param = decayed(param, lr, weight_decay if decoupled_weight_decay else 0)
    denominator, correction, state = adam_direction(grad, state, betas, eps, amsgrad)
    return add_ratio(param, state["exp_avg"], denominator, -lr * correction), state


def adamw_init(param: Tensor, amsgrad: bool = False) -> State:
    """Return Adam's state."""
    return adam_init(param, amsgrad)


def adamw_update(
    param: Tensor,
    grad: Tensor,
    state: State,
    *,
    lr: Scalar = 1e-3,
    betas: tuple[Scalar, Scalar] = (0.9, 0.999),
    eps: Scalar = 1e-8,
    weight_decay: Scalar = 1e-2,
    amsgrad: bool = False,
    maximize: bool = False,
) -> tuple[Tensor, State]:
    """Take one step: ``p *= 1 - lr * weight_decay``, then Adam's step without decay.

    >>> param = torch.ones(2)
    >>> adamw_update(param, torch.tensor([3.0, -4.0]), adamw_init(param), lr=0.1, weight_decay=0.5)[0]
    tensor([0.8500, 1.0500])
    """
    param = decayed(param, lr, weight_decay)
    return adam_update(param, grad, state, lr=lr, betas=betas, eps=eps, amsgrad=amsgrad, maximize=maximize)


ADAM = Rule(adam_init, adam_update, sparsified=_moments(amsgrad=True), init_options=("amsgrad",))
ADAMW = Rule(adamw_init, adamw_update, sparsified=_moments(amsgrad=True), init_options=("amsgrad",))
