"""Schedule objects, and the factories that make them from a config."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor

from .. import pure
from ..pure.checks import check_integer, check_keys, check_number, choose, construct
from ..pure.scalars import Scalar, Step, as_float, as_int
from ..pure.schedules.formulas import check_milestones
from .inplace.visit import visit_values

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

Range: TypeAlias = tuple[float, float, float]
S = TypeVar("S")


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
        """Work out the value at a step.

        Args:
            step: The step, as an int64 tensor with no dimensions.

        Returns:
            The value.
        """

    def __call__(self, step: Step) -> Tensor:
        return as_float(self.compute(as_int(step)))

    def update(self, is_update_step: bool | Tensor) -> None:  # noqa: B027
        """Advance a schedule that has state. Other schedules ignore this.

        Args:
            is_update_step: Whether the masks are updated at this step. A scheduler passes ``True`` at each of its
                steps.
        """

    def visit_state(self, fn: Callable[[Tensor], Tensor | None]) -> None:
        """Call a function on each value of the schedule's state.

        Args:
            fn: Takes a value, and returns its replacement, or ``None`` to leave it.
        """
        state = self.state_dict()
        visit_values(state, fn)
        self.load_state_dict(state)

    def state_dict(self) -> dict[str, Any]:
        """Return the schedule's state.

        Returns:
            A dict, which for most schedules is empty.
        """
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:  # noqa: B027
        """Restore the schedule's state.

        Args:
            state: What ``state_dict()`` returned.
        """

    def cache_clear(self) -> None:  # noqa: B027
        """Do nothing. Code written for cerebras-pytorch calls this, but no value is cached here."""

    def get_min_max_end(self, begin: int, end: int) -> Range | None:
        """Give the range of the values over a span of steps.

        This default reads only the two ends of the span, so a schedule that both rises and falls overrides it.

        Args:
            begin: The first step.
            end: The last step.

        Returns:
            The least value, the greatest and the last, or ``None`` if they are not known.
        """
        first, last = float(self(begin)), float(self(end))
        return min(first, last), max(first, last), last


class Constant(HyperParameterSchedule):
    """The same value at every step.

    Args:
        value: The value.

    Example:
        >>> from regrow.stateful.schedules import Constant
        >>> schedule = Constant(value=0.5)
        >>> [round(schedule(step).item(), 3) for step in (0, 50, 100)]
        [0.5, 0.5, 0.5]
    """

    def __init__(self, value: float) -> None:
        self.value = check_number("value", value)

    def compute(self, step: Step) -> Tensor:
        return pure.constant_schedule(step, self.value)


class Linear(HyperParameterSchedule):
    """A straight line, without end.

    The value is::

        init + slope * step

    Args:
        init: The value at step 0.
        slope: The change in each step.

    Example:
        >>> from regrow.stateful.schedules import Linear
        >>> schedule = Linear(init=0.0, slope=0.01)
        >>> [round(schedule(step).item(), 3) for step in (0, 50, 100)]
        [0.0, 0.5, 1.0]
    """

    def __init__(self, init: float, slope: float) -> None:
        self.init, self.slope = check_number("init", init), check_number("slope", slope)

    def compute(self, step: Step) -> Tensor:
        return pure.linear_schedule(step, self.init, self.slope)


class Exp(HyperParameterSchedule):
    """An exponential approach to a final value.

    The value is::

        final + (init - final) * exp(gamma * step)

    Args:
        init: The value at step 0.
        gamma: The rate. It must be negative for the value to approach ``final``.
        final: The value that is approached.

    Example:
        >>> from regrow.stateful.schedules import Exp
        >>> schedule = Exp(init=0.0, gamma=-0.02, final=0.9)
        >>> [round(schedule(step).item(), 3) for step in (0, 50, 100)]
        [0.0, 0.569, 0.778]
    """

    def __init__(self, init: float, gamma: float, final: float = 1) -> None:
        self.init, self.gamma = check_number("init", init), check_number("gamma", gamma)
        self.final = check_number("final", final)

    def compute(self, step: Step) -> Tensor:
        return pure.exp_schedule(step, self.init, self.gamma, self.final)


class Power(HyperParameterSchedule):
    """A value that changes by the same factor in each step.

    The value is::

        init * beta ** step

    Args:
        init: The value at step 0.
        beta: The factor.

    Example:
        >>> from regrow.stateful.schedules import Power
        >>> schedule = Power(init=1.0, beta=0.99)
        >>> [round(schedule(step).item(), 3) for step in (0, 50, 100)]
        [1.0, 0.605, 0.366]
    """

    def __init__(self, init: float, beta: float) -> None:
        self.init, self.beta = check_number("init", init), check_number("beta", beta)

    def compute(self, step: Step) -> Tensor:
        return pure.power_schedule(step, self.init, self.beta)


class InverseSqrt(HyperParameterSchedule):
    """A decay by the inverse square root of the step.

    The value is::

        init / √(1 + step / timescale)

    Args:
        init: The value at step 0.
        timescale: The number of steps, above 0, in which the value falls to ``init / √2``. After a linear warm-up of
            that many steps, this is the Transformer's schedule: see :doc:`/reference/schedules`.

    Example:
        >>> from regrow.stateful.schedules import InverseSqrt
        >>> schedule = InverseSqrt(init=1.0, timescale=50)
        >>> [round(schedule(step).item(), 3) for step in (0, 50, 100)]
        [1.0, 0.707, 0.577]

    References:
        Vaswani et al., `Attention Is All You Need <https://arxiv.org/abs/1706.03762>`__, 2017.
    """

    def __init__(self, init: float, timescale: float = 1) -> None:
        self.init, self.timescale = check_number("init", init), _check_positive("timescale", timescale)

    def compute(self, step: Step) -> Tensor:
        return pure.inverse_sqrt_schedule(step, self.init, self.timescale)


class Cosine(HyperParameterSchedule):
    """A cosine wave, down to a minimum and up again.

    The value is::

        minimum + (init - minimum) * (1 + cos(π * step / half_period)) / 2

    Args:
        init: The value at step 0.
        half_period: The step at which the value reaches ``minimum``. It then turns back toward ``init``.
        minimum: The value at ``half_period``.

    Example:
        >>> from regrow.stateful.schedules import Cosine
        >>> schedule = Cosine(init=0.3, half_period=100, minimum=0.1)
        >>> [round(schedule(step).item(), 3) for step in (0, 50, 100)]
        [0.3, 0.2, 0.1]
    """

    def __init__(self, init: float, half_period: float, minimum: float = 0) -> None:
        self.init, self.minimum = check_number("init", init), check_number("minimum", minimum)
        self.half_period = _check_positive("half_period", half_period)

    def compute(self, step: Step) -> Tensor:
        return pure.cosine_schedule(step, self.init, self.half_period, self.minimum)

    def get_min_max_end(self, begin: int, end: int) -> Range:
        return min(self.init, self.minimum), max(self.init, self.minimum), float(self(end))


class Polynomial(HyperParameterSchedule):
    """A ramp between two values, as in gradual pruning.

    The value is::

        t = clamp((step - start) / (stop - start), 0, 1)
        final + (init - final) * (1 - t) ** power

    Args:
        init: The value up to step ``start``.
        final: The value from step ``stop`` on.
        stop: The step at which the ramp ends.
        start: The step at which the ramp begins.
        power: 1 gives a straight ramp. A higher power changes faster at first, and slower at the end.

    Example:
        >>> from regrow.stateful.schedules import Polynomial
        >>> schedule = Polynomial(init=0.0, final=0.8, stop=100)
        >>> [round(schedule(step).item(), 3) for step in (0, 50, 100)]
        [0.0, 0.7, 0.8]

    References:
        Zhu and Gupta, `To Prune, or Not to Prune: Exploring the Efficacy of Pruning for Model Compression
        <https://arxiv.org/abs/1710.01878>`__, 2017.
    """

    def __init__(self, init: float, final: float, stop: float, start: float = 0, power: float = 3) -> None:
        self.init, self.final = check_number("init", init), check_number("final", final)
        self.start, self.power = check_number("start", start), check_number("power", power, 0)
        if check_number("stop", stop) <= start:
            raise ValueError(f"stop is {stop!r}, but must be above start, which is {start!r}.")
        self.stop = stop

    def compute(self, step: Step) -> Tensor:
        return pure.polynomial_schedule(step, self.init, self.final, self.stop, self.start, self.power)


class Cycling(HyperParameterSchedule):
    """Several values in turn, starting again after the last.

    It moves on at each mask update, whatever the step. Under a :class:`~regrow.stateful.HyperParameterScheduler` it
    moves on at each step.

    Args:
        values: The values. The first holds until the first update.

    Example:
        >>> from regrow.stateful.schedules import Cycling
        >>> schedule = Cycling([0.5, 0.9])
        >>> schedule.update(True)
        >>> schedule(0).item()
        0.9
    """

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
    """The values of your own function of the step.

    Args:
        fn: Takes the step as an int64 tensor, and returns a number or a tensor of one.

    Example:
        >>> from regrow.stateful.schedules import Lambda
        >>> Lambda(lambda step: 0.9 if step >= 100 else 0.5)(100).item()
        0.9
    """

    def __init__(self, fn: Callable[[Tensor], Scalar]) -> None:
        if not callable(fn):
            raise ValueError(f"fn is {fn!r}, but must be a function of the step.")
        self.fn = fn

    def compute(self, step: Step) -> Tensor:
        return pure.constant_schedule(step, self.fn(as_int(step)))

    def get_min_max_end(self, begin: int, end: int) -> None:
        return None


class Sequential(HyperParameterSchedule):
    """Several schedules, one after another.

    Each schedule counts its own steps from 0, at the milestone where it takes over.

    Args:
        schedules: Each is anything that :func:`~regrow.stateful.make_hyperparam_schedule` takes.
        milestones: The rising steps at which each next schedule takes over: one fewer than there are schedules.

    Example:
        >>> from regrow.stateful.schedules import Cosine, Linear, Sequential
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
        """Say whether the masks are updated after a step.

        Args:
            step: The number of optimizer steps taken so far.

        Returns:
            A bool tensor with no dimensions.
        """

    def __call__(self, step: Step) -> Tensor:
        return self.is_update_step(as_int(step))


class FreqSchedule(UpdateSchedule):
    """Update the masks at regular intervals.

    Args:
        freq: The number of steps between two updates.
        start: The step of the first update.
        stop: Updates come only before this step; ``None`` sets no end. Gradual pruning methods make a last update at
            ``stop`` itself: see :doc:`/reference/schedules`.

    Example:
        >>> from regrow.stateful.schedules import FreqSchedule
        >>> schedule = FreqSchedule(freq=3, start=2, stop=11)
        >>> [step for step in range(20) if schedule(step)]
        [2, 5, 8]
    """

    def __init__(self, freq: int = 1, start: int = 0, stop: int | None = None) -> None:
        self.freq, self.start = check_integer("freq", freq, 1), check_integer("start", start)
        self.stop = None if stop is None else check_integer("stop", stop)

    def is_update_step(self, step: Step) -> Tensor:
        return pure.is_freq_update_step(step, self.freq, self.start, self.stop)


class ListSchedule(UpdateSchedule):
    """Update the masks at the listed steps.

    Args:
        steps: The steps, in any order.

    Example:
        >>> from regrow.stateful.schedules import ListSchedule
        >>> [step for step in range(20) if ListSchedule([10, 3])(step)]
        [3, 10]
    """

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


def _check_positive(key: str, value: float) -> float:
    if check_number(key, value) <= 0:
        raise ValueError(f"{key} is {value!r}, but must be a number above 0.")
    return value


def _listed(key: str, values: Any) -> list[Any]:
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        raise ValueError(f"{key} is {values!r}, but must be a list.")
    return list(values)


def _subclasses(base: type[S]) -> Iterator[type[S]]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def make_hyperparam_schedule(config: Any) -> HyperParameterSchedule:
    """Make a schedule of values from a config.

    Every setting that takes a schedule goes through this function. :doc:`/reference/schedules` lists the types.

    Args:
        config: A number, which stays constant; a list of values to cycle through; a function of the step; a dict of
            ``"type"``, which names a schedule class in any letter case, and that class's arguments; or a schedule,
            which is returned as it is.

    Returns:
        A :class:`~regrow.stateful.schedules.HyperParameterSchedule`.

    Raises:
        ValueError: If the type or a key is unknown, a key is missing, or a value is out of range.

    Example:
        >>> from regrow.stateful import make_hyperparam_schedule
        >>> schedule = make_hyperparam_schedule({"type": "linear", "init": 0.5, "slope": 0.125})
        >>> schedule(2).item()
        0.75
    """
    if isinstance(config, HyperParameterSchedule):
        return config
    if isinstance(config, Tensor) or (isinstance(config, Real) and not isinstance(config, bool)):
        return Constant(float(check_number("The value", config)))
    if isinstance(config, list | tuple):
        return Cycling(config)
    if inspect.isclass(config) and issubclass(config, HyperParameterSchedule):
        raise ValueError(f"The schedule is the class {config.__name__}: call it with its arguments to make one.")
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
    """Make the schedule of mask updates from a config.

    Args:
        config: A dict of ``"freq"``, ``"start"`` and ``"stop"``, each optional; a dict of ``"steps"``; a function from
            the step to a bool; ``None``, for every step; or an update schedule, which is returned as it is.

    Returns:
        An :class:`~regrow.stateful.schedules.UpdateSchedule`.

    Raises:
        ValueError: If a key is unknown, or a value is not a whole number in range.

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
        return _Predicate(config)
    if not isinstance(config, Mapping):
        raise ValueError(
            f"update is {config!r}, but must be a dict of freq, start and stop, such as {{'freq': 100}}, a dict of "
            "steps, or a function of the step."
        )
    check_keys("update", config, ["steps"] if "steps" in config else ["freq", "start", "stop", "steps"])
    return ListSchedule(**config) if "steps" in config else FreqSchedule(**config)
