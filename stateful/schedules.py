"""Schedule objects, and the factories that make them from a config."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor

from .. import pure
from ..pure.scalars import Scalar, Step, as_float, as_int
from ..pure.schedules import check_milestones
from .checks import check_integer, check_keys, check_number, choose, construct
from .visit import visit_values

__all__ = [
    "Constant",
    "Cosine",
    "Cycling",
    "Exp",
    "FreqSchedule",
    "HyperParameterSchedule",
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

Range: TypeAlias = tuple[float, float, float]
S = TypeVar("S")


class HyperParameterSchedule(ABC):
    """A value for each step. A subclass defines :meth:`compute`, and a config can then name it."""

    @abstractmethod
    def compute(self, step: Step) -> Tensor:
        """Return the value at ``step``."""

    def __call__(self, step: Step) -> Tensor:
        return as_float(self.compute(as_int(step)))

    def update(self, is_update_step: bool | Tensor) -> None:  # noqa: B027
        """Tell a schedule with state whether this step is an update step."""

    def visit_state(self, fn: Callable[[Tensor], Tensor | None]) -> None:
        """Call ``fn`` on each state value, and replace the value where it returns one."""
        state = self.state_dict()
        visit_values(state, fn)
        self.load_state_dict(state)

    def state_dict(self) -> dict[str, Any]:
        """Return the schedule's state; most have none."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:  # noqa: B027
        """Take up what :meth:`state_dict` returned."""

    def cache_clear(self) -> None:  # noqa: B027
        """Do nothing: no value is cached."""

    def get_min_max_end(self, begin: int, end: int) -> Range | None:
        """Return the least value, the greatest and the last, from the two ends of a span of steps."""
        first, last = float(self(begin)), float(self(end))
        return min(first, last), max(first, last), last


class Constant(HyperParameterSchedule):
    """``value``."""

    def __init__(self, value: float) -> None:
        self.value = check_number("value", value)

    def compute(self, step: Step) -> Tensor:
        return pure.constant_schedule(step, self.value)


class Linear(HyperParameterSchedule):
    """``init + slope * step``."""

    def __init__(self, init: float, slope: float) -> None:
        self.init, self.slope = check_number("init", init), check_number("slope", slope)

    def compute(self, step: Step) -> Tensor:
        return pure.linear_schedule(step, self.init, self.slope)


class Exp(HyperParameterSchedule):
    """``final + (init - final) * exp(gamma * step)``."""

    def __init__(self, init: float, gamma: float, final: float = 1) -> None:
        self.init, self.gamma = check_number("init", init), check_number("gamma", gamma)
        self.final = check_number("final", final)

    def compute(self, step: Step) -> Tensor:
        return pure.exp_schedule(step, self.init, self.gamma, self.final)


class Power(HyperParameterSchedule):
    """``init * beta ** step``."""

    def __init__(self, init: float, beta: float) -> None:
        self.init, self.beta = check_number("init", init), check_number("beta", beta)

    def compute(self, step: Step) -> Tensor:
        return pure.power_schedule(step, self.init, self.beta)


class Cosine(HyperParameterSchedule):
    """From ``init`` to ``minimum`` in ``half_period`` steps, and back."""

    def __init__(self, init: float, half_period: float, minimum: float = 0) -> None:
        self.init, self.minimum = check_number("init", init), check_number("minimum", minimum)
        if check_number("half_period", half_period) <= 0:
            raise ValueError(f"half_period is {half_period!r}, but must be a number above 0.")
        self.half_period = half_period

    def compute(self, step: Step) -> Tensor:
        return pure.cosine_schedule(step, self.init, self.half_period, self.minimum)

    def get_min_max_end(self, begin: int, end: int) -> Range:
        return min(self.init, self.minimum), max(self.init, self.minimum), float(self(end))


class Polynomial(HyperParameterSchedule):
    """From ``init`` at ``start`` to ``final`` at ``stop``, fastest at first; ``power=1`` is a straight ramp."""

    def __init__(self, init: float, final: float, stop: float, start: float = 0, power: float = 3) -> None:
        self.init, self.final = check_number("init", init), check_number("final", final)
        self.start, self.power = check_number("start", start), check_number("power", power, 0)
        if check_number("stop", stop) <= start:
            raise ValueError(f"stop is {stop!r}, but must be above start, which is {start!r}.")
        self.stop = stop

    def compute(self, step: Step) -> Tensor:
        return pure.polynomial_schedule(step, self.init, self.final, self.stop, self.start, self.power)


class Cycling(HyperParameterSchedule):
    """Each of ``values`` in turn, moving on at every update."""

    def __init__(self, values: Sequence[float]) -> None:
        self.values = [check_number("Each of values", value) for value in _listed("values", values)]
        if not self.values:
            raise ValueError("values is empty, but must hold at least one number.")
        self.index = as_int(0)

    def compute(self, step: Step) -> Tensor:
        return pure.cycling_schedule(self.index, self.values).to(as_int(step).device)

    def update(self, is_update_step: bool | Tensor) -> None:
        self.index = (self.index + bool(is_update_step)) % len(self.values)

    def state_dict(self) -> dict[str, Any]:
        return {"index": self.index.clone()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.index = as_int(check_integer("The saved index", state.get("index"), 0, len(self.values) - 1))

    def get_min_max_end(self, begin: int, end: int) -> Range:
        return min(self.values), max(self.values), self.values[-1]


class Lambda(HyperParameterSchedule):
    """``fn(step)``."""

    def __init__(self, fn: Callable[[Tensor], Scalar]) -> None:
        if not callable(fn):
            raise ValueError(f"fn is {fn!r}, but must be a function of the step.")
        self.fn = fn

    def compute(self, step: Step) -> Tensor:
        return pure.constant_schedule(step, self.fn(as_int(step)))

    def get_min_max_end(self, begin: int, end: int) -> None:
        return None


class Sequential(HyperParameterSchedule):
    """Each schedule up to its milestone, then the next, whose own steps count from 0.

    >>> warm_up_then_decay = Sequential([Linear(0, 0.01), Cosine(0.1, 90)], milestones=[10])
    >>> [round(warm_up_then_decay(step).item(), 6) for step in (5, 10, 100)]
    [0.05, 0.1, 0.0]
    """

    def __init__(self, schedules: Sequence[Any], milestones: Sequence[int]) -> None:
        self.schedules = [make_hyperparam_schedule(schedule) for schedule in _listed("schedules", schedules)]
        self.milestones = [check_integer("Each of milestones", step) for step in _listed("milestones", milestones)]
        check_milestones(len(self.schedules), self.milestones)

    def compute(self, step: Step) -> Tensor:
        part = sum(int(step) >= milestone for milestone in self.milestones)
        # Only the part in force is asked, so a table or a formula need not make sense outside its own steps.
        asked = [schedule if index == part else as_float for index, schedule in enumerate(self.schedules)]
        return pure.sequential_schedule(step, asked, self.milestones)

    def update(self, is_update_step: bool | Tensor) -> None:
        for schedule in self.schedules:
            schedule.update(is_update_step)

    def state_dict(self) -> dict[str, Any]:
        states = {str(index): schedule.state_dict() for index, schedule in enumerate(self.schedules)}
        return {index: state for index, state in states.items() if state}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for index, schedule in enumerate(self.schedules):
            schedule.load_state_dict(state.get(str(index), {}))

    def get_min_max_end(self, begin: int, end: int) -> Range | None:
        values = [float(self(end))]
        for schedule, start, stop in zip(
            self.schedules, [0, *self.milestones], [*self.milestones, end + 1], strict=True
        ):
            first, last = max(begin, start), min(end, stop - 1)
            if first <= last:
                span = schedule.get_min_max_end(first - start, last - start)
                if span is None:
                    return None
                values += span[:2]
        return min(values), max(values), values[0]


class UpdateSchedule(ABC):
    """Says at which steps the masks change."""

    @abstractmethod
    def is_update_step(self, step: Step) -> Tensor:
        """Return a rankless bool tensor."""

    def __call__(self, step: Step) -> Tensor:
        return self.is_update_step(as_int(step))


class FreqSchedule(UpdateSchedule):
    """True at ``start``, ``start + freq``, ... below ``stop``."""

    def __init__(self, freq: int = 1, start: int = 0, stop: int | None = None) -> None:
        self.freq, self.start = check_integer("freq", freq, 1), check_integer("start", start)
        self.stop = None if stop is None else check_integer("stop", stop)

    def is_update_step(self, step: Step) -> Tensor:
        return pure.is_freq_update_step(step, self.freq, self.start, self.stop)


class ListSchedule(UpdateSchedule):
    """True at each of ``steps``."""

    def __init__(self, steps: Iterable[int]) -> None:
        self.steps = [check_integer("Each of steps", step) for step in _listed("steps", steps)]
        if not self.steps:
            raise ValueError("steps is empty, but must hold at least one step.")
        self.start, self.stop = min(self.steps), max(self.steps)

    def is_update_step(self, step: Step) -> Tensor:
        return pure.is_list_update_step(step, self.steps)


class _Predicate(UpdateSchedule):
    def __init__(self, fn: Callable[[Tensor], Any]) -> None:
        self.fn = fn

    def is_update_step(self, step: Step) -> Tensor:
        return torch.as_tensor(self.fn(as_int(step)), dtype=torch.bool).reshape(())

    def __reduce__(self) -> tuple[Any, ...]:
        return make_update_schedule, (self.fn,)


def stated_values(schedule: HyperParameterSchedule) -> list[tuple[str, float]]:
    """The arguments of a built-in schedule that are themselves values of it, such as ``final``, with their names."""
    if type(schedule) is Sequential:
        return [stated for part in schedule.schedules for stated in stated_values(part)]
    if type(schedule) is Cycling:
        return [("value", value) for value in schedule.values]
    keys = ("value", "init", "final", "minimum") if type(schedule).__module__ == __name__ else ()
    return [(key, getattr(schedule, key)) for key in keys if hasattr(schedule, key)]


def _listed(key: str, values: Any) -> list[Any]:
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        raise ValueError(f"{key} is {values!r}, but must be a list.")
    return list(values)


def _subclasses(base: type[S]) -> Iterator[type[S]]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def make_hyperparam_schedule(config: Any) -> HyperParameterSchedule:
    """Make a schedule from a schedule, a number, a list (cycling), a function, or ``{"type": name, ...}``."""
    if isinstance(config, HyperParameterSchedule):
        return config
    if isinstance(config, Tensor) or (isinstance(config, Real) and not isinstance(config, bool)):
        return Constant(float(check_number("The value", config)))
    if isinstance(config, list | tuple):
        return Cycling(config)
    if callable(config):
        return Lambda(config)
    known = _subclasses(HyperParameterSchedule)  # type: ignore[type-abstract]
    types = {cls.__name__.lower(): cls for cls in known if not inspect.isabstract(cls)}
    if isinstance(config, Mapping) and "type" in config:
        cls = choose("The schedule's type", config["type"], types)
        arguments = {key: value for key, value in config.items() if key != "type"}
        return construct(f"The {cls.__name__.lower()} schedule", cls, arguments)
    raise ValueError(
        f"{config!r} is no schedule. Give a number, a list, a function of the step, or a dict whose 'type' is one of: "
        f"{', '.join(types)}."
    )


def make_update_schedule(config: Any) -> UpdateSchedule:
    """Make one from a schedule, ``None`` (every step), ``{"freq", "start", "stop"}``, ``{"steps"}`` or a function."""
    if isinstance(config, UpdateSchedule):
        return config
    if config is None:
        return FreqSchedule()
    if callable(config):
        return _Predicate(config)
    if not isinstance(config, Mapping):
        raise ValueError(
            f"update is {config!r}, but must be a dict of freq, start and stop, such as {{'freq': 100}}, a dict of "
            "steps, or a function of the step."
        )
    check_keys("update", config, ["steps"] if "steps" in config else ["freq", "start", "stop", "steps"])
    return ListSchedule(**config) if "steps" in config else FreqSchedule(**config)
