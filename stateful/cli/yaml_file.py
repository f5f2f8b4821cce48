"""Read and write a config's YAML: ``1e-3`` is a number, ``2:4`` is not, and a repeated key is an error."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import yaml

_TAG = "tag:yaml.org,2002:"
INTEGER = re.compile(r"[-+]?\d+(_\d+)*$", re.ASCII)
FLOAT = re.compile(r"[-+]?(\d+(_\d+)*(\.\d*)?|\.\d+)([eE][-+]?\d+)?$", re.ASCII)
_NOT_FINITE = re.compile(r"([-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN))$")
_QUOTE_GLOBS = """ Put a value that starts with * in quotes. A shell needs two pairs: --set 'KEY="*.bias"'."""
MAX_BYTES = 1_000_000
MAX_VALUES = 50_000
MAX_DEPTH = 50


class _Size(NamedTuple):
    """The size of a node with every alias in it written out."""

    values: int
    characters: int
    depth: int


class _Loader(yaml.SafeLoader):
    """Allows tabs between tokens, refuses repeated keys, and stops as soon as a document passes a limit."""

    def __init__(self, stream: bytes | str) -> None:
        super().__init__(stream)
        self.buffer = _plain_spaces(self.buffer)  # PyYAML has decoded all of it by now
        self._sizes: dict[yaml.Node, _Size] = {}
        self._values = self._characters = self._depth = self._deepest = 0

    def scan_to_next_token(self) -> None:
        super().scan_to_next_token()
        # Only block indentation must be spaces. JSON has none, since it is all inside braces.
        while self.peek() == "\t" and (self.flow_level or not self.allow_simple_key):
            self.forward()
            super().scan_to_next_token()

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        if isinstance(event, yaml.AliasEvent):
            alias: Any = super().compose_node(parent, index)
            if alias not in self._sizes:
                raise _error(f"the alias *{event.anchor} contains itself", event)
            self._count(self._sizes[alias], event)
            return alias
        values, characters, deepest = self._values, self._characters, self._deepest
        self._deepest = 0
        self._count(_Size(1, len(getattr(event, "value", "")), 1), event)
        self._depth += 1
        node: Any = super().compose_node(parent, index)
        self._depth -= 1
        self._sizes[node] = _Size(self._values - values, self._characters - characters, self._deepest - self._depth)
        self._deepest = max(self._deepest, deepest)
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:  # now, before a merge key brings in keys that may be overridden
            if isinstance(key, yaml.ScalarNode) and key.tag != f"{_TAG}merge":
                if key.value in seen:
                    raise _error(f"the key {key.value!r} is repeated", key)
                seen.add(key.value)
        return node

    def _count(self, size: _Size, event: yaml.Event) -> None:
        self._values += size.values
        self._characters += size.characters
        self._deepest = max(self._deepest, self._depth + size.depth)
        if problem := _past_a_limit(_Size(self._values, self._characters, self._deepest)):
            raise _error(problem, event)


def _past_a_limit(size: _Size) -> str | None:
    for found, limit, unit in (
        (size.values, MAX_VALUES, "keys and values"),
        (size.characters, MAX_BYTES, "characters"),
        (size.depth, MAX_DEPTH, "levels of nesting"),
    ):
        if found > limit:
            return f"a config has at most {limit:,} {unit}, with all aliases written out"
    return None


def check_size(data: Any, name: str) -> None:
    """Hold a config that was put together from several documents to the limits of one."""
    level, size = [data], _Size(0, 0, 0)
    while level:
        characters = sum(len(item) for item in level if isinstance(item, str))
        size = _Size(size.values + len(level), size.characters + characters, size.depth + 1)
        if problem := _past_a_limit(size):
            raise ValueError(f"{name}: {problem}.")
        lists = [[*item, *item.values()] if isinstance(item, dict) else item for item in level]
        level = [item for items in lists if isinstance(items, list) for item in items]


def _error(problem: str, place: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=place.start_mark)


def _plain_spaces(text: str) -> str:
    """Drop the tabs that end a line, and replace the no-break spaces of text that was copied from a web page."""
    text = re.sub(r"(?<![ \t])[ \t]++(?=[\r\n\0])", "", text)
    return re.sub(r"(^|(?<=[\r:,-]))[ \xa0]+", lambda spaces: " " * len(spaces[0]), text, flags=re.MULTILINE)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


# Only decimal numbers are recognized, and no dates. The dumper quotes any string that we or YAML 1.1 would convert.
_Loader.yaml_implicit_resolvers = {
    first: [(tag, form) for tag, form in resolvers if tag.removeprefix(_TAG) in ("bool", "null", "merge")]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
for _kind, _form in (("int", INTEGER), ("float", FLOAT), ("float", _NOT_FINITE)):
    _Loader.add_implicit_resolver(_TAG + _kind, _form, list("+-.0123456789"))
    _Dumper.add_implicit_resolver(_TAG + _kind, _form, list("+-.0123456789"))
_Loader.add_constructor(f"{_TAG}int", lambda loader, node: int(node.value))


def read_yaml(path: Path) -> Any:
    with path.open("rb") as file:
        return parse_yaml(file.read(MAX_BYTES + 1), str(path))


def parse_yaml(text: bytes | str, name: str) -> Any:
    """Read one document. Bytes are UTF-8, or UTF-16 with a byte-order mark."""
    if len(text) > MAX_BYTES:
        raise ValueError(f"{name} is too large: a config has at most {MAX_BYTES:,} bytes.")
    try:
        documents = [document for document in yaml.load_all(text, _Loader) if document is not None]
    except yaml.reader.ReaderError as error:
        raise ValueError(f"{name} is not UTF-8 text, at position {error.position}. Save the file as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hints = {
            "'\\t'": " Use spaces, not tabs.",
            "'`'": " Remove the code fence.",
            "but got '{'": " Put ${NAME} in quotes.",
            **dict.fromkeys(("undefined alias", "scanning an alias"), _QUOTE_GLOBS),
        }
        hint = "".join(hint for sign, hint in hints.items() if sign in f"{error.context} {error.problem}")
        raise ValueError(f"{name}{line}: {error.problem}.{hint}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise ValueError(f"{name} is not YAML: {str(error).splitlines()[0]}.") from None
    if len(documents) > 1:
        raise ValueError(f"{name} holds {len(documents)} documents, separated by '---', but a config is one.")
    return documents[0] if documents else None


def format_yaml(data: Any) -> str:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
