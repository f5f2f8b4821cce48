"""Movement pruning."""

from torch import Tensor

from .algorithm import Algorithm
from .scores import ScoreInput


def track_movement(layer: ScoreInput) -> Tensor:
    """Add one step to the sum by which :data:`~regrow.pure.MOVEMENT` ranks weights.

    It is a ``state`` function of an :class:`~regrow.pure.Algorithm`, and computes::

        movement - grad * weight

    Args:
        layer: The weight, its dense gradient, and the sum so far in ``layer.state["movement"]``.

    Returns:
        The new sum, in the weight's shape.

    Example:
        >>> from regrow.pure import ScoreInput, track_movement
        >>> weight, grad = torch.tensor([2.0, 2.0]), torch.tensor([-1.0, 1.0])
        >>> track_movement(ScoreInput(weight, grad, state={"movement": torch.zeros(2)}))
        tensor([ 2., -2.])

    References:
        Sanh et al., `Movement Pruning: Adaptive Sparsity by Fine-Tuning <https://arxiv.org/abs/2005.07683>`__, NeurIPS
        2020.
    """
    movement = layer.state["movement"]
    return movement - layer.grad.to(movement.dtype) * layer.weight


def movement_score(layer: ScoreInput) -> Tensor:
    """Score each weight by the sum that :func:`~regrow.pure.track_movement` keeps.

    The score is positive for a weight that training pushes away from zero, and negative for one pushed towards zero.

    Args:
        layer: The weight, with the sum in ``layer.state["movement"]``.

    Returns:
        That sum.

    Example:
        >>> from regrow.pure import ScoreInput, movement_score
        >>> movement_score(ScoreInput(torch.ones(2), state={"movement": torch.tensor([2.0, -2.0])}))
        tensor([ 2., -2.])

    References:
        Sanh et al., `Movement Pruning: Adaptive Sparsity by Fine-Tuning <https://arxiv.org/abs/2005.07683>`__, NeurIPS
        2020.
    """
    return layer.state["movement"]


MOVEMENT = Algorithm(movement_score, state={"movement": track_movement}, latent=True, fails_from_freq=10)
"""Movement pruning: each mask update keeps the weights that training has pushed furthest away from zero.

A weight's score is the sum of ``-grad * weight`` over all steps. Pruned weights go on learning, as in
:data:`~regrow.pure.STE`; the paper steps only the kept ones. Let the sparsity rise from 0.

Warning:
    Leave ``update`` out, so that the masks are updated at every step. With an update only every 10 steps, training
    failed in the benchmark of :doc:`/guides/choosing-a-method`.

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
