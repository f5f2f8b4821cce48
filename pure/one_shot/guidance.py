"""What guides a layer besides its inputs: the dense model's outputs, and how much each sample and output matters."""

from typing import NamedTuple

import torch
from torch import Tensor

from .precision import without_autocast
from .statistics import grouped_rows, input_statistics

_FREQUENCY = 100  # high enough to tell samples apart, and low enough that rounding errors do not change a direction
_GOLDEN_ANGLE = 2.399963
_LEAST_WEIGHT = 0.25  # of a sample, as a share of the mean, since one random direction can miss what matters
_MOST_CORRELATED = 4096
_HELD_OUT_SHARE = 4  # one sample in so many


class GuidedStatistics(NamedTuple):
    """What :func:`~regrow.pure.prune_guided` needs to know of a layer. For several batches, add up each field.

    The rows of ``X`` are the layer's inputs. Those of ``E`` are the errors to make up for: the outputs in the dense
    model, less the outputs that the dense weight gives on ``X``. The diagonal matrix ``S`` weighs the samples. With
    several groups, a first dimension of each field indexes them.

    Attributes:
        inputs: ``XᵀSX``, of shape ``(inputs, inputs)``.
        errors: ``EᵀSX``, of shape ``(outputs, inputs)``.
        held_out_inputs: The share of ``inputs`` that comes from some of the samples, such as the last quarter.
        held_out_errors: The share of ``errors`` that comes from the same samples.
        gradients: The summed squared gradient of each output, of shape ``(outputs,)``. Zeros mean that it is not known.

    Example:
        >>> from regrow.pure import GuidedStatistics
        >>> x, e = torch.randn(64, 8), torch.randn(64, 4)
        >>> statistics = GuidedStatistics(x.T @ x, e.T @ x, x[48:].T @ x[48:], e[48:].T @ x[48:], torch.zeros(4))
        >>> statistics.errors.shape
        torch.Size([4, 8])
    """

    inputs: Tensor
    errors: Tensor
    held_out_inputs: Tensor
    held_out_errors: Tensor
    gradients: Tensor


def output_direction(outputs: Tensor, is_logits: bool) -> Tensor:
    """A gradient for the model's ``outputs``, of shape ``(samples, features)``, that needs no labels.

    It is a random direction. For logits it is drawn with the covariance that the gradient of the cross-entropy has when
    labels come from the model's own probabilities. Its length is 1, or else a few doubtful samples would decide
    everything. Each random number is a fast wave of the output itself, so that a sample has the same direction in any
    batch and on any rank.
    """
    values = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
    phases = _GOLDEN_ANGLE * torch.arange(values.shape[-1], device=values.device).to(values.dtype)
    if is_logits:
        probabilities = values.softmax(-1)
        noise = torch.cos(_FREQUENCY * values.nan_to_num(neginf=0) + phases) * probabilities.sqrt()
        direction = noise - probabilities * noise.sum(-1, keepdim=True)
    else:
        direction = torch.cos(_FREQUENCY * values.shape[-1] ** 0.5 * _of_length_one(values) + phases)
    return _of_length_one(direction).to(outputs.dtype)


def _of_length_one(rows: Tensor) -> Tensor:
    length = rows.norm(dim=-1, keepdim=True)
    return rows / torch.where(length > 0, length, 1)


def gradient_sizes(gradient: Tensor) -> tuple[Tensor, Tensor]:
    """Of a gradient of shape ``(samples, outputs)``: each sample's norm, and each output's sum of squares."""
    squares = gradient.to(torch.promote_types(gradient.dtype, torch.float32)).square()
    return squares.sum(1).sqrt(), squares.sum(0)


def gradient_products(gradient: Tensor, groups: int) -> Tensor:
    """``GᵀG`` for each group of a gradient ``(samples, outputs)``. For very many outputs, it is only the diagonal."""
    outputs = gradient.shape[1] // groups
    return input_statistics(gradient, groups, diagonal=outputs > _MOST_CORRELATED).reshape(groups, -1, outputs)


def sample_weights(norms: Tensor, mean_norm: Tensor) -> Tensor:
    """How much each sample counts, by the norm of its gradient. All count as 1 if the layer has no usable gradient."""
    is_usable = mean_norm.isfinite() & (mean_norm > 0)
    return torch.where(is_usable, _LEAST_WEIGHT + (1 - _LEAST_WEIGHT) * norms / mean_norm, 1)


def errors_to_make_up(dense: Tensor, present: Tensor, mean: Tensor) -> Tensor:
    """The ``dense`` outputs less the ``present`` ones, both ``(samples, outputs)``. ``mean`` is that of the dense.

    A router may have sent another token here than in the dense model. Outputs that are further from each other than
    either is from the mean are taken for such a pair, and count as no error.
    """
    dense, present = dense.to(mean.dtype), present.to(mean.dtype)
    errors = dense - present
    from_mean = torch.maximum((dense - mean).norm(dim=1), (present - mean).norm(dim=1))
    return errors * (errors.norm(dim=1) <= from_mean)[:, None]


def held_out_count(samples: int) -> int:
    """How many of the last samples are held out. Neighbours are alike, so they must stay on one side."""
    return samples // _HELD_OUT_SHARE


def error_statistics(errors: Tensor, inputs: Tensor, groups: int) -> Tensor:
    """``EᵀX``, shaped as :func:`~regrow.pure.input_statistics` is."""
    rows = grouped_rows(inputs, groups)
    with without_autocast(rows.device):
        return grouped_rows(errors, groups).mT.to(rows.dtype) @ rows
