"""``regrow inspect`` and ``regrow export``, which work on saved files and need none of the model's code."""

import math
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ...pure.checks import listed
from ...pure.masks.positions import is_kept
from ..files.compact import collides_with_pretrained, save_compact
from ..files.distributed_checkpoint import METADATA
from ..files.stored import StoredSparse, StoredTensor
from ..files.weight_file import WeightFile, open_weights, read_all
from ..files.weight_forms import Ordinary, looks_like_buffer, ordinary_form, sparse_weight
from ..host.warning import warn
from ..layers.sparse_entries import PARTS, sparse_prefixes
from ..model.catalog import ParameterInfo, describe
from ..model.report import Report, Row, uses_without_example
from .weight_names import match_names

_TILE = 1 << 20
# Weights whose zeros only the quantizer's code can find: several share an integer, or zero has another code.
_PACKED = ("qweight", "weight_packed")
_QUANTIZATION_STATE = (".absmax", "_zero_point")


class _Counts(NamedTuple):
    nonzero: int
    in_mask: int
    outside_mask: int  # the entries that are not zero although the mask prunes them
    has_nan: bool


def inspect(source: Path) -> None:
    file = open_weights(source)
    report, notes = _report(file)
    print(report)
    if notes := [*_where_from(file), *notes]:
        print("", *notes, sep="\n")


def export(source: Path, destination: Path | None, *, overwrite: bool) -> None:
    file = open_weights(source)
    destination = destination or _default_destination(source, file)
    if destination.is_dir():
        raise ValueError(f"{destination} is a folder. Name the file to write, such as model.compact.safetensors.")
    if destination.exists() and any(destination.samefile(path) for path in (file.path, *file.shards)):
        raise ValueError(f"{destination} is the file to export. Name another file to write.")
    if destination.exists() and not overwrite:
        raise ValueError(f"{destination} exists. Replace it with --overwrite, or name another file.")
    weights = read_all(file.entries)
    dense = _dense_bytes(file)
    _warn_of_nan(file.path, [name for name, value in weights.items() if _has_nan(value)])
    originals = [name for name in weights if name.endswith("_orig")]
    if unmasked := [name for name in originals if name.removesuffix("_orig") + "_mask" in weights]:
        warn(
            f"{unmasked[0]!r} still holds the values that its mask prunes, and is stored with them. For a small file, "
            "call adopt_pruned(model) or prune.remove before saving."
        )
    save_compact(weights, destination)
    size = destination.stat().st_size
    print(f"Wrote {destination}: {size:,} bytes, {size / max(dense, 1):.3f} of the dense tensors' {dense:,}.")
    for note in _where_from(file):
        print(note)


def _dense_bytes(file: WeightFile) -> int:
    """A sparse layer that has saved its shape counts as the weight that it stands for."""
    tensors = {name: value for name, value in file.entries.items() if isinstance(value, StoredTensor)}
    for prefix in sparse_prefixes(tensors, with_shape=True):
        try:
            weight = sparse_weight(tensors, prefix)
        except ValueError as error:
            raise ValueError(f"Cannot load {file.path}: {error}") from None
        tensors.update(dict.fromkeys((prefix + part for part in PARTS), weight))
    return sum(tensor.nbytes for tensor in set(tensors.values()))


def _where_from(file: WeightFile) -> list[str]:
    """A file may hold several models, such as an average too, so say which one was read."""
    keys = "".join(f"[{key!r}]" for key in file.keys)
    return [f"The weights are those under {keys} in {file.path}."] if keys and not file.is_checkpoint else []


def _default_destination(source: Path, file: WeightFile) -> Path:
    """Beside the source, under a name that does not hide the source from us or from ``from_pretrained``."""
    is_whole_file = not (source.is_dir() or file.shards)
    usual = file.path.with_suffix(".safetensors") if is_whole_file else file.path.with_name("model.safetensors")
    other = usual.with_suffix(".compact.safetensors")
    if collides_with_pretrained(usual):
        warn(
            f"The compact file is named {other.name}, since from_pretrained would take {usual} for the model's "
            "weights. It cannot read a compact file: use load_compact."
        )
        return other
    return other if usual == file.path or file.shards else usual


def _report(file: WeightFile) -> tuple[Report, list[str]]:
    """Return the report, which is counted with one tensor in memory at a time, and notes on how it was counted."""
    try:
        names = match_names(file.masks, ordinary_form(file.entries, {}).entries)
        ordinary = ordinary_form(file.entries, {saved: file.masks[name].shape for name, saved in names.items()})
    except ValueError as error:
        raise ValueError(f"Cannot load {file.path}: {error}") from None
    tensors = {name: value for name, value in ordinary.entries.items() if isinstance(value, StoredTensor)}
    if file.path.name == METADATA:
        tensors = _with_embeddings_tied(tensors)
    mask_names = _mask_names(file, tensors, names)
    pruned = {tensors[name] for name in ordinary.pruned}
    packed = {tensor: name for name, tensor in tensors.items() if _is_packed(name, tensors)}
    layers, dense, with_nan = {}, [], []
    for tensor, info in _describe(tensors).items():
        shape, itemsize = tensor.shape, tensor.dtype.itemsize
        size = math.prod(shape)
        if tensor in packed:
            dense.append(Row.of(info.name, shape, itemsize, size, None, 0))
            continue
        mask_name = mask_names.get(tensor)
        counts = _count_stored(tensor, None if mask_name is None else file.masks[mask_name])
        if counts.has_nan:
            with_nan.append(info.name)
        is_weight = _is_weight(info, tensor)
        indexed = isinstance(tensor, StoredSparse)
        uses = uses_without_example(info.axes if is_weight and info.multiplies else None, shape)
        zeros = 1 - counts.nonzero / size if size else 0.0
        if mask_name is not None:
            target = file.targets.get(mask_name)
            layers[mask_name] = Row.of(
                mask_name, shape, itemsize, counts.in_mask, target, uses, zeros, counts.outside_mask, indexed
            )
        elif not mask_names and (tensor in pruned or (is_weight and info.by_default)):
            layers[info.name] = Row.of(info.name, shape, itemsize, counts.nonzero, None, uses, zeros, indexed=indexed)
        else:
            dense.append(Row.of(info.name, shape, itemsize, size, None, uses, zeros))

    _warn_of_nan(file.path, with_nan)
    if packed:
        warn(
            f"The zeros of {listed(list(packed.values()))} cannot be counted: the weights are packed, or have a zero "
            "point. They count as dense. Inspect the weights from before quantization."
        )
    order = [name for name in file.masks if name in layers] if mask_names else layers
    return Report([layers[name] for name in order], dense), _notes(file, ordinary, bool(mask_names))


def _has_nan(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and bool(value.isnan().any())


def _warn_of_nan(path: Path, names: list[str]) -> None:
    if names:
        warn(f"{path} has NaN in {listed(names)}, as after a run that diverged. Use an earlier checkpoint.")


def _notes(file: WeightFile, ordinary: Ordinary, by_masks: bool) -> list[str]:
    notes = []
    if ordinary.pruned and not by_masks:
        notes.append(f"{file.path} holds weights with masks or positions. The zeros of the result count as pruned.")
    elif not by_masks:
        masks = "masks that do not fit its weights" if file.masks else "no masks"
        notes.append(f"{file.path} holds {masks}, so the zeros of its weight matrices count as pruned.")
    if not by_masks and (originals := [name for name in ordinary.entries if name.endswith(".original")]):
        notes.append(
            f"The zeros of {listed(originals)} are those before a parametrization, whose result is not in the file. "
            "torch.ao.pruning saves no mask: call squash_mask() before saving."
        )
    if ordinary.guessed:
        notes.append(
            f"This sparse layer saves no width, which is taken from the last column in use: {listed(ordinary.guessed)}."
        )
    return notes


def _mask_names(file: WeightFile, tensors: dict[str, StoredTensor], names: dict[str, str]) -> dict[StoredTensor, str]:
    """The name of each weight's mask. Masks that another script saved are left aside unless they all fit."""
    for name, mask in file.masks.items():
        weight = tensors.get(names[name]) if name in names else None
        if weight is None or weight.shape != mask.shape:
            if file.is_checkpoint:
                raise ValueError(f"Cannot load {file.path}: it has a mask for {name!r}, but no weight of that shape.")
            return {}
    return {tensors[names[name]]: name for name in file.masks}


def _describe(tensors: dict[str, StoredTensor]) -> dict[StoredTensor, ParameterInfo]:
    """What ``sparsify`` would make of each tensor, from its names and shape. A tied weight comes once."""
    empty = {tensor: torch.empty(tensor.shape, device="meta") for tensor in tensors.values()}
    infos = {info.param: info for info in describe([(name, empty[tensor]) for name, tensor in tensors.items()])}
    return {tensor: infos[param] for tensor, param in empty.items()}


def _with_embeddings_tied(tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """A distributed checkpoint stores a tied weight under each name, so find the copies of embeddings by value."""
    matrices = {tensor: info for tensor, info in _describe(tensors).items() if len(tensor.shape) == 2}
    originals: dict[StoredTensor, StoredTensor] = {}
    for embedding, info in matrices.items():
        if info.by_default or embedding in originals:
            continue
        for other in matrices:
            is_alike = other is not embedding and (other.shape, other.dtype) == (embedding.shape, embedding.dtype)
            if is_alike and other not in originals and torch.equal(other.read(), embedding.read()):
                originals[other] = embedding
    return {name: originals.get(tensor, tensor) for name, tensor in tensors.items()}


def _is_weight(info: ParameterInfo, tensor: StoredTensor) -> bool:
    """Whether this is a parameter of several dimensions, and no buffer. Integers must be called a weight."""
    is_real = tensor.dtype.is_floating_point or tensor.dtype.is_complex
    named_weight = "weight" in info.name.rpartition(".")[2]
    return len(tensor.shape) > 1 and not looks_like_buffer(info.name) and (is_real or named_weight)


def _is_packed(name: str, tensors: dict[str, StoredTensor]) -> bool:
    dtype = tensors[name].dtype
    has_state = any(name + ending in tensors for ending in _QUANTIZATION_STATE) and not dtype.is_floating_point
    return has_state or name.endswith(_PACKED) or str(dtype).startswith(("torch.float4", "torch.bits"))


def _count_stored(weight: StoredTensor, mask: StoredTensor | None) -> _Counts:
    if not isinstance(weight, StoredSparse):
        return _count(weight.read(), None if mask is None else mask.read())
    values, positions, _ = weight.read_kept()
    if mask is None:
        return _count(values, None)
    if isinstance(mask, StoredSparse):
        kept = mask.read_kept().positions
        return _count(values, is_kept(positions, kept))._replace(in_mask=len(kept))
    flags = mask.read().bool()
    return _count(values, is_kept(positions, flags))._replace(in_mask=int(flags.count_nonzero()))


def _count(weight: Tensor, mask: Tensor | None) -> _Counts:
    if weight.layout != torch.strided:
        weight = weight.to_sparse_coo().coalesce().values() if mask is None else weight.to_dense()
    values = (weight.dequantize() if weight.is_quantized else weight).reshape(-1)
    flags = None if mask is None else mask.reshape(-1)
    nonzero = outside = 0
    found_nan = False
    for start in range(0, len(values), _TILE):
        tile = values[start : start + _TILE]
        if tile.itemsize < 4 or not (tile.is_floating_point() or tile.is_complex()):
            tile = tile.float()  # float8 and the unsigned integers have few operations of their own
        nonzero += int(tile.count_nonzero())
        found_nan |= bool(tile.isnan().any())
        if flags is not None:
            outside += int(((tile != 0) & ~flags[start : start + _TILE].bool()).count_nonzero())
    return _Counts(nonzero, 0 if flags is None else int(flags.count_nonzero()), outside, found_nan)
