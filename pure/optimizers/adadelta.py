"""Adadelta (Zeiler, 2012), as ``torch.optim.Adadelta`` defines it."""

from torch import Tensor

from ..scalars import Scalar
from .rule import Rule, State
from .terms import add_scaled, advance, average_square, descent, plus, root, zeros

_MOMENTS = ("square_avg", "acc_delta")


def adadelta_init(param: Tensor) -> State:
    """Make Adadelta's state. See :func:`~regrow.pure.adadelta_update`.

    It has zeros under ``"square_avg"`` and ``"acc_delta"``.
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
    """Take one step of Adadelta. See :func:`~regrow.pure.sgd_update` for the shared arguments and the result.

    Adadelta sizes each entry's step by its earlier steps. With ``v`` and ``u`` moving averages of the squared gradients
    and of the squared steps, ``rho`` their decay rate, and ``eps`` setting the size of the first steps::

        v = rho * v + (1 - rho) * g²
        Δ = √(u + eps) / √(v + eps) * g
        u = rho * u + (1 - rho) * Δ²
        p -= lr * Δ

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
