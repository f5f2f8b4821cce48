"""Averaged SGD (Polyak and Juditsky, 1992), as ``torch.optim.ASGD`` defines it."""

from torch import Tensor

from ..scalars import Scalar, either, number
from .rule import Rule, State
from .terms import add_scaled, advance, decayed, descent, in_dtype_of, scalar_state, toward, zeros


def asgd_init(param: Tensor, lr: Scalar = 1e-2) -> State:
    """Make ASGD's state: zeros under ``"ax"``. See :func:`~regrow.pure.asgd_update`.

    ``"eta"`` is ``lr``, until the first update replaces it with its own, and ``"mu"`` is 1.
    """
    return {**zeros(param, "ax"), "eta": scalar_state(lr), "mu": scalar_state(1.0)}


def asgd_update(
    param: Tensor,
    grad: Tensor,
    state: State,
    *,
    lr: Scalar = 1e-2,
    lambd: Scalar = 1e-4,
    alpha: Scalar = 0.75,
    t0: Scalar = 1e6,
    weight_decay: Scalar = 0.0,
    maximize: bool = False,
) -> tuple[Tensor, State]:
    """Take one step of ASGD. See :func:`~regrow.pure.sgd_update` for the shared arguments and the result.

    Averaged SGD has a falling rate ``eta``, and keeps an average of the parameter in ``state["ax"]``::

        p = (1 - lambd * eta) * p - eta * g
        ax += mu * (p - ax)
        eta = lr / (1 + lambd * lr * step) ** alpha
        mu = 1 / max(1, step - t0)

    At the first step ``eta`` is ``lr``. Later, a change of ``lr`` takes effect one step late.

    Args:
        lambd: The decay term, which shrinks both the parameter and the rate.
        alpha: The power by which the rate falls.
        t0: The step at which averaging starts. Until then the average is the parameter itself.

    References:
        Polyak and Juditsky, `Acceleration of Stochastic Approximation by Averaging
        <https://doi.org/10.1137/0330046>`__, SIAM Journal on Control and Optimization, 1992.
    """
    state = advance(state, param, "ax", others=("eta", "mu"))
    grad = descent(param, grad, weight_decay, maximize)
    step = number(state["step"])
    # torch creates its state at the first step, so a rate that has been set since init counts.
    eta = either(step == 1, number(in_dtype_of(state["eta"], lr)), number(state["eta"]))
    param = add_scaled(decayed(param, eta, lambd), grad, -eta)
    state["ax"] = toward(state["ax"], param, number(state["mu"]))
    state["eta"] = in_dtype_of(state["eta"], lr / (1 + lambd * lr * step) ** alpha)
    state["mu"] = in_dtype_of(state["mu"], 1 / either(step - t0 > 1, step - t0, 1.0))
    return param, state


ASGD = Rule(asgd_init, asgd_update, sparsified=("ax",), init_options=("lr",))
"""ASGD as a :class:`~regrow.pure.Rule`. See :func:`~regrow.pure.asgd_update`."""
