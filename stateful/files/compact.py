"""Compact files: a ``state_dict`` as safetensors, with one bit in place of each zero."""

import json
import math
import os
import re
from collections import OrderedDict
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...pure.checks import a_type
from ...pure.masks.selection.sorting import INTEGER_OF_SIZE
from ..layers.saving import state_for_files
from ..layers.sparse_entries import is_shape, read_sparse, sparse_prefixes
from .atomic import replacing
from .safetensors_file import import_safetensors, opened, read_tensor
from .stored import OpenFile, StoredTensor, tie_key
from .weight_forms import sparse_weight

VERSION = 2  # adds sparse layers with no dense weight, and is written only where there is one
_METADATA_KEY = "regrow.compact"
_HEADER_BYTES = 80  # about what safetensors' header takes for each tensor
_DTYPES = {str(value).removeprefix("torch."): value for value in vars(torch).values() if isinstance(value, torch.dtype)}
# Values of any other dtype are stored as their bytes, so that every release of safetensors can hold them.
_NATIVE = {torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", torch.bool: "BOOL"}
_NATIVE |= {torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8", torch.uint8: "U8"}
_PRETRAINED_NAME = re.compile(r"(adapter_|pytorch_|diffusion_pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)", re.I)


def save_compact(model_or_state_dict: nn.Module | Mapping[str, Tensor], path: str | os.PathLike[str]) -> None:
    """Write a model's weights to a file in which each zero takes one bit.

    A float32 model at 90% sparsity takes about 0.13 of its dense size. The file is replaced whole or not at all, and
    only regrow reads it. It needs the ``train`` extra. :doc:`/reference/formats` describes the format.

    Args:
        model_or_state_dict: A module, with or without sparse layers, or a ``state_dict``. Its tensors must be plain,
            and so neither quantized nor sharded.
        path: The file to write. A name under which ``from_pretrained`` looks for a model's weights is refused.

    Example:
        >>> import tempfile
        >>> from regrow.stateful import load_compact, save_compact
        >>> model = torch.nn.Linear(10, 4)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     save_compact(model, f"{folder}/model.compact.safetensors")
        ...     model.load_state_dict(load_compact(f"{folder}/model.compact.safetensors"))
        <All keys matched successfully>
    """
    safetensors = import_safetensors()
    if collides_with_pretrained(Path(path)):
        raise ValueError(
            f"{path} is where from_pretrained looks for weights, and it cannot read a compact file. Use another name, "
            f"such as {Path(path).stem}.compact.safetensors."
        )
    state = model_or_state_dict
    if isinstance(state, nn.Module):
        state = state_for_files(state)
    if not isinstance(state, Mapping):
        raise ValueError(f"save_compact takes a module or a state_dict, but got {a_type(state)}.")
    entries: list[dict[str, Any]] = []
    stored: dict[str, Tensor] = {}
    first_names: dict[object, str] = {}
    for name, tensor in state.items():
        _check_storable(name, tensor)
        first = first_names.setdefault(tie_key(tensor), name)
        if first != name:
            entries.append({"name": name, "same_as": first})
            continue
        entries.append({"name": name, "dtype": str(tensor.dtype).removeprefix("torch."), "shape": list(tensor.shape)})
        stored.update({f"{part}/{name}": value for part, value in _encode(tensor).items()})
    layers = sparse_prefixes(state, with_shape=True)
    for prefix in layers:
        read_sparse(state, prefix)  # which refuses corrupt indices
    head = {"version": VERSION, "sparse_layers": layers} if layers else {"version": 1}
    index = json.dumps({**head, "tensors": entries}, separators=(",", ":"))
    with replacing(path) as file:
        file.write(safetensors.torch.save(stored, metadata={_METADATA_KEY: index}))


def load_compact(path: str | os.PathLike[str]) -> dict[str, Tensor]:
    """Return the ``state_dict`` in the compact file at ``path``, bit for bit, on the CPU. Tied weights stay tied.

    See :func:`~regrow.stateful.save_compact`. A ``ValueError`` says that the file is damaged, is not a compact file,
    or comes from a later regrow.
    """
    stored = open_compact(Path(path), OpenFile())
    tensors = {tensor: tensor.read() for tensor in dict.fromkeys(stored.values())}
    return OrderedDict((name, tensors[tensor]) for name, tensor in stored.items())


def collides_with_pretrained(path: Path) -> bool:
    """Whether Hugging Face's ``from_pretrained`` would take the file at ``path`` for its folder's weights."""
    for place in (path, Path(os.path.realpath(path))):
        if any((place.parent / name).is_file() for name in ("config.json", "adapter_config.json")):
            # Any ordinary safetensors file there may be the model's, such as the variant model.fp16.safetensors.
            is_ordinary = place.suffix == ".safetensors" and place.is_file() and not is_compact(place)
            if is_ordinary or _PRETRAINED_NAME.fullmatch(place.name):
                return True
    return False


def is_compact(path: Path) -> bool:
    with opened(path) as file:
        return _METADATA_KEY in (file.metadata() or {})


def open_compact(path: Path, open_file: OpenFile) -> dict[str, StoredTensor]:
    """Check a compact file, and return its tensors, each of which is decoded when it is read."""

    def read(name: str, dtype: torch.dtype, shape: list[int], bit_parts: list[str]) -> Tensor:
        most_bytes = math.prod(shape) * dtype.itemsize  # of all parts together
        values = read_tensor(path, open_file, f"values/{name}", most_bytes)
        bits = {part: read_tensor(path, open_file, f"{part}/{name}", 0) for part in bit_parts}
        return _decode(dtype, shape, values, **bits)

    tensors: dict[str, StoredTensor] = {}
    with opened(path) as file:
        entries, layers = _read_index(file.metadata() or {})
        unchecked = set(file.keys())
        for entry in entries:
            if "same_as" in entry:
                tensors[entry["name"]] = tensors[entry["same_as"]]
                continue
            name, dtype, shape = entry["name"], _DTYPES[entry["dtype"]], entry["shape"]
            bit_parts = _check_parts(file, unchecked, name, dtype, shape)
            tensors[name] = StoredTensor(tuple(shape), dtype, partial(read, name, dtype, shape, bit_parts))
        if unchecked:
            raise ValueError(f"it holds the tensor {min(unchecked)!r}, which its index does not list.")
        for prefix in layers:
            sparse_weight(tensors, prefix)
    return tensors


def _check_storable(name: object, value: object) -> None:
    if not isinstance(name, str):
        raise ValueError(f"A state_dict's keys are strings, but one is {name!r}.")
    if not isinstance(value, Tensor) or type(value) not in (Tensor, nn.Parameter):
        raise ValueError(f"{name!r} is {a_type(value)}, but a compact file holds only plain tensors.")
    if value.layout != torch.strided or value.is_quantized or value.is_meta or value.is_nested:
        raise ValueError(
            f"{name!r} is a sparse-layout, quantized, nested or meta tensor, but a compact file holds only plain ones."
        )


def _as_integers(flat: Tensor) -> Tensor:
    """View each element as a row of integers, which no copy or comparison treats as NaN or as a signed zero."""
    integer = INTEGER_OF_SIZE[min(flat.itemsize, 8)]
    return flat.view(integer).view(len(flat), flat.itemsize // integer.itemsize)


def _pack(bits: Tensor) -> Tensor:
    import numpy

    return torch.from_numpy(numpy.packbits(bits.numpy(), bitorder="little"))


def _unpack(packed: Tensor, count: int) -> Tensor:
    import numpy

    return torch.from_numpy(numpy.unpackbits(packed.numpy(), count=count, bitorder="little")).view(torch.bool)


def _encode(tensor: Tensor) -> dict[str, Tensor]:
    """Split a tensor into ``values`` and, where that is smaller, ``mask`` and the ``signs`` of its zeros."""
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype)
    integers = _as_integers(flat)
    source = tensor.detach().resolve_conj().resolve_neg()
    if tensor.is_complex():
        flat.view(tensor.shape).copy_(source)
    else:
        integers.view(tensor.shape).copy_(source.view(integers.dtype))
    kept = integers.ne(0).any(dim=1)
    negative_zero = torch.zeros_like(kept)
    if tensor.is_floating_point():
        negative_zero = integers[:, 0] == torch.iinfo(integers.dtype).min  # the sign bit alone
    kept &= ~negative_zero
    parts = {"mask": _pack(kept)}
    if negative_zero.any():
        parts["signs"] = _pack(negative_zero[~kept])
    added_bytes = sum(len(part) + _HEADER_BYTES for part in parts.values())
    if added_bytes < int((~kept).sum()) * flat.itemsize:
        integers = integers[kept]
    else:
        parts = {}
    return {"values": integers.view(-1).view(tensor.dtype if tensor.dtype in _NATIVE else torch.uint8), **parts}


def _read_index(metadata: Mapping[str, str]) -> tuple[list[dict[str, Any]], list[str]]:
    """The entries of the tensors, and the prefixes of the sparse layers."""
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
            f"it has format version {index['version']}, and this regrow reads up to {VERSION}. Upgrade regrow."
        )
    if not isinstance(index.get("tensors"), list):
        raise ValueError("its index is damaged.")
    names: set[str] = set()
    for entry in index["tensors"]:
        if not _is_entry(entry, names):
            raise ValueError(f"its index has the invalid entry {entry!r:.200}.")
        names.add(entry["name"])
    layers = index.get("sparse_layers", [])
    complete = sparse_prefixes(names, with_shape=True)
    if not isinstance(layers, list) or not all(prefix in complete for prefix in layers):
        raise ValueError("its index lists a sparse layer whose tensors it lacks.")
    return index["tensors"], layers


def _is_entry(entry: Any, earlier: set[str]) -> bool:
    if not isinstance(entry, dict) or not isinstance(entry.get("name"), str) or entry["name"] in earlier:
        return False
    if "same_as" in entry:
        return isinstance(entry["same_as"], str) and entry["same_as"] in earlier
    dtype = entry.get("dtype")
    is_plain = isinstance(dtype, str) and dtype in _DTYPES and not dtype.startswith(("qint", "quint"))
    return is_plain and is_shape(entry.get("shape"))


def _check_parts(file: Any, unchecked: set[str], name: str, dtype: torch.dtype, shape: list[int]) -> list[str]:
    """Check a declared shape against the stored parts, which leave ``unchecked``. Return those that hold bits."""

    def check(key: str, stored_dtype: str, length: int) -> None:
        if key not in unchecked:
            raise ValueError(f"it lacks the tensor {key!r}.")
        unchecked.remove(key)
        found = file.get_slice(key).get_dtype(), file.get_slice(key).get_shape()
        if found != (stored_dtype, [length]):
            raise ValueError(f"{key!r} is {found[0]} {found[1]}, but must be {stored_dtype} [{length}].")

    kept = size = math.prod(shape)
    bit_parts = []
    if f"mask/{name}" in unchecked:
        check(f"mask/{name}", "U8", (size + 7) // 8)
        bits = int.from_bytes(file.get_tensor(f"mask/{name}").numpy().tobytes(), "little")
        if bits.bit_length() > size:
            raise ValueError(f"the mask of {name!r} keeps weights beyond its shape, {shape}.")
        kept = bits.bit_count()
        bit_parts.append("mask")
        if f"signs/{name}" in unchecked and dtype.is_floating_point:
            check(f"signs/{name}", "U8", (size - kept + 7) // 8)
            bit_parts.append("signs")
    check(f"values/{name}", _NATIVE.get(dtype, "U8"), kept if dtype in _NATIVE else kept * dtype.itemsize)
    return bit_parts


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
    integers = _as_integers(flat).zero_()
    kept = _unpack(mask, len(flat))
    integers[kept] = _as_integers(stored)
    if signs is not None:
        negative = _unpack(signs, len(flat) - len(stored)).to(integers.dtype)
        integers[~kept] = negative[:, None] * torch.iinfo(integers.dtype).min
    return flat.view(shape)
