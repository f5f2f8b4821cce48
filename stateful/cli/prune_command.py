"""``regrow prune``: prune a pretrained language model in one shot, and write it as an ordinary Transformers folder."""

import argparse
import errno
import glob
import math
import os
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...pure.checks import a_type, check_integer, listed
from ...pure.masks.selection.kernel import count_true
from ..host.extras import require
from ..model.transformers.language_models import batches_of, perplexity, token_rows
from ..pruning.methods import parse_methods
from ..pruning.one_shot import Pruning
from ..training.distributed import choose_device

_SETTINGS = ("sparsity", "pattern", "method", "distribution", "max_sparsity", "exclude")
_CONTEXT = 256
_PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
    "chat_template.json",
)


def prune_language_model(arguments: argparse.Namespace) -> None:
    """Run ``regrow prune``. All input is checked before the long work, the cheapest checks first."""
    config = {key: value for key in _SETTINGS if (value := getattr(arguments, key)) is not None}
    _check_options(arguments, config)
    device, text = choose_device(arguments.device), _read_text(arguments.text)
    _check_can_write(arguments.out)
    earlier_partials = _partial_folders(arguments.out)
    require("regrow prune", "transformers", "tqdm", extra="transformers")
    import transformers

    with _quiet(transformers.utils.logging):
        settings = _load(arguments.model, transformers.AutoConfig)
        _check_is_causal(arguments.model, settings, transformers)
        tokenizer = _load(arguments.model, transformers.AutoTokenizer)
        calibration, held_out = _rows(arguments, text, tokenizer, settings.get_text_config())
        model = _load_model(arguments.model, transformers.AutoModelForCausalLM, arguments.dtype).to(device)
        processor_files = _processor_files(arguments.model, transformers.utils.cached_file)
        pruning = Pruning(model, config, batches_of(calibration))

        used = "" if arguments.method == "magnitude" else f"{len(calibration)} to calibrate on and "
        print(f"Rows of {held_out.shape[1]} tokens: {used}{len(held_out)} held out.")
        if math.isnan(before := perplexity(model, held_out)):
            raise ValueError(f"{arguments.model} gives NaN before any pruning. In float16, try --dtype float32.")
        print(f"Held-out perplexity before: {before:.2f}", flush=True)
        masks = pruning.run(progress=True)["init_method"].values()
        size, kept = sum(mask.numel() for mask in masks), sum(map(count_true, masks))
        print(f"Pruned {size - kept:,} of the {size:,} weights in {len(masks)} layers ({1 - kept / size:.1%}).")
        print(f"Held-out perplexity after: {perplexity(model, held_out):.2f}", flush=True)
        for folder in earlier_partials:  # what has been there all this time is left over from a killed run
            shutil.rmtree(folder, ignore_errors=True)
        copy_processor = partial(_copy_files, processor_files)
        _write_folder(arguments.out, [model.save_pretrained, tokenizer.save_pretrained, copy_processor])
    print(f"Wrote {arguments.out}.")


def _check_options(arguments: argparse.Namespace, config: dict[str, Any]) -> None:
    if arguments.sparsity is None and ":" not in (arguments.pattern or ""):
        raise ValueError("--sparsity is missing. Give one, such as 0.5, or an N:M pattern, such as --pattern 2:4.")
    if (arguments.pattern or "").lower() == "units":
        raise ValueError("--pattern is 'units', which this command does not support: use prune and shrink, in Python.")
    parse_methods(config, is_calibrated=True)
    check_integer("--rows", arguments.rows, 1)
    check_integer("--test-rows", arguments.test_rows, 1)
    if arguments.context is not None:
        check_integer("--context", arguments.context, 2)


def _read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: byte {error.start} cannot be decoded.") from None
    if not text.strip():
        raise ValueError(f"{path} has no text.")
    return text


@contextmanager
def _quiet(logging: Any) -> Iterator[None]:
    """Transformers' advice concerns its own API. What matters of it is checked here."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)


def _load(name: str, auto_class: Any, **options: Any) -> Any:
    if Path(name).exists() and not Path(name, "config.json").exists():
        raise ValueError(f"{name} is not the folder of a Transformers model: it has no config.json.")
    try:
        return auto_class.from_pretrained(name, trust_remote_code=False, **options)
    except Exception as error:  # each file format and the hub raise their own
        source = name if Path(name).exists() else f"{name}, which is no folder here, from the hub"
        raise ValueError(f"Cannot load {source}. {auto_class.__name__}: {' '.join(str(error).split())}") from None


def _check_is_causal(name: str, settings: Any, transformers: Any) -> None:
    """Transformers would make a decoder of BERT, or of half of BART, and its perplexity would mean nothing."""
    is_masked = type(settings) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    is_encoder = is_masked and not getattr(settings, "is_decoder", False)
    if is_encoder or settings.is_encoder_decoder or type(settings) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(
            f"{name} is a {settings.model_type} model, and not a causal language model. Prune it in Python, with "
            "regrow.stateful.prune(model, config, batches)."
        )


def _load_model(name: str, auto_class: Any, dtype: str) -> Any:
    model, found = _load(name, auto_class, dtype=dtype, output_loading_info=True)
    if getattr(model.config, "quantization_config", None) is not None:
        raise ValueError(f"{name} is quantized. Prune the original model, and quantize afterwards.")
    if missing := sorted(found["missing_keys"]):
        raise ValueError(f"{name} has no weights for {listed(missing)}, which {a_type(model)} needs.")
    # Older files also hold constants that the model computes itself, such as attention masks.
    if unused := sorted(key for key in found["unexpected_keys"] if key.endswith("weight")):
        raise ValueError(
            f"{name} has weights that {a_type(model)} does not load, so the output would lack them: {listed(unused)}. "
            "Load it with its own class, and prune it in Python, with regrow.stateful.prune(model, config, batches)."
        )
    return model


def _processor_files(name: str, cached_file: Callable[[str, str], Any]) -> dict[str, str]:
    """The paths of the files that say how a model's images and sounds are prepared, by name."""
    paths = {}
    for file in _PROCESSOR_FILES:
        with suppress(OSError):  # most models have none
            paths[file] = cached_file(name, file)
    return paths


def _copy_files(paths: dict[str, str], folder: Path) -> None:
    for file, path in paths.items():
        shutil.copyfile(path, folder / file)


def _rows(arguments: argparse.Namespace, text: str, tokenizer: Any, settings: Any) -> tuple[Tensor, Tensor]:
    """Rows for calibration from the first four fifths of the text, and held-out rows from the last."""
    longest = getattr(settings, "max_position_embeddings", None)
    longest = longest if isinstance(longest, int) and longest > 0 else math.inf
    context = int(arguments.context or min(_CONTEXT, longest))
    if context > longest:
        raise ValueError(f"--context is {context}, but {arguments.model} takes at most {longest} tokens.")
    if set(tokenizer.get_vocab()) <= set(tokenizer.all_special_tokens):  # what Transformers makes of no files
        raise ValueError(f"{arguments.model} has no tokenizer. Save one there, with tokenizer.save_pretrained.")
    rows = token_rows(tokenizer, text, context)
    if len(rows) < 2:
        raise ValueError(
            f"{arguments.text} is too short: it needs two rows of {context} tokens, to calibrate on one and hold one "
            "out. Give a longer text, or a smaller --context."
        )
    if rows.max() >= settings.vocab_size:
        raise ValueError(
            f"The tokenizer of {arguments.model} gives the token id {int(rows.max())}, but the model's vocabulary has "
            f"only {settings.vocab_size} tokens. Save the model's own tokenizer with it."
        )
    held_out = max(len(rows) // 5, 1)
    return _spread(rows[:-held_out], arguments.rows), _spread(rows[-held_out:], arguments.test_rows)


def _spread(rows: Tensor, count: int) -> Tensor:
    """At most ``count`` of ``rows``, evenly spaced."""
    count = min(count, len(rows))
    return rows[torch.arange(count) * len(rows) // count]


def _check_can_write(out: Path) -> None:
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise ValueError(f"{out} exists, and is not an empty folder. Name a new folder to write.")
    target = Path(os.path.realpath(out))
    if os.path.ismount(target) or target == Path.cwd():
        raise ValueError(
            f"{out} is the current folder or a mount point, so the finished model cannot be moved there in one step. "
            "Name a new folder inside it."
        )
    try:
        os.rmdir(tempfile.mkdtemp(dir=next(parent for parent in target.parents if parent.exists())))
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(out)) from None


def _partial_folders(out: Path) -> list[Path]:
    """The folders that other runs have begun to fill for ``out``."""
    target = Path(os.path.realpath(out))
    return list(target.parent.glob(f".{glob.escape(target.name)}.{'?' * 8}.partial"))


def _write_folder(out: Path, savers: list[Callable[[Path], object]]) -> None:
    """Fill a folder beside ``out``, which takes its place once it is whole and on disk."""
    target = Path(os.path.realpath(out))
    unique_name = f"{target.name}.{secrets.token_hex(4)}"
    folder = target.with_name(f".{unique_name}.partial")
    folder.mkdir(parents=True)
    try:
        if target.is_dir():
            shutil.copymode(target, folder)
        for save in savers:
            save(folder)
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
