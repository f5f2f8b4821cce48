"""The four algorithms. Each takes the keyword settings of :class:`SparsityOptimizer`."""

from typing import Any

from ... import pure
from ..checks import check_keys
from .optimizer import SparsityOptimizer
from .settings import DEFAULTS

_BY_POSITION = ("sparsity", "algorithm", "update", "drop_fraction")
KEYWORDS = (*(key for key in DEFAULTS if key not in _BY_POSITION), "seed", "process_group")


class Static(SparsityOptimizer):
    """The first mask stays."""

    def __init__(self, params: Any, sparsity: Any, **settings: Any) -> None:
        check_keys("Static", settings, KEYWORDS)
        super().__init__(params, sparsity, **settings)


class GMP(SparsityOptimizer):
    """Gradual magnitude pruning: each update keeps the largest weights at the scheduled sparsity."""

    def __init__(self, params: Any, sparsity: Any, update: Any = None, **settings: Any) -> None:
        check_keys("GMP", settings, ["update", *KEYWORDS])
        super().__init__(params, sparsity, pure.GMP, update, **settings)


class SET(SparsityOptimizer):
    """Sparse evolutionary training: each update drops the smallest weights, and grows others at random."""

    def __init__(
        self, params: Any, sparsity: Any, update: Any = None, drop_fraction: Any = 0.3, **settings: Any
    ) -> None:
        super().__init__(params, sparsity, pure.SET, update, drop_fraction, **settings)


class RigL(SparsityOptimizer):
    """Each update drops the smallest weights, and grows where the dense gradient is largest."""

    def __init__(
        self, params: Any, sparsity: Any, update: Any = None, drop_fraction: Any = 0.3, **settings: Any
    ) -> None:
        super().__init__(params, sparsity, pure.RIGL, update, drop_fraction, **settings)
