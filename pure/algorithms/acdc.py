"""AC/DC: alternating dense and sparse phases."""

from torch import Tensor

from ..scalars import Step, as_int
from .algorithm import Algorithm
from .scores import magnitude_score


def is_acdc_dense_step(step: Step, total_steps: Step) -> Tensor:
    """Say, as a bool tensor, whether a run of ``total_steps`` is in a dense phase after ``step`` steps.

    These are the phases of :data:`~regrow.pure.ACDC`. The first 10% of a run are dense. Sparse and dense phases of 5%
    each then alternate until 75%. The run is dense from there until 85%, and sparse to its end.

    Example:
        >>> from regrow.pure import is_acdc_dense_step
        >>> "".join("D" if is_acdc_dense_step(step, 20) else "s" for step in range(20))
        'DDsDsDsDsDsDsDsDDsss'
    """
    percent = 100 * as_int(step) // total_steps
    by_turns = percent % 10 >= 5
    return (percent < 10) | ((percent < 85) & (by_turns | (percent >= 75)))


ACDC = Algorithm(magnitude_score, reads_grad=False, is_dense_step=is_acdc_dense_step)
"""AC/DC, which alternates between dense and sparse phases of training.

A sparse phase starts by keeping the largest weights. In a dense phase the pruned weights come back at zero. See
:func:`~regrow.pure.is_acdc_dense_step` for the phases. The algorithm needs ``total_steps``, and takes no ``update``
schedule. Unlike in the paper, the optimizer's moments of the kept weights are not reset between phases.

References:
    Peste et al., `AC/DC: Alternating Compressed/DeCompressed Training of Deep Neural Networks
    <https://arxiv.org/abs/2106.12379>`__, NeurIPS 2021.
"""
