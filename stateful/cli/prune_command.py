"""``regrow prune``: prune a pretrained language model in one shot, and write it as an ordinary Transformers folder."""

import argparse
import errno
import glob
import math
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ...pure.checks import check_integer
from ...pure.config import SparsityConfig
from ...pure.masks.selection.kernel import count_true
from ..host.extras import require
from ..model.transformers.language_models import batches_of, perplexity
from ..pruning.one_shot import Pruning
from ..training.distributed import choose_device
from .text_rows import calibration_and_held_out_rows, read_passages

_SETTINGS = ("sparsity", "pattern", "method", "distribution", "max_sparsity", "exclude")


def prune_language_model(arguments: argparse.Namespace) -> None:
    """Run ``regrow prune``. All input is checked before the long work, the cheapest checks first."""
    _check_options(arguments)
    given = {key: getattr(arguments, key) for key in _SETTINGS}
    config = SparsityConfig(**{key: value for key, value in given.items() if value is not None})
    device = choose_device(arguments.device)
    passages = read_passages(arguments.text)
    _check_can_write(arguments.out)
    earlier_partials = _partial_folders(arguments.out)
    require("regrow prune", "transformers", "tqdm", extra="transformers")
    from ..model.transformers import pretrained

    with pretrained.quiet():
        text_config = pretrained.load_text_config(arguments.model)
        tokenizer = pretrained.load_tokenizer(arguments.model)
        calibration, held_out = calibration_and_held_out_rows(arguments, passages, tokenizer, text_config)
        model = pretrained.load_model(arguments.model, arguments.dtype).to(device)
        processor_files = pretrained.processor_files(arguments.model)
        pruning = Pruning(model, config, batches_of(calibration))

        used = "" if arguments.method == "magnitude" else f"{len(calibration)} to calibrate on and "
        print(f"Rows of {held_out.shape[1]} tokens: {used}{len(held_out)} held out.")
        before = perplexity(model, held_out)
        if math.isnan(before):
            raise ValueError(f"{arguments.model} gives NaN before any pruning. In float16, try --dtype float32.")
        print(f"Held-out perplexity before: {before:.2f}", flush=True)
        masks = pruning.run(progress=True)["init_method"].values()
        size = sum(mask.numel() for mask in masks)
        kept = sum(map(count_true, masks))
        print(f"Pruned {size - kept:,} of the {size:,} weights in {len(masks)} layers ({1 - kept / size:.1%}).")
        print(f"Held-out perplexity after: {perplexity(model, held_out):.2f}", flush=True)
        for folder in earlier_partials:  # what has been there all this time is left over from a killed run
            shutil.rmtree(folder, ignore_errors=True)
        with _new_folder(arguments.out) as folder:
            model.save_pretrained(folder)
            tokenizer.save_pretrained(folder)
            for name, path in processor_files.items():
                shutil.copyfile(path, folder / name)
    print(f"Wrote {arguments.out}.")


def _check_options(arguments: argparse.Namespace) -> None:
    if arguments.sparsity is None and ":" not in (arguments.pattern or ""):
        raise ValueError("--sparsity is missing. Give one, such as 0.5, or an N:M pattern, such as --pattern 2:4.")
    if (arguments.pattern or "").lower() == "units":
        raise ValueError("--pattern is 'units', which this command does not support: use prune and shrink, in Python.")
    check_integer("--rows", arguments.rows, 1)
    check_integer("--test-rows", arguments.test_rows, 1)
    if arguments.context is not None:
        check_integer("--context", arguments.context, 2)


def _check_can_write(out: Path) -> None:
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise ValueError(f"{out} exists, and is not an empty folder. Name a new folder to write.")
    target = Path(os.path.realpath(out))
    if os.path.ismount(target) or target == Path.cwd():
        raise ValueError(
            f"{out} is the current folder or a mount point, so the finished model cannot be moved there in one step. "
            "Name a new folder inside it."
        )
    nearest = next(parent for parent in target.parents if parent.exists())
    try:
        os.rmdir(tempfile.mkdtemp(dir=nearest))
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(out)) from None


def _partial_folders(out: Path) -> list[Path]:
    """The folders that other runs have begun to fill for ``out``."""
    target = Path(os.path.realpath(out))
    return list(target.parent.glob(f".{glob.escape(target.name)}.{'?' * 8}.partial"))


@contextmanager
def _new_folder(out: Path) -> Iterator[Path]:
    """A folder to fill beside ``out``, which takes its place once it is whole and on disk."""
    target = Path(os.path.realpath(out))
    unique_name = f"{target.name}.{secrets.token_hex(4)}"
    folder = target.with_name(f".{unique_name}.partial")
    folder.mkdir(parents=True)
    try:
        if target.is_dir():
            shutil.copymode(target, folder)
        yield folder
        for path in filter(Path.is_file, folder.rglob("*")):
            with path.open("rb+") as file:
                os.fsync(file.fileno())
    except BaseException as error:
        shutil.rmtree(folder, ignore_errors=True)
        if isinstance(error, Exception):  # safetensors has an error of its own for a full disk
            raise OSError(errno.EIO, " ".join(str(error).split()).rstrip("."), os.fspath(out)) from error
        raise
    try:
        with suppress(FileNotFoundError):
            target.rmdir()  # which fails if it has been filled meanwhile; Windows renames onto no folder
        folder.rename(target)
    except OSError as error:
        kept = folder.rename(target.with_name(unique_name))  # where no later run takes it for a leftover
        raise ValueError(f"Cannot write {out}: {error.strerror}. The pruned model is in {kept}.") from None
