"""GraNet: gradual pruning with regrowth."""

from .algorithm import Algorithm
from .scores import gradient_score, magnitude_score

GRANET = Algorithm(magnitude_score, gradient_score, prunes_first=True)
"""GraNet, which is gradual magnitude pruning with regrowth.

Each mask update first prunes to the scheduled sparsity, as :data:`~regrow.pure.GMP` does. Each layer then drops the
smallest ``drop_fraction`` of its remaining weights, and grows as many where the dense gradient is largest.
See :func:`~regrow.pure.sparse_update` for how to run it.

References:
    Liu et al., `Sparse Training via Boosting Pruning Plasticity with Neuroregeneration
    <https://arxiv.org/abs/2106.10404>`__, NeurIPS 2021.
"""
