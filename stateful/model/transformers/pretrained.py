"""Load a causal language model and its tokenizer, from a folder or the hub. No code that comes with them is run."""

import contextlib
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers

from ....pure.checks import a_type, listed
from ...files.stored import StoredTensor, tie_key
from ...files.weight_file import open_weights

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
_IN_PYTHON = "in Python, with regrow.stateful.prune(model, config, batches)"


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Silence Transformers' advice, which concerns its own API. What matters of it is checked here."""
    logging: Any = transformers.utils.logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)


def load_text_config(name: str) -> Any:
    """The config of the model's language part. Transformers would also make a decoder of BERT, which is refused."""
    config = _load(name, transformers.AutoConfig)
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    if is_encoder or config.is_encoder_decoder or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(
            f"{name} is a {config.model_type} model, and not a causal language model. Prune it {_IN_PYTHON}."
        )
    return config.get_text_config()


def load_tokenizer(name: str) -> Any:
    """The model's tokenizer."""
    tokenizer = _load(name, transformers.AutoTokenizer)
    if set(tokenizer.get_vocab()) <= set(tokenizer.all_special_tokens):  # what Transformers makes of no files
        raise ValueError(f"{name} has no tokenizer. Save one there, with tokenizer.save_pretrained.")
    return tokenizer


def load_model(name: str, dtype: str) -> Any:
    """The model, with exactly the weights that its files hold."""
    model, found = _load(name, transformers.AutoModelForCausalLM, dtype=dtype, output_loading_info=True)
    if getattr(model.config, "quantization_config", None) is not None:
        raise ValueError(f"{name} is quantized. Prune the original model, and quantize afterwards.")
    if missing := sorted(found["missing_keys"]):
        raise ValueError(f"{name} has no weights for {listed(missing)}, which {a_type(model)} needs.")
    unused = listed(sorted(key for key in found["unexpected_keys"] if not _CONSTANT.search(key)))
    if lost := unused or _unreported_weights(name, model):
        raise ValueError(
            f"{name} has weights that {a_type(model)} does not load, so the output would lack them: {lost}. "
            f"Load it with its own class, and prune it {_IN_PYTHON}."
        )
    return model


def _unreported_weights(name: str, model: Any) -> str | None:
    """Some classes leave out parts of the files without reporting them. Loading also renames, so sizes are compared."""
    folder = Path(str(transformers.utils.cached_file(name, "config.json"))).parent
    entries = open_weights(next((folder / file for file in _WEIGHT_FILES if (folder / file).exists()), folder)).entries
    tensors = {value for key, value in entries.items() if isinstance(value, StoredTensor) and not _CONSTANT.search(key)}
    stored = sum(math.prod(tensor.shape) for tensor in tensors)
    loaded = [value for key, value in model.state_dict().items() if not _CONSTANT.search(key)]
    surplus = stored - sum({tie_key(value): value.numel() for value in loaded}.values())
    if surplus <= 0 or stored == sum(value.numel() for value in loaded):  # a file may hold tied weights twice
        return None
    return f"{surplus:,} values, such as those of a vision tower or of multi-token prediction"


def processor_files(name: str) -> dict[str, Any]:
    """The paths of the files that say how a model's images and sounds are prepared, by name."""
    paths = {}
    for file in _PROCESSOR_FILES:
        with contextlib.suppress(OSError):  # most models have none
            paths[file] = transformers.utils.cached_file(name, file)
    return paths


def _load(name: str, auto_class: Any, **options: Any) -> Any:
    if Path(name).exists() and not Path(name, "config.json").exists():
        raise ValueError(f"{name} is not the folder of a Transformers model: it has no config.json.")
    try:
        return auto_class.from_pretrained(name, trust_remote_code=False, **options)
    except Exception as error:  # each file format and the hub raise their own
        source = name if Path(name).exists() else f"{name}, which is no folder here, from the hub"
        raise ValueError(f"Cannot load {source}. {auto_class.__name__}: {' '.join(str(error).split())}") from None
