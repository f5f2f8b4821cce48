"""Bring what earlier releases stored into today's form. The rest of regrow imports only the names below."""

from .pickles import provide_old_modules, upgrade_sparsity, upgrade_wrapper, without_caches

__all__ = ["provide_old_modules", "upgrade_sparsity", "upgrade_wrapper", "without_caches"]
