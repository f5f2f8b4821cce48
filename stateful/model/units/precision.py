"""Run a model in true float32, so that a comparison of two models measures them and not their rounding."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


def widened(value: Any) -> Any:
    """A tensor of 16 bits or fewer in float32, and anything else as it is."""
    return value.float() if isinstance(value, Tensor) and value.is_floating_point() and value.itemsize < 4 else value


@contextlib.contextmanager
def full_precision(model: nn.Module) -> Iterator[None]:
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
