"""``torch.optim`` classes that hold state, check input and call ``regrow.pure``."""

from ..pure.public import publish
from .files.compact import load_compact, save_compact
from .files.migrations import provide_old_modules
from .layers.convolution import SparseConv2d
from .layers.frozen import FrozenLayer
from .layers.linear import SparseLinear
from .layers.replacing import to_dense_layers
from .layers.saving import dense_state_dict
from .model.adapters.loading import load_adapter
from .model.adoption import adopt_pruned
from .model.parametrizations import SafeWeightNorm
from .model.report import Report, Row
from .optimizers.adapter import RuleOptimizer
from .optimizers.base import Optimizer
from .optimizers.classes import (
    ASGD,
    SGD,
    Adadelta,
    Adafactor,
    Adagrad,
    Adam,
    Adamax,
    AdamW,
    Lamb,
    Lion,
    Muon,
    NAdam,
    RAdam,
    RMSprop,
    Rprop,
)
from .optimizers.factory import make_optimizer
from .optimizers.scheduler import HyperParameterScheduler
from .pruning.compression import compress
from .pruning.compression_curve import CompressionCurve, compression_curve
from .pruning.compression_report import Compression, CompressionError
from .pruning.conversion import Conversion, to_sparse_layers
from .pruning.freezing import freeze
from .pruning.frozen_loading import load_frozen
from .pruning.one_shot import prune
from .pruning.recovery import Recovery, recover
from .pruning.sensitivity import sensitivity
from .pruning.sensitivity_table import Sensitivity
from .pruning.shrinking import shrink
from .pruning.shrunk_loading import load_shrunk
from .schedules import make_hyperparam_schedule, make_update_schedule
from .sparsity import GMP, SET, RigL, SparsityOptimizer, SparsityWrapperOptimizer, Static, sparsify
from .sparsity.churn import ChurnMeter
from .sparsity.functional_state import from_functional_state, to_functional_state

__all__ = [
    "ASGD",
    "GMP",
    "SET",
    "SGD",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "ChurnMeter",
    "Compression",
    "CompressionCurve",
    "CompressionError",
    "Conversion",
    "FrozenLayer",
    "HyperParameterScheduler",
    "Lamb",
    "Lion",
    "Muon",
    "NAdam",
    "Optimizer",
    "RAdam",
    "RMSprop",
    "Recovery",
    "Report",
    "RigL",
    "Row",
    "Rprop",
    "RuleOptimizer",
    "SafeWeightNorm",
    "Sensitivity",
    "SparseConv2d",
    "SparseLinear",
    "SparsityOptimizer",
    "SparsityWrapperOptimizer",
    "Static",
    "adopt_pruned",
    "compress",
    "compression_curve",
    "dense_state_dict",
    "freeze",
    "from_functional_state",
    "load_adapter",
    "load_compact",
    "load_frozen",
    "load_shrunk",
    "make_hyperparam_schedule",
    "make_optimizer",
    "make_update_schedule",
    "prune",
    "recover",
    "save_compact",
    "sensitivity",
    "shrink",
    "sparsify",
    "to_dense_layers",
    "to_functional_state",
    "to_sparse_layers",
]

publish(__name__)
provide_old_modules()
