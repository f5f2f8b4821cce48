"""NAdam (Dozat, 2016), as ``torch.optim.NAdam`` defines it."""

from torch import Tensor

from ..scalars import Scalar, number
from .adam import MOMENTS, adam_averages
from .rule import Rule, State
from .terms import add_ratio, advance, plus, root, scalar_state, times, with_weight_decay, zeros


def nadam_init(param: Tensor) -> State:
    """Make NAdam's state, which is Adam's with a ``"mu_product"`` of 1. See :func:`~regrow.pure.nadam_update`."""
    return {**zeros(param, *MOMENTS), "mu_product": scalar_state(1.0)}


def nadam_update(
    param: Tensor,
    grad: Tensor,
    state: State,
    *,
    lr: Scalar = 2e-3,
    betas: tuple[Scalar, Scalar] = (0.9, 0.999),
    eps: Scalar = 1e-8,
    weight_decay: Scalar = 0.0,
    momentum_decay: Scalar = 4e-3,
    decoupled_weight_decay: bool = False,
    maximize: bool = False,
) -> tuple[Tensor, State]:
    """Take one step of NAdam. See :func:`~regrow.pure.adam_update` for the arguments and the result.

    NAdam is Adam with Nesterov momentum. With ``m`` and ``v̂`` as in Adam, and ``t`` the count of steps::

        μ(t) = β₁ * (1 - 0.5 * 0.96 ** (t * momentum_decay))
        P(t) = μ(1) * ... * μ(t)    # the state's "mu_product"
        p -= lr * ((1 - μ(t)) / (1 - P(t)) * g + μ(t + 1) / (1 - P(t + 1)) * m) / (√v̂ + eps)

    ``momentum_decay`` sets how fast the momentum rises from half of ``betas[0]`` to all of it.

    References:
        Dozat, `Incorporating Nesterov Momentum into Adam <https://openreview.net/forum?id=OM0jvwB8jIp57ZJjtNEZ>`__,
        2016.
    """
    state = advance(state, param, *MOMENTS, others=("mu_product",))
    param, grad = with_weight_decay(param, grad, lr, weight_decay, decoupled_weight_decay, maximize)
    step = number(state["step"])
    mu, next_mu = (betas[0] * (1 - 0.5 * 0.96 ** (at * momentum_decay)) for at in (step, step + 1))
    state["mu_product"] = times(state["mu_product"], mu)
    state["exp_avg"], state["exp_avg_sq"] = adam_averages(state, grad, betas)
    denominator = plus(times(root(state["exp_avg_sq"]), (1 - betas[1] ** step) ** -0.5), eps)
    product = number(state["mu_product"])
    param = add_ratio(param, grad, denominator, -lr * (1 - mu) / (1 - product))
    return add_ratio(param, state["exp_avg"], denominator, -lr * next_mu / (1 - product * next_mu)), state


NADAM = Rule(nadam_init, nadam_update, sparsified=MOMENTS)
"""NAdam as a :class:`~regrow.pure.Rule`. See :func:`~regrow.pure.nadam_update`."""
