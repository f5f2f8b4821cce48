"""Adadelta (Zeiler, 2012), as ``torch.optim.Adadelta`` defines it."""

from torch import Tensor

from ..scalars import Scalar
from .rule import Rule, State
from .terms import add_scaled, advance, average_square, descent, plus, root, zeros

_MOMENTS = ("square_avg", "acc_delta")


def adadelta_init(param: Tensor) -> State:
    """Make the state that Adadelta starts from, for one parameter. See :func:`~regrow.pure.adadelta_update`.

    Returns:
        Zeros under ``"square_avg"`` and ``"acc_delta"``, and a ``"step"`` of 0.
    """
    return zeros(param, *_MOMENTS)


def adadelta_update(
    param: Tensor,
    grad: Tensor,
    state: State,
    *,
    lr: Scalar = 1.0,
    rho: Scalar = 0.9,
    eps: Scalar = 1e-6,
    weight_decay: Scalar = 0.0,
    maximize: bool = False,
) -> tuple[Tensor, State]:
    """Take one step of Adadelta. See :func:`~regrow.pure.sgd_update` for the first three arguments and the result.

    Adadelta sizes each entry's step by its earlier steps. With ``v`` and ``u`` moving averages of the squared gradients
    and of the squared steps::

        v = rho * v + (1 - rho) * g²
        Δ = √(u + eps) / √(v + eps) * g
        u = rho * u + (1 - rho) * Δ²
        p -= lr * Δ

    Args:
        lr: The learning rate.
        rho: The decay rate of both averages.
        eps: Added under both square roots. It sets the size of the first steps.
        weight_decay: An L2 penalty: this multiple of the parameter is added to the gradient.
        maximize: Whether to climb the gradient instead of descending it.

    Example:
        >>> from regrow.pure import adadelta_init, adadelta_update
        >>> param, grad = torch.ones(2), torch.tensor([3.0, -4.0])
        >>> param, state = adadelta_update(param, grad, adadelta_init(param), lr=1.0)
        >>> param
        tensor([0.9968, 1.0032])

    References:
        Zeiler, `ADADELTA: An Adaptive Learning Rate Method <https://arxiv.org/abs/1212.5701>`__, 2012.
    """
    state = advance(state, param, *_MOMENTS)
    grad = descent(param, grad, weight_decay, maximize)
    state["square_avg"] = average_square(state["square_avg"], grad, rho)
    delta = root(plus(state["acc_delta"], eps)) / root(plus(state["square_avg"], eps)) * grad
    state["acc_delta"] = average_square(state["acc_delta"], delta, rho)
    return add_scaled(param, delta, -lr), state


ADADELTA = Rule(adadelta_init, adadelta_update, sparsified=_MOMENTS)
"""Adadelta as a :class:`~regrow.pure.Rule`. See :func:`~regrow.pure.adadelta_update`."""
