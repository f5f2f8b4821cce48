"""Read the config of ``regrow train``: from a file and its overrides, or from a run's checkpoint."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..files.checkpoint import read_checkpoint
from ..files.migrations import LATER_CONFIG_KEYS
from .config_keys import DEFAULTS, completed, normalized
from .config_values import Config, KeyPath, map_values
from .environment import VARIABLE, check_no_secrets
from .overrides import Override, check_not_scheduled, overridden
from .sparsity_section import with_algorithm_defaults
from .yaml_file import format_yaml, parse_yaml, read_yaml

_PATHS = [("code_folder",), ("weights",), ("data", "path")]


def load_config(path: Path | None, overrides: Sequence[Override] = ()) -> Config:
    """Return the config of a file, or the default one, with every key. Its paths are absolute."""
    folder = Path.cwd()
    given = {}
    if path is not None:
        folder = path.absolute().parent
        given = _with_absolute_paths(_given(read_yaml(path), path), folder)
    if not has_every_key(given):  # earlier releases saved a rate beside its schedule
        check_not_scheduled(given.get("optimizer"), given)
    return completed(_with_absolute_paths(overridden(given, overrides), Path.cwd()), folder)


def for_new_run(config: Config) -> Config:
    """Return the config to save. A run that is resumed keeps the one that it saved, whatever the defaults are."""
    check_no_secrets(config)
    config = config | {"sparsity": with_algorithm_defaults(config["sparsity"])}
    parse_yaml(format_yaml(config).encode(), "The config, written out in full")  # a resume must be able to read it
    return config


def has_every_key(document: Config) -> bool:
    """Whether a config is complete, as a run of this release or an earlier one saves it."""
    return all(key in document or key in LATER_CONFIG_KEYS for key in DEFAULTS)


def read_run_checkpoint(path: Path, *, mapped: bool = False) -> tuple[dict[str, Any], Config]:
    """Return a checkpoint of ``regrow train``, and its config with the defaults of any keys that it lacks."""
    checkpoint = read_checkpoint(path, mapped=mapped)
    if not isinstance(checkpoint.get("config"), str):
        raise ValueError(f"{path} was not saved by regrow train.")
    given = _given(parse_yaml(checkpoint["config"], str(path)), path)
    return checkpoint, completed(given, path.absolute().parent)


def held_out_name(config: Config) -> str:
    """What the data that a run validates on is called. The built-in data sets use their test split."""
    return "validation" if "target" in config["data"] else "test"


def _given(document: Any, path: Path) -> Config:
    if not isinstance(document, dict):
        found = "is empty" if document is None else f"holds {document!r:.60}"
        raise ValueError(f"{path} {found}, but must hold keys and values, such as 'epochs: 10'.")
    return normalized(document)


def _with_absolute_paths(given: Config, folder: Path) -> Config:
    def resolve(path: KeyPath, value: Any) -> Any:
        if path in _PATHS and isinstance(value, str) and value and not VARIABLE.match(value):
            return os.path.realpath(folder / os.path.expanduser(value))
        return value

    return map_values(given, resolve)
