"""Schedules of a value, such as a sparsity or a learning rate, as objects that a config can name."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any, ClassVar, TypeAlias

from torch import Tensor

from ..checks import as_list, check_integer, check_number, choose, construct
from ..scalars import Scalar, Step, as_float, as_int, is_readable
from ..torch_private import tree_map
from . import formulas

Range: TypeAlias = tuple[float, float, float]
Scheduled: TypeAlias = Scalar | Callable[[Tensor], Scalar]
"""A number, or a function of the step."""


class HyperParameterSchedule(ABC):
    """The base class of schedules that give a value for each step.

    Call a schedule with a step to get its value, as a float64 tensor with no dimensions. A subclass defines
    ``compute``, and a config can then give the subclass's name as its ``"type"``. See :doc:`/reference/schedules`.

    Example:
        >>> from regrow.stateful.schedules import HyperParameterSchedule, make_hyperparam_schedule
        >>> class Halving(HyperParameterSchedule):
        ...     def __init__(self, every):
        ...         self.every = every
        ...     def compute(self, step):
        ...         return 0.5 ** (step // self.every)
        >>> make_hyperparam_schedule({"type": "halving", "every": 10})(25).item()
        0.25
    """

    @abstractmethod
    def compute(self, step: Step) -> Tensor:
        """Work out the value at ``step``, which is an int64 tensor with no dimensions."""

    def __call__(self, step: Step) -> Tensor:
        return as_float(self.compute(as_int(step)))

    def update(self, is_update_step: bool | Tensor) -> None:  # noqa: B027
        """Advance a schedule that has state. Other schedules ignore this.

        ``is_update_step`` says whether the masks are updated at this step. A scheduler always passes ``True``.
        """

    def visit_state(self, fn: Callable[[Tensor], Tensor | None]) -> None:
        """Call ``fn`` on each value of the state, and replace the value with the result, unless that is ``None``."""

        def visit(value: Any) -> Any:
            replacement = fn(value)
            return value if replacement is None else replacement

        self.load_state_dict(tree_map(visit, self.state_dict()))

    def state_dict(self) -> dict[str, Any]:
        """Return the schedule's state, which for most schedules is empty."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:  # noqa: B027
        """Restore the ``state`` that ``state_dict()`` returned."""

    def cache_clear(self) -> None:  # noqa: B027
        """Do nothing. Code written for cerebras-pytorch calls this, but no value is cached here."""

    def get_min_max_end(self, begin: int, end: int) -> Range | None:
        """Give the least, the greatest and the last value from step ``begin`` to ``end``, or ``None`` if not known.

        This default reads only the two ends of the span, so a schedule that both rises and falls overrides it.
        """
        first, last = float(self(begin)), float(self(end))
        return min(first, last), max(first, last), last


@dataclass(eq=False)
class _Formula(HyperParameterSchedule):
    """A function of ``formulas`` with its arguments. ``_POSITIVE`` names those that must be above zero."""

    _FORMULA: ClassVar[Callable[..., Tensor]]
    _POSITIVE: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        for key, value in self._arguments().items():
            check_number(key, value)
            if key in self._POSITIVE and value <= 0:
                raise ValueError(f"{key} is {value!r}, but must be a number above 0.")

    def _arguments(self) -> dict[str, float]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def compute(self, step: Step) -> Tensor:
        return type(self)._FORMULA(step, **self._arguments())


@dataclass(eq=False)
class Constant(_Formula):
    """The same value at every step. See :func:`~regrow.pure.constant_schedule`."""

    _FORMULA = formulas.constant_schedule
    value: float


@dataclass(eq=False)
class Linear(_Formula):
    """A straight line, without end. See :func:`~regrow.pure.linear_schedule`."""

    _FORMULA = formulas.linear_schedule
    init: float
    slope: float


@dataclass(eq=False)
class Exp(_Formula):
    """An exponential approach to a final value. See :func:`~regrow.pure.exp_schedule`."""

    _FORMULA = formulas.exp_schedule
    init: float
    gamma: float
    final: float = 1


@dataclass(eq=False)
class Power(_Formula):
    """A value that changes by the same factor in each step. See :func:`~regrow.pure.power_schedule`."""

    _FORMULA = formulas.power_schedule
    init: float
    beta: float


@dataclass(eq=False)
class InverseSqrt(_Formula):
    """A decay by the inverse square root of the step. See :func:`~regrow.pure.inverse_sqrt_schedule`."""

    _FORMULA = formulas.inverse_sqrt_schedule
    _POSITIVE = ("timescale",)
    init: float
    timescale: float = 1


@dataclass(eq=False)
class Cosine(_Formula):
    """A cosine wave, down to a minimum and up again. See :func:`~regrow.pure.cosine_schedule`."""

    _FORMULA = formulas.cosine_schedule
    _POSITIVE = ("half_period",)
    init: float
    half_period: float
    minimum: float = 0

    def get_min_max_end(self, begin: int, end: int) -> Range:
        return min(self.init, self.minimum), max(self.init, self.minimum), float(self(end))


@dataclass(eq=False)
class Polynomial(_Formula):
    """A ramp between two values, as in gradual pruning. See :func:`~regrow.pure.polynomial_schedule`."""

    _FORMULA = formulas.polynomial_schedule
    init: float
    final: float
    stop: float
    start: float = 0
    power: float = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("power", self.power, 0)
        if self.stop <= self.start:
            raise ValueError(f"stop is {self.stop!r}, but must be above start, which is {self.start!r}.")


class Lambda(HyperParameterSchedule):
    """The values of your own function ``fn``, which takes the step as an int64 tensor, and returns one number.

    See :class:`~regrow.stateful.schedules.HyperParameterSchedule`.
    """

    def __init__(self, fn: Callable[[Tensor], Scalar]) -> None:
        if not callable(fn):
            raise ValueError(f"fn is {fn!r}, but must be a function of the step.")
        self.fn = fn

    def compute(self, step: Step) -> Tensor:
        return formulas.constant_schedule(step, self.fn(as_int(step)))

    def get_min_max_end(self, begin: int, end: int) -> None:
        return None


class Cycle(HyperParameterSchedule):
    """Several values in turn, one for each mask update. It does not count the updates: :func:`value_at` is told."""

    def __init__(self, values: Sequence[float]) -> None:
        self.values = [check_number("Each of values", value) for value in as_list("values", values)]
        if not self.values:
            raise ValueError("values is empty, but must hold at least one number.")

    def compute(self, step: Step) -> Tensor:
        return formulas.constant_schedule(step, self.values[0])

    def get_min_max_end(self, begin: int, end: int) -> Range:
        return min(self.values), max(self.values), self.values[-1]


class Chain(HyperParameterSchedule):
    """Several schedules, one after another. Each counts its steps from the milestone where it takes over."""

    def __init__(self, schedules: Sequence[Any], milestones: Sequence[int]) -> None:
        self.schedules = [as_schedule(schedule) for schedule in as_list("schedules", schedules)]
        self.milestones = [check_integer("Each of milestones", step) for step in as_list("milestones", milestones)]
        formulas.check_milestones(len(self.schedules), self.milestones)

    def compute(self, step: Step) -> Tensor:
        return _chain_at(self, step, 0)

    def state_dict(self) -> dict[str, Any]:
        states = {str(index): schedule.state_dict() for index, schedule in enumerate(self.schedules)}
        return {index: state for index, state in states.items() if state}

    def get_min_max_end(self, begin: int, end: int) -> Range | None:
        values = [float(self(end))]
        starts, stops = [0, *self.milestones], [*self.milestones, end + 1]
        for schedule, start, stop in zip(self.schedules, starts, stops, strict=True):
            first, last = max(begin, start), min(end, stop - 1)
            if first <= last:
                span = schedule.get_min_max_end(first - start, last - start)
                if span is None:
                    return None
                values += span[:2]
        return min(values), max(values), values[0]


def _chain_at(chain: Chain, step: Step, updates: Step) -> Tensor:
    parts = [lambda own_step, part=part: value_at(part, own_step, updates) for part in chain.schedules]
    if is_readable(step):  # ask only the part in force, so that a table need not reach beyond its own steps
        in_force = sum(int(step) >= milestone for milestone in chain.milestones)
        start = [0, *chain.milestones][in_force]
        return as_float(parts[in_force](as_int(step) - start))
    return formulas.sequential_schedule(step, parts, chain.milestones)


def value_at(setting: Scheduled, step: Step, updates: Step = 0) -> Scalar:
    """The value of a setting at ``step``, after that many mask ``updates``. A schedule with state counts its own."""
    if isinstance(setting, Cycle) and not setting.state_dict():
        return formulas.cycling_schedule(updates, setting.values)
    if isinstance(setting, Chain) and not setting.state_dict():
        return _chain_at(setting, step, updates)
    if callable(setting):
        return setting(as_int(step))
    return setting


def fraction_at(setting: Scheduled, step: Step, updates: Step = 0) -> Scalar:
    """:func:`value_at` for a sparsity or a drop fraction. A formula that has run out of [0, 1] is held there."""
    if callable(setting):
        return as_float(value_at(setting, step, updates)).clamp(0, 1)
    return setting


def is_constant(setting: Scheduled | None) -> bool:
    """Whether a setting is known to have one value throughout."""
    return isinstance(setting, Constant) or not callable(setting)


def follows_updates(schedule: HyperParameterSchedule) -> bool:
    """Whether the value depends on the mask updates so far, and not on the step alone."""
    if isinstance(schedule, Chain):
        return any(map(follows_updates, schedule.schedules))
    return isinstance(schedule, Cycle) or bool(schedule.state_dict())


def stated_values(setting: Scheduled) -> list[tuple[str, float]]:
    """The arguments of a built-in schedule that are themselves values of it, such as ``final``, with their names."""
    if isinstance(setting, Chain):
        return [stated for part in setting.schedules for stated in stated_values(part)]
    if isinstance(setting, Cycle):
        return [("value", value) for value in setting.values]
    if isinstance(setting, _Formula):
        return [(key, getattr(setting, key)) for key in ("value", "init", "final", "minimum") if hasattr(setting, key)]
    return []


def as_schedule(config: Any) -> HyperParameterSchedule:
    """Read a number, a list, a function of the step, or a dict with a ``"type"``. A schedule stays as it is."""
    if isinstance(config, HyperParameterSchedule):
        return config
    if isinstance(config, Tensor | Real) and not isinstance(config, bool):
        return Constant(float(check_number("The value", config)))
    if isinstance(config, list | tuple):
        return Cycle(config)
    if inspect.isclass(config) and issubclass(config, HyperParameterSchedule):
        raise ValueError(f"The schedule is the class {config.__name__}: call it with its arguments to make one.")
    if callable(config):
        return Lambda(config)
    types = _schedule_types()
    if not isinstance(config, Mapping) or "type" not in config:
        raise ValueError(
            f"{config!r} is no schedule. Give a number, a list, a function of the step, or a dict whose 'type' is one "
            f"of: {', '.join(types)}."
        )
    arguments = {key: value for key, value in config.items() if key != "type"}
    cls = choose("The schedule's type", config["type"], types)
    return construct(f"The {config['type'].lower()} schedule", cls, arguments)


def _schedule_types() -> dict[str, type[HyperParameterSchedule]]:
    """The classes that a config can name: the built-in ones, and the user's own subclasses."""
    classes = HyperParameterSchedule.__subclasses__()
    for cls in classes:
        classes += cls.__subclasses__()
    named = [cls for cls in classes if not inspect.isabstract(cls) and cls not in (_Formula, Cycle, Chain)]
    return {**{cls.__name__.lower(): cls for cls in named}, "cycling": Cycle, "sequential": Chain}
