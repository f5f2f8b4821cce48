"""Side-effect-free functions over tensors and dicts of tensors, for ``torch.compile`` and ``torch.func``."""

from .algorithms import (
    ACDC,
    GMP,
    GRANET,
    MOVEMENT,
    RIGL,
    SET,
    STE,
    Algorithm,
    ScoreInput,
    ScoreTraits,
    gradient_score,
    is_acdc_dense_step,
    magnitude_score,
    movement_score,
    random_score,
    track_movement,
)
from .checks import SparsityWarning
from .config import SparsityConfig
from .config.recipe import Recipe
from .kernels.convolution import sparse_conv2d
from .kernels.layout import SparseLayout, sparse_layout
from .kernels.linear import sparse_linear
from .masks.budgets.shares import erk_budget
from .masks.churn import mask_churn
from .masks.make import (
    apply_mask,
    make_mask_drop_minimum,
    make_mask_grow_maximum,
    make_mask_n_of_m,
    make_mask_random,
    make_mask_topk_sparsity,
)
from .masks.one_layer import make_mask_gmp, make_mask_rigl, make_mask_set, rescale_kept
from .masks.structure.axes import Axes
from .masks.structure.patterns import (
    Blocks,
    Channels,
    InputGroups,
    NOfM,
    OnAxes,
    OutputGroups,
    Pattern,
    Transposed,
    Unstructured,
)
from .masks.structure.shapers import InputGroupScoreShaper, OutputGroupScoreShaper, ScoreFlattener, ScoreShaper
from .one_shot.admm import prune_admm
from .one_shot.guidance import GuidedStatistics
from .one_shot.guided import prune_guided
from .one_shot.solvers import Solver
from .one_shot.sparsegpt import prune_sparsegpt
from .one_shot.statistics import convolution_inputs, input_statistics
from .one_shot.wanda import prune_wanda
from .optimizers.adadelta import ADADELTA, adadelta_init, adadelta_update
from .optimizers.adafactor import ADAFACTOR, adafactor_init, adafactor_update
from .optimizers.adagrad import ADAGRAD, adagrad_init, adagrad_update
from .optimizers.adam import ADAM, ADAMW, adam_init, adam_update, adamw_init, adamw_update
from .optimizers.adamax import ADAMAX, adamax_init, adamax_update
from .optimizers.asgd import ASGD, asgd_init, asgd_update
from .optimizers.lamb import LAMB, lamb_init, lamb_update
from .optimizers.lion import LION, lion_init, lion_update
from .optimizers.muon import MUON, muon_init, muon_update
from .optimizers.nadam import NADAM, nadam_init, nadam_update
from .optimizers.radam import RADAM, radam_init, radam_update
from .optimizers.rmsprop import RMSPROP, rmsprop_init, rmsprop_update
from .optimizers.rprop import RPROP, rprop_init, rprop_update
from .optimizers.rule import Rule
from .optimizers.sgd import SGD, sgd_init, sgd_update
from .public import publish
from .schedules.formulas import (
    constant_schedule,
    cosine_schedule,
    cycling_schedule,
    exp_schedule,
    inverse_sqrt_schedule,
    linear_schedule,
    polynomial_schedule,
    power_schedule,
    sequential_schedule,
)
from .schedules.updates import is_freq_update_step, is_gmp_update_step, is_list_update_step
from .step import STATE_DIMS, sparse_init, sparse_update
from .unit_plan import Units

__all__ = [
    "ACDC",
    "ADADELTA",
    "ADAFACTOR",
    "ADAGRAD",
    "ADAM",
    "ADAMAX",
    "ADAMW",
    "ASGD",
    "GMP",
    "GRANET",
    "LAMB",
    "LION",
    "MOVEMENT",
    "MUON",
    "NADAM",
    "RADAM",
    "RIGL",
    "RMSPROP",
    "RPROP",
    "SET",
    "SGD",
    "STATE_DIMS",
    "STE",
    "Algorithm",
    "Axes",
    "Blocks",
    "Channels",
    "GuidedStatistics",
    "InputGroupScoreShaper",
    "InputGroups",
    "NOfM",
    "OnAxes",
    "OutputGroupScoreShaper",
    "OutputGroups",
    "Pattern",
    "Recipe",
    "Rule",
    "ScoreFlattener",
    "ScoreInput",
    "ScoreShaper",
    "ScoreTraits",
    "Solver",
    "SparseLayout",
    "SparsityConfig",
    "SparsityWarning",
    "Transposed",
    "Units",
    "Unstructured",
    "adadelta_init",
    "adadelta_update",
    "adafactor_init",
    "adafactor_update",
    "adagrad_init",
    "adagrad_update",
    "adam_init",
    "adam_update",
    "adamax_init",
    "adamax_update",
    "adamw_init",
    "adamw_update",
    "apply_mask",
    "asgd_init",
    "asgd_update",
    "constant_schedule",
    "convolution_inputs",
    "cosine_schedule",
    "cycling_schedule",
    "erk_budget",
    "exp_schedule",
    "gradient_score",
    "input_statistics",
    "inverse_sqrt_schedule",
    "is_acdc_dense_step",
    "is_freq_update_step",
    "is_gmp_update_step",
    "is_list_update_step",
    "lamb_init",
    "lamb_update",
    "linear_schedule",
    "lion_init",
    "lion_update",
    "magnitude_score",
    "make_mask_drop_minimum",
    "make_mask_gmp",
    "make_mask_grow_maximum",
    "make_mask_n_of_m",
    "make_mask_random",
    "make_mask_rigl",
    "make_mask_set",
    "make_mask_topk_sparsity",
    "mask_churn",
    "movement_score",
    "muon_init",
    "muon_update",
    "nadam_init",
    "nadam_update",
    "polynomial_schedule",
    "power_schedule",
    "prune_admm",
    "prune_guided",
    "prune_sparsegpt",
    "prune_wanda",
    "radam_init",
    "radam_update",
    "random_score",
    "rescale_kept",
    "rmsprop_init",
    "rmsprop_update",
    "rprop_init",
    "rprop_update",
    "sequential_schedule",
    "sgd_init",
    "sgd_update",
    "sparse_conv2d",
    "sparse_init",
    "sparse_layout",
    "sparse_linear",
    "sparse_update",
    "track_movement",
]

publish(__name__)
