"""``regrow inspect`` and ``regrow export``, which work on saved files and need none of the model's code."""

import re
from pathlib import Path

from torch import Tensor

from ...files.compact import save_compact
from ...model.report import Report
from ..checkpoint_file import read_weights

# What DDP, torch.compile and activation checkpointing add to a weight's name, and the masks' names lack.
_WRAPPERS = re.compile(r"^(_orig_mod\.)?module\.|\b(_orig_mod|_checkpoint_wrapped_module)\.")


def inspect(source: Path) -> None:
    path = _file_of(source)
    weights, sparsity = read_weights(path)
    if sparsity is None:
        tensors = _distinct(weights)
        kept = {name: value != 0 for name, value in tensors.items() if value.ndim >= 2 and value.is_floating_point()}
        print(Report.from_tensors(tensors, kept))
        print(f"\n{path} holds no masks, so the zeros of its weight matrices count as pruned.")
        return
    masks = sparsity.get("masks") if isinstance(sparsity, dict) else None
    if not isinstance(masks, dict) or not all(isinstance(mask, Tensor) for mask in masks.values()):
        raise ValueError(f"Cannot load {path}: its masks are missing or damaged.")
    tensors = {key if key in masks else _WRAPPERS.sub("", key): value for key, value in weights.items()}
    for name, mask in masks.items():
        if getattr(tensors.get(name), "shape", None) != mask.shape:
            raise ValueError(f"Cannot load {path}: it has a mask for {name!r}, but no such weight of that shape.")
    print(Report.from_tensors(tensors, masks, sparsity.get("targets")))


def export(source: Path, destination: Path | None, *, overwrite: bool) -> None:
    path = _file_of(source)
    weights, _ = read_weights(path)
    if destination is None:
        destination = source / "model.safetensors" if source.is_dir() else path.with_suffix(".safetensors")
    if destination.is_dir():
        raise ValueError(f"{destination} is a folder. Name the file to write, such as model.safetensors.")
    if destination.exists() and destination.samefile(path):
        raise ValueError(f"{destination} is the file to export. Name another file to write.")
    if destination.exists() and not overwrite:
        raise ValueError(f"{destination} exists. Replace it with --overwrite, or name another file.")
    save_compact(weights, destination)
    size, dense = destination.stat().st_size, sum(tensor.nbytes for tensor in _distinct(weights).values())
    print(f"Wrote {destination}: {size:,} bytes, {size / max(dense, 1):.3f} of the dense tensors' {dense:,}.")


def _file_of(source: Path) -> Path:
    """A run's folder stands for its checkpoint."""
    return source / "checkpoint.pt" if source.is_dir() else source


def _distinct(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Keep the tensors, and a tied weight under its first name alone."""
    first: dict[object, str] = {}
    return {
        name: value
        for name, value in weights.items()
        if isinstance(value, Tensor)
        and (not value.numel() or first.setdefault((value.data_ptr(), value.shape, value.stride()), name) == name)
    }
