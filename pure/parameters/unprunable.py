"""Recognize weights that pruning would ruin: fixed constants, and output layers under a coarse pattern."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..masks.structure.patterns import Pattern, arranged_shape
from ..torch_private import constant_when_compiled


@constant_when_compiled
def removes_outputs(pattern: Pattern, shape: Sequence[int]) -> bool:
    """Whether ``pattern`` is likely to prune all weights of an output. ``shape`` is ``(outputs, inputs, *kernel)``.

    That holds if an output is one unit, if a unit has more than four inputs, or if it has several and an output has
    fewer than eight units.
    """
    try:
        if arranged_shape(shape, pattern)[-1] == 1:
            return False
    except ValueError:  # check_patterns_fit refuses this, and names the weight
        return False
    first_output = torch.zeros(shape, dtype=torch.bool, device="cpu")
    first_output[:1] = True
    units, inputs = int(pattern.unit_mask(first_output)[0].sum()), shape[1]
    return units == 1 or inputs > 4 * units or units < min(inputs, 8)


def follows_a_formula(weight: Tensor) -> bool:
    """Whether the values are too regular to be learned or random, as in a blur kernel, a ramp or a Fourier basis.

    Up to 16 values are too few to tell, and count as regular. Only the first 65,536 are read.
    """
    values = weight.reshape(-1)[: 1 << 16].cpu().real.double()
    if len(values) <= 16:
        return True
    return _is_smooth(values[:4096]) or _repeats(values[values != 0])


def _is_smooth(values: Tensor) -> bool:
    """Whether neighbouring values have a correlation above 0.95."""
    return bool(values.diff().square().mean() < 0.1 * values.var())


def _repeats(values: Tensor) -> bool:
    """Whether a sample holds each magnitude twice on average, other than by rounding to 16 bits."""
    sample = values[:: len(values) // 128 + 1].abs()
    levels = sample.unique()
    if len(levels) < 2:
        return len(sample) > 1
    step = (levels[1:] / levels[:-1]).quantile(0.5)  # neighbours in bfloat16 differ by less than 1%
    return 2 * len(levels) <= len(sample) and bool(step > 1.02)
