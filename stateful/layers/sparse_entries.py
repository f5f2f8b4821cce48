"""The entries that stand for a sparse layer's weight in a ``state_dict``, read without the layer."""

import math
from collections import OrderedDict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...pure.kernels.layout import is_layout, layout_positions
from ...pure.masks.compressed import scatter_flat

SHAPE = "dense_shape"
_VECTORS = ("values", "row_starts", "columns")
PARTS = (*_VECTORS, SHAPE)
"""The rows are those of ``weight.flatten(1)``. A ``SparseLinear`` may have saved no shape."""


class KeptWeights(NamedTuple):
    """A weight of ``shape`` that has ``values`` at the rising flat ``positions``."""

    values: Tensor
    positions: Tensor
    shape: torch.Size

    def to_dense(self) -> Tensor:
        return scatter_flat(self.values.detach(), self.positions, self.shape)


def sparse_prefixes(names: Collection[str], with_shape: bool = False) -> list[str]:
    """What comes before ``values`` in the names of each sparse layer; ``with_shape``, of those that saved a shape."""
    required = PARTS if with_shape else _VECTORS
    prefixes = [name.removesuffix("values") for name in names if name.rpartition(".")[2] == "values"]
    return [prefix for prefix in prefixes if all(prefix + part in names for part in required)]


def is_shape(sizes: object) -> bool:
    """Whether what a file holds is a list of sizes that torch can give a tensor."""
    if not isinstance(sizes, list) or len(sizes) > 64 or not all(type(size) is int and size >= 0 for size in sizes):
        return False
    return math.prod(max(size, 1) for size in sizes) < 2**59


def read_shape(saved: Any, name: str) -> torch.Size:
    """Return the shape that a tensor holds, which a file calls ``name``."""
    if not (_is_indices(saved) and len(saved) >= 2 and is_shape(saved.tolist())):
        raise ValueError(f"{name} is not the shape of a weight.")
    return torch.Size(saved.tolist())


def read_sparse(entries: Mapping[str, Any], prefix: str, shape: Sequence[int] | None = None) -> KeptWeights:
    """Check one layer's entries, which must have ``shape``. If none is known, the last column in use gives it."""
    values, starts, columns = (entries[prefix + part] for part in _VECTORS)
    problem = f"the values, row_starts and columns of {prefix + 'weight'!r} are not"
    if not (_is_vector(values) and _is_indices(starts) and _is_indices(columns)):
        raise ValueError(f"{problem} a vector of weights and two of int32 or int64 indices.")
    if prefix + SHAPE in entries:
        saved = read_shape(entries[prefix + SHAPE], repr(prefix + SHAPE))
        if shape is not None and saved != tuple(shape):
            raise ValueError(f"{prefix + 'weight'!r} is saved with shape {tuple(saved)}, not {tuple(shape)}.")
        shape = saved
    elif shape is None or len(shape) < 2:
        last_column = int(columns.max().clamp(min=0)) if len(columns) else 0
        shape = (max(len(starts) - 1, 0), last_column + 1)
    rows, width = shape[0], math.prod(shape[1:])
    starts, columns = starts.cpu(), columns.cpu()
    if values.shape != columns.shape or width >= 2**31 or not is_layout(starts, columns, rows, width):
        raise ValueError(f"{problem} a {rows} by {width} matrix.")
    return KeptWeights(values, layout_positions(starts, columns, width), torch.Size(shape))


def with_dense_weights(entries: Mapping[str, Any], shapes: Mapping[str, Sequence[int]]) -> dict[str, Any]:
    """Return ``entries`` with a dense ``weight`` in place of the parts under each prefix in ``shapes``."""
    dense: dict[str, Any] = OrderedDict()
    vars(dense).update(getattr(entries, "__dict__", {}))  # where torch notes the version of each module
    parts = {prefix + part: prefix for prefix in shapes for part in PARTS}
    for name, value in entries.items():
        if (prefix := parts.get(name)) is None:
            dense[name] = value
        elif name == f"{prefix}values" and f"{prefix}weight" not in entries:
            dense[f"{prefix}weight"] = read_sparse(entries, prefix, shapes[prefix]).to_dense()
    return dense


def _is_vector(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_meta and value.dim() == 1


def _is_indices(value: Any) -> bool:
    return _is_vector(value) and value.dtype in (torch.int32, torch.int64)
