"""``load_frozen``: from a frozen model's ``state_dict`` back to the frozen model."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ...pure.checks import a_type, check_is_module
from ...pure.kernels.frozen.packing import Packed
from ..host.warning import warn
from ..inplace.tensors import check_kernels
from ..layers.frozen import make_frozen, packed_shape
from ..layers.frozen_entries import HEADER, KEYS, from_entries
from ..layers.frozen_product import FrozenProduct
from ..model.names import unwrapped
from ..model.roles import can_be_frozen, is_transposed
from .shrunk_loading import load_shrunk, read_state


def load_frozen(
    model: nn.Module, state_dict: Mapping[str, Any] | str | os.PathLike[str], example: Any = None
) -> nn.Module:
    """Load what was saved of a frozen model into an ordinary one, in place, and return that.

    The layers that were frozen are frozen again, from the stored form, on any kind of processor. A model that was
    compressed before it was frozen gets its smaller sizes too. A damaged file, or one that does not fit, raises a
    ``ValueError`` and leaves the model unchanged.

    Args:
        model: A model built like the original, with ordinary layers, on the CPU. Its own weights do not matter.
        state_dict: The ``state_dict`` of the result of :func:`~regrow.stateful.freeze`, or a torch, safetensors or
            compact file that holds it.
        example: As in :func:`~regrow.stateful.load_shrunk`.

    Example:
        >>> from torch import nn
        >>> from regrow.stateful import freeze, load_frozen
        >>> x = torch.randn(8, 256)
        >>> frozen = freeze(nn.Linear(256, 256), x)
        >>> torch.equal(load_frozen(nn.Linear(256, 256), frozen.state_dict())(x), frozen(x))
        True
    """
    check_is_module(model)
    check_kernels()
    inner, state = unwrapped(model), dict(read_state(model, state_dict))
    prefixes = [name.removesuffix(HEADER) for name in state if name.rpartition(".")[2] == HEADER]
    if not prefixes:  # as after a freeze in which no layer gained
        warn("The state_dict has no frozen layer, so the model is no faster. Is it that of the result of freeze?")
    stored = {prefix: from_entries(state, prefix) for prefix in prefixes}
    modules = dict(inner.named_modules(remove_duplicate=False))
    layers = {prefix: _layer_at(modules, prefix) for prefix in prefixes}
    # load_shrunk checks and sets all sizes. A tied weight whose other name is stored takes its values from there.
    own = inner.state_dict(keep_vars=True)
    loaded = {own[name] for name in state if isinstance(own.get(name), Tensor)}
    for prefix, (packed, _) in stored.items():
        for key in KEYS:
            del state[prefix + key]
        stand_ins = _stand_ins(layers[prefix], packed, prefix)
        state |= {name: tensor for name, tensor in stand_ins.items() if own.get(name) not in loaded}
    load_shrunk(inner, state, example)
    for layer, (packed, channels_last) in {layers[prefix]: stored[prefix] for prefix in prefixes}.items():
        make_frozen(layer, is_transposed(layer), FrozenProduct(layer, packed, channels_last))
    return model.eval().requires_grad_(False)


def _layer_at(modules: Mapping[str, nn.Module], prefix: str) -> nn.Module:
    path = prefix.removesuffix(".")
    layer = modules.get(path)
    if layer is None or not can_be_frozen(layer):
        found = "no such module" if layer is None else f"{a_type(layer)} there"
        raise ValueError(
            f"The state_dict has the frozen layer {path!r}, but the model has {found}. Pass a model built like the "
            "original, with ordinary layers."
        )
    return layer


def _stand_ins(layer: Any, packed: Packed, prefix: str) -> dict[str, Tensor]:
    """Zeros in the shapes that the ordinary layer would have, which take no memory."""
    sides = packed.shape[1::-1] if is_transposed(layer) else packed.shape[:2]
    shapes = {"weight": torch.Size([*sides, *layer.weight.shape[2:]])}
    if packed_shape(shapes["weight"], is_transposed(layer)) != packed.shape:
        raise ValueError(
            f"The frozen layer {prefix.removesuffix('.')!r} has the shape {packed.shape}, which does not fit the "
            f"model's weight of shape {tuple(layer.weight.shape)}."
        )
    if len(packed.bias):
        shapes["bias"] = packed.bias.shape
    return {prefix + name: packed.bias.new_zeros(()).expand(shape) for name, shape in shapes.items()}
