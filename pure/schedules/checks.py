"""Refuse a sparsity schedule that a run's mask updates cannot follow to its end."""

from collections.abc import Callable

from torch import Tensor

from ..scalars import Scalar, as_int, is_readable

_FAR_STEP = 1 << 40  # later than the end of any run
_NEGLIGIBLE = 5e-4  # a shortfall that a sparsity with one decimal in percent does not show

Schedule = Callable[[Tensor], Scalar]


def check_is_constant(key: str, schedule: Schedule) -> None:
    """Without an algorithm the first masks stay, so their sparsity must be that of the whole run."""
    first = _value_at(schedule, 0)
    for power in range(0, 41, 2):
        later = _value_at(schedule, 1 << power)
        if first is not None and later is not None and later != first:
            raise schedule_needs_algorithm(key)


def schedule_needs_algorithm(key: str) -> ValueError:
    """The error for a sparsity that changes where the masks do not."""
    return ValueError(
        f"{key} is a schedule, but without an algorithm the masks never change, so the run would keep the sparsity of "
        f"step 0. Name an algorithm, such as 'gmp' for gradual pruning, or make {key} a number."
    )


def check_is_reached(key: str, schedule: Schedule, last_update: int | None, max_sparsity: float | None) -> None:
    """Refuse a schedule that settles above ``max_sparsity``, or above its value at the step of the last mask update.

    A formula that does not settle below 1, such as a straight line, names no final sparsity.
    """
    final = _value_at(schedule, _FAR_STEP)
    if final is None or final >= 1 or final != _value_at(schedule, 2 * _FAR_STEP + 1):
        return
    if max_sparsity is not None and final > max_sparsity + _NEGLIGIBLE:
        raise ValueError(f"{key} rises to {final:.6g}, but max_sparsity lets no layer pass {max_sparsity:.6g}.")
    reached = None if last_update is None else _value_at(schedule, last_update)
    if reached is not None and final > reached + _NEGLIGIBLE:
        raise ValueError(
            f"{key} rises to {final:.6g}, but the masks change for the last time at step {last_update}, where it is "
            f"only {reached:.6g}. Let the updates stop later, or the schedule end sooner."
        )


def _value_at(schedule: Schedule, step: int) -> float | None:
    """The schedule's value, or ``None`` under ``vmap`` and where a user's table or formula does not reach that far."""
    try:
        value = schedule(as_int(step))
    except (LookupError, ArithmeticError, ValueError):
        return None
    return float(value) if is_readable(value) else None
