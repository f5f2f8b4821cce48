"""The report of a weight file, counted with one tensor in memory at a time."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ....pure.validation import warn
from ...files.distributed_checkpoint import METADATA
from ...files.stored import StoredTensor
from ...files.weight_file import WeightFile
from ...files.weight_forms import looks_like_buffer, ordinary_form
from ...model.catalog import ParameterInfo, describe
from ...model.report import Report, Row
from ..saved_weights import match_names, warn_of_nan

_TILE = 1 << 20
# Weights whose zeros only the quantizer's code can find: several share an integer, or zero has another code.
_PACKED = ("qweight", "weight_packed")
_QUANTIZATION_STATE = (".absmax", "_zero_point")


class _Counts(NamedTuple):
    kept: int
    """The entries that are not zero, or that the mask keeps."""
    outside: int
    """Those that are not zero although the mask prunes them."""
    has_nan: bool


def report_file(file: WeightFile) -> tuple[Report, list[str]]:
    """Return the report, and notes on how it was counted."""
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
    layers, dense, with_nan, disagreeing = {}, [], [], []
    for tensor, info in _describe(tensors).items():
        mask_name = mask_names.get(tensor)
        is_weight = mask_name is not None or tensor in pruned or (tensor not in packed and _is_weight(info, tensor))
        kept = math.prod(tensor.shape)
        if is_weight:
            counts = _count(tensor.read(), None if mask_name is None else file.masks[mask_name].read())
            with_nan += [info.name] if counts.has_nan else []
            disagreeing += [info.name] if counts.outside else []
            kept = counts.kept if mask_name is not None or not mask_names else kept
        target = None if mask_name is None else file.targets.get(mask_name)
        uses = int(info.multiplies and (is_weight or tensor in packed))
        row = Row.of(mask_name or info.name, tensor.shape, tensor.dtype.itemsize, kept, target, uses)
        if mask_name is not None if mask_names else tensor in pruned or (is_weight and info.by_default):
            layers[row.name] = row
        else:
            dense.append(row)

    warn_of_nan(file.path, with_nan)
    if disagreeing:
        warn(
            f"{file.path} has weights that are not zero where its masks prune, in {_some(disagreeing)}. They count as "
            "kept. Averaging weights, or merging an adapter into them, does that: call apply_masks() before saving."
        )
    if packed:
        warn(
            f"The zeros of {_some(list(packed.values()))} cannot be counted: the weights are packed, or have a zero "
            "point. They count as dense. Inspect the weights from before quantization."
        )
    notes = [] if mask_names else [f"{file.path} holds no masks, so the zeros of its weight matrices count as pruned."]
    if not mask_names and ordinary.pruned:
        notes = [f"{file.path} holds weights with their masks or positions. The zeros of the result count as pruned."]
    if ordinary.guessed:
        notes.append(f"A SparseLinear saves no width, so {_some(ordinary.guessed)} ends at its last column in use.")
    order = [name for name in file.masks if name in layers] if mask_names else layers
    return Report([layers[name] for name in order], dense), notes


def _mask_names(file: WeightFile, tensors: dict[str, StoredTensor], names: dict[str, str]) -> dict[StoredTensor, str]:
    """The name of each weight's mask. Masks that another script saved are left aside unless they all fit."""
    for name, mask in file.masks.items():
        if getattr(tensors.get(names.get(name, "")), "shape", None) != mask.shape:
            if file.is_checkpoint:
                raise ValueError(
                    f"Cannot load {file.path}: it has a mask for {name!r}, but no such weight of that shape."
                )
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
    for embedding in (tensor for tensor, info in matrices.items() if not info.by_default):
        alike = [one for one in matrices if (one.shape, one.dtype) == (embedding.shape, embedding.dtype)]
        for other in alike if embedding not in originals else ():
            if other is not embedding and other not in originals and torch.equal(other.read(), embedding.read()):
                originals[other] = embedding
    return {name: originals.get(tensor, tensor) for name, tensor in tensors.items()}


def _is_weight(info: ParameterInfo, tensor: StoredTensor) -> bool:
    """Whether this is a weight matrix or an embedding. Integers are so only under a weight's name."""
    is_real = tensor.dtype.is_floating_point or tensor.dtype.is_complex
    named_weight = "weight" in info.name.rpartition(".")[2]
    return len(tensor.shape) > 1 and not looks_like_buffer(info.name) and (is_real or named_weight)


def _is_packed(name: str, tensors: dict[str, StoredTensor]) -> bool:
    dtype = tensors[name].dtype
    has_state = any(name + ending in tensors for ending in _QUANTIZATION_STATE) and not dtype.is_floating_point
    return has_state or name.endswith(_PACKED) or str(dtype).startswith(("torch.float4", "torch.bits"))


def _count(weight: Tensor, mask: Tensor | None) -> _Counts:
    if weight.layout != torch.strided:
        weight = weight.to_dense()
    values = (weight.dequantize() if weight.is_quantized else weight).reshape(-1)
    flags = None if mask is None else mask.reshape(-1)
    kept = outside = 0
    has_nan = False
    for start in range(0, len(values), _TILE):
        tile = values[start : start + _TILE]
        tile = tile.float() if tile.itemsize < 4 or not (tile.is_floating_point() or tile.is_complex()) else tile
        nonzero = tile != 0
        has_nan |= bool(tile.isnan().any())
        if flags is not None:
            keeps = flags[start : start + _TILE].bool()
            outside += int((nonzero & ~keeps).count_nonzero())
            nonzero |= keeps
        kept += int(nonzero.count_nonzero())
    return _Counts(kept, outside, has_nan)


def _some(names: list[str]) -> str:
    return repr(names[0]) + (f" and {len(names) - 1} more" if len(names) > 1 else "")
