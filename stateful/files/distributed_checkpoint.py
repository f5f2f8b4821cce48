"""Folders of ``torch.distributed.checkpoint``, read in one process.

Torch's own reader unpickles ``.metadata`` without restriction, which can run any code. This one imports nothing that
the file names.
"""

import contextlib
import io
import math
import pickle
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .stored import StoredTensor
from .torch_file import load_plain, verify_checksums

METADATA = ".metadata"


class _Record:
    """Takes the place of every class and function in the pickle, and keeps only the state that it is given."""

    state: Any = None

    def __init__(self, *args: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        return {("torch", "Size"): tuple, ("collections", "OrderedDict"): dict}.get((module, name), _Record)


class _Chunk(NamedTuple):
    """A stretch of a ``.distcp`` file, which holds one ``torch.save``."""

    file: Path
    start: int
    length: int

    def load(self) -> Any:
        with self.file.open("rb") as file:
            file.seek(self.start)
            data = io.BytesIO(file.read(self.length))
        try:
            verify_checksums(data)
            return load_plain(data)
        except MemoryError:
            raise
        except Exception:  # a damaged archive can fail in any way
            raise ValueError(f"Cannot load {self.file}: it is damaged at byte {self.start}.") from None


def open_distributed(path: Path) -> tuple[dict[Any, Any], list[Path]]:
    """Return the nested dict that the ``.metadata`` at ``path`` describes, and the files that hold its tensors."""
    data = path.read_bytes()
    try:
        metadata = _Unpickler(io.BytesIO(data)).load().state
        chunks: dict[str, dict[Any, _Chunk]] = defaultdict(dict)
        places = [(index.state, place.state) for index, place in metadata["storage_data"].items()]
        for index, place in places:
            file = path.with_name(place["relative_path"])  # which refuses a path into another folder
            chunks[index["fqn"]][index.get("offset")] = _Chunk(file, int(place["offset"]), int(place["length"]))
        tree: dict[Any, Any] = {}
        for name, entry in metadata["state_dict_metadata"].items():
            *parents, last = (metadata.get("planner_data") or {}).get(name, [name])
            branch = tree
            for key in parents:
                branch = branch.setdefault(key, {})
            branch[last] = _tensor(name, entry.state, chunks[name]) if entry.state else _plain_value(chunks[name])
    except Exception:  # a damaged pickle can fail in any way
        raise ValueError(f"Cannot load {path}: it is damaged, or is not a distributed checkpoint's metadata.") from None
    if any(place.get("transform_descriptors") for _, place in places):
        raise ValueError(f"Cannot load {path.parent}: it was saved with an extension, such as compression.")
    every = [chunk for parts in chunks.values() for chunk in parts.values()]
    sizes = {file: file.stat().st_size for file in {chunk.file for chunk in every}}
    for chunk in every:
        if not 0 <= chunk.start <= chunk.start + chunk.length <= sizes[chunk.file]:
            raise ValueError(f"Cannot load {chunk.file}: it is truncated.")
    return tree, sorted(sizes)


def _plain_value(chunks: dict[Any, _Chunk]) -> Any:
    """A value that is no tensor, such as a target sparsity. ``None`` if only its class could load it."""
    (chunk,) = chunks.values()
    with contextlib.suppress(ValueError, OSError, MemoryError):
        return chunk.load()
    return None


def _tensor(name: str, entry: dict[str, Any], chunks: dict[Any, _Chunk]) -> StoredTensor:
    """The tensor whose parts lie in ``chunks``, by their offsets. A ``ValueError`` says that they do not fill it."""
    shape = tuple(entry["size"])
    properties = entry["properties"].state
    dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
    parts = []
    boxes = [chunk.state for chunk in entry["chunks"] if math.prod(chunk.state["sizes"])]
    for box in boxes:
        region = tuple(slice(start, start + size) for start, size in zip(box["offsets"], box["sizes"], strict=True))
        if not all(0 <= part.start < part.stop <= size for part, size in zip(region, shape, strict=True)):
            raise ValueError(name)
        parts.append((region, chunks[box["offsets"]]))
    if sum(math.prod(box["sizes"]) for box in boxes) != math.prod(shape):
        raise ValueError(name)
    return StoredTensor(shape, dtype, partial(_assemble, name, shape, dtype, parts))


def _assemble(
    name: str, shape: tuple[int, ...], dtype: torch.dtype, parts: list[tuple[tuple[slice, ...], _Chunk]]
) -> Tensor:
    whole = None
    for region, chunk in parts:
        part = chunk.load()
        if not isinstance(part, Tensor) or (part.dtype, part.shape) != (dtype, tuple(s.stop - s.start for s in region)):
            raise ValueError(f"Cannot load {chunk.file}: its part of {name!r} is not what {METADATA} says.")
        if len(parts) == 1:
            return part.detach()
        if whole is None:  # only now, since a damaged file may declare any shape
            whole = torch.zeros(shape, dtype=dtype)
        whole[region] = part.detach()
    return torch.zeros(shape, dtype=dtype) if whole is None else whole
