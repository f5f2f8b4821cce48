"""A config as a flat table of the settings that affect a run's results, and the ones in which several runs differ."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from .config_keys import FREE_ON_RESUME
from .config_values import Config, KeyPath, resolve_shares
from .environment import without_secrets
from .sparsity_section import split_seeds

Settings = dict[KeyPath, str]
"""Each value is text, and two values are the same setting exactly if their texts are equal."""

# The strings that need no quotes: a name, an absolute path, a percentage, or a pattern such as 2:4.
_PLAIN = re.compile(r"(?!(true|false|null|nan|inf)$)[^\W\d][\w./:*@ -]*(?<! )|/[\w./-]*|[\d.]+%|\d+[:x]\d+")


def settings_of(config: Config) -> Settings:
    """Leave out the seeds and what does not affect results, and spell what is left in one way."""
    ignored = ["seed", *FREE_ON_RESUME]
    if not config["callbacks"]:  # a callback may act on validation results, as early stopping does
        ignored.append("validate_every")
    sparsity, _ = split_seeds(config["sparsity"])
    kept = {key: value for key, value in config.items() if key not in ignored} | {"sparsity": sparsity}
    return dict(_flattened(resolve_shares(without_secrets(kept), None), ()))


def seeds_of(config: Config) -> tuple[str, ...]:
    """The run's seed, then that of its masks if it has its own."""
    _, seeds = split_seeds(config["sparsity"])
    return tuple(map(_text, (config["seed"], *seeds)))


def differences(groups: Sequence[Settings]) -> tuple[list[KeyPath], list[KeyPath]]:
    """Return the settings that tell the groups apart, and those that some groups lack and the rest agree on."""
    paths = list(dict.fromkeys(path for group in groups for path in group))
    values = {path: {group.get(path) for group in groups} for path in paths}
    labels = [path for path in paths if len(values[path] - {None}) > 1]

    def count_distinct(chosen: Sequence[KeyPath]) -> int:
        return len({tuple(group.get(path) for path in chosen) for group in groups})

    others: list[KeyPath] = []
    for path in paths:
        if len(values[path]) != 2 or None not in values[path]:
            continue
        if count_distinct([*labels, path]) > count_distinct(labels):
            labels.append(path)
        else:
            others.append(path)
    return labels, others


def in_order(value: str | None) -> tuple[int, float, str]:
    """A sort key that puts missing values first, then numbers by size, then the rest."""
    if value is None:
        return 0, 0, ""
    if re.fullmatch(r"-?\d+(\.\d*)?(e[-+]\d+)?%?", value):
        return 1, float(value.rstrip("%")), ""
    return 2, 0, value


def _flattened(value: Any, path: KeyPath) -> Iterator[tuple[KeyPath, str]]:
    if isinstance(value, dict) and path[-1:] != ("distribution",):  # the order of a budget's globs matters
        for key, item in value.items():
            yield from _flattened(item, (*path, str(key)))
    elif isinstance(value, list) and (path == ("callbacks",) or any(isinstance(item, dict) for item in value)):
        for index, item in enumerate(value):
            yield from _flattened(item, (*path, str(index)))
    elif value is not None or "args" in path:  # elsewhere, null is the same as leaving the key out
        yield path, _text(value)


def _text(value: Any) -> str:
    """Much as YAML's flow style writes it. A string that could be taken for anything else is quoted."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_text(key)}: {_text(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_text, value))}]"
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e16:
        return str(int(value))
    return value if isinstance(value, str) and _PLAIN.fullmatch(value) else repr(value)
