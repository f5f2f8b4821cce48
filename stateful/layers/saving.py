"""What a file holds of a model with sparse layers."""

from typing import Any

import torch
from torch import Tensor, nn

from .base import SparseLayer
from .sparse_entries import SHAPE, with_dense_weights


def sparse_layers(model: nn.Module) -> dict[str, SparseLayer]:
    """Each sparse layer, by the prefix of its names in the ``state_dict``."""
    modules = model.named_modules(remove_duplicate=False)
    return {f"{path}.".removeprefix("."): module for path, module in modules if isinstance(module, SparseLayer)}


def dense_state_dict(model: nn.Module) -> dict[str, Tensor]:
    """Return the ``state_dict`` that ``model`` would have with ordinary layers in place of its sparse ones.

    Args:
        model: A module, which is not changed.

    Returns:
        A ``state_dict`` with a dense ``weight`` for each sparse layer. It loads into the unconverted model, without
        regrow.

    Example:
        >>> from regrow.stateful import SparseLinear, dense_state_dict
        >>> layer = SparseLinear(torch.eye(3))
        >>> list(layer.state_dict()), list(dense_state_dict(layer))
        (['values', 'row_starts', 'columns'], ['weight'])
    """
    shapes = {prefix: layer.weight_shape for prefix, layer in sparse_layers(model).items()}
    return with_dense_weights(model.state_dict(), shapes)


def state_for_files(model: nn.Module) -> dict[str, Any]:
    """The ``state_dict``, with a dense ``weight`` for each sparse layer that ``was_dense``, and a shape for others."""
    layers = sparse_layers(model)
    shapes = {prefix: layer.weight_shape for prefix, layer in layers.items() if layer.was_dense}
    state = with_dense_weights(model.state_dict(), shapes)
    for prefix, layer in layers.items():
        if not layer.was_dense:
            state[prefix + SHAPE] = torch.tensor(layer.weight_shape, device="cpu")
    return state
