"""Apply a run's masks to a copy of its model, such as a moving average."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..tensors import mask_, placed_like
from ..writes import Write, commit
from .catalog import describe


def prune_copy(model: nn.Module | Mapping[str, Any], masks: Mapping[str, Tensor]) -> None:
    """Zero the weights of a model or a ``state_dict`` that ``masks`` prune, or refuse before anything changes."""
    if isinstance(model, torch.optim.swa_utils.AveragedModel):
        model = model.module
    source = [item for item in model.items() if isinstance(item[1], Tensor)] if isinstance(model, Mapping) else model
    infos = {name: info for info in describe(source) for name in info.names}
    writes: list[Write] = []
    for name, mask in masks.items():
        info = infos.get(name)
        if info is None or info.shape != mask.shape:
            raise ValueError(f"The model has no parameter {name!r} of shape {tuple(mask.shape)}.")
        if info.layer is None:
            writes += [partial(mask_, [info.param], placed_like(mask, info.param)), info.make_safe_to_prune]
        elif not torch.equal(info.layer.mask, mask):
            raise ValueError(f"{name!r} is a SparseLinear with other positions: use to_dense_layers on the copy.")
    commit(writes)
