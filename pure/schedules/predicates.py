"""Is this a step at which the masks are updated? Each function returns a 0-dim bool tensor on the step's device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..scalars import Step, as_int


def is_freq_update_step(step: Step, freq: Step = 1, start: Step = 0, stop: Step | None = None) -> Tensor:
    """Say whether ``step`` is one of ``start``, ``start + freq``, ``start + 2 * freq`` and so on, below ``stop``.

    Use it in the ``update`` argument of :func:`~regrow.pure.sparse_update`.

    Args:
        step: The number of steps taken, as an int or a 0-dim tensor.
        freq: The number of steps from one mask update to the next.
        start: The first update step.
        stop: There is no update at this step or later. With ``None``, updates never stop.

    Returns:
        A 0-dim bool tensor.

    Raises:
        ValueError: If ``freq`` is a Python number below 1.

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
    """As :func:`~regrow.pure.is_freq_update_step`, but also true at ``stop``.

    That last update lets gradual pruning reach its final sparsity, where the schedule ends at ``stop`` too.

    Args:
        step: The number of steps taken, as an int or a 0-dim tensor.
        freq: The number of steps from one mask update to the next.
        start: The first update step.
        stop: The last update step. With ``None``, updates never stop.

    Returns:
        A 0-dim bool tensor.

    Example:
        >>> from regrow.pure import is_gmp_update_step
        >>> [step for step in range(12) if is_gmp_update_step(step, freq=4, start=1, stop=8)]
        [1, 5, 8]
    """
    due = is_freq_update_step(step, freq, start, stop)
    return due if stop is None else due | (as_int(step) == stop)


def is_list_update_step(step: Step, steps: Sequence[int] | Tensor) -> Tensor:
    """Say whether ``step`` is one of the listed update steps.

    Args:
        step: The number of steps taken, as an int or a 0-dim tensor.
        steps: The steps at which the masks are updated, in any order.

    Returns:
        A 0-dim bool tensor.

    Example:
        >>> from regrow.pure import is_list_update_step
        >>> [step for step in range(12) if is_list_update_step(step, [7, 2])]
        [2, 7]
    """
    now = as_int(step)
    listed = steps if isinstance(steps, Tensor) else torch.tensor(list(steps), dtype=torch.int64)
    return (listed.to(now.device) == now).any()
