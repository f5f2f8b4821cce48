"""A small training loop whose optimizer, checkpoints, progress and logs are callbacks."""

from ...pure.public import publish
from .callback import Callback, Loop
from .checkpoint import Checkpoint
from .loggers import MetricsFile, ProgressBar, TensorBoardLogger
from .optimizer_callbacks import LogOptimizerParamGroup, LogSparsity, OptimizerCallback, SchedulerCallback
from .trainer import Trainer

__all__ = [
    "Callback",
    "Checkpoint",
    "LogOptimizerParamGroup",
    "LogSparsity",
    "Loop",
    "MetricsFile",
    "OptimizerCallback",
    "ProgressBar",
    "SchedulerCallback",
    "TensorBoardLogger",
    "Trainer",
]

publish(__name__)
