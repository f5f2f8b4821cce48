"""Adam (Kingma and Ba, 2015), and AdamW, which decouples its weight decay (Loshchilov and Hutter, 2019)."""

import torch
from torch import Tensor

from ..scalars import Scalar, number
from .rule import Rule, State
from .terms import add_ratio, advance, average, average_square, decayed, plus, root, times, with_weight_decay, zeros

MOMENTS = ("exp_avg", "exp_avg_sq")


def _moments(amsgrad: bool) -> tuple[str, ...]:
    return (*MOMENTS, "max_exp_avg_sq") if amsgrad else MOMENTS


def adam_init(param: Tensor, amsgrad: bool = False) -> State:
    """Make Adam's state: zeros under ``"exp_avg"`` and ``"exp_avg_sq"``. See :func:`~regrow.pure.adam_update`.

    With ``amsgrad``, the state also has ``"max_exp_avg_sq"``.
    """
    return zeros(param, *_moments(amsgrad))


def adam_averages(state: State, grad: Tensor, betas: tuple[Scalar, Scalar]) -> tuple[Tensor, Tensor]:
    """The next moving averages of the gradient and of its square."""
    return average(state["exp_avg"], grad, betas[0]), average_square(state["exp_avg_sq"], grad, betas[1])


def adam_direction(
    grad: Tensor, state: State, betas: tuple[Scalar, Scalar], eps: Scalar, amsgrad: bool = False
) -> tuple[Tensor, Scalar, State]:
    """Update the moments. Return ``(d, c, state)``, such that ``m̂ / (√v̂ + eps)`` is ``c * exp_avg / d``."""
    state = advance(state, grad, *_moments(amsgrad))
    step = number(state["step"])
    state["exp_avg"], state["exp_avg_sq"] = adam_averages(state, grad, betas)
    second = state["exp_avg_sq"]
    if amsgrad:
        second = state["max_exp_avg_sq"] = torch.maximum(state["max_exp_avg_sq"], second)
    unbias = (1 - betas[1] ** step) ** 0.5
    if second.dtype == torch.float16:  # there eps * unbias can round to zero
        return plus(times(root(second), 1 / unbias), eps), 1 / (1 - betas[0] ** step), state
    return plus(root(second), eps * unbias), unbias / (1 - betas[0] ** step), state


def adam_update(
    param: Tensor,
    grad: Tensor,
    state: State,
    *,
    lr: Scalar = 1e-3,
    betas: tuple[Scalar, Scalar] = (0.9, 0.999),
    eps: Scalar = 1e-8,
    weight_decay: Scalar = 0.0,
    amsgrad: bool = False,
    maximize: bool = False,
    decoupled_weight_decay: bool = False,
) -> tuple[Tensor, State]:
    """Take one step of Adam. See :func:`~regrow.pure.sgd_update` for the shared arguments and the result.

    With ``m̂`` and ``v̂`` the moving averages ``m`` and ``v``, corrected for their start at zero::

        m = β₁m + (1 - β₁)g
        v = β₂v + (1 - β₂)g²
        p -= lr * m̂ / (√v̂ + eps)

    Args:
        betas: The decay rates of the averages of the gradient and of its square.
        eps: Added to the denominator, to keep it from zero.
        amsgrad: Whether to divide by the largest average of the squared gradient so far (AMSGrad).
        decoupled_weight_decay: Whether ``weight_decay`` shrinks the parameter directly, as in AdamW.

    References:
        Kingma and Ba, `Adam: A Method for Stochastic Optimization <https://arxiv.org/abs/1412.6980>`__, ICLR 2015.
    """
    param, grad = with_weight_decay(param, grad, lr, weight_decay, decoupled_weight_decay, maximize)
    denominator, correction, state = adam_direction(grad, state, betas, eps, amsgrad)
    return add_ratio(param, state["exp_avg"], denominator, -lr * correction), state


def adamw_init(param: Tensor, amsgrad: bool = False) -> State:
    """Make AdamW's state, which is that of :func:`~regrow.pure.adam_init`. See :func:`~regrow.pure.adamw_update`."""
    return adam_init(param, amsgrad)


def adamw_update(
    param: Tensor,
    grad: Tensor,
    state: State,
    *,
    lr: Scalar = 1e-3,
    betas: tuple[Scalar, Scalar] = (0.9, 0.999),
    eps: Scalar = 1e-8,
    weight_decay: Scalar = 1e-2,
    amsgrad: bool = False,
    maximize: bool = False,
) -> tuple[Tensor, State]:
    """Take one step of AdamW. See :func:`~regrow.pure.adam_update` for the arguments and the result.

    This is Adam with the weight decay kept out of the moving averages::

        p *= 1 - lr * weight_decay
        p -= lr * m̂ / (√v̂ + eps)

    References:
        Loshchilov and Hutter, `Decoupled Weight Decay Regularization <https://arxiv.org/abs/1711.05101>`__, ICLR 2019.
    """
    param = decayed(param, lr, weight_decay)
    return adam_update(param, grad, state, lr=lr, betas=betas, eps=eps, amsgrad=amsgrad, maximize=maximize)


ADAM = Rule(adam_init, adam_update, sparsified=_moments(amsgrad=True), init_options=("amsgrad",))
"""Adam as a :class:`~regrow.pure.Rule`. See :func:`~regrow.pure.adam_update`."""
ADAMW = Rule(adamw_init, adamw_update, sparsified=_moments(amsgrad=True), init_options=("amsgrad",))
"""AdamW as a :class:`~regrow.pure.Rule`. See :func:`~regrow.pure.adamw_update`."""
