"""The in-place driver: masks that belong to the optimizer. ``run.py`` has the order of a step."""

from .algorithms import GMP, SET, RigL, Static
from .entry import sparsify
from .optimizer import SparsityOptimizer
from .wrapper import SparsityWrapperOptimizer

__all__ = ["GMP", "SET", "RigL", "SparsityOptimizer", "SparsityWrapperOptimizer", "Static", "sparsify"]
