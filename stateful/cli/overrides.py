"""``--set key.path=value``: read the overrides, and apply them to a config."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...pure.masks.budgets.shares import matches
from .config_keys import BUILT_IN, DEFAULTS, normalized, options_of
from .config_values import VERBATIM, Config, KeyPath
from .sparsity_section import DEFAULT_SECTION, for_override, is_number, with_number
from .yaml_file import MAX_DEPTH, parse_yaml


class Override(NamedTuple):
    """A path, split at its dots, and the value to put there. The first part is in lower case."""

    path: KeyPath
    value: Any


def parse_override(text: str) -> Override:
    key, equals, source = (part.strip() for part in text.partition("="))
    path = [part.strip() for part in key.split(".")]
    if not equals or not all(path):
        raise ValueError(f"--set is {text!r:.60}, but must be KEY=VALUE, such as seed=1 or optimizer.lr=0.003.")
    if len(path) > MAX_DEPTH:
        raise ValueError(f"--set {key:.60}...: a config has at most {MAX_DEPTH} levels of nesting.")
    value = parse_yaml(source.encode(errors="surrogateescape"), f"--set {key:.60}")
    if value is None and source.lower() not in ("null", "~"):  # often a shell variable that is not set
        raise ValueError(f"--set is {text!r:.60}, which has no value. Give one after '=', or null for none.")
    return Override((path[0].lower(), *path[1:]), value)


def overridden(given: Config, overrides: Sequence[Override]) -> Config:
    """Apply the overrides in order. One that goes inside a section keeps the rest of it, or of its default."""
    sparsity_keys: set[str] = set()  # those that the overrides have set so far
    for path, value in overrides:
        key = path[0]
        if len(path) > 1:
            section = given.get(key, copy.deepcopy(DEFAULTS.get(key)))
            if key == "sparsity":
                section = for_override(section, path[1:], value, sparsity_keys)
                sparsity_keys.add(path[1].lower())
            elif key in BUILT_IN and isinstance(section, dict):
                section = _built_in_for(path, section)
            elif key == "callbacks" and section is None:
                section = []
            value = _replaced(section, path, 1, value)
        elif key == "sparsity" and is_number(number := normalized({key: value})[key]):
            value = with_number(given.get(key, DEFAULT_SECTION), number)
        given = normalized(given | {key: value})

    paths = [path for path, _ in overrides]
    for ours, other in (("steps", "epochs"), ("epochs", "steps")):
        if (ours,) in paths and (other,) not in paths and given[ours] is not None:
            given[other] = None
    for path, value in overrides:
        if path[0] == "optimizer":
            settings = {path[1]: value} if len(path) > 1 else value
            check_not_scheduled(normalized({"optimizer": settings})["optimizer"], given)
    return given


def check_not_scheduled(optimizer: Any, config: Config) -> None:
    """Refuse a setting of ``optimizer`` that one of the config's schedules would replace."""
    if isinstance(optimizer, dict) and isinstance(config.get("schedules"), dict):
        for key in optimizer.keys() & config["schedules"].keys():
            raise ValueError(
                f"optimizer.{key} would have no effect, because schedules.{key} replaces it. Leave it out, and put the "
                "value into the schedule."
            )


def _built_in_for(path: KeyPath, section: Config) -> Config:
    """The ``model``, ``data`` or ``loss`` that an override goes into, without the keys that it makes obsolete."""
    key, inner = path[0], path[1].lower()
    if inner == "target":
        return {name: value for name, value in section.items() if name in ("target", "args")}
    if inner == "type":
        return {name: value for name, value in section.items() if name not in ("target", "args")}
    kind = section.get("type", DEFAULTS[key]["type"])
    if len(path) > 2 and "target" not in section and isinstance(kind, str) and kind in BUILT_IN[key]:
        default_lists = {name: value for name, value in options_of(key, kind).items() if isinstance(value, list)}
        return default_lists | section
    return section


def _replaced(node: Any, path: KeyPath, depth: int, value: Any) -> Any:
    """Return a copy of ``node``, which is at ``path[:depth]``, with ``value`` at the rest of the path."""
    if depth == len(path):
        return value
    parents, part = path[:depth], path[depth]
    where = ".".join(parents)
    problem = f"Cannot set {'.'.join(path):.200}"
    if isinstance(node, list):
        if not (_is_index(part) and int(part) <= len(node)):
            raise ValueError(
                f"{problem}: {where} is a list of length {len(node)}. Name an entry by its index from 0, or add one "
                f"as {where}.{len(node)}."
            )
        index = int(part)
        entry = _replaced(node[index] if index < len(node) else None, path, depth + 1, value)
        return [*node[:index], entry, *node[index + 1 :]]
    is_verbatim = not VERBATIM.isdisjoint(parents)
    holds_globs = parents[-1] == "distribution" and not is_verbatim
    if node is None and _is_index(part) and not holds_globs:
        raise ValueError(f"{problem}: the config has no list {where}. Set the whole list: --set '{where}=[...]'.")
    if node is not None and not isinstance(node, dict):
        raise ValueError(
            f"{problem}: {where} is {node!r:.60}, which has no keys. Replace it whole: --set '{where}={{key: value}}'."
        )
    entries = node or {}
    if not holds_globs and not is_verbatim:
        path = (*parents, part.lower(), *path[depth + 1 :])
    key, end = _key_at(entries, path, depth, holds_globs)
    entry = _replaced(entries.get(key), path, end, value)
    if holds_globs and key not in entries:  # the first glob that matches wins, so it goes before any that covers it
        position = next((i for i, glob in enumerate(entries) if matches(key, str(glob))), len(entries))
        pairs = list(entries.items())
        return dict([*pairs[:position], (key, entry), *pairs[position:]])
    return entries | {key: entry}


def _key_at(entries: dict[Any, Any], path: KeyPath, depth: int, holds_globs: bool) -> tuple[Any, int]:
    """The key that ``path`` names at ``depth``, and the depth after it.

    A key may itself hold dots, as the glob ``fc1.weight`` and a schedule's ``betas.0`` do. The longest one that exists
    is taken.
    """
    keys = {str(key): key for key in entries}
    for end in range(len(path), depth, -1):
        name = ".".join(path[depth:end])
        if name in keys and (end == len(path) or isinstance(entries[keys[name]], dict | list)):
            return keys[name], end
    if holds_globs:
        end = len(path)
    elif path[:depth] == ("schedules",) and len(path) > 2 and _is_index(path[2]):
        end = 3
    else:
        end = depth + 1
    return ".".join(path[depth:end]), end


def _is_index(part: str) -> bool:
    return part.isascii() and part.isdigit() and len(part) < 10
