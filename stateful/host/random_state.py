"""Seeds, and the state of the global random generators as data that loads with ``weights_only=True``."""

import contextlib
import random
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ...pure.checks import check_seed


def as_seed(seed: int | None) -> int:
    """Return ``seed`` as an int64, or for ``None`` draw one from torch's global generator."""
    if seed is None:
        return int(torch.randint(1 << 62, (), device="cpu"))
    return check_seed(seed)


def seed_all(seed: int) -> None:
    torch.manual_seed(seed)
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed % 2**32)


def capture(device: torch.device) -> dict[str, Any]:
    """Return the state of Python's generator, NumPy's, and torch's on the CPU and on ``device``."""
    state: dict[str, Any] = {"torch": torch.get_rng_state(), "python": random.getstate()}
    if numpy := sys.modules.get("numpy"):
        name, keys, *rest = numpy.random.get_state()
        state["numpy"] = (name, keys.tolist(), *rest)
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def restore(state: Mapping[str, Any], device: torch.device) -> None:
    torch.set_rng_state(state["torch"])
    random.setstate(state["python"])
    if "numpy" in state and (numpy := sys.modules.get("numpy")):
        numpy.random.set_state(state["numpy"])
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)


@contextlib.contextmanager
def preserved(device: torch.device) -> Iterator[None]:
    """Undo the block's draws."""
    state = capture(device)
    try:
        yield
    finally:
        restore(state, device)
