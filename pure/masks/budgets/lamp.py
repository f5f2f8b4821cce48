"""Layer-adaptive magnitude pruning: the weights themselves say how many each layer keeps.

Lee et al. 2021, "Layer-adaptive sparsity for the magnitude-based pruning", arXiv 2010.07611.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...algorithms import ScoreInput
from ...scalars import where_float64_works
from ..candidates import JointLayers, MaskedLayer
from .limits import Limits


def lamp_counts(layers: Sequence[MaskedLayer], total: Tensor, limits: Sequence[Limits] | None) -> list[Tensor]:
    """How many of the ``total`` best weights each of these unstructured layers has, within its ``limits``."""
    joint = JointLayers(tuple(layers))
    best = joint.select(_score, total, "all") if limits is None else joint.select_within(limits, _score, total, "all")
    return [layer.kept_weights() for layer in best.layers]


def _score(layer: ScoreInput) -> Tensor:
    """A weight's square, over the sum of the squares of itself and all larger weights of its layer."""
    sizes, order = layer.weight.abs().reshape(-1).nan_to_num(0.0, 0.0).sort(descending=True, stable=True)
    squares = where_float64_works(sizes).double().square()
    shares = (squares / squares.cumsum(0)).nan_to_num(0.0).float().to(order.device)
    scores = torch.zeros_like(shares).scatter(0, order, shares).reshape(layer.weight.shape)
    # A kept zero ranks above the pruned ones, so that counts do not move to whichever layer comes first.
    return torch.where(layer.mask | (scores > 0), scores, -1.0)
