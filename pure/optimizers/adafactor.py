"""Adafactor (Shazeer and Stern, 2018), as ``torch.optim.Adafactor`` defines it."""

import torch
from torch import Tensor

from ..scalars import Scalar, either, number
from .rule import Rule, State
from .terms import add_scaled, advance, check_real, decayed, descent, in_dtype_of, times, toward, widened, zeros

_FACTORS = {"row_var": -1, "col_var": -2}  # each is a mean over this dimension


def _factor_shape(param: Tensor, dim: int) -> list[int]:
    shape = list(param.shape)
    shape[dim] = 1
    return shape


def adafactor_init(param: Tensor) -> State:
    """Make Adafactor's state. See :func:`~regrow.pure.adafactor_update`.

    It has zeros under ``"row_var"`` and ``"col_var"``, or for fewer than two dimensions under ``"variance"``.
    """
    check_real("Adafactor", param)
    if param.dim() < 2:
        return zeros(param, "variance")
    return {**zeros(param), **{name: param.new_zeros(_factor_shape(param, dim)) for name, dim in _FACTORS.items()}}


def _at_least(x: Tensor, least: Scalar) -> Tensor:
    """``max(x, least)``, in which NaN counts as ``least``, so that a NaN norm does not spread to every entry."""
    floor = in_dtype_of(x, least)
    return torch.where(x > floor, x, floor)


def _root_mean_square(x: Tensor) -> Tensor:
    return widened(torch.linalg.vector_norm(x)) / max(x.numel(), 1) ** 0.5


def _variance(row_var: Tensor, col_var: Tensor, eps: Scalar) -> Tensor:
    """Each entry's variance, estimated from the means over its row and its column."""
    return row_var * col_var / _at_least(row_var.mean(-2, keepdim=True), eps)


def _unfactor(state: State, shape: torch.Size) -> State:
    row_var, col_var = state["row_var"], state["col_var"]
    others = {name: value for name, value in state.items() if name not in _FACTORS}
    return {**others, "variance": _variance(row_var, col_var, torch.finfo(row_var.dtype).tiny)}


def _factor(state: State) -> State:
    others = {name: value for name, value in state.items() if name != "variance"}
    return others | {name: state["variance"].mean(dim, keepdim=True) for name, dim in _FACTORS.items()}


def _averaged_variance(grad: Tensor, state: State, share: Scalar, eps: Scalar) -> tuple[Tensor, State]:
    """Move the averages of ``grad²`` by ``share``. Return each entry's variance, and the state."""
    if grad.dim() < 2:
        variance = toward(state["variance"], grad * grad, share)
        return variance, {**state, "variance": variance}
    factors = {}
    for name, dim in _FACTORS.items():
        mean = torch.linalg.vector_norm(grad, dim=dim, keepdim=True).square() / max(grad.shape[dim], 1)
        if state[name].shape != mean.shape:
            raise ValueError(
                f"state[{name!r}] has shape {tuple(state[name].shape)}, but a param of shape {tuple(grad.shape)} "
                f"needs {tuple(mean.shape)}."
            )
        factors[name] = toward(state[name], mean, share)
    return _variance(factors["row_var"], factors["col_var"], eps), {**state, **factors}


def adafactor_update(
    param: Tensor,
    grad: Tensor,
    state: State,
    *,
    lr: Scalar = 1e-2,
    beta2_decay: Scalar = -0.8,
    eps: tuple[Scalar | None, Scalar] = (None, 1e-3),
    d: Scalar = 1.0,
    weight_decay: Scalar = 0.0,
    maximize: bool = False,
) -> tuple[Tensor, State]:
    """Take one step of Adafactor. See :func:`~regrow.pure.sgd_update` for the shared arguments and the result.

    Adafactor saves memory: for a matrix, it keeps moving averages of ``g²`` only for each row and each column, ``R``
    and ``C``. A tensor of more dimensions is factored over its last two, and a vector keeps its whole average ``v``.
    With ``rms`` the root mean square::

        v = R * C / max(mean(R), eps[0])
        u = g / max(√v, eps[0])
        rate = min(lr, 1 / √step) * max(rms(p), eps[1])
        p = (1 - lr * weight_decay) * p - rate * u / max(1, rms(u) / d)

    Args:
        lr: The largest step, relative to the parameter's root mean square.
        beta2_decay: The newest ``g²`` has the weight ``step ** beta2_decay`` in the averages. At most 0.
        eps: The least denominator, where ``None`` stands for the machine epsilon of the parameter's dtype, and the
            least root mean square that a parameter counts as having.
        d: The root mean square to which the step's direction is clipped. At least 1.
        weight_decay: Each step multiplies the parameter by ``1 - lr * weight_decay``.

    References:
        Shazeer and Stern, `Adafactor: Adaptive Learning Rates with Sublinear Memory Cost
        <https://arxiv.org/abs/1804.04235>`__, 2018.
    """
    check_real("Adafactor", param)
    state = advance(state, param, "variance") if param.dim() < 2 else advance(state, param, others=tuple(_FACTORS))
    grad = descent(param, grad, 0, maximize)
    step = number(state["step"])
    tiny = torch.finfo(param.dtype).eps if eps[0] is None else eps[0]
    variance, state = _averaged_variance(grad, state, step**beta2_decay, tiny)
    direction = torch.rsqrt(torch.maximum(variance, in_dtype_of(variance, tiny * tiny))) * grad
    rate = times(_at_least(_root_mean_square(param), eps[1]), either(lr < step**-0.5, lr, step**-0.5))
    clipping = _at_least(times(_root_mean_square(direction), 1 / d), 1.0)
    return add_scaled(decayed(param, lr, weight_decay), direction, -rate / clipping), state


ADAFACTOR = Rule(
    adafactor_init,
    adafactor_update,
    sparsified=("variance",),
    elementwise=False,
    packable=False,
    complex_as_pairs=False,
    unfactor=_unfactor,
    factor=_factor,
)
"""Adafactor as a :class:`~regrow.pure.Rule`. See :func:`~regrow.pure.adafactor_update`."""
