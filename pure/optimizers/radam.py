"""RAdam (Liu et al., 2020), as ``torch.optim.RAdam`` defines it."""

import torch
from torch import Tensor

from ..scalars import Scalar, either, number
from .adam import MOMENTS, adam_averages
from .rule import Rule, State
from .terms import add_ratio, add_scaled, advance, plus, root, with_weight_decay, zeros


def radam_init(param: Tensor) -> State:
    """Make RAdam's state, which is that of :func:`~regrow.pure.adam_init`. See :func:`~regrow.pure.radam_update`."""
    return zeros(param, *MOMENTS)


def _rectification(beta: Scalar, step: Scalar) -> tuple[bool | Tensor, Scalar]:
    """Whether the second moment averages enough steps to be used, and the factor on the rate, which until then is 1."""
    unbias, limit = 1 - beta**step, 2 / (1 - beta) - 1
    length = limit - 2 * step * beta**step / unbias
    adaptive = length > 5
    # The branch that is not taken must stay finite too, or its derivative would be NaN.
    length, limit = either(adaptive, length, 5.0), either(adaptive, limit, 5.0)
    squared = unbias * (length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length)
    return adaptive, either(adaptive, squared**0.5, 1.0)


def radam_update(
    param: Tensor,
    grad: Tensor,
    state: State,
    *,
    lr: Scalar = 1e-3,
    betas: tuple[Scalar, Scalar] = (0.9, 0.999),
    eps: Scalar = 1e-8,
    weight_decay: Scalar = 0.0,
    decoupled_weight_decay: bool = False,
    maximize: bool = False,
) -> tuple[Tensor, State]:
    """Take one step of RAdam. See :func:`~regrow.pure.adam_update` for the arguments and the result.

    RAdam is Adam with a built-in warm-up: it trusts ``v̂`` only as far as that is an average of enough steps. With
    ``m̂`` and ``v̂`` as in Adam, and ``t`` the count of steps::

        R = 2 / (1 - β₂) - 1
        ρ = R - 2t * β₂ᵗ / (1 - β₂ᵗ)
        r = √((ρ - 4)(ρ - 2)R / ((R - 4)(R - 2)ρ))
        p -= lr * (r * m̂ * √(1 - β₂ᵗ) / (√v + eps) if ρ > 5 else m̂)

    References:
        Liu et al., `On the Variance of the Adaptive Learning Rate and Beyond <https://arxiv.org/abs/1908.03265>`__,
        ICLR 2020.
    """
    state = advance(state, param, *MOMENTS)
    param, grad = with_weight_decay(param, grad, lr, weight_decay, decoupled_weight_decay, maximize)
    state["exp_avg"], state["exp_avg_sq"] = adam_averages(state, grad, betas)
    step = number(state["step"])
    adaptive, factor = _rectification(betas[1], step)
    rate = lr * factor / (1 - betas[0] ** step)
    if not isinstance(adaptive, Tensor) and not adaptive:
        return add_scaled(param, state["exp_avg"], -rate), state
    denominator = plus(root(state["exp_avg_sq"]), eps)
    if isinstance(adaptive, Tensor):
        denominator = torch.where(adaptive, denominator, 1)
    return add_ratio(param, state["exp_avg"], denominator, -rate), state


RADAM = Rule(radam_init, radam_update, sparsified=MOMENTS)
"""RAdam as a :class:`~regrow.pure.Rule`. See :func:`~regrow.pure.radam_update`."""
