"""Time the forward passes of models."""

import statistics
import time
from collections.abc import Sequence
from functools import partial

import torch
from torch import nn

from ..host import random_state
from ..host.modes import evaluating
from ..model.inputs import Inputs
from .distillation import device_of
from .model_state import ModelState

_FEWEST_ROUNDS = 3
_MOST_ROUNDS = 100
_LEAST_SECONDS = 2.0


def seconds_of(models: Sequence[nn.Module], batches: Sequence[Inputs]) -> list[float]:
    """Each model's median time for all ``batches``. The models take turns, so that all meet the same machine."""
    together = nn.ModuleList(models)
    device = device_of(together)
    rounds: list[list[float]] = []
    with evaluating(together), random_state.preserved(device):
        state = ModelState(together)

        def seconds(model: nn.Module) -> float:
            return sum(state.undone_after(partial(_seconds, model, batch, device)) for batch in batches)

        while len(rounds) < _FEWEST_ROUNDS or (len(rounds) < _MOST_ROUNDS and sum(map(sum, rounds)) < _LEAST_SECONDS):
            rounds.append([seconds(model) for model in models])
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def _seconds(model: nn.Module, batch: Inputs, device: torch.device) -> float:
    inputs = batch.copy().to(device)
    start = _time_when_idle(device)
    inputs.call(model)
    return _time_when_idle(device) - start


def _time_when_idle(device: torch.device) -> float:
    torch.zeros((), device=device).item()  # reading a value waits for all earlier work
    return time.perf_counter()
