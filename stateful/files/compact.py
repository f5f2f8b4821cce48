"""Compact files: a ``state_dict`` as safetensors, with one bit in place of each zero."""

import json
import math
import os
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..layers.replacing import dense_state_dict
from .atomic import replacing

VERSION = 1
_METADATA_KEY = "regrow.compact"
_PARTS = ("values", "mask", "signs")
_DTYPES = {str(value).removeprefix("torch."): value for value in vars(torch).values() if isinstance(value, torch.dtype)}
# Values of any other dtype are stored as their bytes, so that every release of safetensors can hold them.
_NATIVE = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.int64}


def save_compact(model_or_state_dict: nn.Module | Mapping[str, Tensor], path: str | os.PathLike[str]) -> None:
    """Write a model, or a ``state_dict``, so that its zeros take almost no room. The write is atomic."""
    safetensors = _import_safetensors()
    source = model_or_state_dict
    state = dense_state_dict(source) if isinstance(source, nn.Module) else source
    if not isinstance(state, Mapping):
        raise ValueError(f"save_compact takes a module or a state_dict, but got a {type(state).__name__}.")
    entries: list[dict[str, Any]] = []
    stored: dict[str, Tensor] = {}
    first_names: dict[object, str] = {}
    for name, tensor in state.items():
        _check_storable(name, tensor)
        first = first_names.setdefault(_identity(tensor), name) if tensor.numel() else name
        if first != name:
            entries.append({"name": name, "same_as": first})
            continue
        entries.append({"name": name, "dtype": str(tensor.dtype).removeprefix("torch."), "shape": list(tensor.shape)})
        stored.update({f"{part}/{name}": value for part, value in _encode(tensor).items()})
    index = json.dumps({"version": VERSION, "tensors": entries}, separators=(",", ":"))
    with replacing(path) as file:
        file.write(safetensors.torch.save(stored, metadata={_METADATA_KEY: index}))


def load_compact(path: str | os.PathLike[str]) -> dict[str, Tensor]:
    """Return the ``state_dict`` that `save_compact` wrote, bit for bit, on the CPU. Tied weights stay tied."""
    safetensors = _import_safetensors()
    Path(path).open("rb").close()  # for Python's own error about a missing or unreadable file
    try:
        with safetensors.safe_open(os.fspath(path), framework="pt") as file:
            entries = _read_index(file.metadata() or {})
            _check_parts(file, entries)
            keys = set(file.keys())
            state: dict[str, Tensor] = OrderedDict()
            for entry in entries:
                name = entry["name"]
                if "same_as" in entry:
                    state[name] = state[entry["same_as"]]
                else:
                    parts = {part: file.get_tensor(f"{part}/{name}") for part in _PARTS if f"{part}/{name}" in keys}
                    state[name] = _decode(_DTYPES[entry["dtype"]], entry["shape"], **parts)
            return state
    except safetensors.SafetensorError as error:
        raise ValueError(f"Cannot load {path}: it is truncated, or is not a safetensors file ({error}).") from None
    except ValueError as error:
        raise ValueError(f"Cannot load {path}: {error}") from None


def _import_safetensors() -> Any:
    try:
        import numpy  # noqa: F401
        import safetensors.torch
    except ImportError as error:
        raise ImportError(
            f"Compact files need {error.name}, which is not installed. Install regrow with its 'train' extra."
        ) from None
    return safetensors


def _check_storable(name: object, value: object) -> None:
    if not isinstance(name, str):
        raise ValueError(f"A state_dict's keys are strings, but one is {name!r}.")
    if not isinstance(value, Tensor) or type(value) not in (Tensor, nn.Parameter):
        raise ValueError(f"{name!r} is a {type(value).__name__}, but a compact file holds only plain tensors.")
    if value.layout != torch.strided or value.is_quantized or value.is_meta or value.is_nested:
        raise ValueError(
            f"{name!r} is a sparse-layout, quantized, nested or meta tensor, but a compact file holds only plain ones."
        )


def _identity(tensor: Tensor) -> object:
    """What two tensors share if they are one weight under two names."""
    view = tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg()
    return tensor.device, tensor.data_ptr(), view


def _words(flat: Tensor) -> Tensor:
    """View each element as a row of integers, which no copy or comparison treats as NaN or as a signed zero."""
    word = _WORDS[flat.itemsize]
    return flat.view(word).view(len(flat), flat.itemsize // word.itemsize)


def _bytes_for(bits: int) -> int:
    return (bits + 7) // 8


def _pack(bits: Tensor) -> Tensor:
    import numpy

    return torch.from_numpy(numpy.packbits(bits.numpy(), bitorder="little"))


def _unpack(packed: Tensor, count: int) -> Tensor:
    import numpy

    return torch.from_numpy(numpy.unpackbits(packed.numpy(), count=count, bitorder="little")).view(torch.bool)


def _count_ones(packed: Tensor, bits: int) -> int:
    ones = int.from_bytes(packed.numpy().tobytes(), "little")
    return ones.bit_count() if ones.bit_length() <= bits else -1


def _encode(tensor: Tensor) -> dict[str, Tensor]:
    """Split a tensor into ``values`` and, where that is smaller, ``mask`` and the ``signs`` of its zeros."""
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype)
    word = _WORDS[flat.itemsize]
    source = tensor.detach().resolve_conj().resolve_neg()
    if tensor.is_complex():
        flat.view(tensor.shape).copy_(source)
    else:
        flat.view(word).view(tensor.shape).copy_(source.view(word))
    words = _words(flat)
    kept = words.ne(0).any(dim=1)
    negative_zero = words[:, 0] == torch.iinfo(word).min if tensor.is_floating_point() else torch.zeros_like(kept)
    kept &= ~negative_zero
    parts = {"mask": _pack(kept)}
    if negative_zero.any():
        parts["signs"] = _pack(negative_zero[~kept])
    header_bytes = 80 * len(parts)
    if sum(map(len, parts.values())) + header_bytes < int((~kept).sum()) * flat.itemsize:
        words = words[kept]
    else:
        parts = {}
    return {"values": words.view(-1).view(tensor.dtype if tensor.dtype in _NATIVE else torch.uint8), **parts}


def _read_index(metadata: Mapping[str, str]) -> list[dict[str, Any]]:
    if _METADATA_KEY not in metadata:
        raise ValueError("it is a safetensors file, but not one of regrow's compact files.")
    try:
        index = json.loads(metadata[_METADATA_KEY])
    except (ValueError, RecursionError):
        index = None
    if not isinstance(index, dict) or type(index.get("version")) is not int or index["version"] < 1:
        raise ValueError("its index is damaged.")
    if index["version"] > VERSION:
        raise ValueError(
            f"it has format version {index['version']}, and this regrow reads up to {VERSION}. Upgrade it."
        )
    if not isinstance(index.get("tensors"), list):
        raise ValueError("its index is damaged.")
    names: set[str] = set()
    for entry in index["tensors"]:
        if not _is_entry(entry, names):
            raise ValueError(f"its index has the invalid entry {entry!r:.200}.")
        names.add(entry["name"])
    return index["tensors"]


def _is_entry(entry: Any, earlier: set[str]) -> bool:
    if not isinstance(entry, dict) or not isinstance(entry.get("name"), str) or entry["name"] in earlier:
        return False
    if "same_as" in entry:
        return isinstance(entry["same_as"], str) and entry["same_as"] in earlier
    dtype, shape = entry.get("dtype"), entry.get("shape")
    if not isinstance(dtype, str) or dtype not in _DTYPES or dtype.startswith(("qint", "quint")):
        return False
    if not isinstance(shape, list) or len(shape) > 64 or not all(type(size) is int and size >= 0 for size in shape):
        return False
    return math.prod(max(size, 1) for size in shape) < 2**59


def _check_parts(file: Any, entries: list[dict[str, Any]]) -> None:
    """Hold every declared shape against the stored sizes, before any tensor is made."""
    unclaimed = set(file.keys())

    def claim(key: str, dtype: str, length: int) -> None:
        if key not in unclaimed:
            raise ValueError(f"it lacks the tensor {key!r}.")
        unclaimed.remove(key)
        part = file.get_slice(key)
        if (part.get_dtype(), part.get_shape()) != (dtype, [length]):
            raise ValueError(f"{key!r} is {part.get_dtype()} {part.get_shape()}, but must be {dtype} [{length}].")

    for entry in entries:
        if "same_as" in entry:
            continue
        name, dtype = entry["name"], _DTYPES[entry["dtype"]]
        kept = size = math.prod(entry["shape"])
        if f"mask/{name}" in unclaimed:
            claim(f"mask/{name}", "U8", _bytes_for(size))
            kept = _count_ones(file.get_tensor(f"mask/{name}"), size)
            if kept < 0:
                raise ValueError(f"the mask of {name!r} keeps weights beyond its shape, {entry['shape']}.")
            if f"signs/{name}" in unclaimed and dtype.is_floating_point:
                claim(f"signs/{name}", "U8", _bytes_for(size - kept))
        claim(f"values/{name}", _NATIVE.get(dtype, "U8"), kept if dtype in _NATIVE else kept * dtype.itemsize)
    if unclaimed:
        raise ValueError(f"it holds the tensor {min(unclaimed)!r}, which its index does not list.")


def _decode(
    dtype: torch.dtype, shape: list[int], values: Tensor, mask: Tensor | None = None, signs: Tensor | None = None
) -> Tensor:
    """Undo `_encode`, into memory of the tensor's own: the parts may be views of the file."""
    stored = torch.empty(values.nbytes // dtype.itemsize, dtype=dtype)
    if len(stored):
        stored.view(torch.uint8).copy_(values.view(torch.uint8))
    if mask is None:
        return stored.view(shape)
    flat = torch.empty(math.prod(shape), dtype=dtype)
    words, kept = _words(flat).zero_(), _unpack(mask, len(flat))
    words[kept] = _words(stored)
    if signs is not None:
        negative = _unpack(signs, len(flat) - len(stored)).to(words.dtype)
        words[~kept] = negative[:, None] * torch.iinfo(words.dtype).min
    return flat.view(shape)
