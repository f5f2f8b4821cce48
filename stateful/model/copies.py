"""Apply a run's masks to a copy of its model, such as a moving average."""

from collections.abc import Mapping, MutableMapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...pure.masks.positions import as_dense_mask, as_positions
from ...pure.parameters.weight_norm import from_saved_form, to_saved_form
from ..inplace.tensors import mask_, placed_like, whole
from ..inplace.writes import Write, commit
from .catalog import describe
from .parametrizations import converted_rows


def prune_copy(model: nn.Module | Mapping[str, Any], masks: Mapping[str, tuple[torch.Size, Tensor]]) -> None:
    """Zero the pruned weights of a model or a ``state_dict``, or refuse before anything changes.

    ``masks`` has each weight's shape, and its mask or positions.
    """
    if isinstance(model, torch.optim.swa_utils.AveragedModel):
        model = model.module
    source: Any = model
    if isinstance(model, Mapping):
        source = [(name, value) for name, value in model.items() if isinstance(value, Tensor)]
    infos = {name: info for info in describe(source) for name in info.names}
    writes: list[Write] = []
    for name, (shape, kept) in masks.items():
        info = infos.get(name)
        if info is None or info.shape != shape:
            raise ValueError(f"The model has no parameter {name!r} of shape {tuple(shape)}.")
        if info.layer is None:
            mask = placed_like(as_dense_mask(kept, shape), info.param)
            if isinstance(model, MutableMapping) and info.gain is not None:
                keys = [key for key, value in model.items() if value is info.param]
                writes += [partial(model.update, _pruned_rows(model, key, mask)) for key in keys]
            writes += [partial(mask_, [info.param], mask), info.make_safe_to_prune]
        elif not torch.equal(info.layer.positions(), as_positions(whole(kept)).cpu()):
            raise ValueError(f"{name!r} is a sparse layer with other positions: use to_dense_layers on the copy.")
    commit(writes)


def _pruned_rows(state: Mapping[str, Any], key: str, mask: Tensor) -> dict[str, Tensor]:
    """New entries for the direction ``key`` and its gain, if ``mask`` leaves a row of that normalization empty."""
    pruned = {**state, **converted_rows(from_saved_form, state, key)}
    pruned[key] = pruned[key].masked_fill(~mask, 0)
    return converted_rows(to_saved_form, pruned, key)
