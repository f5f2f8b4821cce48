"""Bring what earlier releases stored into today's form. The rest of regrow imports only the names below."""

# ruff: noqa: F401

from .masks import accept_patterns_along_stored_axes, sparse_in_earlier_releases, upgrade_parameter
from .optimizers import upgrade_optimizer_section, upgrade_rule
from .pickles import provide_old_modules, upgrade_sparsity, upgrade_wrapper, without_caches
from .trainer_checkpoints import LATER_CONFIG_KEYS, upgrade_checkpoint
