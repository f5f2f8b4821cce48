"""A layer that reads units, as a stack of matrices, and the sums over its samples. Those are in float64."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..masks.structure.axes import Axes
from ..masks.structure.units import Slices
from ..one_shot.precision import without_autocast
from ..one_shot.statistics import samples_needed
from ..scalars import where_float64_works

_MOST_INPUTS_FOR_A_SAMPLE = 4
_LEAST_VARIANCE = 0.5  # of an input, as a share of the median


def samples_to_remove_units(features: int) -> int:
    """With fewer samples than this, any few of a layer's inputs seem to make up for all the others."""
    return max(samples_needed(features), features // _MOST_INPUTS_FOR_A_SAMPLE)


def as_matrices(weight: Tensor, axes: Axes) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """``weight`` as ``(matrices, outputs, inputs)``, one for each group or expert, and a function that undoes this."""
    parts, restore = axes.split(weight)
    return parts.flatten(3).flatten(0, 1), lambda matrices: restore(matrices.reshape(parts.shape))


def units_of_columns(slices: Slices, shape: torch.Size, axes: Axes) -> Tensor:
    """For each input of each of a weight's matrices, the unit that it reads, or -1."""
    along = [slices.groups, *(-1 if dim == slices.dim else 1 for dim in range(len(shape)))]
    units = torch.tensor(slices.units, dtype=torch.int32, device="cpu").reshape(along)
    entries = units.expand(slices.groups, shape[0] // slices.groups, *shape[1:]).flatten(0, 1)
    return as_matrices(entries, axes)[0][:, 0].long()


def by_matrix(rows: Tensor, groups: int) -> Tensor:
    """Samples ``(samples, features)`` in float32 or wider, as ``(groups, samples, features of a group)``."""
    return rows.to(torch.promote_types(rows.dtype, torch.float32)).unflatten(1, (groups, -1)).transpose(0, 1)


def with_ones(rows: Tensor) -> Tensor:
    """``rows`` with a last feature that is always 1. Its products give the count and the mean."""
    return torch.cat([rows, torch.ones_like(rows[..., :1])], -1)


def weighted_products(rows: Tensor, weights: Tensor, columns: int) -> Tensor:
    """``Σ weight · x yᵀ`` over the samples ``x`` of ``(groups, samples, features)``; ``y`` is their first ``columns``.

    The product is taken around the mean, since in float32 a large mean would swamp a small variance.
    """
    weights = weights.to(rows.dtype)
    with without_autocast(rows.device):
        mean = (weights @ rows / weights.sum())[:, None]
        centred = (rows - mean) * weights.sqrt()[:, None]
        products = where_float64_works(centred.mT @ centred[..., :columns]).double()
    mean, total = where_float64_works(mean).double(), where_float64_works(weights).double().sum()
    return products + total * mean.mT * mean[..., :columns]


def covariances(moments: Tensor, has_offset: bool) -> Tensor:
    """From the products of inputs :func:`with_ones`, those of the inputs alone, centred if there is an offset."""
    products, sums, count = moments[:, :-1, :-1], moments[:, -1:, :-1], moments[:, -1:, -1:]
    if not has_offset:
        return products
    return products - sums.mT * sums / count.clamp(min=1e-30)


def input_deviations(covariance: Tensor) -> Tensor:
    """By what to divide the inputs, as ``(matrices, 1, inputs)``. One that is faint here may be strong elsewhere."""
    variances = covariance.diagonal(0, -2, -1).clamp(min=0)[:, None]
    median = torch.where(variances > 0, variances, torch.nan).nanmedian(-1, keepdim=True).values
    return (variances + _LEAST_VARIANCE * median.nan_to_num(1.0)).sqrt()
