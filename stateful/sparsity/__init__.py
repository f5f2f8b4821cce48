"""Masks that belong to the optimizer."""

from .adoption import adopt_pruned
from .algorithms import GMP, SET, RigL, Static
from .config import sparsify
from .conversion import dense_state_dict, to_dense_layers, to_sparse_layers
from .functional import from_functional_state, to_functional_state
from .optimizer import SparsityOptimizer
from .wrapper import SparsityWrapperOptimizer

__all__ = [
    "GMP",
    "SET",
    "RigL",
    "SparsityOptimizer",
    "SparsityWrapperOptimizer",
    "Static",
    "adopt_pruned",
    "dense_state_dict",
    "from_functional_state",
    "sparsify",
    "to_dense_layers",
    "to_functional_state",
    "to_sparse_layers",
]
