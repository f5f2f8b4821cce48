"""What an optimizer is, as a value."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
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


def initial_state(rule: Rule, param: Tensor, hyperparameters: Mapping[str, Any]) -> State:
    """The state that ``param`` starts with. As in ``torch.optim``, a complex number counts as a pair of reals."""
    if not param.is_complex():
        return rule.init(param, **rule.for_init(hyperparameters))
    return _as_complex(initial_state(rule, torch.view_as_real(param), hyperparameters), param)


def apply_rule(
    rule: Rule, param: Tensor, grad: Tensor, state: State, hyperparameters: Mapping[str, Any]
) -> tuple[Tensor, State]:
    """Call ``rule.update``, on pairs of reals where ``param`` is complex."""
    if not param.is_complex():
        return rule.update(param, grad, state, **hyperparameters)
    pairs = {key: torch.view_as_real(value) if value.is_complex() else value for key, value in state.items()}
    stepped, pairs = rule.update(
        torch.view_as_real(param), torch.view_as_real(grad.resolve_conj()), pairs, **hyperparameters
    )
    return torch.view_as_complex(stepped), _as_complex(pairs, param)


def _as_complex(state: State, param: Tensor) -> State:
    paired = (*param.shape, 2)
    return {key: torch.view_as_complex(value) if value.shape == paired else value for key, value in state.items()}
