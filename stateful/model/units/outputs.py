"""Whether the outputs of two models agree. They run in true float32, so that rounding does not count."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..inputs import Inputs
from ..transformers.conventions import is_cache


def output_tensors(output: Any, name: str = "the output") -> dict[str, Tensor]:
    """The tensors in what a model returns, by name. A cache is the model's own, and is left out."""
    if isinstance(output, Tensor):
        return {name: output}
    if isinstance(output, nn.Module | type) or is_cache(output):
        return {}
    if isinstance(output, tuple | list):
        output = dict(enumerate(output))
    elif not isinstance(output, Mapping):
        output = getattr(output, "__dict__", {})  # pytrees do not enter a dataclass, or any other object
    tensors: dict[str, Tensor] = {}
    for key, value in output.items():
        tensors |= output_tensors(value, f"{name}[{key!r}]")
    return tensors


def precise_outputs(model: nn.Module, example: Inputs, as_in_training: bool = False) -> dict[str, Tensor]:
    """The outputs of a model in float32 or better, without autocast or TF32."""
    with _full_precision(model):
        return output_tensors(example.map(widened).evaluate(model, as_in_training))


def difference(
    expected: Mapping[str, Tensor], found: Mapping[str, Tensor], tolerance: float | None = None
) -> str | None:
    """Say how two sets of results differ, if they do by more than rounding explains."""
    if expected.keys() != found.keys():
        return "the model returns other outputs"
    for name in expected:
        one, other = expected[name].to_dense().cpu(), found[name].to_dense().cpu()
        if one.shape != other.shape:
            return f"{name} has the shape {tuple(other.shape)}, and not {tuple(one.shape)}"
        if torch.equal(one, other):
            continue
        if not one.is_floating_point() and not one.is_complex():
            return f"{name} has other values"
        compared = ~(one.isinf() & (one == other))  # both may be -inf, as a masked logit is
        wide = torch.promote_types(one.dtype, torch.float64)
        error = float((one.to(wide) - other.to(wide))[compared].norm() / one.to(wide)[compared].norm())
        if math.isnan(error):
            return f"{name} is not finite"
        if error > (tolerance or torch.finfo(one.dtype).eps ** 0.5):
            return f"{name} changes by {error:.2g} of its norm"
    return None


def widened(value: Any, dtype: torch.dtype = torch.float32) -> Any:
    """A floating-point tensor in at least ``dtype``, and anything else as it is."""
    is_narrow = isinstance(value, Tensor) and value.is_floating_point() and value.itemsize < dtype.itemsize
    return value.to(dtype) if is_narrow else value


@contextlib.contextmanager
def _full_precision(model: nn.Module) -> Iterator[None]:
    """Neither autocast nor a backend's setting, such as TF32, rounds float32 operands. All are restored afterwards."""
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    operators = (backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn)
    with contextlib.ExitStack() as stack:
        for operator in operators:
            stack.enter_context(_preserved(operator))
        # Reading one of torch's two older switches raises if it contradicts fp32_precision. So they are set too,
        # unless the user's own settings contradict them already.
        with contextlib.suppress(RuntimeError):
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        with contextlib.suppress(RuntimeError):
            stack.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
            cudnn.allow_tf32 = False
        for operator in operators:
            operator.fp32_precision = "ieee"
        for device_type in filter(torch.amp.is_autocast_available, {one.device.type for one in model.parameters()}):
            stack.enter_context(_AutocastToFloat32(device_type))
        yield


@contextlib.contextmanager
def _preserved(operator: Any) -> Iterator[None]:
    """Restore an operator's precision. If it inherited that from ``torch.backends``, it goes on inheriting."""
    effective = operator.fp32_precision
    with torch.backends.flags(fp32_precision="none"):
        own = operator.fp32_precision
    try:
        yield
    finally:
        for precision in (own, "none", effective):
            operator.fp32_precision = precision
            if operator.fp32_precision == effective:
                break


class _AutocastToFloat32(TorchFunctionMode):
    """Acts on each call, since a model may turn autocast on within its own ``forward``."""

    def __init__(self, device_type: str) -> None:
        super().__init__()
        self._device_type = device_type

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        dtype = torch.get_autocast_dtype(self._device_type)
        try:
            torch.set_autocast_dtype(self._device_type, torch.float32)
            return func(*args, **kwargs or {})
        finally:
            torch.set_autocast_dtype(self._device_type, dtype)
