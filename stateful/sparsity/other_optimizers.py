"""Notice when some other optimizer steps sparse weights.

A gradient hook cannot tell for which optimizer the gradient is, so one global step hook tells the weights' owners.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..host import registry
from ..optimizers.base import params_of


class HoldsMasks:
    """Marks regrow's own sparsity optimizers and wrappers, whose steps are not announced."""


def watch(role: registry.Role, param: Tensor, watcher: object) -> Any:
    """Call ``watcher.before_other_step(optimizer)`` before steps on ``param``. Return the watcher that it replaces."""
    with registry.LOCK:
        _install_hook()
        return registry.claim(role, param, watcher)


@functools.cache
def _install_hook() -> None:
    """It is never removed: torch iterates over its global hooks, perhaps in another thread, without a lock."""
    register_optimizer_step_pre_hook(_announce)


@torch.compiler.disable
def _announce(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    if not isinstance(optimizer, HoldsMasks):
        params = params_of(optimizer)
        for watcher in registry.owners_of("attachment", params) | registry.owners_of("resume check", params):
            watcher.before_other_step(optimizer)
