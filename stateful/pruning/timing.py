"""Time the forward passes of models."""

import time
from functools import partial

import torch
from torch import nn

from ...pure.compression.goals import is_timed_enough, typical_seconds
from ..host import random_state
from ..host.modes import evaluating
from ..model.inputs import Inputs
from .distillation import device_of
from .model_state import ModelState


def seconds_of(model: nn.Module, small: nn.Module, batch: Inputs) -> tuple[float, float]:
    """The time of each model for ``batch``. They take turns, so that both meet the same machine."""
    together = nn.ModuleList([model, small])
    device = device_of(together)
    rounds: list[tuple[float, float]] = []
    with evaluating(together), random_state.preserved(device):
        state = ModelState(together)
        while not is_timed_enough(rounds):
            before, after = (state.undone_after(partial(_seconds, one, batch, device)) for one in together)
            rounds.append((before, after))
    return typical_seconds(rounds)


def _seconds(model: nn.Module, batch: Inputs, device: torch.device) -> float:
    inputs = batch.copy().to(device)
    start = _time_when_idle(device)
    inputs.call(model)
    return _time_when_idle(device) - start


def _time_when_idle(device: torch.device) -> float:
    torch.zeros((), device=device).item()  # reading a value waits for all earlier work
    return time.perf_counter()
