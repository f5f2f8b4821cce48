"""The ``state_dict`` of a model with sparse layers: what a file holds of it, and how a masked model loads it."""

from typing import Any

import torch
from torch import Tensor, nn

from ..host.hooks import add_load_hook
from .base import SparseLayer
from .sparse_entries import PARTS, SHAPE, with_dense_weights


def sparse_layers(model: nn.Module) -> dict[str, SparseLayer]:
    """Each sparse layer, by the prefix of its names in the ``state_dict``."""
    modules = model.named_modules(remove_duplicate=False)
    return {f"{path}.".removeprefix("."): module for path, module in modules if isinstance(module, SparseLayer)}


def dense_state_dict(model: nn.Module) -> dict[str, Tensor]:
    """Return the ``state_dict`` that ``model`` would have with ordinary layers in place of its sparse ones.

    It has a dense ``weight`` for each, and loads into the unconverted model, without regrow. ``model`` is not changed.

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


def accept_sparse_entries(module: nn.Module | None, param: Tensor) -> None:
    """If ``param`` is the weight of ``module``, let it load a ``state_dict`` in which it is a sparse layer."""
    if module is not None and param.dim() > 1 and _own_weight(module) is param:
        add_load_hook(module, _make_dense)


def _own_weight(module: nn.Module) -> Tensor | None:
    return dict(module.named_parameters(recurse=False)).get("weight")


def _make_dense(module: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """Replace a sparse layer's entries by a weight. ``save_pretrained`` may have written one, and no ``values``."""
    if f"{prefix}row_starts" not in state_dict or f"{prefix}columns" not in state_dict:
        return
    weight = _own_weight(module)
    if weight is not None and not hasattr(module, "row_starts"):
        names = [prefix + part for part in (*PARTS, "weight") if prefix + part in state_dict]
        entries = {name: state_dict.pop(name) for name in names}
        state_dict.update(with_dense_weights(entries, {prefix: weight.shape}))
