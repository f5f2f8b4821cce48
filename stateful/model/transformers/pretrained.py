"""Load and save a text model with its tokenizer. It comes from a folder or the hub, and its code is never run."""

import contextlib
import logging
import math
import re
import shutil
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import transformers
from transformers.conversion_mapping import get_model_conversion_mapping

from ....pure.checks import a_type, listed
from ...files.stored import StoredTensor, tie_key
from ...files.weight_file import open_weights
from ...host.warning import warn
from .disk import match_ordinary_loading
from .sentence_folders import sentence_files

_PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
    "chat_template.json",
)
_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
# Older files also hold constants that the model now computes itself.
_CONSTANT = re.compile(
    r"(^|\.)((attn|attention|crossattention)\.bias|masked_bias|causal_mask|inv_freq|(cos|sin)_cached|position_ids"
    r"|_float_tensor|version)$"
)
_SMALLEST_SHARD = 100_000_000  # bytes. A shard is in memory while it is written.
_IN_PYTHON = "in Python, with regrow.stateful.prune(model, config, batches)"
_USE_SPEEDUP = "To make a text classifier or an encoder faster, use --speedup."


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Silence the advice of Transformers and Accelerate, which concerns their API. What matters is checked here."""
    transformers.utils.logging.get_verbosity()  # the first call sets its logger up
    levels = {logger: logger.level for logger in map(logging.getLogger, ("transformers", "accelerate"))}
    try:
        for logger in levels:
            logger.setLevel(logging.ERROR)
        yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)


def load_config(name: str) -> Any:
    """The model's config. A quantized model is refused."""
    config = _load(name, transformers.AutoConfig)
    if any(getattr(one, "quantization_config", None) is not None for one in (config, config.get_text_config())):
        raise ValueError(f"{name} is quantized. Prune the original model, and quantize afterwards.")
    return config


def load_text_config(name: str) -> Any:
    """The config of the model's language part. Transformers would also make a decoder of BERT, which is refused."""
    config = load_config(name)
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    if is_encoder or config.is_encoder_decoder or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(
            f"{name} is a {config.model_type} model, and not a causal language model. Prune it {_IN_PYTHON}. "
            f"{_USE_SPEEDUP}"
        )
    return config.get_text_config()


def load_tokenizer(name: str) -> Any:
    """The model's tokenizer."""
    tokenizer = _load(name, transformers.AutoTokenizer)
    if set(tokenizer.get_vocab()) <= set(tokenizer.all_special_tokens):  # what Transformers makes of no files
        raise ValueError(f"{name} has no tokenizer. Save one there, with tokenizer.save_pretrained.")
    return tokenizer


def load_model(name: str, dtype: str, offload_folder: Path | None = None) -> Any:
    """The causal language model, with exactly the weights that its files hold.

    With an ``offload_folder``, the weights stay in their files. Those that loading converts are written to that folder.
    """
    options = {} if offload_folder is None else {"device_map": {"": "disk"}, "offload_folder": offload_folder}
    model, found = _load(name, transformers.AutoModelForCausalLM, dtype=dtype, output_loading_info=True, **options)
    _refuse_missing(name, model, found["missing_keys"])
    match_ordinary_loading(model)
    if lost := _unloaded_weights(name, model, found["unexpected_keys"]):
        raise ValueError(f"{lost} Load it with its own class, and prune it {_IN_PYTHON}. {_USE_SPEEDUP}")
    return model


def load_as(name: str, model_class: Any, dtype: str) -> Any:
    """The model in memory. An encoder's files often lack its unused pooler, or hold the heads of its pretraining."""
    model, found = _load(name, model_class, dtype=dtype, output_loading_info=True)
    _refuse_missing(name, model, [key for key in found["missing_keys"] if not key.startswith("pooler.")])
    if lost := _unloaded_weights(name, model, found["unexpected_keys"]):
        warn(lost)
    return model


def _refuse_missing(name: str, model: Any, keys: Iterable[str]) -> None:
    if missing := sorted(keys):
        raise ValueError(f"{name} has no weights for {listed(missing)}, which {a_type(model)} needs.")


def _unloaded_weights(name: str, model: Any, unexpected: Iterable[str]) -> str | None:
    """A sentence that names the stored weights which the model has not loaded, if there are any."""
    lost = listed(sorted(key for key in unexpected if not _CONSTANT.search(key))) or _unreported_weights(name, model)
    return lost and f"{name} has weights that {a_type(model)} does not load, so the output would lack them: {lost}."


def save_folder(model: Any, tokenizer: Any, files: dict[str, Path], folder: Path) -> None:
    """Write the model and its tokenizer, and copy the ``files`` that ``extra_files`` has found."""
    _save_model(model, folder)
    tokenizer.save_pretrained(folder)
    for name, path in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, folder / name)


def _save_model(model: Any, folder: Path) -> None:
    """Write the model in shards that are not much larger than its largest weight."""
    shard_size = max(_SMALLEST_SHARD, *(param.nbytes for param in model.parameters()))
    # Transformers restores the stored form of each shard by itself, so it would fuse only a part of a split weight.
    is_split = any(len(conversion.target_patterns) > 1 for conversion in get_model_conversion_mapping(model))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Attempting to save a model with offloaded modules")
        model.save_pretrained(folder, max_shard_size=shard_size, save_original_format=not is_split)


def model_files(name: str) -> list[Path]:
    """The files that may hold the model's config and its weights."""
    patterns = ("config.json", "*.index.json", "*.safetensors", "pytorch_model*.bin")
    return sorted(path for pattern in patterns for path in _folder_of(name).glob(pattern))


def _folder_of(name: str) -> Path:
    return Path(str(transformers.utils.cached_file(name, "config.json"))).parent


def _unreported_weights(name: str, model: Any) -> str | None:
    """Some classes leave out parts of the files without reporting them. Loading also renames, so sizes are compared."""
    folder = _folder_of(name)
    entries = open_weights(next((folder / file for file in _WEIGHT_FILES if (folder / file).exists()), folder)).entries
    tensors = {value for key, value in entries.items() if isinstance(value, StoredTensor) and not _CONSTANT.search(key)}
    stored = sum(math.prod(tensor.shape) for tensor in tensors)
    loaded = [value for key, value in model.state_dict(keep_vars=True).items() if not _CONSTANT.search(key)]
    surplus = stored - sum({tie_key(value): value.numel() for value in loaded}.values())
    if surplus <= 0 or stored == sum(value.numel() for value in loaded):  # a file may hold tied weights twice
        return None
    return f"{surplus:,} values, such as those of a vision tower or of multi-token prediction"


def extra_files(name: str) -> dict[str, Path]:
    """The files that say how images and sounds are prepared, and those of sentence-transformers, by name."""
    paths = {}
    for file in (*_PROCESSOR_FILES, "modules.json"):
        with contextlib.suppress(OSError):  # most models have none
            paths[file] = Path(str(transformers.utils.cached_file(name, file)))
    return paths | sentence_files(name) if "modules.json" in paths else paths


def _load(name: str, auto_class: Any, **options: Any) -> Any:
    if Path(name).exists() and not Path(name, "config.json").exists():
        raise ValueError(f"{name} is not the folder of a Transformers model: it has no config.json.")
    try:
        return auto_class.from_pretrained(name, trust_remote_code=False, **options)
    except Exception as error:  # each file format and the hub raise their own
        source = name if Path(name).exists() else f"{name}, which is no folder here, from the hub"
        raise ValueError(f"Cannot load {source}. {auto_class.__name__}: {' '.join(str(error).split())}") from None
