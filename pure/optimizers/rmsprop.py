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
    """Make the state that RMSprop starts from, for one parameter. See :func:`~regrow.pure.rmsprop_update`.

    Args:
        momentum: The momentum that the updates will use. With the number 0, the state has no buffer.

    Returns:
        Zeros under ``"square_avg"`` and ``"momentum_buffer"``, and a ``"step"`` of 0. With ``centered``, also
        ``"grad_avg"``.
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
    """Take one step of RMSprop. See :func:`~regrow.pure.sgd_update` for the first three arguments and the result.

    With ``v`` a moving average of the squared gradient, and ``b`` the momentum buffer::

        v = alpha * v + (1 - alpha) * g²
        b = momentum * b + g / (√v + eps)
        p -= lr * b

    Args:
        lr: The learning rate.
        alpha: The decay rate of the moving averages.
        eps: Added to the denominator, to keep it from zero.
        weight_decay: An L2 penalty: this multiple of the parameter is added to the gradient.
        momentum: The decay rate of the momentum buffer. Zero turns momentum off.
        centered: Whether to divide by the gradient's standard deviation, in place of its root mean square.
        maximize: Whether to climb the gradient instead of descending it.

    Example:
        >>> from regrow.pure import rmsprop_init, rmsprop_update
        >>> param, grad = torch.ones(2), torch.tensor([3.0, -4.0])
        >>> param, state = rmsprop_update(param, grad, rmsprop_init(param), lr=0.01)
        >>> param
        tensor([0.9000, 1.1000])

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
