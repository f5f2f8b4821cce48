"""The trainer's checkpoint on disk."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from ..layers.sparse_entries import read_sparse, sparse_prefixes
from .atomic import replacing
from .migrations import upgrade_checkpoint
from .torch_file import TorchFile, save_to

FORMAT = "regrow.checkpoint"
VERSION = 3


def _is_count(value: object) -> bool:
    return type(value) is int and value >= 0


def _is_named(value: object) -> bool:
    return isinstance(value, dict) and all(isinstance(name, str) for name in value)


def _is_metrics(value: Any) -> bool:
    numbers = ("loss", "val_loss", "val_accuracy")
    return _is_named(value) and all(isinstance(value.get(name, 0), int | float) for name in numbers)


def _is_position(value: Any) -> bool:
    if not isinstance(value, dict) or set(value) != {"epoch", "batch", "epoch_start", "random"}:
        return False
    # A position inside an epoch is found again from the generators at the epoch's start.
    has_start = _is_named(value["epoch_start"]) or (value["epoch_start"] is None and value["batch"] == 0)
    return _is_count(value["epoch"]) and _is_count(value["batch"]) and _is_named(value["random"]) and has_start


_REQUIRED: dict[str, Callable[[Any], bool]] = {
    "version": lambda version: _is_count(version) and version > 0,
    "step": _is_count,
    "model": _is_named,
    "metrics": _is_metrics,
    "ranks": lambda ranks: isinstance(ranks, list) and bool(ranks) and all(map(_is_position, ranks)),
}
_OPTIONAL: dict[str, Callable[[Any], bool]] = {
    "kept_zeros": _is_named,
    "optimizer": lambda state: isinstance(state, dict | list | tuple),  # a third party's may be a sequence
    "schedulers": lambda states: isinstance(states, list) and all(isinstance(state, dict) for state in states),
}


def write_checkpoint(state: Mapping[str, Any], path: str | os.PathLike[str]) -> None:
    """Write atomically, and only what `read_checkpoint` can read: a bad state never replaces a good file."""
    version = 2 if sparse_prefixes(state["model"], with_shape=True) else 1  # the oldest that can hold the state
    if state["kept_zeros"]:  # of converted layers
        version = 3
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        save_to(file, {"format": FORMAT, "version": version, **state})
        file.flush()
        if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(file.name):
            raise ValueError(
                f"Cannot save {path}: it would hold {', '.join(sorted(unsafe))}, and so not load with "
                "weights_only=True. Save only tensors, numbers, strings, and lists and dicts of them."
            )


def read_checkpoint(path: str | os.PathLike[str], *, mapped: bool = False) -> dict[str, Any]:
    """Return a checkpoint's contents in today's form, or a ``ValueError`` if it is damaged, foreign or newer."""
    file = TorchFile(path)
    contents = None if file.foreign else file.load(mapped=mapped)
    if not is_checkpoint(contents):
        raise ValueError(f"Cannot load {path}: it is not a regrow checkpoint.")
    checked = check_checkpoint(contents, path)
    try:
        return upgrade_checkpoint(checked, read_sparse)
    except ValueError as error:
        raise ValueError(f"Cannot load {path}: {error}") from None


def is_checkpoint(contents: object) -> bool:
    return isinstance(contents, dict) and isinstance(contents.get("format"), str) and contents["format"] == FORMAT


def check_checkpoint(contents: Any, path: str | os.PathLike[str]) -> dict[str, Any]:
    """Refuse a newer version, and name the first key that is missing or damaged."""
    version = contents.get("version")
    if isinstance(version, int) and version > VERSION:
        raise ValueError(
            f"Cannot load {path}: it has format version {version}, and this regrow reads up to {VERSION}. "
            "Upgrade regrow."
        )
    for key, is_valid in (_REQUIRED | _OPTIONAL).items():
        if (key in _REQUIRED or key in contents) and not is_valid(value := contents.get(key)):
            found = f" (it is {value!r})" if key in contents and isinstance(value, int | float | None) else ""
            raise ValueError(f"Cannot load {path}: its {key!r} is missing or damaged{found}.")
    return contents
