"""Tensors that stay in their file until they are read."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..layers.sparse_entries import KeptWeights

_REMAP_BYTES = 16 << 20


@dataclass(frozen=True, eq=False)
class StoredTensor:
    """A tensor in a file. Tied weights are one object. What ``read`` returns may be a view of the mapped file."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], Tensor]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True, eq=False)
class StoredSparse(StoredTensor):
    """A weight or a mask that is stored by its positions. Unlike ``read``, ``read_kept`` builds no dense tensor."""

    read_kept: Callable[[], KeptWeights]

    @classmethod
    def checked(cls, read_kept: Callable[[], KeptWeights]) -> "StoredSparse":
        """Read it once, so that a damaged one is refused now."""
        kept = read_kept()
        return cls(tuple(kept.shape), kept.values.dtype, lambda: read_kept().to_dense(), read_kept)


class OpenFile:
    """Keeps one file open at a time, for all the shards of a model.

    Pages that were read from a mapped file stay resident until it is unmapped, so it is opened anew every 16 MB.
    """

    def __init__(self) -> None:
        self._path: Path | None = None
        self._contents: Any = None
        self._bytes_read = 0

    def get(self, path: Path, opener: Callable[[], Any], nbytes: int = 0) -> Any:
        """Return what ``opener`` gives for ``path``, from which the caller will read ``nbytes`` of mapped memory."""
        if path != self._path or self._bytes_read + nbytes > _REMAP_BYTES:
            self._path = self._contents = None  # which unmaps the last file first
            self._contents = opener()
            self._path = path
            self._bytes_read = 0
        self._bytes_read += nbytes
        return self._contents


def tie_key(tensor: Tensor) -> Hashable:
    """A key that two live tensors share only if they are one weight under two names."""
    if tensor.layout != torch.strided or not tensor.numel():
        return object()
    if not tensor.data_ptr():  # a meta or a sharded tensor has no address
        return id(tensor)
    view = tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg()
    return tensor.device, tensor.data_ptr(), view
