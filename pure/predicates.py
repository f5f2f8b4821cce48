"""Is this an update step? Each function returns a rankless bool tensor on the step's device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .scalars import Step, as_int


def is_freq_update_step(step: Step, freq: Step = 1, start: Step = 0, stop: Step | None = None) -> Tensor:
    """True at ``start``, ``start + freq``, ... below ``stop``.

    >>> [step for step in range(12) if is_freq_update_step(step, freq=4, start=1, stop=9)]
    [1, 5]
    """
    if not isinstance(freq, Tensor) and freq < 1:
        raise ValueError(f"freq is {freq}, but must be at least 1.")
    now = as_int(step)
    due = (now >= start) & ((now - start) % as_int(freq).clamp(min=1) == 0)
    return due if stop is None else due & (now < stop)


def is_gmp_update_step(step: Step, freq: Step = 1, start: Step = 0, stop: Step | None = None) -> Tensor:
    """As :func:`is_freq_update_step`, and once more at ``stop``, so that gradual pruning reaches its final value."""
    due = is_freq_update_step(step, freq, start, stop)
    return due if stop is None else due | (as_int(step) == stop)


def is_list_update_step(step: Step, steps: Sequence[int] | Tensor) -> Tensor:
    """True at each of ``steps``."""
    now = as_int(step)
    listed = steps if isinstance(steps, Tensor) else torch.tensor(list(steps), dtype=torch.int64)
    return (listed.to(now.device) == now).any()
