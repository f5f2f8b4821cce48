"""Weights that a ``state_dict`` stores in several parts, and the ordinary entries that they stand for."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...pure.kernels.layout import is_layout, layout_positions
from .stored import StoredTensor

# The endings of a weight's and its mask's names: torch.nn.utils.prune, a masking parametrization, a masked layer.
_MASKED = (
    ("{}_orig", "{}_mask"),
    ("parametrizations.{}.original", "parametrizations.{}.0.mask"),
    ("{}", "{}_mask"),
)
_PACKED = "_packed_params._packed_params"
_BUFFER = re.compile(
    r"(^|[._])(bias|mask|ids|index|indices|scales?|scale_inv|zero_point|qzeros|cached|pe|running_\w+)$"
)


@dataclass(frozen=True)
class Ordinary:
    """A ``state_dict`` as a plain model has it.

    Attributes:
        entries: by name; a tensor is a :class:`StoredTensor`.
        pruned: the weights that were stored with a mask or with positions.
        guessed: those of a ``SparseLinear`` whose width was taken from the last column in use.
    """

    entries: dict[str, Any]
    pruned: list[str]
    guessed: list[str]


def ordinary_form(entries: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]]) -> Ordinary:
    """Put each weight together from its parts, lazily. ``shapes`` has the weights' shapes, where they are known."""
    tensors = {name: value for name, value in entries.items() if isinstance(value, StoredTensor)}
    replaced: dict[str, dict[str, Any]] = {}  # what takes the place of each part
    pruned, guessed = [], []
    for name, value in entries.items():
        if found := _masked_weight(name, tensors):
            weight, mask = found
            replaced[name] = {weight: StoredTensor(value.shape, value.dtype, partial(_masked, value, tensors[mask]))}
            replaced[mask] = {}
            pruned.append(weight)
        elif name.rpartition(".")[2] == "values":
            prefix = name.removesuffix("values")
            parts, weight = [prefix + part for part in ("values", "row_starts", "columns")], f"{prefix}weight"
            if all(part in tensors and len(tensors[part].shape) == 1 for part in parts):
                dense = _sparse_linear(weight, shapes.get(weight), *(tensors[part] for part in parts))
                replaced |= {part: {} for part in parts} | {name: {weight: dense}}
                pruned.append(weight)
                guessed += [] if weight in shapes else [weight]
        elif name.endswith(_PACKED) and isinstance(value, tuple) and len(value) == 2:
            prefix = name.removesuffix(_PACKED)
            replaced[name] = {f"{prefix}weight": value[0]} | ({} if value[1] is None else {f"{prefix}bias": value[1]})
    ordinary = {key: item for name, value in entries.items() for key, item in replaced.get(name, {name: value}).items()}
    return Ordinary(ordinary, pruned, guessed)


def looks_like_buffer(name: str) -> bool:
    """Whether a tensor that is no vector is a buffer, such as a causal mask. In a file, only its name can tell."""
    return _BUFFER.search(name) is not None


def _masked_weight(name: str, tensors: Mapping[str, StoredTensor]) -> tuple[str, str] | None:
    """If ``name`` is the unmasked part of a weight: the weight's name, and that of its mask."""
    for original, mask in _MASKED if name in tensors else ():
        before, after = original.split("{}")
        if name.endswith(after):
            stem = name.removesuffix(after)
            leaf = stem.rpartition(".")[2]
            if stem.endswith(before + leaf):
                prefix = stem.removesuffix(before + leaf)
                mask_name = prefix + mask.format(leaf)
                if mask_name in tensors and tensors[mask_name].shape == tensors[name].shape:
                    return prefix + leaf, mask_name
    return None


def _masked(weight: StoredTensor, mask: StoredTensor) -> Tensor:
    values, factor = weight.read(), mask.read()
    if values.is_floating_point() and values.itemsize == 1:  # float8 has no product
        return (values.float() * factor.float()).to(values.dtype)
    return values * factor.to(values.dtype)


def _sparse_linear(
    name: str, shape: tuple[int, ...] | None, values: StoredTensor, row_starts: StoredTensor, columns: StoredTensor
) -> StoredTensor:
    """A ``SparseLinear`` does not save its width, so without ``shape`` it ends with the last column in use."""
    starts, indices = row_starts.read().long(), columns.read().long()
    if shape is None or len(shape) != 2:
        shape = (len(starts) - 1, int(indices.max()) + 1 if len(indices) else 1)
    outputs, inputs = shape
    if values.shape != columns.shape or outputs < 0 or not is_layout(starts, indices, outputs, inputs):
        raise ValueError(f"the values, row_starts and columns of {name!r} are not a {outputs} by {inputs} matrix.")

    def read() -> Tensor:
        positions = layout_positions(row_starts.read().long(), columns.read().long(), inputs)
        dense = torch.zeros(outputs * inputs, dtype=values.dtype)
        dense[positions] = values.read()
        return dense.view(outputs, inputs)

    return StoredTensor((outputs, inputs), values.dtype, read)
