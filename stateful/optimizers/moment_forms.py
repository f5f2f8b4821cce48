"""Convert saved optimizer state between a masked weight's form and a sparse layer's, whose parameter is a vector."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...pure.optimizers.adafactor import ADAFACTOR
from ...pure.optimizers.rule import Rule, State
from ..inplace.tensors import placed_like, whole
from .adapter import RuleOptimizer
from .base import Optimizer, params_of
from .loading import NOT_MOMENTS


class WeightForm(NamedTuple):
    """The shape of a dense weight, and a function that gives the flat positions that were kept when it was saved."""

    shape: torch.Size
    positions: Callable[[], Tensor]


def with_moments_converted(optimizer: torch.optim.Optimizer, saved: Any, forms: Mapping[Tensor, WeightForm]) -> Any:
    """Convert a ``state_dict`` for the parameters in ``forms``. What does not fit is left for the load to refuse."""
    params = params_of(optimizer)
    keys = _saved_keys(saved)
    if len(keys) != len(params):
        return saved
    states = dict(saved["state"])
    for param, key in zip(params, keys, strict=True):
        state = states.get(key)
        form = forms.get(param)
        if not isinstance(state, Mapping):
            continue
        state = dict(state)
        if isinstance(optimizer, torch.optim.LBFGS):
            states[key] = state if _history_fits(state, params) else {}
        elif form is not None and len(form.shape) > 1 and not _tensors_of_shape(state, param.shape):
            convert = _for_masked_weight if param.shape == form.shape else _for_sparse_layer
            with contextlib.suppress(KeyError):  # the rule's factor or unfactor has met a state that is not for it
                states[key] = convert(optimizer, state, param, form)
    return {**saved, "state": states}


def _saved_keys(saved: Any) -> list[Any]:
    """The key of each parameter, if ``saved`` is laid out as in ``torch.optim``."""
    with contextlib.suppress(LookupError, TypeError):
        if isinstance(saved["state"], Mapping):
            return [key for group in saved["param_groups"] for key in group["params"]]
    return []


def _history_fits(state: State, params: list[Tensor]) -> bool:
    """LBFGS remembers directions over all parameters together. They cannot be converted, so it then starts afresh."""
    last = state.get("prev_flat_grad")
    return not isinstance(last, Tensor) or last.numel() == sum(one.numel() * (1 + one.is_complex()) for one in params)


def _tensors_of_shape(state: State, shape: Sequence[int]) -> State:
    return {name: value for name, value in state.items() if isinstance(value, Tensor) and value.shape == shape}


def _is_quantized(tensors: State) -> bool:
    """Quantized state cannot be converted, so it starts afresh."""
    return not all(value.is_floating_point() and type(whole(value)) is Tensor for value in tensors.values())


def _rule_of(optimizer: torch.optim.Optimizer) -> Rule | None:
    """The rule that describes the optimizer's state. torch's Adafactor keeps the same state as regrow's."""
    if isinstance(optimizer, torch.optim.Adafactor):
        return ADAFACTOR
    return optimizer.rule if isinstance(optimizer, RuleOptimizer) else None


def _for_sparse_layer(optimizer: torch.optim.Optimizer, state: State, param: Tensor, form: WeightForm) -> State:
    """Take the kept entries of each tensor that has the dense weight's shape."""
    rule = _rule_of(optimizer)
    unfactored = rule.unfactor(state, form.shape) if rule is not None and rule.unfactor is not None else state
    dense = _tensors_of_shape(unfactored, form.shape)
    if not dense:
        return state
    if _is_quantized(dense):
        return {}
    positions = form.positions()
    return unfactored | {name: whole(value).take(positions.to(value.device)) for name, value in dense.items()}


def _for_masked_weight(optimizer: torch.optim.Optimizer, state: State, param: Tensor, form: WeightForm) -> State:
    """Spread each vector that has an entry for each kept weight over the dense weight's shape."""
    if not any(isinstance(value, Tensor) and value.dim() == 1 for value in state.values()):
        return state
    positions = form.positions()
    vectors = _tensors_of_shape(state, positions.shape)
    # An unknown optimizer may keep a vector for the rows, the columns or all entries of a masked weight.
    is_known = isinstance(optimizer, Optimizer) or type(optimizer).__module__.startswith("torch.optim")
    if not vectors or (not is_known and len(positions) in (*form.shape, form.shape.numel())):
        return state
    if _is_quantized(vectors):
        return {}
    rule = _rule_of(optimizer)
    spread = dict(state)
    for name, value in vectors.items():
        is_moment = name not in NOT_MOMENTS if rule is None else name in rule.sparsified
        # Other state gets its median. With a step size of zero, Rprop would never move a weight that is grown later.
        fill = 0 if is_moment or not len(value) else value.median().item()
        spread[name] = value.new_full(form.shape, fill).put_(positions.to(value.device), value)
    if rule is not None and rule.factor is not None:
        spread = rule.factor(spread)
    return spread | {name: placed_like(value, param) for name, value in _tensors_of_shape(spread, form.shape).items()}
