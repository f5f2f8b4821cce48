"""The trainer's name for ``stateful/random_state.py``."""

from ..random_state import capture, preserved, restore, seed_all

__all__ = ["capture", "preserved", "restore", "seed_all"]
