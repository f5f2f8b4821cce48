"""The ``regrow`` command: its commands, config files and run folders."""

from .commands import main

__all__ = ["main"]
