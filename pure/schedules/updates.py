"""The steps at which the masks are updated: as functions of the step, and as objects that a config can name."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..checks import as_list, check_integer, check_keys
from ..scalars import Step, as_int


def is_freq_update_step(step: Step, freq: Step = 1, start: Step = 0, stop: Step | None = None) -> Tensor:
    """Say whether ``step`` is one of ``start``, ``start + freq``, ``start + 2 * freq`` and so on, below ``stop``.

    ``step`` is the number of steps taken, as an int or a 0-dim tensor, and the result is a 0-dim bool tensor. ``freq``
    is at least 1. Without a ``stop``, updates never stop. Use this in the ``update`` of
    :func:`~regrow.pure.sparse_update`.

    Example:
        >>> from regrow.pure import is_freq_update_step
        >>> [step for step in range(12) if is_freq_update_step(step, freq=4, start=1, stop=9)]
        [1, 5]
    """
    if not isinstance(freq, Tensor) and freq < 1:
        raise ValueError(f"freq is {freq}, but must be at least 1.")
    now = as_int(step)
    due = (now >= start) & ((now - start) % as_int(freq).clamp(min=1) == 0)
    return due if stop is None else due & (now < stop)


def is_gmp_update_step(step: Step, freq: Step = 1, start: Step = 0, stop: Step | None = None) -> Tensor:
    """Say whether ``step`` is a regular update step, or is ``stop``. See :func:`~regrow.pure.is_freq_update_step`.

    That last update lets gradual pruning reach its final sparsity, where the schedule ends at ``stop`` too.
    """
    due = is_freq_update_step(step, freq, start, stop)
    return due if stop is None else due | (as_int(step) == stop)


def is_list_update_step(step: Step, steps: Sequence[int] | Tensor) -> Tensor:
    """Say whether ``step`` is one of ``steps``, in any order. See :func:`~regrow.pure.is_freq_update_step`."""
    now = as_int(step)
    listed = steps if isinstance(steps, Tensor) else torch.tensor(list(steps), dtype=torch.int64)
    return (listed.to(now.device) == now).any()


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

    ``config`` is a dict of ``"freq"``, ``"start"`` and ``"stop"``, each optional; a dict of ``"steps"``; a function
    from the step to a bool; ``None``, for every step; or an update schedule, which is returned as it is.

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
