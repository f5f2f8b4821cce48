"""The algorithms that have a class of their own."""

from typing import Any

from ... import pure
from ...pure.checks import check_keys
from .optimizer import SparsityOptimizer
from .selection import SETTINGS

_OF_THE_ALGORITHM = ("sparsity", "algorithm", "update", "drop_fraction", "decay", "total_steps")
_KEYWORDS = [key for key in (*SETTINGS, "seed", "process_group") if key not in _OF_THE_ALGORITHM]


class Static(SparsityOptimizer):
    """Prune once, and keep that mask for the whole run, as :func:`~regrow.stateful.sparsify` does by default.

    Each layer keeps its largest weights, unless ``init_method`` says otherwise.
    See :class:`~regrow.stateful.SparsityOptimizer` for the arguments and an example.
    """

    def __init__(self, params: Any, sparsity: Any, **settings: Any) -> None:
        check_keys("Static", settings, _KEYWORDS)
        super().__init__(params, sparsity, **settings)


class GMP(SparsityOptimizer):
    """Gradual magnitude pruning: each update keeps the largest weights, at the scheduled sparsity.

    Let the sparsity rise from 0, so that the model trains dense at first and can recover between updates. By default
    it updates at every step. See :class:`~regrow.stateful.SparsityOptimizer` for the arguments and an example.
    See :func:`~regrow.pure.make_mask_gmp` for one update and the paper.
    """

    def __init__(self, params: Any, sparsity: Any, update: Any = None, **settings: Any) -> None:
        check_keys("GMP", settings, ["update", *_KEYWORDS])
        super().__init__(params, sparsity, pure.GMP, update, **settings)


class SET(SparsityOptimizer):
    """Sparse evolutionary training: each update drops the smallest weights, and grows as many at random.

    The model is sparse from the first step, and a grown weight starts at zero. ``update`` must be given.
    See :class:`~regrow.stateful.SparsityOptimizer` for the arguments and an example.
    See :func:`~regrow.pure.make_mask_set` for one update and the paper.
    """

    def __init__(
        self, params: Any, sparsity: Any, update: Any = None, drop_fraction: Any = 0.3, **settings: Any
    ) -> None:
        super().__init__(params, sparsity, pure.SET, update, drop_fraction, **settings)


class RigL(SparsityOptimizer):
    """RigL: each update drops the smallest weights, and grows as many where the dense gradient is largest.

    It needs the gradient of the pruned weights only on update steps. See :class:`~regrow.stateful.SET` for all that the
    two share. See :func:`~regrow.pure.make_mask_rigl` for one update and the paper.
    """

    def __init__(
        self, params: Any, sparsity: Any, update: Any = None, drop_fraction: Any = 0.3, **settings: Any
    ) -> None:
        super().__init__(params, sparsity, pure.RIGL, update, drop_fraction, **settings)
