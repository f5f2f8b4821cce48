"""Keep autocast from narrowing the statistics and the solvers."""

import contextlib
from typing import Any

import torch


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """A context in which products on ``device`` have the dtype of their factors."""
    # torch 2.11 cannot compile is_autocast_available.
    has_autocast = torch.compiler.is_compiling() or torch.amp.is_autocast_available(device.type)
    if has_autocast and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()
