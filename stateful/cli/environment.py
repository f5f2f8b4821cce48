"""``${NAME}`` in a config, which keeps a secret out of the files and the messages of a run."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

VARIABLE = re.compile(r"(\$?)\$\{([A-Za-z_]\w*)\}", re.ASCII)  # a second $ in front makes it plain text
_SECRET_KEY = re.compile(  # but not a tokenizer's pad_token
    r"(.*[_-])?(password|secret|(api|secret|access)[_-]?key|(hf|hub|api|auth|access|bearer|github)[_-]?token)|token",
    re.IGNORECASE,
)
_PASSWORD_IN_URL = re.compile(r"://[^/\s:@]*:[^/\s@]+@")
_SHORTEST_SECRET = 6  # a shorter value, such as 1, also occurs in messages by chance


def expanded(config: Any) -> Any:
    """Return ``config`` with the values of the environment variables that it names."""

    def read(match: re.Match[str], key: str) -> str:
        if match[1]:
            return match[0][1:]
        if not os.environ.get(match[2]):
            raise ValueError(f"{key} reads the environment variable {match[2]}, which is not set or is empty.")
        return os.environ[match[2]]

    def expand(key: str, value: Any) -> Any:
        return VARIABLE.sub(lambda match: read(match, key), value) if isinstance(value, str) else value

    return _map_values(config, expand)


def check_no_secrets(config: Any) -> None:
    def check(key: str, value: Any) -> None:
        if _is_secret(key, value):
            raise ValueError(
                f"{key} holds a secret, which the run would save in its files. Put it in an environment variable, and "
                "write '${NAME}' in its place."
            )

    _map_values(config, check)


def without_secrets(config: Any) -> Any:
    """For printing a stored config, in which earlier releases allowed them."""
    return _map_values(config, lambda key, value: "(hidden)" if _is_secret(key, value) else value)


@contextlib.contextmanager
def unexpanded_errors(config: Any) -> Iterator[None]:
    """Put ``${NAME}`` back where the message of an error quotes that variable's value."""
    try:
        yield
    except ValueError as error:
        message = str(error)
        for _, name in VARIABLE.findall(repr(config)):
            if len(value := os.environ.get(name, "")) >= _SHORTEST_SECRET:
                message = message.replace(value, f"${{{name}}}")
        if message == str(error):
            raise
        raise ValueError(message) from None


def _is_secret(key: str, value: Any) -> bool:
    if type(value) not in (str, int) or value == "" or VARIABLE.search(str(value)):
        return False
    return bool(_SECRET_KEY.fullmatch(key.rpartition(".")[2]) or _PASSWORD_IN_URL.search(str(value)))


def _map_values(node: Any, change: Callable[[str, Any], Any], path: tuple[str, ...] = ()) -> Any:
    """Copy dicts and lists, with ``change(key, value)`` in place of each other value."""
    if isinstance(node, dict):
        return {key: _map_values(item, change, (*path, str(key))) for key, item in node.items()}
    if isinstance(node, list):
        return [_map_values(item, change, (*path, str(index))) for index, item in enumerate(node)]
    return change(".".join(path), node)
