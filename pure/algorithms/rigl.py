"""RigL: regrowth by gradient."""

from .algorithm import Algorithm
from .scores import gradient_score, magnitude_score

RIGL = Algorithm(magnitude_score, gradient_score)
"""RigL: each mask update drops the smallest weights, and grows new ones where the dense gradient is largest.

The network is sparse from the first step. ``drop_fraction`` is the share of the kept weights that an update drops. A
grown weight and its moments start at zero. RigL needs an ``update`` schedule.

Example:
    >>> from regrow.pure import RIGL, SGD, Recipe, sparse_init, sparse_update
    >>> recipe, grads = Recipe(SGD, RIGL), {"w": torch.tensor([[0.0, 0.0, 1.0, -2.0]])}
    >>> params, state = sparse_init({"w": torch.tensor([[4.0, 3.0, 2.0, 1.0]])}, recipe, sparsity=0.5)
    >>> params, state = sparse_update(params, grads, state, recipe, update=True, drop_fraction=0.5)
    >>> state["masks"]["w"].tolist(), params["w"].tolist()
    ([[True, False, False, True]], [[4.0, 0.0, 0.0, 0.0]])

References:
    Evci et al., `Rigging the Lottery: Making All Tickets Winners <https://arxiv.org/abs/1911.11134>`__, ICML 2020.
"""
