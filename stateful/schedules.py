"""The schedule classes: the two that count mask updates, and from ``pure`` those that have no state."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from ..pure import cycling_schedule
from ..pure.checks import check_integer
from ..pure.public import publish
from ..pure.scalars import Step, as_int
from ..pure.schedules.updates import FreqSchedule, ListSchedule, UpdateSchedule, make_update_schedule
from ..pure.schedules.values import (
    Chain,
    Constant,
    Cosine,
    Cycle,
    Exp,
    HyperParameterSchedule,
    InverseSqrt,
    Lambda,
    Linear,
    Polynomial,
    Power,
    as_schedule,
)

__all__ = [
    "Constant",
    "Cosine",
    "Cycling",
    "Exp",
    "FreqSchedule",
    "HyperParameterSchedule",
    "InverseSqrt",
    "Lambda",
    "Linear",
    "ListSchedule",
    "Polynomial",
    "Power",
    "Sequential",
    "UpdateSchedule",
    "make_hyperparam_schedule",
    "make_update_schedule",
]


class Cycling(Cycle):
    """Several ``values`` in turn, starting again after the last. The first holds until the first update.

    It moves on at each mask update, whatever the step. Under a :class:`~regrow.stateful.HyperParameterScheduler` it
    moves on at each step.

    Example:
        >>> from regrow.stateful.schedules import Cycling
        >>> schedule = Cycling([0.5, 0.9])
        >>> schedule.update(True)
        >>> schedule(0).item()
        0.9
    """

    def __init__(self, values: Sequence[float]) -> None:
        super().__init__(values)
        self.index = as_int(0)

    def compute(self, step: Step) -> Tensor:
        return cycling_schedule(self.index, self.values).to(as_int(step).device)

    def update(self, is_update_step: bool | Tensor) -> None:
        self.index = (self.index + bool(is_update_step)) % len(self.values)

    def state_dict(self) -> dict[str, Any]:
        return {"index": self.index.clone()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.index = as_int(check_integer("The saved index", state.get("index"), 0, len(self.values) - 1))


class Sequential(Chain):
    """Several ``schedules``, one after another, with ``milestones`` between them.

    See :func:`~regrow.pure.sequential_schedule`. Here a schedule is anything that
    :func:`~regrow.stateful.make_hyperparam_schedule` takes.
    """

    def __init__(self, schedules: Sequence[Any], milestones: Sequence[int]) -> None:
        super().__init__(schedules, milestones)
        self.schedules = [make_hyperparam_schedule(schedule) for schedule in self.schedules]

    def update(self, is_update_step: bool | Tensor) -> None:
        for schedule in self.schedules:
            schedule.update(is_update_step)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for index, schedule in enumerate(self.schedules):
            schedule.load_state_dict(state.get(str(index), {}))


def make_hyperparam_schedule(config: Any) -> HyperParameterSchedule:
    """Make a schedule of values from ``config``: a number, a list, a function of the step, a dict or a schedule.

    Every setting that takes a schedule reads it in this way. :doc:`/reference/schedules` says what each form means.

    Example:
        >>> from regrow.stateful import make_hyperparam_schedule
        >>> schedule = make_hyperparam_schedule({"type": "linear", "init": 0.5, "slope": 0.125})
        >>> schedule(2).item()
        0.75
    """
    schedule = as_schedule(config)
    if type(schedule) is Cycle:
        return Cycling(schedule.values)
    if type(schedule) is Chain:
        return Sequential(schedule.schedules, schedule.milestones)
    return schedule


publish(__name__)
