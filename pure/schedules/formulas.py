"""A value from a step. Each function returns a 0-dim float64 tensor on the step's device."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from ..scalars import Scalar, Step, as_float, as_int


def constant_schedule(step: Step, value: Scalar) -> Tensor:
    """Give the same value at every step.

    Args:
        step: The step, counted from 0.
        value: The value.

    Returns:
        The value, as a float64 tensor with no dimensions.

    Example:
        >>> from regrow.pure import constant_schedule
        >>> values = [constant_schedule(step, value=0.5) for step in (0, 50, 100)]
        >>> [round(value.item(), 3) for value in values]
        [0.5, 0.5, 0.5]
    """
    return torch.zeros_like(as_float(step)) + value


def linear_schedule(step: Step, init: Scalar, slope: Scalar) -> Tensor:
    """Follow a straight line, without end.

    The value is::

        init + slope * step

    Args:
        step: The step, counted from 0.
        init: The value at step 0.
        slope: The change in each step.

    Returns:
        The value, as a float64 tensor with no dimensions.

    Example:
        >>> from regrow.pure import linear_schedule
        >>> values = [linear_schedule(step, init=0.0, slope=0.01) for step in (0, 50, 100)]
        >>> [round(value.item(), 3) for value in values]
        [0.0, 0.5, 1.0]
    """
    return init + slope * as_float(step)


def exp_schedule(step: Step, init: Scalar, gamma: Scalar, final: Scalar = 1) -> Tensor:
    """Follow an exponential approach to a final value.

    The value is::

        final + (init - final) * exp(gamma * step)

    Args:
        step: The step, counted from 0.
        init: The value at step 0.
        gamma: The rate. It must be negative for the value to approach ``final``.
        final: The value that is approached.

    Returns:
        The value, as a float64 tensor with no dimensions.

    Example:
        >>> from regrow.pure import exp_schedule
        >>> values = [exp_schedule(step, init=0.0, gamma=-0.02, final=0.9) for step in (0, 50, 100)]
        >>> [round(value.item(), 3) for value in values]
        [0.0, 0.569, 0.778]
    """
    return final + (as_float(init) - final) * torch.exp(gamma * as_float(step))


def power_schedule(step: Step, init: Scalar, beta: Scalar) -> Tensor:
    """Follow a value that changes by the same factor in each step.

    The value is::

        init * beta ** step

    Args:
        step: The step, counted from 0.
        init: The value at step 0.
        beta: The factor.

    Returns:
        The value, as a float64 tensor with no dimensions.

    Example:
        >>> from regrow.pure import power_schedule
        >>> values = [power_schedule(step, init=1.0, beta=0.99) for step in (0, 50, 100)]
        >>> [round(value.item(), 3) for value in values]
        [1.0, 0.605, 0.366]
    """
    return init * as_float(beta) ** as_float(step)


def inverse_sqrt_schedule(step: Step, init: Scalar, timescale: Scalar = 1) -> Tensor:
    """Follow a decay by the inverse square root of the step.

    The value is::

        init / √(1 + step / timescale)

    Args:
        step: The step, counted from 0.
        init: The value at step 0.
        timescale: The number of steps, above 0, in which the value falls to ``init / √2``. After a linear warm-up of
            that many steps, this is the Transformer's schedule: see :doc:`/reference/schedules`.

    Returns:
        The value, as a float64 tensor with no dimensions.

    Example:
        >>> from regrow.pure import inverse_sqrt_schedule
        >>> values = [inverse_sqrt_schedule(step, init=1.0, timescale=50) for step in (0, 50, 100)]
        >>> [round(value.item(), 3) for value in values]
        [1.0, 0.707, 0.577]

    References:
        Vaswani et al., `Attention Is All You Need <https://arxiv.org/abs/1706.03762>`__, 2017.
    """
    return init * torch.rsqrt(1 + as_float(step) / timescale)


def cosine_schedule(step: Step, init: Scalar, half_period: Scalar, minimum: Scalar = 0) -> Tensor:
    """Follow a cosine wave, down to a minimum and up again.

    The value is::

        minimum + (init - minimum) * (1 + cos(π * step / half_period)) / 2

    Args:
        step: The step, counted from 0.
        init: The value at step 0.
        half_period: The step at which the value reaches ``minimum``. It then turns back toward ``init``.
        minimum: The value at ``half_period``.

    Returns:
        The value, as a float64 tensor with no dimensions.

    Example:
        >>> from regrow.pure import cosine_schedule
        >>> values = [cosine_schedule(step, init=0.3, half_period=100, minimum=0.1) for step in (0, 50, 100)]
        >>> [round(value.item(), 3) for value in values]
        [0.3, 0.2, 0.1]
    """
    middle = (as_float(init) + minimum) / 2
    return middle + (init - middle) * torch.cos(math.pi * as_float(step) / half_period)


def polynomial_schedule(
    step: Step, init: Scalar, final: Scalar, stop: Scalar, start: Scalar = 0, power: Scalar = 3
) -> Tensor:
    """Follow a ramp between two values, as in gradual pruning.

    The value is::

        t = clamp((step - start) / (stop - start), 0, 1)
        final + (init - final) * (1 - t) ** power

    Args:
        step: The step, counted from 0.
        init: The value up to step ``start``.
        final: The value from step ``stop`` on.
        stop: The step at which the ramp ends.
        start: The step at which the ramp begins.
        power: 1 gives a straight ramp. A higher power changes faster at first, and slower at the end.

    Returns:
        The value, as a float64 tensor with no dimensions.

    Example:
        >>> from regrow.pure import polynomial_schedule
        >>> values = [polynomial_schedule(step, init=0.0, final=0.8, stop=100) for step in (0, 50, 100)]
        >>> [round(value.item(), 3) for value in values]
        [0.0, 0.7, 0.8]

    References:
        Zhu and Gupta, `To Prune, or Not to Prune: Exploring the Efficacy of Pruning for Model Compression
        <https://arxiv.org/abs/1710.01878>`__, 2017.
    """
    progress = ((as_float(step) - start) / (as_float(stop) - start)).nan_to_num(1.0).clamp(0, 1)
    return final + (as_float(init) - final) * (1 - progress) ** as_float(power)


def cycling_schedule(index: Step, values: Sequence[Scalar] | Tensor) -> Tensor:
    """Pick one of several values in turn, starting again after the last.

    Args:
        index: A count, such as that of the mask updates so far.
        values: The values.

    Returns:
        ``values[index % len(values)]``, as a float64 tensor with no dimensions.

    Raises:
        ValueError: If ``values`` is empty.

    Example:
        >>> from regrow.pure import cycling_schedule
        >>> [cycling_schedule(index, [0.5, 0.9]).item() for index in range(3)]
        [0.5, 0.9, 0.5]
    """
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
            f"milestones is {list(milestones)}, but {schedules} schedules need {schedules - 1}, in rising order: "
            "the step at which each next schedule takes over."
        )


def sequential_schedule(
    step: Step, schedules: Sequence[Callable[[Tensor], Scalar]], milestones: Sequence[Step]
) -> Tensor:
    """Follow several schedules, one after another.

    Each schedule counts its own steps from 0, at the milestone where it takes over.

    Args:
        step: The step, counted from 0.
        schedules: Functions from a step to a value. All of them are called at every step.
        milestones: The rising steps at which each next schedule takes over: one fewer than there are schedules.

    Returns:
        The value, as a float64 tensor with no dimensions.

    Raises:
        ValueError: If the milestones do not rise, or there are too many or too few.

    Example:
        >>> from regrow.pure import linear_schedule, sequential_schedule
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
