"""The config of ``regrow train``: read it, check it, and fill in its defaults."""

import copy
import inspect
import math
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

from ...pure.checks import check_flag, check_integer, check_keys, choose
from ..sparsity.selection import SETTINGS
from ..training.datasets import DATASETS
from ..training.models import LOSSES, MODELS
from ..training.precision import precision_name
from ..training.trainer import check_clipping
from .environment import VARIABLE, check_no_secrets
from .overrides import VERBATIM, Override, with_override
from .sparsity_section import DEFAULT_SECTION, for_algorithm, is_number, with_algorithm_defaults, with_number
from .yaml_file import FLOAT, INTEGER, check_size, parse_yaml, read_yaml

Config = dict[str, Any]

DEFAULTS: Config = {
    "model": "mlp",
    "data": "digits",
    "loss": "cross_entropy",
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
ADDED_LATER = ("precision", "accumulate", "callbacks")  # the runs of earlier releases saved every key but these

_BUILT_IN: dict[str, Mapping[str, Callable[..., Any]]] = {"model": MODELS, "data": DATASETS, "loss": LOSSES}
_TIME_SCALES = {"half_period", "timescale"}  # these may be longer than the run
_PERIODS = {"freq", *_TIME_SCALES, "validate_every", "checkpoint_every"}
_STEP_COUNTS = {"start", "stop", "steps", "total_steps", "milestones", *_PERIODS}
_SECTION_OF = dict.fromkeys(("lr", "momentum", "weight_decay"), "optimizer") | dict.fromkeys(SETTINGS, "sparsity")
_SHARE = re.compile(r"(\d+\.?\d*|\.\d+)\s*%", re.ASCII)
_WORDS = {"true": True, "false": False, "null": None, "none": None}


def load_config(path: Path | None, overrides: Sequence[Override] = ()) -> Config:
    """Return the config of a file, or the default one, with every key. Its paths are absolute."""
    folder = Path.cwd() if path is None else path.absolute().parent
    given = {} if path is None else _with_absolute_paths(_given(read_yaml(path), path), folder)
    if not has_every_key(given):  # earlier releases saved a rate beside its schedule
        _check_not_scheduled(long_form("optimizer", given.get("optimizer")), given)
    if overrides:
        given = _with_absolute_paths(_overridden(given, overrides), Path.cwd())
    return _complete(given, folder)


def for_new_run(config: Config) -> Config:
    """Return the config to save. A run that is resumed keeps the one that it saved, whatever the defaults are."""
    check_no_secrets(config)
    return config | {"sparsity": with_algorithm_defaults(config["sparsity"])}


def has_every_key(document: Config) -> bool:
    """Whether a config is complete, as a run of this release or an earlier one saves it."""
    return all(key in document or key in ADDED_LATER for key in DEFAULTS)


def saved_config(text: str, path: Path) -> Config:
    """Return the config in the checkpoint at ``path``, with the defaults of the keys that its release did not have."""
    return _complete(_given(parse_yaml(text, str(path)), path), path.absolute().parent)


def long_form(key: str, section: Any) -> Any:
    """Write out a section that was given in short, such as ``model: mlp`` or ``sparsity: 0.9``."""
    if key in (*_BUILT_IN, "optimizer") and isinstance(section, str):
        return {"type": section}
    if key == "sparsity" and is_number(section):
        return {"sparsity": section}
    if key == "callbacks" and section is not None:
        entries = [section] if isinstance(section, str | dict) else section
        if isinstance(entries, list):
            return [{"target": entry} if isinstance(entry, str) else entry for entry in entries]
    return section


def resolve_shares(value: Any, steps: int | None, key: str = "") -> Any:
    """Replace each percentage: by that share of ``steps`` where a step count is due, and elsewhere by a fraction.

    Without ``steps``, the shares of the run stay as they are.
    """
    if key in VERBATIM:
        return value
    if isinstance(value, dict):
        return {name: resolve_shares(item, steps, name) for name, item in value.items()}
    if isinstance(value, list):
        return [resolve_shares(item, steps, key) for item in value]
    if not (isinstance(value, str) and (match := _SHARE.fullmatch(value))):
        return value
    share = Fraction(match[1]) / 100
    if key not in _STEP_COUNTS:
        return float(share)
    if steps is None:
        return value
    if share > 1 and key not in _TIME_SCALES:
        raise ValueError(f"{key} is {value!r}, but a share of the run must be from 0% to 100%.")
    return max(math.floor(share * steps + Fraction(1, 2)), 1 if key in _PERIODS and share else 0)


def first_difference(ours: Any, theirs: Any, key: str = "") -> tuple[str, Any, Any] | None:
    """The first setting that would make two runs differ: its key, our value and theirs."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        names = [name for name in {**ours, **theirs} if key or name not in FREE_ON_RESUME]
        found = (first_difference(ours.get(name), theirs.get(name), f"{key}.{name}".lstrip(".")) for name in names)
        return next(filter(None, found), None)
    return None if ours == theirs else (key, ours, theirs)


def _given(document: Any, path: Path) -> Config:
    if not isinstance(document, dict):
        found = "is empty" if document is None else f"holds {document!r:.60}"
        raise ValueError(f"{path} {found}, but must hold keys and values, such as 'epochs: 10'.")
    return _normalized(document)


def _overridden(given: Config, overrides: Sequence[Override]) -> Config:
    """Apply the overrides in order. One that goes inside a section keeps the rest of it, or of its default."""
    paths = {".".join(override.path).lower() for override in overrides}
    sparsity_keys: set[str] = set()  # those that the overrides have set so far
    for override in overrides:
        if override.key == "sparsity":
            given = given | {"sparsity": _sparsity_for(override, given, sparsity_keys)}
            sparsity_keys.update(key.lower() for key in override.path[1:2])
            if len(override.path) == 1 and is_number(number := _normalized(override.value)):
                override = override._replace(value=with_number(given["sparsity"], number))
        elif len(override.path) > 1:
            given = given | {override.key: _section_for(override, given)}
        given = _normalized(with_override(given, override))
        check_size(given, f"--set {'.'.join(override.path):.60}")
    for ours, other in (("steps", "epochs"), ("epochs", "steps")):
        if ours in paths and other not in paths and given[ours] is not None:
            given[other] = None
    for override in (override for override in overrides if override.key == "optimizer"):
        settings = {override.path[1]: None} if len(override.path) > 1 else override.value
        _check_not_scheduled(_normalized(settings), given)
    return given


def _check_not_scheduled(optimizer: Any, config: Config) -> None:
    if isinstance(optimizer, dict) and isinstance(config.get("schedules"), dict):
        for key in optimizer.keys() & config["schedules"].keys():
            raise ValueError(
                f"optimizer.{key} would have no effect, because schedules.{key} replaces it. Leave it out, and put the "
                "value into the schedule."
            )


def _sparsity_for(override: Override, given: Config, kept: Collection[str]) -> Any:
    """The section that ``override`` goes into. ``kept`` has the keys that earlier overrides have set in it."""
    section = given.get("sparsity", DEFAULT_SECTION)
    if len(override.path) == 1 or not isinstance(section := long_form("sparsity", section), dict):
        return section
    inner = override.path[1].lower()
    if inner == "algorithm":
        return for_algorithm(section, str(override.value).lower(), kept)
    if len(override.path) > 2 and not isinstance(section.get(inner), dict | list):  # it changes a part of a default
        return with_algorithm_defaults(section)
    return section


def _section_for(override: Override, given: Config) -> Any:
    """The section that ``override`` goes into, without the keys that it makes obsolete."""
    key, inner = override.key, override.path[1].lower()
    section = long_form(key, given.get(key, copy.deepcopy(DEFAULTS.get(key))))
    if key == "callbacks" and section is None:
        return []
    if key not in _BUILT_IN or not isinstance(section, dict):
        return section
    if inner in ("type", "target"):  # a built-in's options and a target's arguments exclude each other
        return {name: value for name, value in section.items() if (name in ("target", "args")) == (inner == "target")}
    kind = section.get("type", DEFAULTS[key])
    if len(override.path) > 2 and "target" not in section and isinstance(kind, str) and kind in _BUILT_IN[key]:
        return {name: value for name, value in _options(key, kind).items() if isinstance(value, list)} | section
    return section


def _normalized(value: Any, key: str = "") -> Any:
    """Put keys in lower case, and read the numbers and flags that were saved in quotes."""
    if key in VERBATIM:
        return value
    if isinstance(value, dict) and key == "distribution":  # its keys are globs
        return {glob: _normalized(item) for glob, item in value.items()}
    if isinstance(value, dict):
        normalized = {}
        for name, item in value.items():
            lower = str(name).strip().lower()
            if lower in normalized:
                raise ValueError(f"The key {lower!r} is given twice, once as {name!r}.")
            normalized[lower] = _normalized(item, lower)
        return normalized
    if isinstance(value, list):
        return [_normalized(item, key) for item in value]
    if not isinstance(value, str) or (key == "callbacks" and value.lower() not in _WORDS):  # a target, in short
        return value
    if variable := VARIABLE.search(value):
        raise ValueError(f"{key} has {variable[0]}, but only args and paths read the environment. Use --set instead.")
    text = value.strip().lower()
    return int(text) if INTEGER.match(text) else float(text) if FLOAT.match(text) else _WORDS.get(text, text)


def _complete(given: Config, folder: Path) -> Config:
    if key := next((key for key in given if key in _SECTION_OF and key not in DEFAULTS), None):
        raise ValueError(f"The config has the unknown key {key!r}. Did you mean '{_SECTION_OF[key]}.{key}'?")
    check_keys("The config", given, DEFAULTS)
    config = copy.deepcopy(DEFAULTS) | given
    if given.get("steps") is not None and "epochs" not in given:
        config["epochs"] = None
    if (config["epochs"] is None) == (config["steps"] is None):
        raise ValueError(f"epochs is {config['epochs']} and steps is {config['steps']}, but exactly one must be set.")
    length = "epochs" if config["steps"] is None else "steps"
    for key, low, high in (
        (length, 1, math.inf),
        ("batch_size", 1, math.inf),
        ("accumulate", 1, 2**31),
        ("workers", 0, 1024),
        ("seed", 0, 2**62),
    ):
        config[key] = check_integer(key, config[key], low, high)
    for key in ("sparse_layers", "tensorboard"):
        check_flag(key, config[key])
    for key in ("validate_every", "checkpoint_every"):
        if config[key] is not None:
            check_integer(key, resolve_shares(config[key], 100, key), 1)
    check_clipping(config["clip_grad_norm"])
    config["precision"] = precision_name(config["precision"])

    for key in _BUILT_IN:
        if key != "loss" or config[key] is not None:  # a model may compute its own loss
            config[key] = _complete_section(key, long_form(key, config[key]))
    config["callbacks"] = _complete_callbacks(long_form("callbacks", config["callbacks"]))
    has_targets = config["callbacks"] or any("target" in (config[key] or ()) for key in _BUILT_IN)
    if config["code_folder"] is None and has_targets:
        config["code_folder"] = os.path.realpath(folder)
    for key in ("code_folder", "weights"):
        if config[key] is not None:
            _check_path(key, config[key])

    optimizer = long_form("optimizer", config["optimizer"])
    if not isinstance(optimizer, dict):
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


def _complete_section(key: str, section: Any) -> Config:
    """Complete ``model``, ``data`` or ``loss``: a built-in ``type`` with its options, or a ``target``."""
    if not isinstance(section, dict):
        raise ValueError(
            f"{key} is {section!r}, but must be one of {', '.join(_BUILT_IN[key])}, or have a 'type' or a 'target'."
        )
    if "target" in section:
        return _complete_target(key, section)
    kind = choose(f"{key}.type", section.get("type", DEFAULTS[key]), {name: name for name in _BUILT_IN[key]})
    options = _options(key, kind)
    check_keys(f"{key} (of type {kind})", section, ["type", *options, *([] if "type" in section else ["target"])])
    completed = {"type": kind} | {name: section.get(name, default) for name, default in options.items()}
    for name, value in completed.items():
        if value is inspect.Parameter.empty:
            raise ValueError(f"{key} (of type {kind}) needs the key {name!r}.")
    if "path" in completed:
        _check_path(f"{key}.path", completed["path"])
    return completed


def _complete_callbacks(entries: Any) -> list[Config]:
    if entries is not None and not (isinstance(entries, list) and all(isinstance(one, dict) for one in entries)):
        raise ValueError(
            f"callbacks is {entries!r:.60}, but must be a list such as [{{target: 'my_code:MyCallback'}}]."
        )
    return [_complete_target(f"callbacks.{index}", entry) for index, entry in enumerate(entries or ())]


def _complete_target(key: str, section: Config) -> Config:
    check_keys(key, section, ["target", "args"])
    if "target" not in section:
        raise ValueError(f"{key} needs the key 'target', such as 'my_code:MyCallback'.")
    arguments = {} if section.get("args") is None else section["args"]
    if not isinstance(arguments, dict) or not all(isinstance(name, str) for name in arguments):
        raise ValueError(f"{key}.args is {arguments!r}, but must give arguments by name, such as {{width: 512}}.")
    return {"target": section["target"], "args": arguments}


def _options(key: str, kind: str) -> Config:
    """The keys of a built-in model, data set or loss, with their defaults."""
    parameters = inspect.signature(_BUILT_IN[key][kind]).parameters.values()
    defaults = {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}
    return {name: list(value) if isinstance(value, tuple) else value for name, value in defaults.items()}


def _with_absolute_paths(given: Config, folder: Path) -> Config:
    def resolved(section: Config, *keys: str) -> Config:
        paths = {key: path for key in keys if isinstance(path := section.get(key), str) and path}
        paths = {key: path for key, path in paths.items() if not VARIABLE.match(path)}
        return section | {key: os.path.realpath(folder / os.path.expanduser(path)) for key, path in paths.items()}

    if isinstance(given.get("data"), dict):
        given = given | {"data": resolved(given["data"], "path")}
    return resolved(given, "code_folder", "weights")


def _check_path(key: str, path: object) -> None:
    if not isinstance(path, str) or not path:
        raise ValueError(f"{key} is {path!r}, but must be a path.")
