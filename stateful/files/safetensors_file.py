"""Safetensors files, through the library of that name."""

import contextlib
import os
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from ..host.extras import require
from .stored import OpenFile, StoredTensor


def import_safetensors() -> Any:
    require("A safetensors file", "numpy", "safetensors")
    import safetensors.torch

    return safetensors


@contextlib.contextmanager
def opened(path: str | os.PathLike[str]) -> Iterator[Any]:
    """Open a file. What the library or the block finds wrong with it is a ``ValueError`` that names it."""
    safetensors = import_safetensors()
    Path(path).open("rb").close()  # for Python's own error about a missing or unreadable file
    try:
        with safetensors.safe_open(os.fspath(path), framework="pt") as file:
            yield file
    except safetensors.SafetensorError as error:
        raise ValueError(f"Cannot load {path}: it is truncated, or is not a safetensors file ({error}).") from None
    except ValueError as error:
        raise ValueError(f"Cannot load {path}: {error}") from None


def read_tensor(path: Path, open_file: OpenFile, key: str, nbytes: int) -> Tensor:
    """Return a view of one tensor in a file that `opened` has accepted."""
    opener = partial(import_safetensors().safe_open, os.fspath(path), framework="pt")
    return open_file.get(path, opener, nbytes).get_tensor(key)


def open_plain(path: Path, open_file: OpenFile) -> dict[str, StoredTensor]:
    """The tensors of a file. The format keeps no order, so they are sorted, with layer 2 before layer 10."""
    tensors = {}
    with opened(path) as file:
        for name in sorted(file.keys(), key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(12), name)):
            view = file.get_tensor(name)  # mapped, and not yet read
            read = partial(read_tensor, path, open_file, name, view.nbytes)
            tensors[name] = StoredTensor(tuple(view.shape), view.dtype, read)
    return tensors
