"""Adagrad (Duchi, Hazan and Singer, 2011)."""

from torch import Tensor

from ..scalars import Scalar, number
from .rule import Rule, State
from .terms import add_ratio, add_square, advance, descent, plus, root, zeros


def adagrad_init(param: Tensor, initial_accumulator_value: Scalar = 0.0) -> State:
    """Make Adagrad's state. See :func:`~regrow.pure.adagrad_update`.

    The ``"sum"`` of squared gradients starts from ``initial_accumulator_value``.
    """
    state = zeros(param, "sum")
    return {**state, "sum": plus(state["sum"], initial_accumulator_value)}


def adagrad_update(
    param: Tensor,
    grad: Tensor,
    state: State,
    *,
    lr: Scalar = 1e-2,
    lr_decay: Scalar = 0.0,
    weight_decay: Scalar = 0.0,
    eps: Scalar = 1e-6,
    maximize: bool = False,
) -> tuple[Tensor, State]:
    """Take one step of Adagrad. See :func:`~regrow.pure.sgd_update` for the shared arguments and the result.

    Each entry's rate falls with the sum ``s`` of its squared gradients, and with the count of steps by ``lr_decay``.
    ``eps`` keeps the denominator from zero::

        s += g²
        p -= lr / (1 + (step - 1) * lr_decay) * g / (√s + eps)

    References:
        Duchi et al., `Adaptive Subgradient Methods for Online Learning and Stochastic Optimization
        <https://jmlr.org/papers/v12/duchi11a.html>`__, JMLR 2011.
    """
    state = advance(state, param, "sum")
    grad = descent(param, grad, weight_decay, maximize)
    state["sum"] = add_square(state["sum"], grad, 1)
    rate = lr / (1 + (number(state["step"]) - 1) * lr_decay)
    return add_ratio(param, grad, plus(root(state["sum"]), eps), -rate), state


ADAGRAD = Rule(
    adagrad_init,
    adagrad_update,
    sparsified=("sum",),
    init_options=("initial_accumulator_value",),
    init_only=("initial_accumulator_value",),
)
"""Adagrad as a :class:`~regrow.pure.Rule`. See :func:`~regrow.pure.adagrad_update`."""
