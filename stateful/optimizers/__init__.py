"""``torch.optim`` classes over the pure rules."""

from .adapter import RuleOptimizer
from .base import Optimizer
from .classes import SGD, Adagrad, Adam, AdamW, Lamb, Lion, RMSprop
from .factory import make_optimizer

__all__ = ["SGD", "Adagrad", "Adam", "AdamW", "Lamb", "Lion", "Optimizer", "RMSprop", "RuleOptimizer", "make_optimizer"]
