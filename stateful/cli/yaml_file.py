"""Read and write a config's YAML: ``1e-3`` is a number, ``2:4`` is not, and a repeated key is an error."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

_TAG = "tag:yaml.org,2002:"
INTEGER = re.compile(r"[-+]?\d+(_\d+)*$", re.ASCII)
FLOAT = re.compile(r"[-+]?(\d+(_\d+)*(\.\d*)?|\.\d+)([eE][-+]?\d+)?$", re.ASCII)
_NOT_FINITE = re.compile(r"([-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN))$")
_PASTED_SPACES = re.compile(r"(^|(?<=[\r:,-]))[ \xa0]+", re.MULTILINE)  # as in text that was copied from a web page
MAX_BYTES = 1_000_000
MAX_VALUES = 50_000
MAX_DEPTH = 50
_LIMITS = (
    f"a config has at most {MAX_VALUES:,} keys and values, {MAX_BYTES:,} characters and {MAX_DEPTH} levels of nesting, "
    "with all aliases written out"
)
_HINTS = {  # by a part of PyYAML's message
    "'\\t'": " Use spaces, not tabs.",
    "but got '{'": " Put ${NAME} in quotes.",
    "mapping values are": " Check the indentation, quote a value that holds ': ', and start a comment with #, not //.",
    " alias": """ Put a value that starts with * in quotes. A shell needs two pairs: --set 'KEY="*.bias"'.""",
}


class _Loader(yaml.SafeLoader):
    """Accepts tabs between tokens and no-break spaces, and checks a document before its aliases are written out."""

    def __init__(self, stream: bytes | str) -> None:
        super().__init__(stream)
        self.buffer = _PASTED_SPACES.sub(lambda spaces: " " * len(spaces[0]), self.buffer)  # the decoded text

    def scan_to_next_token(self) -> None:
        super().scan_to_next_token()
        # Only block indentation must be spaces. JSON has none, since it is all inside braces.
        while self.peek() == "\t" and (self.flow_level or not self.allow_simple_key):
            self.forward()
            super().scan_to_next_token()

    def construct_document(self, node: yaml.Node) -> Any:
        characters = 0
        for count, (inner, depth) in enumerate(_nodes(node), 1):
            if isinstance(inner, yaml.ScalarNode):
                characters += len(inner.value)
            if count > MAX_VALUES or characters > MAX_BYTES or depth > MAX_DEPTH:
                raise OverflowError(_LIMITS)
        return super().construct_document(node)


def _nodes(node: yaml.Node, depth: int = 1) -> Iterator[tuple[yaml.Node, int]]:
    """Yield each node with its depth, once for each alias of it. Refuse a repeated key."""
    yield node, depth
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            yield from _nodes(item, depth + 1)
    elif isinstance(node, yaml.MappingNode):
        seen = set()
        for key, value in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != f"{_TAG}merge":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value!r} is repeated", problem_mark=key.start_mark)
                seen.add(key.value)
            yield from _nodes(key, depth + 1)
            yield from _nodes(value, depth + 1)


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
    except (OverflowError, RecursionError):
        raise ValueError(f"{name}: {_LIMITS}.") from None
    except yaml.reader.ReaderError as error:
        raise ValueError(f"{name} is not UTF-8 text, at position {error.position}. Save the file as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = "".join(hint for part, hint in _HINTS.items() if part in f"{error.context} {error.problem}")
        raise ValueError(f"{name}{line}: {error.problem}.{hint}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise ValueError(f"{name} is not YAML: {str(error).splitlines()[0]}.") from None
    if len(documents) > 1:
        raise ValueError(f"{name} holds {len(documents)} documents, separated by '---', but a config is one.")
    return documents[0] if documents else None


def format_yaml(data: Any) -> str:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
