"""``regrow inspect`` and ``regrow export``, which work on saved files and need none of the model's code."""

from pathlib import Path

from ..files.compact import collides_with_pretrained, save_compact
from ..files.stored import StoredTensor
from ..files.weight_file import WeightFile, open_weights, read_all
from ..files.weight_forms import sparse_weight
from ..host.warning import warn
from ..layers.sparse_entries import PARTS, sparse_prefixes
from .file_report import has_nan, report_file, warn_of_nan


def inspect(source: Path) -> None:
    file = open_weights(source)
    report, notes = report_file(file)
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
    warn_of_nan(file.path, [name for name, value in weights.items() if has_nan(value)])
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
