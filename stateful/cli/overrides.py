"""``--set key.path=value``: read one override, and find the place in a config that its path names."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ...pure.masks.budgets.shares import matches
from .yaml_file import MAX_DEPTH, parse_yaml

VERBATIM = {"args", "target", "path", "weights", "code_folder", "param_filter", "exclude"}
"""The keys whose values keep their letter case, and in which no percentage is resolved."""


class Override(NamedTuple):
    """A path, split at its dots, and the value to put there. The first part is in lower case."""

    path: tuple[str, ...]
    value: Any

    @property
    def key(self) -> str:
        return self.path[0]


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


def with_override(config: Mapping[str, Any], override: Override) -> dict[str, Any]:
    """Return a copy of ``config`` with the value in place. Parts that a YAML alias shares stay as they are."""
    return _replaced(config, (), override.path, override.value)


def _replaced(node: Any, done: tuple[str, ...], rest: Sequence[str], value: Any) -> Any:
    """``done`` is the path to ``node``, and ``rest`` the path from there to the value."""
    if not rest:
        return value
    where, problem = ".".join(done), f"Cannot set {'.'.join((*done, *rest)):.200}"
    if isinstance(node, list):
        if not (_is_index(rest[0]) and int(rest[0]) <= len(node)):
            raise ValueError(
                f"{problem}: {where} is a list of length {len(node)}. Name an entry by its index from 0, or add one "
                f"as {where}.{len(node)}."
            )
        index = int(rest[0])
        entry = _replaced(node[index] if index < len(node) else None, (*done, rest[0]), rest[1:], value)
        return [*node[:index], entry, *node[index + 1 :]]
    holds_globs = done[-1:] == ("distribution",) and VERBATIM.isdisjoint(done)
    if node is None and _is_index(rest[0]) and not holds_globs:
        raise ValueError(f"{problem}: the config has no list {where}. Set the whole list: --set '{where}=[...]'.")
    if node is not None and not isinstance(node, Mapping):
        raise ValueError(
            f"{problem}: {where} is {node!r:.60}, which has no keys. Replace it whole: --set '{where}={{key: value}}'."
        )
    entries = dict(node or {})
    if not holds_globs and VERBATIM.isdisjoint(done):
        rest = [part.lower() for part in rest[:1]] + list(rest[1:])
    key, length = _existing_key(entries, rest) or _new_key(done, rest, holds_globs)
    entry = _replaced(entries.get(key), (*done, str(key)), rest[length:], value)
    if holds_globs and key not in entries:  # the first glob that matches wins, so it goes before any that covers it
        position = next((i for i, glob in enumerate(entries) if matches(key, str(glob))), len(entries))
        pairs = list(entries.items())
        return dict([*pairs[:position], (key, entry), *pairs[position:]])
    return entries | {key: entry}


def _existing_key(entries: Mapping[Any, Any], path: Sequence[str]) -> tuple[Any, int] | None:
    """The longest key that ``path`` starts with and can go on from, and how many parts of the path it spans."""
    keys = {str(key): key for key in entries}
    for length in range(len(path), 0, -1):
        name = ".".join(path[:length])
        if name in keys and (length == len(path) or isinstance(entries[keys[name]], Mapping | list)):
            return keys[name], length
    return None


def _new_key(done: tuple[str, ...], path: Sequence[str], holds_globs: bool) -> tuple[str, int]:
    """A key may itself hold dots: a glob such as ``fc1.weight``, or a schedule's ``betas.0``."""
    is_indexed = done == ("schedules",) and len(path) > 1 and _is_index(path[1])
    length = len(path) if holds_globs else 2 if is_indexed else 1
    return ".".join(path[:length]), length


def _is_index(part: str) -> bool:
    return part.isascii() and part.isdigit() and len(part) < 10
