"""The trainer's checkpoint on disk, and the other files that weights come in."""

import os
import pickle
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from ..files.atomic import replacing
from ..files.compact import load_compact

FORMAT = "regrow.checkpoint"
VERSION = 1
_POSITION_KEYS = {"epoch", "batch", "epoch_start", "random"}


def write_checkpoint(state: Mapping[str, Any], path: str | os.PathLike[str]) -> None:
    """Write atomically, and only what `read_checkpoint` can read: a bad state never replaces a good file."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        _save({"format": FORMAT, "version": VERSION, **state}, file)
        file.flush()
        if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(file.name):
            raise ValueError(
                f"Cannot save {path}: it would hold {', '.join(sorted(unsafe))}, and so not load with "
                "weights_only=True. Save only tensors, numbers, strings, and lists and dicts of them."
            )


def write_weights(weights: Mapping[str, Any], path: str | os.PathLike[str]) -> None:
    """Write a ``state_dict`` atomically."""
    with replacing(path) as file:
        _save(weights, file)


def read_checkpoint(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return a checkpoint's contents, or a ``ValueError`` if it is truncated, foreign or newer."""
    return _check_checkpoint(_load(path), path)


def read_weights(path: str | os.PathLike[str]) -> tuple[dict[str, Tensor], dict[str, Any] | None]:
    """Read a checkpoint, a ``state_dict`` or a compact file. Return its weights, and its sparsity state if any."""
    with open(path, "rb") as file:
        if file.read(9)[8:] == b"{":
            return load_compact(path), None
    contents = _load(path)
    if isinstance(contents, dict) and contents and all(_is_weight(*item) for item in contents.items()):
        return contents, None
    checkpoint = _check_checkpoint(contents, path)
    return checkpoint["model"], checkpoint.get("optimizer", {}).get("sparsity")


def check_fit(expected: Mapping[str, Any], found: Mapping[str, Any], path: str | os.PathLike[str]) -> None:
    """Refuse weights whose names or shapes are not the model's, since ``load_state_dict`` would load a part."""
    for name in {**expected, **found}:
        if name not in found or name not in expected:
            problem = f"it lacks {name!r}" if name in expected else f"the model has no {name!r}"
            raise ValueError(f"{path} does not fit the model: {problem}.")
        ours, theirs = expected[name], found[name]
        if isinstance(ours, Tensor) and not torch.nn.parameter.is_lazy(ours):
            shape = tuple(getattr(theirs, "shape", ()))
            if shape != ours.shape:
                raise ValueError(f"{path} does not fit the model: its {name!r} is {shape}, not {tuple(ours.shape)}.")


def _is_weight(name: object, value: object) -> bool:
    return isinstance(name, str) and isinstance(value, Tensor) and value.layout == torch.strided and not value.is_meta


def _save(contents: Mapping[str, Any], file: BinaryIO) -> None:
    try:
        torch.save(contents, file)
    except RuntimeError as error:
        if isinstance(error.__context__, OSError | KeyboardInterrupt):  # torch hides these behind an error of its own
            raise error.__context__ from None
        raise


def _load(path: str | os.PathLike[str]) -> Any:
    with open(path, "rb") as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            if zipfile.is_zipfile(
                file
            ):  # torch.load does not check the sums, which are 0 where it was told to skip them
                with zipfile.ZipFile(file) as archive:
                    if any(member.CRC for member in archive.infolist()) and archive.testzip():
                        raise zipfile.BadZipFile
            file.seek(0)
            return torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise ValueError(f"Cannot load {path}: it is not a regrow checkpoint, nor a file of tensors.") from None
        except MemoryError:
            raise
        except Exception:  # a damaged archive can fail in any way
            raise ValueError(f"Cannot load {path}: it is truncated or damaged, or is not a checkpoint.") from None


def _check_checkpoint(contents: Any, path: str | os.PathLike[str]) -> dict[str, Any]:
    if not isinstance(contents, dict) or not isinstance(contents.get("format"), str) or contents["format"] != FORMAT:
        raise ValueError(f"Cannot load {path}: it is not a regrow checkpoint.")
    version = contents.get("version")
    if isinstance(version, int) and version > VERSION:
        raise ValueError(
            f"Cannot load {path}: it has format version {version}, and this regrow reads up to {VERSION}. Upgrade it."
        )
    for key, kind in {"version": int, "step": int, "model": dict, "metrics": dict, "ranks": list}.items():
        if not isinstance(contents.get(key), kind):
            raise ValueError(f"Cannot load {path}: its {key!r} is missing or damaged.")
    ranks = contents["ranks"]
    if not ranks or not all(isinstance(position, dict) and set(position) == _POSITION_KEYS for position in ranks):
        raise ValueError(f"Cannot load {path}: its 'ranks' is missing or damaged.")
    return contents
