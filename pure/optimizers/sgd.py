"""Stochastic gradient descent with momentum, as ``torch.optim.SGD`` defines it."""

import torch
from torch import Tensor

from ..scalars import Scalar, as_float, is_zero, number
from .rule import Rule, State
from .terms import add_scaled, advance, descent, times, zeros


def sgd_init(param: Tensor, momentum: Scalar | None = None) -> State:
    """Make SGD's first state for one parameter. See :func:`~regrow.pure.sgd_update`.

    It has zeros under ``"momentum_buffer"``, unless ``momentum`` is the number 0. Like the first state of every rule
    but Muon, it also has a ``"step"`` of 0.
    """
    return zeros(param) if is_zero(momentum) else zeros(param, "momentum_buffer")


def sgd_update(
    param: Tensor,
    grad: Tensor,
    state: State,
    *,
    lr: Scalar = 1e-3,
    momentum: Scalar = 0.0,
    dampening: Scalar = 0.0,
    weight_decay: Scalar = 0.0,
    nesterov: bool = False,
    maximize: bool = False,
) -> tuple[Tensor, State]:
    """Take one step of stochastic gradient descent with momentum.

    With ``b`` the momentum buffer::

        b = momentum * b + (1 - dampening) * g
        p -= lr * (g + momentum * b if nesterov else b)

    As in ``torch.optim.SGD``, ``dampening`` applies neither to the first step nor to a step without momentum.

    The other optimizers' update functions are called in the same way. Unless they say otherwise, ``lr``,
    ``weight_decay`` and ``maximize`` mean there what they mean here.

    Args:
        param: The tensor to step. It is not changed.
        grad: Its gradient, of the same shape.
        state: What the last step returned, or at first the optimizer's init function, here
            :func:`~regrow.pure.sgd_init`.
        lr: The learning rate.
        momentum: The decay rate of the momentum buffer. Zero turns momentum off.
        dampening: The share of each gradient that is left out of the buffer.
        weight_decay: An L2 penalty: this multiple of the parameter is added to the gradient.
        nesterov: Whether to use Nesterov momentum, which needs a ``momentum`` and no ``dampening``.
        maximize: Whether to climb the gradient instead of descending it.

    Returns:
        The new parameter and the new state.

    Example:
        >>> from regrow.pure import sgd_init, sgd_update
        >>> param, grad = torch.ones(2), torch.tensor([3.0, -4.0])
        >>> param, state = sgd_update(param, grad, sgd_init(param), lr=0.1, momentum=0.9)
        >>> param
        tensor([0.7000, 1.4000])

    References:
        Sutskever et al., `On the Importance of Initialization and Momentum in Deep Learning
        <https://proceedings.mlr.press/v28/sutskever13.pdf>`__, ICML 2013.
    """
    grad = descent(param, grad, weight_decay, maximize)
    if is_zero(momentum):
        return add_scaled(param, grad, -lr), advance(state, param)
    state = advance(state, param, "momentum_buffer")
    share: Scalar = 1
    if not is_zero(dampening):
        share = number(torch.where((state["step"] > 1) & (momentum != 0), 1 - as_float(dampening), 1.0))
    buffer = state["momentum_buffer"] = add_scaled(times(state["momentum_buffer"], momentum), grad, share)
    return add_scaled(param, add_scaled(grad, buffer, momentum) if nesterov else buffer, -lr), state


SGD = Rule(sgd_init, sgd_update, sparsified=("momentum_buffer",), init_options=("momentum",))
"""SGD as a :class:`~regrow.pure.Rule`. See :func:`~regrow.pure.sgd_update`."""
