"""The operations that rules are written in.

With a Python coefficient, each is the one fused kernel that ``torch.optim`` calls. With a tensor it is plain
arithmetic, which batches and differentiates.
"""

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from ..scalars import Scalar, is_traced, is_zero
from .rule import State


def widened(tensor: Tensor) -> Tensor:
    """``tensor`` in float32 at least."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def same_shape(x: Tensor, y: Tensor) -> bool:
    """Compare shapes in one overridable call, so that recording a rule can tell a check from a use of the shape."""
    if not torch.compiler.is_compiling() and has_torch_function((x, y)):
        return handle_torch_function(same_shape, (x, y), x, y)
    return x.shape == y.shape


def in_dtype_of(x: Tensor, value: Scalar) -> Tensor:
    """``value`` as a tensor without dimensions in the dtype of ``x``."""
    return value.to(x.dtype).reshape(()) if isinstance(value, Tensor) else x.new_full((), value)


def times(x: Tensor, scale: Scalar) -> Tensor:
    """``scale * x``, in the dtype of ``x``."""
    if isinstance(scale, Tensor):
        wide = widened(x)
        return (wide * scale.to(wide.dtype)).to(x.dtype)
    return x * scale


def plus(x: Tensor, offset: Scalar) -> Tensor:
    """``x + offset``, in the dtype of ``x``."""
    return x + (offset.to(x.dtype) if isinstance(offset, Tensor) else offset)


def add_scaled(x: Tensor, y: Tensor, scale: Scalar) -> Tensor:
    """``x + scale * y``."""
    if isinstance(scale, Tensor):
        return (x + times(widened(y), scale)).to(x.dtype)
    return torch.add(x, y, alpha=scale)


def add_square(x: Tensor, y: Tensor, scale: Scalar) -> Tensor:
    """``x + scale * y * y``."""
    if isinstance(scale, Tensor):
        return add_scaled(x, widened(y) * y, scale)
    return torch.addcmul(x, y, y, value=scale)


def add_ratio(x: Tensor, y: Tensor, z: Tensor, scale: Scalar) -> Tensor:
    """``x + scale * y / z``."""
    if isinstance(scale, Tensor):
        return add_scaled(x, widened(y) / z, scale)
    return torch.addcdiv(x, y, z, value=scale)


def add_product(x: Tensor, x_scale: Scalar, y: Tensor, z: Tensor, scale: Scalar) -> Tensor:
    """``x_scale * x + scale * y @ z``."""
    if isinstance(x_scale, Tensor) or isinstance(scale, Tensor):
        return add_scaled(times(widened(x), x_scale), widened(y @ z), scale).to(x.dtype)
    return torch.addmm(x, y, z, beta=x_scale, alpha=scale)


def toward(x: Tensor, y: Tensor, share: Scalar) -> Tensor:
    """``x + share * (y - x)``."""
    if isinstance(share, Tensor):
        return add_scaled(x, widened(y) - x, share)
    return torch.lerp(x, y, share)


def average(old: Tensor, new: Tensor, beta: Scalar) -> Tensor:
    """``beta * old + (1 - beta) * new``."""
    return toward(old, new, 1 - beta)


def average_square(old: Tensor, new: Tensor, beta: Scalar) -> Tensor:
    """``beta * old + (1 - beta) * new * new``."""
    return add_square(times(old, beta), new, 1 - beta)


def root(x: Tensor) -> Tensor:
    """``sqrt(x)``, whose derivative at zero is zero instead of NaN."""
    if not is_traced(x):
        # MKL's sqrt is seven times slower at zero, where most of a sparse moment is. Half precision does not use it.
        return torch.sqrt(x) if x.dtype.itemsize < 4 else torch.reciprocal(torch.rsqrt(x))
    zero = x == 0
    return torch.where(zero, 0, torch.sqrt(torch.where(zero, 1, x)))


def with_weight_decay(
    param: Tensor, grad: Tensor, lr: Scalar, weight_decay: Scalar, decoupled: bool, maximize: bool
) -> tuple[Tensor, Tensor]:
    """The parameter and the gradient to descend. The decay goes into the first if ``decoupled``, else the second."""
    if decoupled:
        grad = descent(param, grad, 0, maximize)
        return decayed(param, lr, weight_decay), grad
    return param, descent(param, grad, weight_decay, maximize)


def descent(param: Tensor, grad: Tensor, weight_decay: Scalar, maximize: bool) -> Tensor:
    """The gradient of what is minimized: ``(-grad if maximize else grad) + weight_decay * param``."""
    if not same_shape(grad, param):
        raise ValueError(f"grad has shape {tuple(grad.shape)}, but param has shape {tuple(param.shape)}.")
    grad = torch.neg(grad) if maximize else grad
    return grad if is_zero(weight_decay) else add_scaled(grad, param, weight_decay)


def decayed(param: Tensor, lr: Scalar, weight_decay: Scalar) -> Tensor:
    """Decoupled weight decay: ``param * (1 - lr * weight_decay)``."""
    return param if is_zero(weight_decay) else times(param, 1 - lr * weight_decay)


def zeros(param: Tensor, *names: str) -> State:
    """A state of zeros under ``names``, and a float32 ``"step"`` on the CPU, as in ``torch.optim``."""
    step = torch.zeros((), dtype=torch.float32, device="cpu")
    return {"step": step, **{name: torch.zeros_like(param) for name in names}}


def scalar_state(value: Scalar) -> Tensor:
    """State that is one number. As in ``torch.optim``, it is float64 if that is the default dtype, else float32."""
    zero = widened(torch.zeros((), device="cpu"))
    return zero + in_dtype_of(zero, value)


def check_real(optimizer: str, param: Tensor) -> None:
    """Refuse a complex parameter, with the type of error that ``torch.optim`` raises."""
    if param.is_complex():
        raise RuntimeError(f"{optimizer} cannot step a {param.dtype} parameter: give it to another optimizer.")


def check_state(state: State, param: Tensor, *names: str, others: tuple[str, ...] = ()) -> None:
    """Refuse a state that lacks one of ``others``, or does not hold ``names`` in the shape of ``param``."""
    for name in (*others, *names):
        if name not in state:
            raise ValueError(
                f"The state has no {name!r}: make it with this optimizer's init, and give init the same options as "
                "update."
            )
        if name in names and not same_shape(state[name], param):
            raise ValueError(
                f"state[{name!r}] has shape {tuple(state[name].shape)}, but param has shape {tuple(param.shape)}."
            )


def advance(state: State, param: Tensor, *names: str, others: tuple[str, ...] = ()) -> State:
    """Return a copy of ``state`` one step on, after :func:`check_state`."""
    check_state(state, param, *names, others=("step", *others))
    return {**state, "step": state["step"] + 1}
