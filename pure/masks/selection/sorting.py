"""Selection for accelerators: one stable sort, in a fixed number of launches, that reads nothing back to the host."""

import torch
from torch import Tensor

INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
"""By the bytes of an element: the dtype in which to view its bits."""


def ordered_bits(score: Tensor) -> Tensor:
    """Integers that rank as the scores do, since devices differ in where a sort puts NaN and ``-0.0``."""
    if not score.is_floating_point():
        return score
    bits = (score + 0.0).view(INTEGER_OF_SIZE[score.element_size()])  # adding zero turns -0.0 into 0.0
    limits = torch.iinfo(bits.dtype)
    return torch.where(bits < 0, bits ^ limits.max, bits).masked_fill_(score != score, limits.min)


def keep_best_by_sorting(score: Tensor, count: Tensor, among: Tensor | None) -> Tensor:
    """Keep the best ``count`` in each row of a matrix. ``count`` has one number for each row."""
    # One number that the host knows goes to the kernels as an argument, since copying it would wait for the device.
    known = count.is_cpu and (len(count) == 1 or count.stride(0) == 0)
    limit = int(count[0]) if known else count.to(score.device)[:, None]
    order = ordered_bits(score).sort(dim=1, descending=True, stable=True).indices
    if among is None:
        chosen = (torch.arange(score.shape[1], device=score.device) < limit).expand(score.shape)
    else:
        eligible = among.gather(1, order)
        chosen = (eligible.cumsum(1, dtype=torch.int32) <= limit).logical_and_(eligible)
    return torch.empty(score.shape, dtype=torch.bool, device=score.device).scatter_(1, order, chosen)
