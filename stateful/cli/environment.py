"""``${NAME}`` in a config, which keeps a secret out of the files and the messages of a run."""

import contextlib
import os
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from .config_values import Config, KeyPath, map_values

VARIABLE = re.compile(r"(\$?)\$\{([A-Za-z_]\w*)\}", re.ASCII)  # a second $ in front makes it plain text
_SECRET_KEY = re.compile(  # but not a tokenizer's pad_token
    r"(.*[_-])?(password|secret|(api|secret|access)[_-]?key|(hf|hub|api|auth|access|bearer|github)[_-]?token)|token",
    re.IGNORECASE,
)
_PASSWORD_IN_URL = re.compile(r"://[^/\s:@]*:[^/\s@]+@")
_SHORTEST_SECRET = 6  # a shorter value, such as 1, also occurs in messages by chance


def expanded(config: Config) -> Config:
    """Return ``config`` with the values of the environment variables that it names."""

    def read(path: KeyPath, match: re.Match[str]) -> str:
        escaped, name = match.groups()
        if escaped:
            return f"${{{name}}}"
        if not os.environ.get(name):
            raise ValueError(f"{'.'.join(path)} reads the environment variable {name}, which is not set or is empty.")
        return os.environ[name]

    def expand(path: KeyPath, value: Any) -> Any:
        return VARIABLE.sub(partial(read, path), value) if isinstance(value, str) else value

    return map_values(config, expand)


def check_no_secrets(config: Config) -> None:
    def check(path: KeyPath, value: Any) -> None:
        if _is_secret(path, value):
            raise ValueError(
                f"{'.'.join(path)} holds a secret, which the run would save in its files. Put it in an environment "
                "variable, and write '${NAME}' in its place."
            )

    map_values(config, check)


def without_secrets(config: Config) -> Config:
    """Hide the secrets in a stored config, where earlier releases allowed them, so that it can be printed."""
    return map_values(config, lambda path, value: "(hidden)" if _is_secret(path, value) else value)


@contextlib.contextmanager
def unexpanded_errors(config: Config) -> Iterator[None]:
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


def _is_secret(path: KeyPath, value: Any) -> bool:
    if type(value) not in (str, int) or value == "" or VARIABLE.search(str(value)):
        return False
    return bool(_SECRET_KEY.fullmatch(path[-1].rpartition(".")[2]) or _PASSWORD_IN_URL.search(str(value)))
