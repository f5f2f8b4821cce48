"""Movement pruning."""

from torch import Tensor

from .algorithm import Algorithm
from .scores import ScoreInput


def track_movement(layer: ScoreInput) -> Tensor:
    """Return ``layer.state["movement"] - layer.grad * layer.weight``: the sum of movement pruning, one step later.

    This is the ``state`` function of :data:`~regrow.pure.MOVEMENT`. See :class:`~regrow.pure.ScoreInput` for ``layer``.
    """
    movement = layer.state["movement"]
    return movement - layer.grad.to(movement.dtype) * layer.weight


def movement_score(layer: ScoreInput) -> Tensor:
    """Score each weight by the sum that :func:`~regrow.pure.track_movement` keeps in ``layer.state["movement"]``.

    The score is positive for a weight that training pushes away from zero, and negative for one pushed towards zero.
    See :class:`~regrow.pure.ScoreInput` for ``layer``.
    """
    return layer.state["movement"]


MOVEMENT = Algorithm(movement_score, state={"movement": track_movement}, latent=True, fails_from_freq=10)
"""Movement pruning: each mask update keeps the weights that training has pushed furthest away from zero.

A weight's score is the sum of ``-grad * weight`` over all steps. Pruned weights go on learning, as in
:data:`~regrow.pure.STE`; the paper steps only the kept ones. Let the sparsity rise from 0.

Warning:
    Leave ``update`` out, so that the masks are updated at every step. With an update only every 10 steps, training
    failed in the benchmark of :doc:`/results`.

Example:
    >>> from regrow.pure import MOVEMENT, SGD, Recipe, sparse_init, sparse_update
    >>> recipe, grads = Recipe(SGD, MOVEMENT), {"w": torch.tensor([[1.0, -1.0]])}
    >>> params, state = sparse_init({"w": torch.tensor([[4.0, 1.0]])}, recipe, sparsity=0)
    >>> sparse_update(params, grads, state, recipe, sparsity=0.5, lr=0.5)[0]["w"].tolist()  # the 4 was shrinking
    [[0.0, 1.5]]

References:
    Sanh et al., `Movement Pruning: Adaptive Sparsity by Fine-Tuning <https://arxiv.org/abs/2005.07683>`__, NeurIPS
    2020.
"""
