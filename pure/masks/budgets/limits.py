"""The fewest and the most weights that one layer may keep, whatever the budget gives it."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from ...scalars import Scalar, Step, as_float, as_int
from ..structure.patterns import Pattern, arranged_shape

if TYPE_CHECKING:
    from ..compressed import Layer

INCIDENTAL_ZEROS = 0.01
"""The share of a layer's weights that may be zero by chance, as through rounding."""
GLOBAL_LEAST_DENSITY = 0.1
"""Under a global budget without ``max_sparsity``, each layer has at least this share of the overall density."""


class Limits(NamedTuple):
    """How many units each competition of a layer keeps at least, and at most. ``fewest`` never passes ``most``."""

    fewest: Tensor
    most: Tensor | None

    def clamp(self, count: Tensor) -> Tensor:
        count = torch.maximum(count, self.fewest)
        return count if self.most is None else torch.minimum(count, self.most)


def weights_in_a_step(shape: Sequence[int], pattern: Pattern) -> int:
    """How many weights a layer gains if each of its competitions keeps one more unit."""
    competitions, _, unit_size = arranged_shape(shape, pattern)
    return max(competitions * unit_size, 1)


def fewest_of(units: int, max_sparsity: float) -> int:
    """How many of ``units`` must stay, so that the pruned share does not pass ``max_sparsity``."""
    return units - math.floor(max_sparsity * units + 1e-9)


def limits_of(layer: "Layer", sparsity: Scalar, fewest: Step = 0) -> Limits:
    """The layer keeps ``fewest`` units, and below a ``sparsity`` of 1 at least one, so that a signal passes it."""
    not_empty = (as_float(sparsity) < 1) & (layer.shape.numel() > 0)
    fewest = torch.maximum(as_int(fewest), not_empty.long())
    if layer.most_kept is None:
        return Limits(fewest, None)
    most = as_int(layer.most_kept) // weights_in_a_step(layer.shape, layer.pattern)
    return Limits(torch.minimum(fewest, most), most)


def global_limits_of(layer: "Layer", sparsity: Scalar, max_sparsity: float | None) -> Limits:
    """The limits where layers compete. Without a lower one, a layer of small weights would lose nearly all of them."""
    units = arranged_shape(layer.shape, layer.pattern)[1]
    if max_sparsity is not None:
        return limits_of(layer, sparsity, fewest_of(units, max_sparsity))
    density = GLOBAL_LEAST_DENSITY * (1 - as_float(sparsity).detach())
    return limits_of(layer, sparsity, (density * units).long())
