"""RMSprop, as ``torch.optim.RMSprop`` defines it."""

from torch import Tensor

from ..scalars import Scalar, is_zero
from .rule import Rule, State
from .terms import (
    add_ratio,
    add_scaled,
    add_square,
    advance,
    average,
    average_square,
    descent,
    plus,
    root,
    times,
    zeros,
)


def _averages(momentum: Scalar | None, centered: bool) -> tuple[str, ...]:
    return ("square_avg", *(() if is_zero(momentum) else ("momentum_buffer",)), *(("grad_avg",) if centered else ()))


def rmsprop_init(param: Tensor, momentum: Scalar | None = None, centered: bool = False) -> State:
    """Return ``"step"``, ``"square_avg"``, ``"momentum_buffer"`` unless ``momentum=0``, ``"grad_avg"`` if centered."""
    return zeros(param, *_averages(momentum, centered))


def rmsprop_update(
    param: Tensor,
    grad: Tensor,
    state: State,
    *,
    lr: Scalar = 1e-2,
    alpha: Scalar = 0.99,
    eps: Scalar = 1e-8,
    weight_decay: Scalar = 0.0,
    momentum: Scalar = 0.0,
    centered: bool = False,
    maximize: bool = False,
) -> tuple[Tensor, State]:
    """Take one step: ``b = momentum * b + g / (√v + eps);  p -= lr * b``, where ``v`` is an average of ``g²``.

    ``centered`` takes the squared average of ``g`` from ``v``.

    >>> param = torch.ones(2)
    >>> rmsprop_update(param, torch.tensor([3.0, -4.0]), rmsprop_init(param))[0]
    tensor([0.9000, 1.1000])
    """
    state = advance(state, param, *_averages(momentum, centered))
    grad = descent(param, grad, weight_decay, maximize)
    variance = state["square_avg"] = average_square(state["square_avg"], grad, alpha)
    if centered:
        state["grad_avg"] = average(state["grad_avg"], grad, alpha)
        variance = add_square(variance, state["grad_avg"], -1)
    denominator = plus(root(variance), eps)
    if is_zero(momentum):
        return add_ratio(param, grad, denominator, -lr), state
    state["momentum_buffer"] = add_ratio(times(state["momentum_buffer"], momentum), grad, denominator, 1)
    return add_scaled(param, state["momentum_buffer"], -lr), state


RMSPROP = Rule(
    rmsprop_init, rmsprop_update, sparsified=_averages(None, centered=True), init_options=("momentum", "centered")
)
