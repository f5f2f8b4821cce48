"""NAdam (Dozat, 2016), as ``torch.optim.NAdam`` defines it."""

from torch import Tensor

from ..scalars import Scalar, number
from .rule import Rule, State
from .terms import (
    add_ratio,
    advance,
    average,
    average_square,
    plus,
    root,
    scalar_state,
    times,
    with_weight_decay,
    zeros,
)

_MOMENTS = ("exp_avg", "exp_avg_sq")


def nadam_init(param: Tensor) -> State:
    """Make the state that NAdam starts from, for one parameter. See :func:`~regrow.pure.nadam_update`.

    Returns:
        Zeros under ``"exp_avg"`` and ``"exp_avg_sq"``, and a ``"step"`` of 0. ``"mu_product"``, the product of the
        momenta so far, is 1.
    """
    return {**zeros(param, *_MOMENTS), "mu_product": scalar_state(1.0)}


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
    """Take one step of NAdam. See :func:`~regrow.pure.sgd_update` for the first three arguments and the result.

    NAdam is Adam with Nesterov momentum. With ``m`` and ``v̂`` as in :func:`~regrow.pure.adam_update`, and ``t`` the
    count of steps::

        μ(t) = β₁ * (1 - 0.5 * 0.96 ** (t * momentum_decay))
        P(t) = μ(1) * ... * μ(t)
        p -= lr * ((1 - μ(t)) / (1 - P(t)) * g + μ(t + 1) / (1 - P(t + 1)) * m) / (√v̂ + eps)

    Args:
        lr: The learning rate.
        betas: The decay rates of the averages of the gradient and of its square.
        eps: Added to the denominator, to keep it from zero.
        weight_decay: An L2 penalty: this multiple of the parameter is added to the gradient.
        momentum_decay: How fast the momentum rises from half of ``betas[0]`` to all of it.
        decoupled_weight_decay: Whether ``weight_decay`` shrinks the parameter directly instead, as in AdamW.
        maximize: Whether to climb the gradient instead of descending it.

    Example:
        >>> from regrow.pure import nadam_init, nadam_update
        >>> param, grad = torch.ones(2), torch.tensor([3.0, -4.0])
        >>> param, state = nadam_update(param, grad, nadam_init(param), lr=0.1)
        >>> param
        tensor([0.8944, 1.1056])

    References:
        Dozat, `Incorporating Nesterov Momentum into Adam <https://openreview.net/forum?id=OM0jvwB8jIp57ZJjtNEZ>`__,
        2016.
    """
    state = advance(state, param, *_MOMENTS, others=("mu_product",))
    param, grad = with_weight_decay(param, grad, lr, weight_decay, decoupled_weight_decay, maximize)
    step = number(state["step"])
    mu, next_mu = (betas[0] * (1 - 0.5 * 0.96 ** (at * momentum_decay)) for at in (step, step + 1))
    state["mu_product"] = times(state["mu_product"], mu)
    state["exp_avg"] = average(state["exp_avg"], grad, betas[0])
    state["exp_avg_sq"] = average_square(state["exp_avg_sq"], grad, betas[1])
    denominator = plus(times(root(state["exp_avg_sq"]), (1 - betas[1] ** step) ** -0.5), eps)
    product = number(state["mu_product"])
    param = add_ratio(param, grad, denominator, -lr * (1 - mu) / (1 - product))
    return add_ratio(param, state["exp_avg"], denominator, -lr * next_mu / (1 - product * next_mu)), state


NADAM = Rule(nadam_init, nadam_update, sparsified=_MOMENTS)
"""NAdam as a :class:`~regrow.pure.Rule`. See :func:`~regrow.pure.nadam_update`."""
