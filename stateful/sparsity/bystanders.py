"""Notice when some other optimizer steps sparse weights.

A gradient hook cannot tell for which optimizer the gradient is, so one global step hook tells those who ask.
"""

import weakref
from typing import Any, Protocol

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle


class Watcher(Protocol):
    """Held weakly."""

    def before_other_step(self, optimizer: torch.optim.Optimizer) -> None:
        """``optimizer``, which holds no masks, is about to step."""


_WATCHERS: "weakref.WeakSet[Watcher]" = weakref.WeakSet()
_HANDLES: list[RemovableHandle] = []


@torch._disable_dynamo
def _tell(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    if _WATCHERS and not getattr(optimizer, "_holds_masks", False):
        for watcher in list(_WATCHERS):
            watcher.before_other_step(optimizer)


def watch(watcher: Watcher) -> None:
    """Start telling ``watcher``."""
    _WATCHERS.add(watcher)
    if not _HANDLES:
        _HANDLES.append(register_optimizer_step_pre_hook(_tell))


def unwatch(watcher: Watcher) -> None:
    """Stop telling ``watcher``. The hook goes with the last."""
    _WATCHERS.discard(watcher)
    if not _WATCHERS and _HANDLES:
        _HANDLES.pop().remove()


def params_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    """All parameters of ``optimizer``, in the order in which its ``state_dict`` numbers them."""
    return [param for group in optimizer.param_groups for param in group["params"]]
