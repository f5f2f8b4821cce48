"""Mixed precision: autocast around the forward pass, and for float16 a loss scale that is checkpointed."""

import contextlib
import math
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from ...pure.checks import choose

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_ATTEMPTS = 24  # each halves the scale, which starts at 2 ** 16


def needs_closure(optimizer: Optimizer) -> bool:
    return isinstance(getattr(optimizer, "optimizer", optimizer), LBFGS)


class Precision:
    """Weights, masks and the optimizer's state keep their dtypes; only the forward and backward passes change."""

    def __init__(self, precision: object, device: torch.device) -> None:
        if isinstance(precision, torch.dtype):
            precision = str(precision).removeprefix("torch.")
        self.dtype = choose("precision", precision, _DTYPES)
        self.device = device
        self._scaler = torch.amp.GradScaler(device.type) if self.dtype == torch.float16 else None

    @property
    def loss_scale(self) -> float | None:
        return None if self._scaler is None else self._scaler.get_scale()

    def check(self, model: nn.Module, optimizer: Optimizer) -> None:
        """Refuse what cannot train with a loss scale."""
        if self._scaler is None:
            return
        if needs_closure(optimizer):
            raise ValueError("precision is 'float16', whose loss scaling does not work with LBFGS. Use 'float32'.")
        for name, param in model.named_parameters():
            if param.requires_grad and param.dtype == torch.float16:
                raise ValueError(
                    f"precision is 'float16', which keeps the weights in float32, but {name!r} is float16. Call "
                    "model.float() first."
                )

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        if self.dtype == torch.float32:
            return contextlib.nullcontext()
        return torch.autocast(self.device.type, self.dtype)

    def scaled(self, loss: Tensor) -> Tensor:
        return loss if self._scaler is None else self._scaler.scale(loss)

    def find_gradients(self, backward: Callable[[], float], optimizer: Optimizer) -> tuple[float, bool]:
        """Call ``backward``, and unscale the gradients. Return its loss, and whether the optimizer may step.

        After an overflow the passes are repeated at half the scale. Skipping the step instead, as ``GradScaler.step``
        does, would leave the sparsity schedules behind the trainer's count, short of their final values.
        """
        if self._scaler is None:
            return backward(), True
        first_scale = self._scaler.get_scale()
        for _ in range(_ATTEMPTS):
            scale = self._scaler.get_scale()
            loss = backward()
            self._scaler.unscale_(optimizer)
            self._scaler.update()
            if self._scaler.get_scale() >= scale:
                return loss, True
            if not math.isfinite(loss):
                break
        self._scaler.update(first_scale)  # the scale was not the cause
        return loss, False

    def state_dict(self) -> dict[str, Any]:
        """The entries to add to a checkpoint."""
        return {} if self._scaler is None else {"grad_scaler": self._scaler.state_dict()}

    def loaded(self, checkpoint: dict[str, Any], path: str | os.PathLike[str]) -> "Precision":
        """A copy with the loss scale of ``checkpoint``, if both have one."""
        copy = Precision(self.dtype, self.device)
        if copy._scaler is not None and "grad_scaler" in checkpoint:
            state = checkpoint["grad_scaler"]
            fresh = copy._scaler.state_dict()
            fits = isinstance(state, dict) and all(type(state.get(key)) is type(fresh[key]) for key in fresh)
            if not fits or not 0 < state["scale"] < math.inf:
                raise ValueError(f"Cannot load {path}: its 'grad_scaler' is damaged.")
            copy._scaler.load_state_dict(state)
        return copy
