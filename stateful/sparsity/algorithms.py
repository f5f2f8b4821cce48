"""The algorithms that have a class of their own. Each takes the keyword settings of :class:`SparsityOptimizer`."""

from collections.abc import Mapping
from typing import Any, TypedDict, Unpack

from ... import pure
from ...pure.algorithms import Score
from ...pure.checks import check_keys
from ...pure.config.parsed import InitMethod
from ...pure.config.sparsity_config import Filter
from ...pure.masks.budgets.shares import Distribution
from .optimizer import SparsityOptimizer


class Keywords(TypedDict, total=False):
    """The keyword settings that every algorithm takes."""

    init_method: InitMethod | None
    distribution: Distribution
    max_sparsity: float | None
    param_filter: Filter | None
    exclude: Filter | None
    seed: int | None
    pattern: pure.Pattern | str | Mapping[str, Any] | None
    example: Any
    multiple_of: int | None
    score: Score | None
    rescale: bool
    scale_lr: bool | float
    packed: bool
    keep_zeros: bool
    process_group: Any


KEYWORDS = tuple(Keywords.__annotations__)


class Static(SparsityOptimizer):
    """Prune once, and keep that mask for the whole run.

    Each layer keeps its largest weights, unless ``init_method`` says otherwise. This is the algorithm that
    :func:`~regrow.stateful.sparsify` uses by default.

    Args:
        params: A module, named parameters, parameters, or a list of groups with settings of their own.
        sparsity: The share of the weights to prune. It may be ``None`` if ``init_method`` gives the masks.
        **settings: The other keywords of :class:`~regrow.stateful.SparsityOptimizer`, such as ``distribution``.

    Example:
        >>> from regrow.stateful import Static
        >>> layer = torch.nn.Linear(4, 1)
        >>> layer.weight.data = torch.tensor([[1.0, -4.0, 2.0, 3.0]])
        >>> Static(layer, 0.5).masks()
        {'weight': tensor([[False,  True, False,  True]])}
    """

    def __init__(self, params: Any, sparsity: Any, **settings: Unpack[Keywords]) -> None:
        check_keys("Static", settings, KEYWORDS)
        super().__init__(params, sparsity, **settings)


class GMP(SparsityOptimizer):
    """Gradual magnitude pruning: each update keeps the largest weights, at the scheduled sparsity.

    Let the sparsity rise from 0, so that the model trains dense at first and can recover between updates.
    :data:`~regrow.pure.GMP` is the same algorithm for the functional step.

    Args:
        params: A module, named parameters, parameters, or a list of groups with settings of their own.
        sparsity: The share of the weights to prune: a number, or a schedule.
        update: At which steps the masks change, such as ``{"freq": 100}``. By default at every step.
        **settings: The other keywords of :class:`~regrow.stateful.SparsityOptimizer`, such as ``distribution``.

    Example:
        >>> from regrow.stateful import GMP, SparsityWrapperOptimizer
        >>> model = torch.nn.Linear(10, 10)
        >>> sparsity = GMP(model, {"type": "linear", "init": 0.0, "slope": 0.25})
        >>> optimizer = SparsityWrapperOptimizer(torch.optim.Adam(model.parameters()), sparsity)
        >>> for _ in range(3):
        ...     optimizer.zero_grad()
        ...     model(torch.randn(8, 10)).square().mean().backward()
        ...     optimizer.step()
        ...     print(int(optimizer.masks()["weight"].sum()))
        75
        50
        25

    References:
        Zhu and Gupta, `To Prune, or Not to Prune: Exploring the Efficacy of Pruning for Model Compression
        <https://arxiv.org/abs/1710.01878>`__, 2017.
    """

    def __init__(self, params: Any, sparsity: Any, update: Any = None, **settings: Unpack[Keywords]) -> None:
        check_keys("GMP", settings, ["update", *KEYWORDS])
        super().__init__(params, sparsity, pure.GMP, update, **settings)


class SET(SparsityOptimizer):
    """Sparse evolutionary training: each update drops the smallest weights, and grows as many at random.

    The model is sparse from the first step. A grown weight starts at zero.
    :data:`~regrow.pure.SET` is the same algorithm for the functional step.

    Args:
        params: A module, named parameters, parameters, or a list of groups with settings of their own.
        sparsity: The share of the weights to prune: a number, or a schedule.
        update: At which steps the masks change, such as ``{"freq": 100}``. It must be given.
        drop_fraction: The share of the kept weights that an update replaces: a number, or a schedule.
        **settings: The other keywords of :class:`~regrow.stateful.SparsityOptimizer`, such as ``distribution``.

    Example:
        >>> from regrow.stateful import SET, SparsityWrapperOptimizer
        >>> model = torch.nn.Linear(10, 10)
        >>> sparsity = SET(model, 0.8, {"freq": 1})
        >>> optimizer = SparsityWrapperOptimizer(torch.optim.Adam(model.parameters()), sparsity)
        >>> model(torch.randn(8, 10)).square().mean().backward()
        >>> optimizer.step()
        >>> sparsity.updates, int(sparsity.masks()["weight"].sum())
        (1, 20)

    References:
        Mocanu et al., `Scalable Training of Artificial Neural Networks with Adaptive Sparse Connectivity Inspired by
        Network Science <https://arxiv.org/abs/1707.04780>`__, Nature Communications 2018.
    """

    def __init__(
        self, params: Any, sparsity: Any, update: Any = None, drop_fraction: Any = 0.3, **settings: Unpack[Keywords]
    ) -> None:
        super().__init__(params, sparsity, pure.SET, update, drop_fraction, **settings)


class RigL(SparsityOptimizer):
    """RigL: each update drops the smallest weights, and grows as many where the dense gradient is largest.

    The model is sparse from the first step. A grown weight starts at zero. The gradient of the pruned weights is needed
    only on update steps. :data:`~regrow.pure.RIGL` is the same algorithm for the functional step.

    Args:
        params: A module, named parameters, parameters, or a list of groups with settings of their own.
        sparsity: The share of the weights to prune: a number, or a schedule.
        update: At which steps the masks change, such as ``{"freq": 100}``. It must be given.
        drop_fraction: The share of the kept weights that an update replaces: a number, or a schedule.
        **settings: The other keywords of :class:`~regrow.stateful.SparsityOptimizer`, such as ``distribution``.

    Example:
        >>> from regrow.stateful import RigL, SparsityWrapperOptimizer
        >>> model = torch.nn.Linear(10, 10)
        >>> sparsity = RigL(model, 0.8, {"freq": 1})
        >>> optimizer = SparsityWrapperOptimizer(torch.optim.Adam(model.parameters()), sparsity)
        >>> model(torch.randn(8, 10)).square().mean().backward()
        >>> optimizer.step()
        >>> sparsity.updates, int(sparsity.masks()["weight"].sum())
        (1, 20)

    References:
        Evci et al., `Rigging the Lottery: Making All Tickets Winners <https://arxiv.org/abs/1911.11134>`__, ICML 2020.
    """

    def __init__(
        self, params: Any, sparsity: Any, update: Any = None, drop_fraction: Any = 0.3, **settings: Unpack[Keywords]
    ) -> None:
        super().__init__(params, sparsity, pure.RIGL, update, drop_fraction, **settings)
