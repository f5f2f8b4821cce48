"""Lamb (You et al., 2020)."""

import torch
from torch import Tensor

from ..scalars import Scalar
from .adam import MOMENTS, adam_direction, adam_init
from .rule import Rule, State
from .terms import add_scaled, descent, times


def lamb_init(param: Tensor) -> State:
    """Make Lamb's state, which is that of :func:`~regrow.pure.adam_init`. See :func:`~regrow.pure.lamb_update`."""
    return adam_init(param)


def lamb_update(
    param: Tensor,
    grad: Tensor,
    state: State,
    *,
    lr: Scalar = 1e-3,
    betas: tuple[Scalar, Scalar] = (0.9, 0.999),
    eps: Scalar = 1e-6,
    weight_decay: Scalar = 0.0,
    maximize: bool = False,
) -> tuple[Tensor, State]:
    """Take one step of Lamb. See :func:`~regrow.pure.adam_update` for the arguments and the result.

    Lamb scales Adam's step for each tensor by the size of that tensor, which suits very large batches. With ``m̂`` and
    ``v̂`` as in Adam, and ``weight_decay`` added to that step and not to the gradient::

        u = m̂ / (√v̂ + eps) + weight_decay * p
        p -= lr * ‖p‖ / ‖u‖ * u

    The ratio of the norms is not clipped, and counts as 1 where either norm is zero.

    References:
        You et al., `Large Batch Optimization for Deep Learning: Training BERT in 76 Minutes
        <https://arxiv.org/abs/1904.00962>`__, ICLR 2020.
    """
    denominator, correction, state = adam_direction(descent(param, grad, 0, maximize), state, betas, eps)
    direction = descent(param, times(state["exp_avg"] / denominator, correction), weight_decay, False)
    wide = torch.promote_types(param.dtype, torch.float32)
    size, length = (torch.linalg.vector_norm(tensor, dtype=wide) for tensor in (param, direction))
    trusted = (size > 0) & (length > 0)
    trust = torch.where(trusted, size, 1) / torch.where(trusted, length, 1)
    return add_scaled(param, direction, -lr * trust), state


LAMB = Rule(lamb_init, lamb_update, sparsified=MOMENTS, elementwise=False)
"""Lamb as a :class:`~regrow.pure.Rule`. See :func:`~regrow.pure.lamb_update`."""
