"""``torch.optim`` classes that hold state, check input and call ``regrow.pure``."""

from .compact import load_compact, save_compact
from .optimizers import SGD, Adagrad, Adam, AdamW, Lamb, Lion, Optimizer, RMSprop, RuleOptimizer, make_optimizer
from .scheduler import HyperParameterScheduler
from .schedules import make_hyperparam_schedule, make_update_schedule
from .sparse_linear import SparseLinear
from .sparsity import (
    GMP,
    SET,
    RigL,
    SparsityOptimizer,
    SparsityWrapperOptimizer,
    Static,
    adopt_pruned,
    dense_state_dict,
    from_functional_state,
    sparsify,
    to_dense_layers,
    to_functional_state,
    to_sparse_layers,
)

__all__ = [
    "GMP",
    "SET",
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "HyperParameterScheduler",
    "Lamb",
    "Lion",
    "Optimizer",
    "RMSprop",
    "RigL",
    "RuleOptimizer",
    "SparseLinear",
    "SparsityOptimizer",
    "SparsityWrapperOptimizer",
    "Static",
    "adopt_pruned",
    "dense_state_dict",
    "from_functional_state",
    "load_compact",
    "make_hyperparam_schedule",
    "make_optimizer",
    "make_update_schedule",
    "save_compact",
    "sparsify",
    "to_dense_layers",
    "to_functional_state",
    "to_sparse_layers",
]
