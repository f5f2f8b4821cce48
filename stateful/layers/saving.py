"""What a file holds of a model with sparse layers."""

from typing import Any

import torch
from torch import nn

from .base import SparseLayer
from .sparse_entries import SHAPE, with_dense_weights


def sparse_layers(model: nn.Module) -> dict[str, SparseLayer]:
    """Each sparse layer, by the prefix of its names in the ``state_dict``."""
    modules = model.named_modules(remove_duplicate=False)
    return {path and f"{path}.": module for path, module in modules if isinstance(module, SparseLayer)}


def state_for_files(model: nn.Module) -> dict[str, Any]:
    """The ``state_dict``, with a dense ``weight`` for each sparse layer that ``was_dense``, and a shape for others."""
    layers = sparse_layers(model)
    state = with_dense_weights(
        model.state_dict(), {at: one.weight_shape for at, one in layers.items() if one.was_dense}
    )
    for prefix, layer in layers.items():
        if not layer.was_dense:
            state[prefix + SHAPE] = torch.tensor(layer.weight_shape, device="cpu")
    return state
