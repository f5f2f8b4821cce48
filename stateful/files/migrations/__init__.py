"""Bring what earlier releases stored into today's form. The rest of regrow imports only the names below."""

from .masks import accept_patterns_along_stored_axes, sparse_in_earlier_releases, upgrade_parameter
from .optimizers import upgrade_optimizer_section, upgrade_rule
from .pickles import provide_old_modules, upgrade_sparsity, upgrade_wrapper, without_caches
from .trainer_checkpoints import LATER_CONFIG_KEYS, upgrade_checkpoint

__all__ = [
    "LATER_CONFIG_KEYS",
    "accept_patterns_along_stored_axes",
    "provide_old_modules",
    "sparse_in_earlier_releases",
    "upgrade_checkpoint",
    "upgrade_optimizer_section",
    "upgrade_parameter",
    "upgrade_rule",
    "upgrade_sparsity",
    "upgrade_wrapper",
    "without_caches",
]
