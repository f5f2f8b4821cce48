"""Warn from the line of the user's code."""

import inspect
import warnings

from ...pure.checks import SparsityWarning


def warn(message: str) -> None:
    """Give a :class:`SparsityWarning`, from the line of the user's code that led to it."""
    # The skip_file_prefixes of warnings.warn does the same, but needs Python 3.12.
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith(("regrow.", "torch.")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, SparsityWarning, stacklevel=level)
