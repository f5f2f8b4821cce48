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
    names = ["square_avg"]
    if not is_zero(momentum):
        names.append("momentum_buffer")
    if centered:
        names.append("grad_avg")
    return tuple(names)


def rmsprop_init(param: Tensor, momentum: Scalar | None = None, centered: bool = False) -> State:
    """Make RMSprop's state: zeros under ``"square_avg"``. See :func:`~regrow.pure.rmsprop_update`.

    It also has ``"momentum_buffer"``, unless ``momentum`` is the number 0, and with ``centered``, ``"grad_avg"``.
    """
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
    """Take one step of RMSprop. See :func:`~regrow.pure.sgd_update` for the shared arguments and the result.

    With ``v`` a moving average of the squared gradient, and ``b`` the momentum buffer::

        v = alpha * v + (1 - alpha) * g²
        b = momentum * b + g / (√v + eps)
        p -= lr * b

    Args:
        alpha: The decay rate of the moving averages.
        eps: Added to the denominator, to keep it from zero.
        momentum: The decay rate of the momentum buffer. Zero turns momentum off.
        centered: Whether to divide by the gradient's standard deviation, in place of its root mean square.

    References:
        Hinton, `Overview of mini-batch gradient descent
        <https://www.cs.toronto.edu/~tijmen/csc321/slides/lecture_slides_lec6.pdf>`__, lecture slides, 2012.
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
"""RMSprop as a :class:`~regrow.pure.Rule`. See :func:`~regrow.pure.rmsprop_update`."""
