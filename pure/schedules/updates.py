"""Schedules of the steps at which the masks are updated, as objects that a config can name."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..checks import as_list, check_integer, check_keys
from ..scalars import Step, as_int
from .predicates import is_freq_update_step, is_list_update_step


class UpdateSchedule(ABC):
    """The base class of schedules that say at which steps the masks are updated.

    Call one with the number of optimizer steps taken so far. A subclass defines ``is_update_step``.

    Example:
        >>> from regrow.stateful.schedules import UpdateSchedule
        >>> class PowersOfTwo(UpdateSchedule):
        ...     def is_update_step(self, step):
        ...         return step & (step - 1) == 0
        >>> [step for step in range(1, 10) if PowersOfTwo()(step)]
        [1, 2, 4, 8]
    """

    @abstractmethod
    def is_update_step(self, step: Step) -> Tensor:
        """Say whether the masks are updated after ``step`` optimizer steps, as a bool tensor with no dimensions."""

    def __call__(self, step: Step) -> Tensor:
        return self.is_update_step(as_int(step))


class FreqSchedule(UpdateSchedule):
    """Update the masks every ``freq`` steps from ``start`` on, and before ``stop``, if there is one.

    See :func:`~regrow.pure.is_freq_update_step`. Gradual pruning methods make a last update at ``stop`` itself, as
    :doc:`/reference/schedules` says.
    """

    def __init__(self, freq: int = 1, start: int = 0, stop: int | None = None) -> None:
        self.freq, self.start = check_integer("freq", freq, 1), check_integer("start", start)
        self.stop = None if stop is None else check_integer("stop", stop)

    def is_update_step(self, step: Step) -> Tensor:
        return is_freq_update_step(step, self.freq, self.start, self.stop)


class ListSchedule(UpdateSchedule):
    """Update the masks at the listed ``steps``. See :func:`~regrow.pure.is_list_update_step`."""

    def __init__(self, steps: Iterable[int]) -> None:
        self.steps = [check_integer("Each of steps", step) for step in as_list("steps", steps)]
        if not self.steps:
            raise ValueError("steps is empty, but must hold at least one step.")
        self.start, self.stop = min(self.steps), max(self.steps)

    def is_update_step(self, step: Step) -> Tensor:
        return is_list_update_step(step, self.steps)


class Predicate(UpdateSchedule):
    """The steps at which a user's function is true."""

    def __init__(self, fn: Callable[[Tensor], Any]) -> None:
        self.fn = fn

    def is_update_step(self, step: Step) -> Tensor:
        return torch.as_tensor(self.fn(as_int(step)), dtype=torch.bool).reshape(())

    def __reduce__(self) -> tuple[Any, ...]:
        return make_update_schedule, (self.fn,)


def make_update_schedule(config: Any) -> UpdateSchedule:
    """Make the schedule of mask updates from a config.

    Args:
        config: A dict of ``"freq"``, ``"start"`` and ``"stop"``, each optional; a dict of ``"steps"``; a function from
            the step to a bool; ``None``, for every step; or an update schedule, which is returned as it is.

    Example:
        >>> from regrow.stateful import make_update_schedule
        >>> schedule = make_update_schedule({"freq": 100, "stop": 300})
        >>> [step for step in range(1, 500) if schedule(step)]
        [100, 200]
    """
    if isinstance(config, UpdateSchedule):
        return config
    if config is None:
        return FreqSchedule()
    if callable(config):
        return Predicate(config)
    if not isinstance(config, Mapping):
        raise ValueError(
            f"update is {config!r}, but must be a dict of freq, start and stop, such as {{'freq': 100}}, a dict of "
            "steps, or a function of the step."
        )
    check_keys("update", config, ["steps"] if "steps" in config else ["freq", "start", "stop", "steps"])
    return ListSchedule(**config) if "steps" in config else FreqSchedule(**config)
