"""Rprop (Riedmiller and Braun, 1993), as ``torch.optim.Rprop`` defines it."""

import torch
from torch import Tensor

from ..scalars import Scalar
from .rule import Rule, State
from .terms import advance, descent, in_dtype_of, zeros


def rprop_init(param: Tensor, lr: Scalar = 1e-2) -> State:
    """Make Rprop's state: zeros under ``"prev"``. See :func:`~regrow.pure.rprop_update`.

    ``"step_size"`` is filled with ``lr``, until the first update replaces it with its own.
    """
    state = zeros(param, "prev", "step_size")
    return {**state, "step_size": state["step_size"] + in_dtype_of(param, lr)}


def rprop_update(
    param: Tensor,
    grad: Tensor,
    state: State,
    *,
    lr: Scalar = 1e-2,
    etas: tuple[Scalar, Scalar] = (0.5, 1.2),
    step_sizes: tuple[Scalar, Scalar] = (1e-6, 50.0),
    maximize: bool = False,
) -> tuple[Tensor, State]:
    """Take one step of Rprop. See :func:`~regrow.pure.sgd_update` for the shared arguments and the result.

    Rprop is for full-batch training. It reads only the gradient's sign, and adapts a step size ``s`` for each entry::

        s *= etas[1] if g * prev > 0 else etas[0] if g * prev < 0 else 1
        s = clamp(s, *step_sizes)
        prev = 0 if g * prev < 0 else g
        p -= s * sign(prev)

    Args:
        lr: The first step size. It has no effect after the first step.
        etas: The factors by which a step size shrinks and grows: one in (0, 1), and one above 1.
        step_sizes: The least and the greatest step size.

    References:
        Riedmiller and Braun, `A Direct Adaptive Method for Faster Backpropagation Learning: The RPROP Algorithm
        <https://ieeexplore.ieee.org/document/298623>`__, 1993.
    """
    state = advance(state, param, "prev", "step_size")
    grad = descent(param, grad, 0, maximize)
    first, shrink, grow, least, most = (in_dtype_of(param, value) for value in (lr, *etas, *step_sizes))
    # torch creates its state at the first step, so a rate that has been set since init counts.
    size = torch.where(state["step"] == 1, first, state["step_size"])
    agreement = grad * state["prev"]
    flipped = agreement < 0
    factor = torch.where(flipped, shrink, torch.where(agreement > 0, grow, 1))
    state["step_size"] = torch.minimum(torch.maximum(size * factor, least), most)
    state["prev"] = torch.where(flipped, 0, grad)
    return param - torch.sign(state["prev"]) * state["step_size"], state


# A pruned weight keeps its step size: with one of zero, it could not move once it is regrown.
RPROP = Rule(rprop_init, rprop_update, sparsified=("prev",), init_options=("lr",))
"""Rprop as a :class:`~regrow.pure.Rule`. See :func:`~regrow.pure.rprop_update`."""
