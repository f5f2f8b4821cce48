"""YAML as people mean it: ``1e-3`` is a number, ``2:4`` is not, and a repeated key is a mistake."""

import re
from pathlib import Path
from typing import Any

import yaml

_TAG = "tag:yaml.org,2002:"
INTEGER = re.compile(r"[-+]?\d+(_\d+)*$", re.ASCII)
FLOAT = re.compile(r"[-+]?(\d+(_\d+)*(\.\d*)?|\.\d+)([eE][-+]?\d+)?$", re.ASCII)
_NOT_FINITE = re.compile(r"([-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN))$")


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != f"{_TAG}merge":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"the key {key.value!r} is repeated", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


# YAML 1.1's numbers and dates give way to plain decimal ones. The dumper quotes what either reading would change.
_Loader.yaml_implicit_resolvers = {
    first: [(tag, form) for tag, form in resolvers if tag.removeprefix(_TAG) in ("bool", "null", "merge")]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
for _kind, _form in (("int", INTEGER), ("float", FLOAT), ("float", _NOT_FINITE)):
    _Loader.add_implicit_resolver(_TAG + _kind, _form, list("+-.0123456789"))
    _Dumper.add_implicit_resolver(_TAG + _kind, _form, list("+-.0123456789"))
_Loader.add_constructor(f"{_TAG}int", lambda loader, node: int(node.value))


def read_yaml(path: Path) -> Any:
    """Read UTF-8, or UTF-16 with a byte-order mark."""
    data = path.read_bytes()
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise ValueError(f"{path}, line {line}: the text is not UTF-8. Save the file as UTF-8.") from None
    return parse_yaml(text, str(path))


def parse_yaml(text: str, name: str) -> Any:
    text = re.sub(r"[ \t]+(?=\r|$)", "", text, flags=re.MULTILINE)  # PyYAML refuses a tab at the end of a line
    # Text copied from a web page has no-break spaces where YAML needs plain ones.
    text = re.sub(r"(^|(?<=[\r:,-]))[ \xa0]+", lambda spaces: " " * len(spaces[0]), text, flags=re.MULTILINE)
    try:
        documents = [document for document in yaml.load_all(text, _Loader) if document is not None]
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hints = {
            "'\\t'": " Use spaces, not tabs.",
            "'`'": " Remove the code fence.",
            "alias": " Put a value that starts with * in quotes.",
        }
        hint = "".join(hint for sign, hint in hints.items() if sign in f"{error.context} {error.problem}")
        raise ValueError(f"{name}{line}: {error.problem}.{hint}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ValueError(f"{name} is not YAML: {str(error).splitlines()[0]}.") from None
    if len(documents) > 1:
        raise ValueError(f"{name} holds {len(documents)} documents, parted by '---', but a config is one.")
    return documents[0] if documents else None


def format_yaml(data: Any) -> str:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
