"""The work of a step, as a back end gets it."""

import copy
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

from torch import Tensor

from ....pure.optimizers.rule import Rule, State
from ....pure.torch_private import foreach
from ...inplace.tensors import follow, local
from .recording import Program, record


class Job(NamedTuple):
    """One parameter's step. ``state`` is the live dict; if it is packed, it stands for the positions ``packed_at``."""

    param: Tensor
    grad: Tensor
    state: State
    mask: Tensor | None
    packed_at: Tensor | None


class Jobs(NamedTuple):
    """Many jobs, as a list for each field. Making an object for a job would take longer than a small tensor's step."""

    params: list[Tensor]
    grads: list[Tensor]
    states: list[State]
    masks: list[Tensor | None]
    packed_at: list[Tensor | None]

    def each(self) -> list[Job]:
        return list(map(Job, *self))

    def only(self, indices: Sequence[int]) -> "Jobs":
        """The jobs at the rising ``indices``."""
        if len(indices) == len(self.params):
            return self
        columns: list[list[Any]] = [[column[index] for index in indices] for column in self]
        return Jobs(*columns)

    def fit_moments(self, rule: Rule) -> None:
        """Refuse moments of a wrong shape, and move them after a model that has gone to another dtype or device."""
        for param, state, packed_at in zip(self.params, self.states, self.packed_at, strict=True):
            shape = param.shape if packed_at is None else packed_at.shape
            moment = None
            for name in filter(state.__contains__, rule.sparsified):
                moment = state[name]
                if moment.shape != shape and rule.elementwise:
                    raise ValueError(
                        f"The {name!r} of a parameter has shape {tuple(moment.shape)}, not {tuple(shape)}. If the "
                        "parameter has been resized, make a new optimizer for it."
                    )
            if moment is not None and (moment.dtype is not param.dtype or moment.device != param.device):
                follow_parameter(rule, param, state)


def follow_parameter(rule: Rule, param: Tensor, state: State) -> None:
    """Move ``state`` to the dtype and device of ``param``. Of scalar state, only a scalar parameter's moments go."""
    follow(param, state)
    state.update({name: state[name].to(param) for name in rule.sparsified if name in state and not param.dim()})


class Bucket:
    """Jobs that are alike in dtype, device, state keys and scalar state, so that one recording serves them all."""

    def __init__(self, rule: Rule, hyperparameters: Mapping[str, Any], jobs: Jobs) -> None:
        self.rule, self.hyperparameters, self.jobs = rule, hyperparameters, jobs
        self.moments = [key for key in jobs.states[0] if key in rule.sparsified]

    @cached_property
    def program(self) -> Program | None:
        """The rule's operations for this step, or ``None`` unless it is seen to work on each entry alone."""
        param, state = self.jobs.params[0], self.jobs.states[0]
        others = {key: local(value) for key, value in state.items() if key not in self.moments}
        if not self.rule.elementwise or param.is_complex() or any(value.dim() for value in others.values()):
            return None
        scalars = {key: value.cpu() for key, value in others.items()}
        return record(self.rule, self.hyperparameters, self.moments, scalars, local(param))

    def only(self, indices: Sequence[int]) -> "Bucket":
        """The jobs at the rising ``indices``, with the same recording."""
        part = copy.copy(self)
        part.jobs = self.jobs.only(indices)
        return part

    def store_scalars(self) -> None:
        """Give each job the scalar state, such as its count of steps, that the recording ended with."""
        assert self.program is not None
        for key, value in self.program.scalars.items():
            foreach("copy_")([state[key] for state in self.jobs.states], [value] * len(self.jobs.states))


def make_buckets(rule: Rule, hyperparameters: Mapping[str, Any], jobs: Jobs) -> list[Bucket]:
    """Sort the jobs of one parameter group into buckets."""
    params, states = jobs.params, jobs.states
    if not params:
        return []
    # For each trait in which a bucket's jobs must agree, its value for each job. is_cpu is faster to read than device.
    traits: list[list[Any]] = [[param.dtype for param in params], [param.is_cpu or param.device for param in params]]
    if rule.elementwise:  # only a recording needs the scalar state, which may have to be read from a device
        keys = list(map(tuple, states))
        traits.append(keys)
        for key in set().union(*set(keys)).difference(rule.sparsified):
            traits.append([None if (one := state.get(key)) is None or one.dim() else one.item() for state in states])
    differing = [column for column in traits if len(set(column)) > 1]
    if not differing:
        return [Bucket(rule, hyperparameters, jobs)]
    alike: dict[tuple[Any, ...], list[int]] = defaultdict(list)
    for index, kind in enumerate(zip(*differing, strict=True)):
        alike[kind].append(index)
    return [Bucket(rule, hyperparameters, jobs.only(indices)) for indices in alike.values()]


class StepBackend(ABC):
    """Runs buckets in place. It may keep caches, but never anything that a result depends on."""

    @abstractmethod
    def supports(self, bucket: Bucket) -> bool:
        """Whether :meth:`prepare` takes ``bucket``."""

    @abstractmethod
    def prepare(self, bucket: Bucket) -> list[Callable[[], None]]:
        """Check the jobs, and return the calls that step them.

        After those, pruned weights and moments are zero, and the gradients are unchanged.
        """

    def begin_step(self) -> None:  # noqa: B027
        """A new step starts, so caches that the last one did not use may go."""

    def cached_indices(self) -> list[Tensor]:
        """The indices that the caches hold for single parameters. The memory report counts them."""
        return []


class TorchBackend(StepBackend):
    """A back end that works in torch's own operations."""

    def prepare(self, bucket: Bucket) -> list[Callable[[], None]]:
        bucket.jobs.fit_moments(bucket.rule)
        return [partial(self.run, bucket)]

    @abstractmethod
    def run(self, bucket: Bucket) -> None:
        """Step each job."""
