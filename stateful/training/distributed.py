"""The few collectives that data-parallel training needs. Each also works without a process group."""

import contextlib
import gc
import importlib
import os
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

T = TypeVar("T")
_TIMEOUT = timedelta(minutes=10)


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def choose_device(name: object) -> torch.device:
    """The device that a user has named: ``cpu``, ``auto``, or this machine's accelerator."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    choices = ["cpu", "auto"]
    if accelerator is not None:
        choices += [accelerator.type, *(f"{accelerator.type}:{i}" for i in range(torch.accelerator.device_count()))]
    if name not in choices:
        raise ValueError(f"device is {name!r}, but on this machine it must be one of: {', '.join(choices)}.")
    if accelerator is None or name == "cpu":
        return torch.device("cpu")
    if name in ("auto", accelerator.type):
        return torch.device(accelerator.type, torch.accelerator.current_device_index())
    if world_size() > 1:
        raise ValueError(f"device is {name!r}, but under torchrun it must be {accelerator.type!r}, with no index.")
    return torch.device(str(name))


@contextlib.contextmanager
def process_group() -> Iterator[None]:
    """Join the other ranks for the length of the block, if ``torchrun`` started this process."""
    if "RANK" not in os.environ or int(os.environ.get("WORLD_SIZE", "1")) == 1 or dist.is_initialized():
        yield
        return
    # The process aborts if a thread of the group still runs when Python exits, so nothing may keep the group alive.
    # If this module were first imported after the group exists, its default arguments would.
    importlib.import_module("torch.distributed.nn")
    has_nccl = torch.cuda.is_available() and dist.is_nccl_available()
    if has_nccl:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count())
    dist.init_process_group("cpu:gloo,cuda:nccl" if has_nccl else "gloo", timeout=_TIMEOUT)
    try:
        yield
    finally:
        gc.collect()
        dist.destroy_process_group()


def add_up(values: Sequence[float], device: torch.device) -> list[float]:
    """Return each value's sum over the ranks."""
    if world_size() == 1:
        return list(values)
    totals = torch.tensor(values, dtype=torch.float64, device=device)
    dist.all_reduce(totals)
    return totals.tolist()


def on_first_rank(action: Callable[[], T]) -> T:
    """Run ``action`` on rank 0 alone. Every rank gets its result, or its error about the input."""
    if world_size() == 1:
        return action()
    outcome: list[Any] = [None]
    if rank() == 0:
        try:
            outcome = [action()]
        except (ValueError, OSError) as error:
            outcome = [error]
    dist.broadcast_object_list(outcome)
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    return outcome[0]


def share_buffers(model: nn.Module) -> None:
    """Give every rank the buffers of rank 0, such as batch statistics, which are the ones that get saved."""
    if world_size() > 1:
        for buffer in model.buffers():
            dist.broadcast(buffer, 0)


class _WithSpareParameter(nn.Module):
    """Adds an unused parameter. Without one, DDP warns that ``find_unused_parameters`` found none."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        super().__init__()
        self.model = model
        self.spare = nn.Parameter(torch.zeros(1, device=device))

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)


def replicate(model: nn.Module, device: torch.device) -> nn.Module:
    """Return the module to call for training: ``model``, inside DDP where there are several ranks."""
    if world_size() == 1:
        return model
    # DDP regroups its buckets after a process's first step unless it searches for unused parameters. From three
    # ranks up that changes the order of the sums, and a resumed run would differ from an unbroken one.
    return DistributedDataParallel(_WithSpareParameter(model, device), find_unused_parameters=True)


def averaging_gradients(replica: nn.Module, enabled: bool) -> contextlib.AbstractContextManager[Any]:
    """Unless ``enabled``, the passes in the block add to each rank's own gradients, with no communication."""
    if isinstance(replica, DistributedDataParallel) and not enabled:
        return replica.no_sync()
    return contextlib.nullcontext()


def shares_of(weights: Sequence[float], device: torch.device) -> list[float]:
    """The factor for each of this rank's losses, so that DDP's mean over the ranks is the weighted mean of all."""
    (total,) = add_up([sum(weights)], device)
    if not total:
        return [1 / len(weights)] * len(weights)
    return [weight * world_size() / total for weight in weights]
