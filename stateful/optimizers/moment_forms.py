"""Convert saved optimizer state between a masked weight's form and a sparse layer's, whose parameter is a vector."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...pure.masks.compressed import scatter_flat
from ...pure.optimizers.adafactor import ADAFACTOR
from ..inplace.tensors import placed_like, whole
from .base import Optimizer, params_of
from .loading import NOT_MOMENTS


class WeightForm(NamedTuple):
    """The shape of a dense weight, and a function that gives the flat positions that were kept when it was saved."""

    shape: torch.Size
    positions: Callable[[], Tensor]


def with_moments_converted(optimizer: torch.optim.Optimizer, saved: Any, forms: Mapping[Tensor, WeightForm]) -> Any:
    """Convert a ``state_dict`` for the parameters in ``forms``. What does not fit is left for the load to refuse."""
    params, keys = params_of(optimizer), _saved_keys(saved)
    if len(keys) != len(params):
        return saved
    states = dict(saved["state"])
    is_known = isinstance(optimizer, Optimizer) or type(optimizer).__module__.startswith("torch.optim")
    for param, key in zip(params, keys, strict=True):
        if not isinstance(state := states.get(key), Mapping):
            continue
        if isinstance(optimizer, torch.optim.LBFGS):  # its history is of all parameters together, so it starts afresh
            size, last = sum(one.numel() * (1 + one.is_complex()) for one in params), state.get("prev_flat_grad")
            states[key] = {} if isinstance(last, Tensor) and last.numel() != size else state
        elif (form := forms.get(param)) is not None and len(form.shape) > 1:
            if isinstance(optimizer, torch.optim.Adafactor) or getattr(optimizer, "rule", None) == ADAFACTOR:
                states[key] = _convert_adafactor(state, param, form)
            else:
                states[key] = _convert(state, param, form, is_known)
    return {**saved, "state": states}


def _saved_keys(saved: Any) -> list[Any]:
    """The key of each parameter, if ``saved`` is laid out as in ``torch.optim``."""
    try:
        return (
            [key for one in saved["param_groups"] for key in one["params"]]
            if isinstance(saved["state"], Mapping)
            else []
        )
    except (LookupError, TypeError):
        return []


def _convert(state: Mapping[str, Any], param: Tensor, form: WeightForm, is_known: bool) -> Mapping[str, Any]:
    tensors = {name: value for name, value in state.items() if isinstance(value, Tensor)}
    is_masked = param.shape == form.shape
    others = {name: one for name, one in tensors.items() if (one.dim() == 1 if is_masked else one.shape == form.shape)}
    if not others or any(one.shape == param.shape for one in tensors.values()):
        return state
    positions = form.positions()
    if is_masked:
        others = {name: value for name, value in others.items() if len(value) == len(positions)}
        # An unknown optimizer may keep a vector for the rows, the columns or all entries of a masked weight.
        if not is_known and len(positions) in (*form.shape, form.shape.numel()):
            return state
    if not all(value.is_floating_point() and type(whole(value)) is Tensor for value in others.values()):
        return {}  # quantized state cannot move, so it starts afresh

    def convert(name: str, value: Tensor) -> Tensor:
        if not is_masked:
            return whole(value).take(positions.to(value.device))
        # Rprop's step size, say: at zero, a weight that is grown later would never move.
        dense = value.new_full(form.shape, value.median().item() if name in NOT_MOMENTS and len(value) else 0)
        return placed_like(dense.put_(positions.to(value.device), value), param)

    return {**state, **{name: convert(name, value) for name, value in others.items()}}


def _convert_adafactor(state: Mapping[str, Any], param: Tensor, form: WeightForm) -> Mapping[str, Any]:
    """It keeps the ``variance`` of a vector, and of a matrix only the means over each row and each column."""
    rest = {name: value for name, value in state.items() if name not in ("variance", "row_var", "col_var")}
    if param.shape != form.shape and "row_var" in state and "col_var" in state:
        rows, columns = state["row_var"], state["col_var"]
        variance = rows * columns / rows.mean(-2, keepdim=True).clamp(min=torch.finfo(rows.dtype).tiny)
        if variance.shape == form.shape:
            return {**rest, "variance": variance.take(form.positions().to(variance.device))}
    elif (
        param.shape == form.shape and "variance" in state and state["variance"].shape == (at := form.positions()).shape
    ):
        variance = scatter_flat(state["variance"], at, form.shape)
        return {**rest, "row_var": variance.mean(-1, keepdim=True), "col_var": variance.mean(-2, keepdim=True)}
    return state
