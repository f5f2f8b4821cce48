"""Weights that a ``state_dict`` stores in several parts, and the ordinary entries that they stand for."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from ..layers.sparse_entries import PARTS, SHAPE, KeptWeights, read_sparse, sparse_prefixes
from .stored import StoredSparse, StoredTensor

_PARAMETRIZED = re.compile(r"(?P<layer>.*)parametrizations\.(?P<weight>[^.]*)\.original")
_PACKED = "_packed_params._packed_params"
_BUFFER = re.compile(
    r"(^|[._])(bias|mask|ids|index|indices|scales?|scale_inv|zero_point|qzeros|cached|pe|running_\w+)$"
)


class Ordinary(NamedTuple):
    """A ``state_dict`` as a plain model has it."""

    entries: dict[str, Any]  # with a StoredTensor for each tensor
    pruned: list[str]  # the weights that were stored with a mask or with positions
    guessed: list[str]  # those of a sparse layer whose width was taken from the last column in use


def ordinary_form(entries: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]]) -> Ordinary:
    """Put each weight together from its parts, lazily. ``shapes`` has the weights' shapes, where they are known."""
    tensors = {name: value for name, value in entries.items() if isinstance(value, StoredTensor)}
    replaced: dict[str, dict[str, Any]] = {}  # what takes the place of each part
    pruned, guessed = [], []
    sparse = {f"{prefix}values": prefix for prefix in sparse_prefixes(tensors)}
    for name, value in entries.items():
        if found := _masked_weight(name, tensors):
            weight, mask = found
            replaced[name] = {weight: StoredTensor(value.shape, value.dtype, partial(_masked, value, tensors[mask]))}
            replaced[mask] = {}
            pruned.append(weight)
        elif (prefix := sparse.get(name)) is not None and len(value.shape) == 1:
            weight = f"{prefix}weight"
            replaced |= {prefix + part: {} for part in PARTS}
            replaced[name] = {weight: sparse_weight(tensors, prefix, shapes.get(weight))}
            pruned.append(weight)
            if weight not in shapes and prefix + SHAPE not in tensors:
                guessed.append(weight)
        elif name.endswith(_PACKED) and isinstance(value, tuple) and len(value) == 2:
            prefix = name.removesuffix(_PACKED)
            replaced[name] = {f"{prefix}weight": value[0]}
            if value[1] is not None:
                replaced[name][f"{prefix}bias"] = value[1]
    ordinary: dict[str, Any] = {}
    for name, value in entries.items():
        ordinary.update(replaced.get(name, {name: value}))
    return Ordinary(ordinary, pruned, guessed)


def sparse_weight(
    tensors: Mapping[str, StoredTensor], prefix: str, shape: tuple[int, ...] | None = None
) -> StoredSparse:
    """The weight of the sparse layer whose entries start with ``prefix``, or a ``ValueError`` if they are corrupt."""

    def read_kept() -> KeptWeights:
        parts = {prefix + part: tensors[prefix + part].read() for part in PARTS if prefix + part in tensors}
        return read_sparse(parts, prefix, shape)

    return StoredSparse.checked(read_kept)


def looks_like_buffer(name: str) -> bool:
    """Whether a tensor that is no vector is a buffer, such as a causal mask. In a file, only its name can tell."""
    return _BUFFER.search(name) is not None


def _masked_weight(name: str, tensors: Mapping[str, StoredTensor]) -> tuple[str, str] | None:
    """If ``name`` is the unmasked part of a weight: the weight's name, and that of its mask."""
    candidates = []
    if name.endswith("_orig"):  # from torch.nn.utils.prune
        weight = name.removesuffix("_orig")
        candidates.append((weight, f"{weight}_mask"))
    if match := _PARAMETRIZED.fullmatch(name):  # from a parametrization that masks
        candidates.append((match["layer"] + match["weight"], name.removesuffix("original") + "0.mask"))
    candidates.append((name, f"{name}_mask"))  # from a layer that applies a mask itself
    for weight, mask in candidates:
        if name in tensors and mask in tensors and tensors[mask].shape == tensors[name].shape:
            return weight, mask
    return None


def _masked(weight: StoredTensor, mask: StoredTensor) -> Tensor:
    values, factor = weight.read(), mask.read()
    if values.is_floating_point() and values.itemsize == 1:  # float8 has no product
        return (values.float() * factor.float()).to(values.dtype)
    return values * factor.to(values.dtype)
