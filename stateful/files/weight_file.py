"""The one reader of weights: ours and other people's, in a file or a folder. It never runs code from a file."""

import json
import os
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...pure.masks.positions import are_positions
from ..layers.sparse_entries import KeptWeights, read_shape
from .checkpoint import check_checkpoint, is_checkpoint
from .compact import is_compact, open_compact
from .distributed_checkpoint import METADATA, open_distributed
from .nesting import Keys, find_sparsity, find_weights, value_at
from .safetensors_file import open_plain
from .stored import OpenFile, StoredSparse, StoredTensor, tie_key
from .torch_file import TorchFile, is_placeholder, why_foreign

# A folder stands for the first of these that it has. The last four are in Transformers' own order.
_USUAL_NAMES = (
    *("checkpoint.pt", "model.pt", METADATA),
    *("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"),
)
_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin")
_INDEX = ".index.json"
_MAX_INDEX_BYTES = 100 << 20


@dataclass(frozen=True)
class WeightFile:
    """Saved weights, of which only names, shapes and dtypes have been read."""

    path: Path
    entries: dict[str, Any]  # the state_dict, with a StoredTensor for each tensor
    shards: list[Path] = field(default_factory=list)  # the other files that tensors are read from
    keys: Keys = ()  # where the state_dict is in the file, if that holds more
    masks: dict[str, StoredTensor] = field(default_factory=dict)  # of our optimizers, if the file holds their state
    targets: dict[str, float] = field(default_factory=dict)  # the sparsities that those masks aimed at
    is_checkpoint: bool = False  # whether our trainer saved it


def open_weights(source: str | os.PathLike[str]) -> WeightFile:
    """Open a file or a folder of weights, or raise a ``ValueError`` that says why it holds none."""
    path = Path(source)
    if path.is_dir():
        path = _file_in(path)
    elif path.suffix == ".distcp":
        path = path.with_name(METADATA)
    if path.name == METADATA:
        tree, shards = open_distributed(path)
        weights = _from_tree(path, tree, lambda value, keys: value, shards)
    elif path.name.endswith(_INDEX):
        weights = _from_index(path)
    else:
        weights = _from_file(path, OpenFile())
    if not weights.is_checkpoint and not any(isinstance(value, StoredTensor) for value in weights.entries.values()):
        raise ValueError(f"Cannot load {path}: it holds no weights, neither as a state_dict nor inside a dict.")
    return weights


def read_all(entries: dict[str, Any]) -> dict[str, Any]:
    """Return ``entries`` with each tensor read into memory of its own, in dense layout. Tied weights stay tied."""
    copies: dict[StoredTensor, Tensor] = {}
    for value in entries.values():
        if isinstance(value, StoredTensor) and value not in copies:
            tensor = value.read()
            copies[value] = tensor.clone() if tensor.layout == torch.strided else tensor.to_dense()
    return OrderedDict((name, copies[v] if isinstance(v, StoredTensor) else v) for name, v in entries.items())


def _file_in(folder: Path) -> Path:
    for name in _USUAL_NAMES:
        if (folder / name).is_file():
            return folder / name
    paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    indexes = [path for path in paths if path.name.endswith(_INDEX)]
    found = indexes or [path for path in paths if path.suffix in _SUFFIXES and path.is_file()]
    if len(found) == 1:
        if "-of-" in found[0].name and not indexes:
            raise ValueError(f"{folder} holds the shard {found[0].name}, but no {_INDEX} file that lists the others.")
        return found[0]
    found = found or [path for path in paths if any(os.path.isfile(path / name) for name in _USUAL_NAMES)]  # subfolders
    if not found:
        raise ValueError(f"{folder} holds no weights: no {', '.join(_SUFFIXES)} file, and no {METADATA}.")
    names = ", ".join(path.name for path in found[:5]) + (", ..." if len(found) > 5 else "")
    raise ValueError(f"{folder} is not one model. Name what to read in it: {names}.")


def _from_index(path: Path) -> WeightFile:
    """The shards of a Transformers model. Only what the index lists counts."""
    try:
        with path.open("rb") as file:
            listed = json.loads(file.read(_MAX_INDEX_BYTES))["weight_map"]
        shard_of = {name: path.with_name(shard) for name, shard in listed.items()}
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise ValueError(f"Cannot load {path}: it has no 'weight_map' from names to files in its folder.") from None
    shards = sorted(set(shard_of.values()))
    open_file = OpenFile()
    entries = {}
    for shard in shards:
        in_shard = _from_file(shard, open_file).entries
        entries.update({name: value for name, value in in_shard.items() if shard_of.get(name) == shard})
    for name, shard in shard_of.items():
        if name not in entries:
            raise ValueError(f"Cannot load {path}: it lists {name!r} in {shard.name}, which lacks it.")
    return WeightFile(path, entries, shards)


def _from_file(path: Path, open_file: OpenFile) -> WeightFile:
    with path.open("rb") as stream:
        start = stream.read(32)
    if start.startswith(b"version https://git-lfs"):
        raise ValueError(f"Cannot load {path}: it is a Git LFS pointer. Fetch the weights with git lfs pull.")
    if start[8:9] != b"{":  # a safetensors file starts with the length of its JSON header
        return _from_torch_file(path, open_file)
    if is_compact(path):
        return WeightFile(path, open_compact(path, open_file))
    return WeightFile(path, open_plain(path, open_file))


def _from_torch_file(path: Path, open_file: OpenFile) -> WeightFile:
    file = TorchFile(path)
    load = partial(file.load, mapped=True)
    tree = open_file.get(path, load)
    tensors: dict[Hashable, StoredTensor] = {}

    def read(keys: Keys, nbytes: int) -> Tensor:
        return value_at(open_file.get(path, load, nbytes if file.mappable else 0), keys).detach()

    def stored(value: Any, keys: Keys) -> Any:
        if is_placeholder(value):
            raise ValueError(f"Cannot load {path}: {why_foreign(file.foreign)}")
        if type(value) is tuple and str(keys[-1]).endswith("_packed_params"):  # a quantized layer's weight and bias
            return tuple(stored(item, (*keys, index)) for index, item in enumerate(value))
        if not isinstance(value, Tensor):
            return value
        if type(value) not in (Tensor, torch.nn.Parameter) or value.is_meta or value.is_nested:
            kind = "meta" if value.is_meta else "nested" if value.is_nested else type(value).__name__
            raise ValueError(f"Cannot load {path}: {keys[-1]!r} is a {kind} tensor, and not plain weights.")
        reader = partial(read, keys, value.numel() * value.itemsize)
        return tensors.setdefault(tie_key(value), StoredTensor(tuple(value.shape), value.dtype, reader))

    weights = _from_tree(path, tree, stored, [])
    if file.foreign and not weights.entries:
        raise ValueError(f"Cannot load {path}: {why_foreign(file.foreign)}")
    return weights


def _from_tree(path: Path, tree: Any, stored: Callable[[Any, Keys], Any], shards: list[Path]) -> WeightFile:
    """Pick the weights and masks out of a file's contents. ``stored`` turns each tensor into a `StoredTensor`."""
    is_ours = is_checkpoint(tree)
    places: dict[str, Keys]
    if is_ours:
        places = {name: ("model", name) for name in check_checkpoint(tree, path)["model"]}
    else:
        places = find_weights(tree, (), set())
    masks, targets = _masks_and_targets(path, tree, stored)
    is_valid = all(isinstance(name, str) and isinstance(mask, StoredTensor) for name, mask in masks.items())
    if not is_valid or (is_ours and "sparsity" in tree.get("optimizer", {}) and not masks):
        raise ValueError(f"Cannot load {path}: its masks are missing or damaged.")
    entries = {name: stored(value_at(tree, keys), keys) for name, keys in places.items()}
    parents = {keys[:-1] for keys in places.values()}
    return WeightFile(path, entries, shards, parents.pop() if len(parents) == 1 else (), masks, targets, is_ours)


def _masks_and_targets(
    path: Path, tree: Any, stored: Callable[[Any, Keys], Any]
) -> tuple[dict[str, Any], dict[str, float]]:
    """What the state of our optimizers in ``tree`` says of each weight, in the model's order."""
    masks: dict[str, Any] = {}
    targets: dict[str, Any] = {}
    for keys in find_sparsity(tree, (), set()):
        state = value_at(tree, keys)
        saved, positions, shapes = (
            {name: stored(value, (*keys, key, name)) for name, value in _dict_at(state, key).items()}
            for key in ("masks", "positions", "shapes")
        )
        saved |= {name: _mask_at(path, name, value, shapes.get(name)) for name, value in positions.items()}
        for name, target in _dict_at(state, "targets").items():  # a weight that came pruned has (target, limit)
            targets[name] = target[0] if isinstance(target, tuple | list) and target else target
        masks.update({name: saved[name] for name in (*targets, *saved) if name in saved})
    return masks, {name: target for name, target in targets.items() if isinstance(target, int | float)}


def _dict_at(state: dict[str, Any], key: str) -> dict[Any, Any]:
    return state[key] if isinstance(state.get(key), dict) else {}


def _mask_at(path: Path, name: str, positions: Any, shape: Any) -> StoredSparse:
    """The mask that an optimizer's saved ``positions`` and ``shape`` stand for."""

    def read_kept() -> KeptWeights:
        flat, sizes = (value.read() if isinstance(value, StoredTensor) else None for value in (positions, shape))
        size = read_shape(sizes, f"Cannot load {path}: the saved shape of {name!r}")
        if flat is None or not are_positions(flat, size.numel()):
            raise ValueError(f"Cannot load {path}: the positions of {name!r} are damaged.")
        return KeptWeights(torch.ones(len(flat), dtype=torch.bool), flat, size)

    return StoredSparse.checked(read_kept)
