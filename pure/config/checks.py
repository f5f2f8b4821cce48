"""Refuse a config whose run would not do what it says. Both drivers ask here."""

from torch import Tensor

from ..checks import check_number
from ..masks.checks import check_budget_is_free
from ..masks.make import after_drop
from ..masks.selection.best import check_at_most_one, share_of
from ..masks.structure.patterns import Channels, NOfM, Pattern
from ..plan import adopts
from ..scalars import Step, as_float, as_int, is_readable
from ..schedules.updates import FreqSchedule
from ..schedules.values import Cycle, HyperParameterSchedule, Scheduled, is_constant, stated_values, value_at
from .parsed import ParsedConfig
from .timing import last_update

_FAR_STEP = 1 << 40  # later than the end of any run
_NEGLIGIBLE = 5e-4  # a shortfall that a sparsity with one decimal in percent does not show


def check_whole_run(config: ParsedConfig) -> None:
    """Refuse a config that lacks a setting, or whose settings do not fit each other from the first step to the last."""
    check_has_sparsity(config)
    check_has_update(config)
    check_schedules(config)
    check_budget_is_free(config.pattern, config.distribution)
    check_pattern_sparsity(config, config.pattern)
    check_something_is_dropped(config, config.pattern)


def check_has_sparsity(config: ParsedConfig) -> None:
    """Only masks that are adopted need no sparsity, and only while there is no dense phase to lose their count in."""
    if config.sparsities():
        return
    if config.total_steps is not None:
        raise ValueError("sparsity is missing, but an algorithm with dense phases needs one to prune to after each.")
    if not adopts(config.init_method):
        raise ValueError(
            "sparsity is None, but must be a number in [0, 1] or a schedule, unless masks are given or init_method "
            "is 'from_zeros'."
        )


def check_has_update(config: ParsedConfig) -> None:
    """Refuse to rewire at every step just because no update schedule was given, and one that would go unused."""
    if config.total_steps is not None:
        if config.update is not None:
            raise ValueError("update is given, but this algorithm updates when its phases change: leave update out.")
    elif config.algorithm is not None and config.algorithm.grow is not None and config.update is None:
        raise ValueError(
            "update is missing, but an algorithm that regrows needs one: {'freq': 100} in a config, or a function "
            "such as lambda t: t % 100 == 0."
        )


def check_schedules(config: ParsedConfig) -> None:
    """Refuse a sparsity or a drop fraction that is out of range, and a sparsity that the updates cannot follow."""
    _check_in_range("drop_fraction", config.drop_fraction, None)
    for key, sparsity in config.sparsities().items():
        _check_in_range(key, sparsity, config.max_sparsity)
        if config.algorithm is None:
            _check_never_changes(key, sparsity)
    if not all(map(is_constant, config.sparsities().values())):
        check_is_reached(config, last_update(config))


def check_fraction(key: str, value: Scheduled | None, most: float | None = None) -> None:
    """Refuse a number or a CPU tensor outside [0, 1], or a number above ``most``."""
    if isinstance(value, int | float):
        share_of(value, 1, key)
        if most is not None and value > most + 1e-9:
            raise ValueError(f"sparsity is {value:.6g}, but max_sparsity lets no layer pass {most:.6g}.")
    elif isinstance(value, Tensor) and value.is_cpu and value.numel() == 1:
        check_at_most_one(value, key)


def _check_in_range(key: str, setting: Scheduled, most: float | None) -> None:
    """A formula may run out of range later, and is clamped there. A value that was written down is a mistake."""
    if not isinstance(setting, HyperParameterSchedule):
        check_fraction(key, as_float(setting(as_int(0))) if callable(setting) else setting, most)
        return
    for value in _first_values(setting):
        check_fraction(key, check_number(key, round(value, 12), 0, 1), most)
    for argument, value in stated_values(setting):
        check_number(f"The {key} schedule's {argument}", value, 0, 1)


def _first_values(schedule: HyperParameterSchedule) -> list[float]:
    """The value at step 0, or each value of a cycle."""
    if isinstance(schedule, Cycle):
        return schedule.values
    first = value_at(schedule, 0)
    return [float(first)] if is_readable(first) else []


def _check_never_changes(key: str, sparsity: Scheduled) -> None:
    """Without an algorithm the first masks stay, so their sparsity must be that of the whole run."""
    if is_constant(sparsity):
        return
    steps = [0, *(1 << power for power in range(0, 41, 2))]
    values = sparsity.values if isinstance(sparsity, Cycle) else [_known_value(sparsity, step) for step in steps]
    if len(set(values) - {None}) > 1:
        raise ValueError(
            f"{key} is a schedule, but without an algorithm the masks never change, so the run would keep the sparsity "
            f"of step 0. Name an algorithm, such as 'gmp' for gradual pruning, or make {key} a number."
        )


def check_is_reached(config: ParsedConfig, last_update: int | None) -> None:
    """Refuse a schedule that settles above ``max_sparsity``, or above its value at the step of the last mask update.

    A formula that does not settle below 1, such as a straight line, names no final sparsity.
    """
    for key, sparsity in config.sparsities().items():
        final = None if is_constant(sparsity) else _known_value(sparsity, _FAR_STEP)
        if final is None or final >= 1 or final != _known_value(sparsity, 2 * _FAR_STEP + 1):
            continue
        if config.max_sparsity is not None and final > config.max_sparsity + _NEGLIGIBLE:
            raise ValueError(
                f"{key} rises to {final:.6g}, but max_sparsity lets no layer pass {config.max_sparsity:.6g}."
            )
        reached = None if last_update is None else _known_value(sparsity, last_update)
        if reached is not None and final > reached + _NEGLIGIBLE:
            raise ValueError(
                f"{key} rises to {final:.6g}, but the masks change for the last time at step {last_update}, where it "
                f"is only {reached:.6g}. Let the updates stop later, or the schedule end sooner."
            )


def check_has_not_run_out(config: ParsedConfig, step: Step) -> None:
    """Refuse the update at which a formula without an end, such as a straight line, would remove every weight."""
    if config.max_sparsity is not None or not is_readable(step):
        return
    for key, sparsity in config.sparsities().items():
        if is_constant(sparsity) or (_known_value(sparsity, int(step)) or 0) < 1:
            continue
        if (_known_value(sparsity, int(step) + 1) or 0) > 1:
            raise ValueError(
                f"{key} has risen to 1 at step {int(step)}, so this update would remove every weight. Give update a "
                "stop, or set max_sparsity, or use a schedule that ends, such as 'polynomial'."
            )


def _known_value(setting: Scheduled, step: int) -> float | None:
    """The setting's value, or ``None`` under ``vmap`` and where a user's table or formula does not reach that far."""
    try:
        value = value_at(setting, step)
    except (LookupError, ArithmeticError, ValueError):
        return None
    return float(value) if is_readable(value) else None


def check_pattern_sparsity(config: ParsedConfig, pattern: Pattern) -> None:
    """N:M is a sparsity too, which a run must have throughout. An algorithm that prunes may rise to it."""
    if pattern.sparsity is None:
        return
    for value in _values_that_must_hold(config):
        if abs(value - pattern.sparsity) > 1e-6:
            raise ValueError(
                f"sparsity comes to {value:.6g}, but the pattern {pattern} means a sparsity of "
                f"{pattern.sparsity:.6g}. Leave sparsity out, or make it end there."
            )


def _values_that_must_hold(config: ParsedConfig) -> list[float]:
    sparsity = config.sparsity
    if isinstance(sparsity, int | float):
        return [sparsity]
    if not isinstance(sparsity, HyperParameterSchedule):  # a tensor or a function that the functional step was given
        return []
    values = _first_values(sparsity)
    if config.algorithm is None or isinstance(sparsity, Cycle) or not values:
        return values
    last = float(sparsity(getattr(config.update, "stop", None) or _FAR_STEP))
    if config.algorithm.prunes and values[0] <= last:
        return [last]
    return [*values, last]


def check_something_is_dropped(config: ParsedConfig, pattern: Pattern) -> None:
    """Under N:M, each run of weights drops a whole number of them. Refuse a share that always rounds to none."""
    if not isinstance(pattern, NOfM) or config.algorithm is None or config.algorithm.prunes:
        return
    fraction = config.drop_fraction
    largest = fraction if isinstance(fraction, float) else 0
    if isinstance(fraction, HyperParameterSchedule) and (span := fraction.get_min_max_end(0, _FAR_STEP)):
        largest = span[1]
    if pattern.n > 0 and 0 < largest <= 1 and after_drop(as_int(pattern.n), largest) == pattern.n:
        raise ValueError(
            f"drop_fraction is at most {largest:.6g}, which drops none of the {pattern.n} weights that {pattern} "
            f"keeps together, so the masks would never change. Make it at least {0.5 / pattern.n:.6g}."
        )


def known_weaknesses(config: ParsedConfig) -> list[str]:
    """A message for each choice that is allowed, but is known to train badly."""
    algorithm, update, messages = config.algorithm, config.update, []
    if algorithm is None:
        return []
    if algorithm.fails_from_freq and isinstance(update, FreqSchedule) and update.freq >= algorithm.fails_from_freq:
        messages.append(
            f"This algorithm is set to update its masks every {update.freq} steps, which can ruin the model's "
            "accuracy. Update them at every step: set the freq of update to 1."
        )
    if isinstance(config.pattern, Channels) and algorithm.grow is not None:
        messages.append(
            "The pattern 'channels' is regrown. A channel grows back at zero, where a ReLU after it may pass no "
            "gradient: then SET's new channels never learn, and RigL never changes the mask. Prune channels with GMP: "
            "algorithm='gmp'."
        )
    return messages
