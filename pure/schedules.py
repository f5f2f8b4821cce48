"""A value from a step. Each function returns a rankless float64 tensor on the step's device."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from .scalars import Scalar, Step, as_float, as_int


def constant_schedule(step: Step, value: Scalar) -> Tensor:
    """Return ``value``."""
    return torch.zeros_like(as_float(step)) + value


def linear_schedule(step: Step, init: Scalar, slope: Scalar) -> Tensor:
    """Return ``init + slope * step``."""
    return init + slope * as_float(step)


def exp_schedule(step: Step, init: Scalar, gamma: Scalar, final: Scalar = 1) -> Tensor:
    """Return ``final + (init - final) * exp(gamma * step)``."""
    return final + (as_float(init) - final) * torch.exp(gamma * as_float(step))


def power_schedule(step: Step, init: Scalar, beta: Scalar) -> Tensor:
    """Return ``init * beta ** step``."""
    return init * as_float(beta) ** as_float(step)


def cosine_schedule(step: Step, init: Scalar, half_period: Scalar, minimum: Scalar = 0) -> Tensor:
    """Swing from ``init`` to ``minimum`` in ``half_period`` steps, and back.

    >>> cosine_schedule(100, init=0.3, half_period=100, minimum=0.1).round(decimals=9).item()
    0.1
    """
    middle = (as_float(init) + minimum) / 2
    return middle + (init - middle) * torch.cos(math.pi * as_float(step) / half_period)


def polynomial_schedule(
    step: Step, init: Scalar, final: Scalar, stop: Scalar, start: Scalar = 0, power: Scalar = 3
) -> Tensor:
    """Return ``final + (init - final) * (1 - t) ** power``, where ``t`` runs from 0 at ``start`` to 1 at ``stop``.

    >>> polynomial_schedule(50, init=0.0, final=0.5, stop=100).item()
    0.4375
    """
    progress = ((as_float(step) - start) / (as_float(stop) - start)).nan_to_num(1.0).clamp(0, 1)
    return final + (as_float(init) - final) * (1 - progress) ** as_float(power)


def cycling_schedule(index: Step, values: Sequence[Scalar] | Tensor) -> Tensor:
    """Return ``values[index]``, wrapping around."""
    if len(values) == 0:
        raise ValueError("values is empty, but must hold at least one number.")
    position = as_int(index) % len(values)
    value = constant_schedule(position, values[0])
    for other in range(1, len(values)):
        value = torch.where(position == other, as_float(values[other]), value)
    return value


def check_milestones(schedules: int, milestones: Sequence[Step]) -> None:
    """Refuse milestones that do not lie, in order, one between each two schedules."""
    known = [milestone for milestone in milestones if not isinstance(milestone, Tensor)]
    if len(milestones) != schedules - 1 or any(first >= second for first, second in pairwise(known)):
        raise ValueError(
            f"milestones is {list(milestones)}, but must hold one rising step between each two of the "
            f"{schedules} schedules."
        )


def sequential_schedule(
    step: Step, schedules: Sequence[Callable[[Tensor], Scalar]], milestones: Sequence[Step]
) -> Tensor:
    """Follow each schedule up to its milestone, then the next, whose own steps count from 0.

    >>> warm_up, hold = lambda t: linear_schedule(t, 0.0, 0.25), lambda t: 1.0
    >>> [sequential_schedule(step, [warm_up, hold], [4]).item() for step in (2, 9)]
    [0.5, 1.0]
    """
    check_milestones(len(schedules), milestones)
    now = as_int(step)
    value = constant_schedule(now, schedules[0](now))
    for schedule, milestone in zip(schedules[1:], milestones, strict=True):
        value = torch.where(now >= milestone, as_float(schedule((now - milestone).clamp(min=0))), value)
    return value
