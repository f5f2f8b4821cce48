"""The keys of a config: their defaults, their spellings, and the checks of their values."""

import copy
import inspect
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ...pure.checks import as_list, check_flag, check_integer, check_keys, choose
from ...pure.config.sparsity_config import KEYS
from ..training.datasets import DATASETS
from ..training.models import LOSSES, MODELS
from ..training.trainer import check_clipping
from .config_values import VERBATIM, Config, resolve_shares
from .environment import VARIABLE
from .sparsity_section import DEFAULT_SECTION
from .yaml_file import FLOAT, INTEGER

DEFAULTS: Config = {
    "model": {"type": "mlp"},
    "data": {"type": "digits"},
    "loss": {"type": "cross_entropy"},
    "code_folder": None,
    "weights": None,
    "optimizer": {"type": "adam", "lr": 0.01},
    "schedules": {},
    "clip_grad_norm": None,
    "sparsity": DEFAULT_SECTION,
    "sparse_layers": False,
    "epochs": 40,
    "steps": None,
    "batch_size": 64,
    "seed": 0,
    "device": "cpu",
    "workers": 0,
    "validate_every": None,
    "checkpoint_every": None,
    "tensorboard": False,
    "precision": "float32",
    "accumulate": 1,
    "callbacks": [],
}
FREE_ON_RESUME = ("code_folder", "device", "workers", "checkpoint_every", "tensorboard")
BUILT_IN: dict[str, Mapping[str, Callable[..., Any]]] = {"model": MODELS, "data": DATASETS, "loss": LOSSES}

_SECTION_OF = dict.fromkeys(("lr", "momentum", "weight_decay"), "optimizer") | dict.fromkeys(KEYS, "sparsity")
_WORDS = {"true": True, "false": False, "null": None, "none": None}


def normalized(given: Config) -> Config:
    """Spell a config in one way, and write out the sections that were given in short, such as ``model: mlp``."""
    config = _respelled(given, "")
    for key in (*BUILT_IN, "optimizer"):
        if isinstance(config.get(key), str):
            config[key] = {"type": config[key]}
    if isinstance(config.get("callbacks"), str | dict):
        config["callbacks"] = [config["callbacks"]]
    if isinstance(config.get("callbacks"), list):
        config["callbacks"] = [{"target": one} if isinstance(one, str) else one for one in config["callbacks"]]
    return config


def _respelled(value: Any, key: str) -> Any:
    """Put keys and names in lower case, and read the numbers and flags that were saved in quotes."""
    if key in VERBATIM:
        return value
    if isinstance(value, dict) and key == "distribution":  # its keys are globs
        return {glob: _respelled(item, "") for glob, item in value.items()}
    if isinstance(value, dict):
        entries = {}
        for name, item in value.items():
            lower = str(name).strip().lower()
            if lower in entries:
                raise ValueError(f"The key {lower!r} is given twice, once as {name!r}.")
            entries[lower] = _respelled(item, lower)
        return entries
    if isinstance(value, list):
        return [_respelled(item, key) for item in value]
    if not isinstance(value, str) or (key == "callbacks" and value.lower() not in _WORDS):  # a target, in short
        return value
    if variable := VARIABLE.search(value):
        raise ValueError(f"{key} has {variable[0]}, but only args and paths read the environment. Use --set instead.")
    text = value.strip().lower()
    if INTEGER.match(text):
        return int(text)
    return float(text) if FLOAT.match(text) else _WORDS.get(text, text)


def completed(given: Config, folder: Path) -> Config:
    """Check a `normalized` config, and fill in its defaults. ``folder`` is the default of ``code_folder``."""
    for key in given:
        if key in _SECTION_OF and key not in DEFAULTS:
            raise ValueError(f"The config has the unknown key {key!r}. Did you mean '{_SECTION_OF[key]}.{key}'?")
    check_keys("The config", given, DEFAULTS)
    config = copy.deepcopy(DEFAULTS) | given
    if given.get("steps") is not None and "epochs" not in given:
        config["epochs"] = None
    _check_numbers_and_flags(config)
    for key in BUILT_IN:
        if key != "loss" or config[key] is not None:  # a model may compute its own loss
            config[key] = _completed_section(key, config[key])
    entries = [] if config["callbacks"] is None else as_list("callbacks", config["callbacks"])
    config["callbacks"] = [_completed_target(f"callbacks.{index}", entry) for index, entry in enumerate(entries)]
    has_targets = config["callbacks"] or any("target" in (config[key] or ()) for key in BUILT_IN)
    if config["code_folder"] is None and has_targets:
        config["code_folder"] = os.path.realpath(folder)
    for key, path in paths_of(config).items():
        if not isinstance(path, str) or not path:
            raise ValueError(f"{key} is {path!r}, but must be a path.")

    if not isinstance(optimizer := config["optimizer"], dict):
        raise ValueError(f"optimizer is {optimizer!r}, but must be a name, or keys such as {{type: adam, lr: 0.01}}.")
    if config["schedules"] is None:
        config["schedules"] = {}
    if not isinstance(config["schedules"], dict):
        raise ValueError(f"schedules is {config['schedules']!r}, but must give a schedule for each key, such as lr.")
    unscheduled = {key: value for key, value in optimizer.items() if key not in config["schedules"]}
    config["optimizer"] = {"type": DEFAULTS["optimizer"]["type"]} | unscheduled
    if config["sparse_layers"] and config["sparsity"] is None:
        raise ValueError("sparse_layers is true, but sparsity is null. Set a sparsity, or turn sparse_layers off.")
    return config


def _check_numbers_and_flags(config: Config) -> None:
    """Whole numbers such as ``1e3`` become ints, in place."""
    if (config["epochs"] is None) == (config["steps"] is None):
        raise ValueError(f"epochs is {config['epochs']} and steps is {config['steps']}, but exactly one must be set.")
    length = "epochs" if config["steps"] is None else "steps"
    ranges = {length: [1], "batch_size": [1], "accumulate": [1, 2**31], "workers": [0, 1024], "seed": [0, 2**62]}
    for key, bounds in ranges.items():
        config[key] = check_integer(key, config[key], *bounds)
    for key in ("sparse_layers", "tensorboard"):
        check_flag(key, config[key])
    for key in ("validate_every", "checkpoint_every"):
        if config[key] is not None:
            check_integer(key, resolve_shares({key: config[key]}, 100)[key], 1)
    check_clipping(config["clip_grad_norm"])


def _completed_section(key: str, section: Any) -> Config:
    """Complete ``model``, ``data`` or ``loss``: a built-in ``type`` with its options, or a ``target``."""
    if not isinstance(section, dict):
        raise ValueError(f"{key} is {section!r}, but must be one of {', '.join(BUILT_IN[key])}, or have a 'target'.")
    if "target" in section:
        return _completed_target(key, section)
    kind = choose(f"{key}.type", section.get("type", DEFAULTS[key]["type"]), {name: name for name in BUILT_IN[key]})
    options = options_of(key, kind)
    check_keys(f"{key} (of type {kind})", section, ["type", *options, *([] if "type" in section else ["target"])])
    filled = {"type": kind} | {name: section.get(name, default) for name, default in options.items()}
    for name, value in filled.items():
        if value is inspect.Parameter.empty:
            raise ValueError(f"{key} (of type {kind}) needs the key {name!r}.")
    return filled


def _completed_target(key: str, section: Any) -> Config:
    if not isinstance(section, dict) or "target" not in section:
        raise ValueError(f"{key} needs the key 'target', such as 'my_code:MyCallback'.")
    check_keys(key, section, ["target", "args"])
    arguments = {} if section.get("args") is None else section["args"]
    if not isinstance(arguments, dict) or not all(isinstance(name, str) for name in arguments):
        raise ValueError(f"{key}.args is {arguments!r}, but must give arguments by name, such as {{width: 512}}.")
    return {"target": section["target"], "args": arguments}


def options_of(key: str, kind: str) -> Config:
    """The keys of a built-in model, data set or loss, with their defaults."""
    parameters = inspect.signature(BUILT_IN[key][kind]).parameters.values()
    defaults = {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}
    return {name: list(value) if isinstance(value, tuple) else value for name, value in defaults.items()}


def paths_of(config: Config) -> dict[str, Any]:
    """The files and folders that a run reads, by key."""
    paths = {key: config[key] for key in ("code_folder", "weights") if config[key] is not None}
    return paths | ({"data.path": config["data"]["path"]} if "path" in config["data"] else {})
