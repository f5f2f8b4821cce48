"""The model's weights in a checkpoint, and the checks that let a model load all saved weights or none."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ...pure.masks.positions import are_positions
from ...pure.plan import all_finite
from ..files.stored import StoredTensor
from ..layers.base import SparseLayer
from ..layers.saving import sparse_layers
from ..layers.sparse_entries import PARTS, SHAPE, read_sparse, sparse_prefixes, with_dense_weights


def kept_zeros(model: nn.Module) -> dict[str, Tensor]:
    """For each converted layer, the positions that its dense weight does not show: those of kept weights that are 0."""
    layers = sparse_layers(model)
    return {prefix: layer.positions()[layer.values == 0] for prefix, layer in layers.items() if layer.was_dense}


def fit_checkpoint(model: nn.Module, checkpoint: Mapping[str, Any], path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return a checkpoint's weights in a form that ``model`` is sure to load, whichever layers are sparse in either."""
    expected = model.state_dict()
    found = dict(checkpoint["model"])
    try:
        for prefix in sparse_prefixes(found):
            if f"{prefix}weight" in expected and f"{prefix}values" not in expected:
                found = with_dense_weights(found, {prefix: expected[f"{prefix}weight"].shape})
        for prefix, layer in sparse_layers(model).items():
            weight = found.get(f"{prefix}weight")
            if prefix in checkpoint["kept_zeros"] and isinstance(weight, Tensor) and weight.shape == layer.weight_shape:
                found |= _own_entries(layer, prefix, found.pop(f"{prefix}weight"), checkpoint["kept_zeros"][prefix])
            if prefix in sparse_prefixes(found):
                read_sparse(found, prefix, layer.weight_shape)
                found.pop(prefix + SHAPE, None)
                expected.pop(prefix + SHAPE, None)
            else:  # it was a masked layer, whose dense weight the sparse layer loads
                _check_has_room(layer, prefix, weight)
                for part in PARTS:
                    expected.pop(prefix + part, None)
                expected[f"{prefix}weight"] = torch.empty(layer.weight_shape, device="meta")
    except ValueError as error:
        raise ValueError(f"{path} does not fit the model: {error}") from None
    check_fit(expected, found, path)
    return found


def _own_entries(layer: SparseLayer, prefix: str, weight: Tensor, zeros: Tensor) -> dict[str, Tensor]:
    """The entries of a converted layer's ``state_dict``, from its dense weight and its `kept_zeros`."""
    flat = weight.flatten()
    if not are_positions(zeros, len(flat)):
        raise ValueError(f"the 'kept_zeros' of {prefix + 'weight'!r} are damaged.")
    positions = (flat != 0).index_fill_(0, zeros, True).nonzero().squeeze(1)
    entries = {"values": flat[positions], **layer.buffers_for(positions)}
    return {prefix + part: entries[part] for part in PARTS}


def _check_has_room(layer: SparseLayer, prefix: str, weight: object) -> None:
    if isinstance(weight, Tensor) and (count := int(weight.count_nonzero())) > len(layer.values):
        raise ValueError(
            f"its {prefix + 'weight'!r} has {count} nonzero weights, but the sparse layer keeps {len(layer.values)}."
        )


def check_fit(expected: Mapping[str, Any], found: Mapping[str, Any], path: str | os.PathLike[str]) -> None:
    """Refuse weights whose names or shapes are not the model's, since ``load_state_dict`` would load a part."""
    for name in {**expected, **found}:
        if name not in found:
            problem = f"it lacks {name!r}"
        elif name not in expected:
            problem = f"the model has no {name!r}"
        elif not isinstance(expected[name], Tensor):
            continue
        elif not isinstance(found[name], Tensor | StoredTensor):
            problem = f"its {name!r} is not a tensor"
        elif nn.parameter.is_lazy(expected[name]) or found[name].shape == expected[name].shape:
            continue
        else:
            problem = f"its {name!r} is {tuple(found[name].shape)}, not {tuple(expected[name].shape)}"
        raise ValueError(f"{path} does not fit the model: {problem}.")


def not_finite(state: Mapping[str, Any]) -> list[str]:
    """The names of the tensors that hold NaN or infinity."""
    names = []
    for name, value in state.items():
        if not isinstance(value, Tensor) or nn.parameter.is_lazy(value) or value.is_meta:
            continue
        is_plain_float = value.layout == torch.strided and (value.is_floating_point() or value.is_complex())
        if is_plain_float and value.itemsize > 1 and not all_finite([value]):  # float8 has no maximum
            names.append(name)
    return names
