"""The work of a step, as a back end gets it."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor

from ....pure.optimizers.rule import Rule, State
from ....pure.torch_private import foreach
from ...tensors import local
from .recording import Program, record


class Job(NamedTuple):
    """One parameter's step. ``state`` is the live dict; if it is packed, it stands for the positions ``packed_at``."""

    param: Tensor
    grad: Tensor
    state: State
    mask: Tensor | None
    packed_at: Tensor | None


class Batch:
    """Jobs that are alike in dtype, device, state keys and rankless state, so that one recording serves them all."""

    def __init__(self, rule: Rule, hyperparameters: Mapping[str, Any], jobs: list[Job]) -> None:
        self.rule, self.hyperparameters, self.jobs = rule, hyperparameters, jobs
        self.moments = [key for key in jobs[0].state if key in rule.sparsified]

    @cached_property
    def program(self) -> Program | None:
        """The rule's operations for this step, or ``None`` unless it is seen to work on each entry alone."""
        param, state = self.jobs[0].param, self.jobs[0].state
        others = {key: local(value) for key, value in state.items() if key not in self.moments}
        if not self.rule.elementwise or param.is_complex() or any(value.dim() for value in others.values()):
            return None
        rankless = {key: value.cpu() for key, value in others.items()}
        return record(self.rule, self.hyperparameters, self.moments, rankless, local(param))

    def store_rankless(self) -> None:
        """Give each job the rankless state, such as its count of steps, that the recording ended with."""
        assert self.program is not None
        for key, value in self.program.rankless.items():
            foreach("copy_")([job.state[key] for job in self.jobs], [value] * len(self.jobs))


def make_batches(rule: Rule, hyperparameters: Mapping[str, Any], jobs: list[Job]) -> list[Batch]:
    """Sort the jobs of one parameter group into batches."""
    alike: dict[tuple[Any, ...], list[Job]] = defaultdict(list)
    moments = rule.sparsified
    for job in jobs:
        state = job.state if rule.elementwise else {}  # only a recording needs the values, which may be on a device
        keys_or_values = [key if key in moments or value.dim() else value.item() for key, value in state.items()]
        alike[job.param.dtype, job.param.device, *keys_or_values].append(job)
    return [Batch(rule, hyperparameters, members) for members in alike.values()]


class StepBackend(ABC):
    """Runs batches in place. It may keep caches, but never anything that a result depends on."""

    @abstractmethod
    def supports(self, batch: Batch) -> bool:
        """Whether :meth:`run` takes ``batch``."""

    @abstractmethod
    def run(self, batch: Batch) -> None:
        """Step each job. Afterwards its pruned weights and moments are zero, and its gradient is unchanged."""

    def begin_step(self) -> None:  # noqa: B027
        """A new step starts, so caches that the last one did not use may go."""

    def cached_indices(self) -> list[Tensor]:
        """What the caches hold for single parameters, for the report."""
        return []
