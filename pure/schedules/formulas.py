"""A value from a step. Each function returns a 0-dim float64 tensor on the step's device."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from ..scalars import Scalar, Step, as_float, as_int


def constant_schedule(step: Step, value: Scalar) -> Tensor:
    """Give the same ``value`` at every step. See :func:`~regrow.pure.linear_schedule` for ``step`` and the result."""
    return torch.zeros_like(as_float(step)) + value


def linear_schedule(step: Step, init: Scalar, slope: Scalar) -> Tensor:
    """Follow the straight line ``init + slope * step``, without end.

    ``step`` counts from 0, ``init`` is the value at step 0, and ``slope`` is the change in each step. Like every
    schedule function, this returns a float64 tensor with no dimensions. :doc:`/reference/schedules` lists them all.

    Example:
        >>> from regrow.pure import linear_schedule
        >>> [linear_schedule(step, init=0.0, slope=0.01).item() for step in (0, 50, 100)]
        [0.0, 0.5, 1.0]
    """
    return init + slope * as_float(step)


def exp_schedule(step: Step, init: Scalar, gamma: Scalar, final: Scalar = 1) -> Tensor:
    """Follow the exponential ``final + (init - final) * exp(gamma * step)``.

    The value starts at ``init``, and approaches ``final`` if the rate ``gamma`` is negative. See
    :func:`~regrow.pure.linear_schedule` for ``step`` and the result.
    """
    return final + (as_float(init) - final) * torch.exp(gamma * as_float(step))


def power_schedule(step: Step, init: Scalar, beta: Scalar) -> Tensor:
    """Follow ``init * beta ** step``, which starts at ``init`` and changes by the factor ``beta`` in each step.

    See :func:`~regrow.pure.linear_schedule` for ``step`` and the result.
    """
    return init * as_float(beta) ** as_float(step)


def inverse_sqrt_schedule(step: Step, init: Scalar, timescale: Scalar = 1) -> Tensor:
    """Follow the decay ``init / √(1 + step / timescale)``.

    The value falls from ``init`` to ``init / √2`` in ``timescale`` steps, which must be above 0. After a linear warm-up
    of that many steps, this is the Transformer's schedule, as :doc:`/reference/schedules` shows. See
    :func:`~regrow.pure.linear_schedule` for ``step`` and the result.
    """
    return init * torch.rsqrt(1 + as_float(step) / timescale)


def cosine_schedule(step: Step, init: Scalar, half_period: Scalar, minimum: Scalar = 0) -> Tensor:
    """Follow a cosine wave from ``init`` to ``minimum`` in ``half_period`` steps, and back again.

    The value is ``minimum + (init - minimum) * (1 + cos(π * step / half_period)) / 2``. See
    :func:`~regrow.pure.linear_schedule` for ``step`` and the result.
    """
    middle = (as_float(init) + minimum) / 2
    return middle + (init - middle) * torch.cos(math.pi * as_float(step) / half_period)


def polynomial_schedule(
    step: Step, init: Scalar, final: Scalar, stop: Scalar, start: Scalar = 0, power: Scalar = 3
) -> Tensor:
    """Follow a ramp from ``init`` at step ``start`` to ``final`` at step ``stop``, as in gradual pruning.

    A ``power`` of 1 gives a straight ramp. A higher one changes faster at first, and slower at the end. The default is
    the cubic schedule of :data:`~regrow.pure.GMP`. At each ``step``, the value is::

        t = clamp((step - start) / (stop - start), 0, 1)
        final + (init - final) * (1 - t) ** power

    Example:
        >>> from regrow.pure import polynomial_schedule
        >>> [round(polynomial_schedule(step, init=0.0, final=0.8, stop=100).item(), 3) for step in (0, 50, 100)]
        [0.0, 0.7, 0.8]
    """
    progress = ((as_float(step) - start) / (as_float(stop) - start)).nan_to_num(1.0).clamp(0, 1)
    return final + (as_float(init) - final) * (1 - progress) ** as_float(power)


def cycling_schedule(index: Step, values: Sequence[Scalar] | Tensor) -> Tensor:
    """Pick one of ``values`` in turn: ``values[index % len(values)]``, as a float64 tensor with no dimensions.

    ``index`` is a count, such as that of the mask updates so far.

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
    """Follow several ``schedules``, one after another. Each is a function of the step, and is called at every ``step``.

    ``milestones`` are the rising steps at which each next schedule takes over, and counts its own steps from 0. There
    is one fewer than there are schedules.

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
