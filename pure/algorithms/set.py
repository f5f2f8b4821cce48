"""Sparse evolutionary training: regrowth at random."""

from .algorithm import Algorithm
from .scores import magnitude_score, random_score

SET = Algorithm(magnitude_score, random_score, reads_grad=False)
"""Sparse evolutionary training: each mask update drops the smallest weights, and grows new ones at random.

It works as :data:`~regrow.pure.RIGL` does, but needs no gradient of the pruned weights. The random positions follow
from the run's seed, the step and the weight's name. See :func:`~regrow.pure.make_mask_set` for one update.

References:
    Mocanu et al., `Scalable Training of Artificial Neural Networks with Adaptive Sparse Connectivity Inspired by
    Network Science <https://arxiv.org/abs/1707.04780>`__, Nature Communications 2018.
"""
