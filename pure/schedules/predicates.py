"""Is this a step at which the masks are updated? Each function returns a 0-dim bool tensor on the step's device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..scalars import Step, as_int


def is_freq_update_step(step: Step, freq: Step = 1, start: Step = 0, stop: Step | None = None) -> Tensor:
    """Say whether ``step`` is one of ``start``, ``start + freq``, ``start + 2 * freq`` and so on, below ``stop``.

    ``step`` is the number of steps taken, as an int or a 0-dim tensor, and the result is a 0-dim bool tensor. ``freq``
    is at least 1. Without a ``stop``, updates never stop. Use this in the ``update`` of
    :func:`~regrow.pure.sparse_update`.

    Example:
        >>> from regrow.pure import is_freq_update_step
        >>> [step for step in range(12) if is_freq_update_step(step, freq=4, start=1, stop=9)]
        [1, 5]
    """
    if not isinstance(freq, Tensor) and freq < 1:
        raise ValueError(f"freq is {freq}, but must be at least 1.")
    now = as_int(step)
    due = (now >= start) & ((now - start) % as_int(freq).clamp(min=1) == 0)
    return due if stop is None else due & (now < stop)


def is_gmp_update_step(step: Step, freq: Step = 1, start: Step = 0, stop: Step | None = None) -> Tensor:
    """Say whether ``step`` is a regular update step, or is ``stop``. See :func:`~regrow.pure.is_freq_update_step`.

    That last update lets gradual pruning reach its final sparsity, where the schedule ends at ``stop`` too.
    """
    due = is_freq_update_step(step, freq, start, stop)
    return due if stop is None else due | (as_int(step) == stop)


def is_list_update_step(step: Step, steps: Sequence[int] | Tensor) -> Tensor:
    """Say whether ``step`` is one of ``steps``, in any order. See :func:`~regrow.pure.is_freq_update_step`."""
    now = as_int(step)
    listed = steps if isinstance(steps, Tensor) else torch.tensor(list(steps), dtype=torch.int64)
    return (listed.to(now.device) == now).any()
