"""Errors and warnings, as the command line prints them: one line each, on standard error."""

import contextlib
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from ...pure import SparsityWarning


class RunFailed(ValueError):
    """Training began, but did not give the model that the config describes."""


def printable(text: str) -> str:
    """Write line breaks, terminal escapes and other invisible characters as Python does, such as ``\\x1b``."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def clipped(text: str, width: int) -> str:
    """Return ``text`` as printable, with its middle left out if it is longer than ``width``."""
    shown = printable(text if len(text) <= 2 * width else text[:width] + text[-width:])
    return shown if len(shown) <= width else f"{shown[: width // 2]}…{shown[width // 2 + 1 - width :]}"


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def print_error(error: Exception) -> None:
    rank = f" (rank {os.environ.get('RANK', 0)})" if os.environ.get("WORLD_SIZE", "1") != "1" else ""
    print(f"regrow{rank}: error: {_one_line(describe_error(error))}", file=sys.stderr)


def describe_error(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename is not None:
        return f"{error.filename}: {error.strerror}."
    if isinstance(error, OSError):  # a note may say where it was
        return ". ".join([str(error), *getattr(error, "__notes__", [])])
    return str(error)


def _one_line(message: str) -> str:
    return printable(" ".join(line.strip() for line in message.splitlines()))


class _Warnings(logging.Handler):
    """Prints each message once, and only on rank 0."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._printed: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        self.show(record.getMessage())

    def show(self, message: str) -> None:
        if message not in self._printed and os.environ.get("RANK", "0") == "0":
            self._printed.add(message)
            tqdm = sys.modules.get("tqdm")
            write = print if tqdm is None else tqdm.tqdm.write  # moves the progress bar out of the way
            write(f"regrow: warning: {_one_line(message)}", file=sys.stderr)


@contextlib.contextmanager
def one_line_warnings() -> Iterator[None]:
    """Print our warnings, and those of the trainer's logger, without a file name or a line of source."""
    handler = _Warnings()
    logger = logging.getLogger("regrow")
    show_others = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *args: Any, **kwargs: Any) -> None:
        if issubclass(category, SparsityWarning):
            handler.show(str(message))
        else:
            show_others(message, category, *args, **kwargs)

    logger.addHandler(handler)
    warnings.showwarning = show
    try:
        yield
    finally:
        warnings.showwarning = show_others
        logger.removeHandler(handler)
