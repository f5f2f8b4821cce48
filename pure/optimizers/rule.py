"""What an optimizer is, as a value."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

State: TypeAlias = dict[str, Tensor]


@dataclass(frozen=True)
class Rule:
    """An optimizer as two pure functions.

    The same rule serves :func:`~regrow.pure.sparse_update`, through a :class:`~regrow.pure.Recipe`, and an ordinary
    training loop, through :class:`~regrow.stateful.RuleOptimizer`. Neither function may change its arguments. A state
    is a dict of tensors for one parameter, and its keys and shapes may depend on that parameter's shape. See
    :doc:`/reference/optimizers`.

    Attributes:
        init: ``init(param, **options)`` returns the first state.
        update: ``update(param, grad, state, **hyperparameters)`` returns the new parameter and the new state.
        sparsified: The keys of the moments: the state that has the parameter's shape and is set to zero where a weight
            is pruned. Other state is never masked or packed.
        elementwise: Whether each entry's result depends only on that entry and on state that is a single number, such
            as the count of steps.
        packable: Whether the moments may be stored for the kept entries alone. The rule may then be given just those
            entries, as a flat tensor.
        init_options: The names of the hyperparameters that ``init`` takes.
        init_only: Those of ``init_options`` that ``update`` does not take.
        complex_as_pairs: Whether a complex parameter reaches the two functions as a real tensor with a last dimension
            of 2, as in ``torch.optim``. Otherwise it reaches them as it is.
        unfactor: For a rule that keeps less state for a matrix than for a vector, as Adafactor does.
            ``unfactor(state, shape)`` turns a matrix's state into one with a vector's keys, whose tensors have the
            matrix's ``shape``. A masked weight's checkpoint needs this to load into a sparse layer, which is a vector.
        factor: ``factor(state)`` undoes ``unfactor``, so that a sparse layer's checkpoint loads into a masked weight.

    Example:
        >>> from regrow.pure import Recipe, Rule, sparse_init, sparse_update
        >>> def sign_update(param, grad, state, *, lr):
        ...     return param - lr * grad.sign(), state
        >>> recipe = Recipe(Rule(lambda param: {}, sign_update, sparsified=()))
        >>> params, state = sparse_init({"w": torch.ones(4, 4)}, recipe, sparsity=0.25)
        >>> params, state = sparse_update(params, {"w": torch.ones(4, 4)}, state, recipe, lr=0.5)
        >>> params["w"].unique()
        tensor([0.0000, 0.5000])
    """

    init: Callable[..., State]
    update: Callable[..., tuple[Tensor, State]]
    sparsified: tuple[str, ...]
    elementwise: bool = True
    packable: bool = True
    init_options: tuple[str, ...] = ()
    init_only: tuple[str, ...] = ()
    complex_as_pairs: bool = True
    unfactor: Callable[[State, torch.Size], State] | None = None
    factor: Callable[[State], State] | None = None

    def for_init(self, hyperparameters: Mapping[str, Any]) -> dict[str, Any]:
        """Pick those of ``hyperparameters`` that ``init`` takes."""
        return {key: value for key, value in hyperparameters.items() if key in self.init_options}

    def for_update(self, hyperparameters: Mapping[str, Any]) -> dict[str, Any]:
        """Pick those of ``hyperparameters`` that ``update`` takes."""
        return {key: value for key, value in hyperparameters.items() if key not in self.init_only}


def initial_state(rule: Rule, param: Tensor, hyperparameters: Mapping[str, Any]) -> State:
    """The state that ``param`` starts with. As in ``torch.optim``, a complex number counts as a pair of reals."""
    if not (param.is_complex() and rule.complex_as_pairs):
        return rule.init(param, **rule.for_init(hyperparameters))
    return _as_complex(initial_state(rule, torch.view_as_real(param), hyperparameters), param)


def apply_rule(
    rule: Rule, param: Tensor, grad: Tensor, state: State, hyperparameters: Mapping[str, Any]
) -> tuple[Tensor, State]:
    """Call ``rule.update``, on pairs of reals where ``param`` is complex."""
    if not (param.is_complex() and rule.complex_as_pairs):
        return rule.update(param, grad, state, **hyperparameters)
    pairs = {key: torch.view_as_real(value) if value.is_complex() else value for key, value in state.items()}
    stepped, pairs = rule.update(
        torch.view_as_real(param), torch.view_as_real(grad.resolve_conj()), pairs, **hyperparameters
    )
    return torch.view_as_complex(stepped), _as_complex(pairs, param)


def _as_complex(state: State, param: Tensor) -> State:
    paired = (*param.shape, 2)
    return {key: torch.view_as_complex(value) if value.shape == paired else value for key, value in state.items()}
