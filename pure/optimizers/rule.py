"""What an optimizer is, as a value."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from torch import Tensor

State: TypeAlias = dict[str, Tensor]


@dataclass(frozen=True)
class Rule:
    """An optimizer as two pure functions, for :func:`sparse_update` and ``RuleOptimizer`` alike.

    Attributes:
        init: ``init(param, **options) -> state``.
        update: ``update(param, grad, state, **hyperparameters) -> (param, state)``.
        sparsified: the state that has the parameter's shape, and is zero where a weight is pruned.
        elementwise: each entry's result depends on that entry and on rankless state alone.
        packable: the rule gives the same result on the kept entries alone, as a flat tensor.
        init_options: the hyperparameters that ``init`` takes.
        init_only: those of them that ``update`` does not take.
    """

    init: Callable[..., State]
    update: Callable[..., tuple[Tensor, State]]
    sparsified: tuple[str, ...]
    elementwise: bool = True
    packable: bool = True
    init_options: tuple[str, ...] = ()
    init_only: tuple[str, ...] = ()

    def for_init(self, hyperparameters: Mapping[str, Any]) -> dict[str, Any]:
        """Pick the hyperparameters that ``init`` takes."""
        return {key: value for key, value in hyperparameters.items() if key in self.init_options}

    def for_update(self, hyperparameters: Mapping[str, Any]) -> dict[str, Any]:
        """Pick the hyperparameters that ``update`` takes."""
        return {key: value for key, value in hyperparameters.items() if key not in self.init_only}
