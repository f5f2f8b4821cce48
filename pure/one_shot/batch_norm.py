"""Give a batch norm's outputs the mean and the deviation that they had before pruning."""

import torch
from torch import Tensor

_MOST_GAIN = 4  # a channel that pruning has all but emptied holds noise, which must not be amplified without bound


def channel_sums(rows: Tensor, running_mean: Tensor) -> Tensor:
    """For inputs ``(samples, channels)``: the count, the sum and the sum of squares of each channel, as three rows."""
    centred = rows.to(torch.promote_types(rows.dtype, torch.float32)) - running_mean  # which keeps the squares small
    return torch.stack([torch.full_like(centred.sum(0), len(rows)), centred.sum(0), centred.square().sum(0)])


def restored_statistics(
    running_mean: Tensor, running_var: Tensor, eps: float, dense: Tensor, pruned: Tensor
) -> tuple[Tensor, Tensor]:
    """New running statistics, from the :func:`channel_sums` of the norm's inputs in the dense and the pruned model."""
    dense_mean, dense_variance = _moments(dense)
    mean, variance = _moments(pruned)
    shrinkage = ((variance + eps) / (dense_variance + eps)).clamp(_MOST_GAIN**-2, _MOST_GAIN**2)
    new_mean = running_mean + (mean - dense_mean * shrinkage.sqrt())
    new_variance = (running_var * shrinkage + eps * (shrinkage - 1)).clamp(min=0)
    return new_mean.to(running_mean.dtype), new_variance.to(running_var.dtype)


def _moments(sums: Tensor) -> tuple[Tensor, Tensor]:
    count, total, squares = sums
    mean = total / count
    return mean, (squares / count - mean.square()).clamp(min=0)
