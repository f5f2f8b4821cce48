"""The callback that logs sparsity and churn."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ..sparsity import SparsityWrapperOptimizer
from .callback import Callback, Loop
from .trainer import Trainer


class LogSparsity(Callback):
    """Log the real sparsity at the start and after each mask update, and the churn that the update caused.

    ``"sparsity"`` covers all sparse layers, and ``"sparsity/<name>"`` one. ``"churn/<name>"`` is the share of a layer's
    kept weights that were pruned before the update. With a dense optimizer, nothing is logged.
    """

    def __init__(self) -> None:
        self._masks: dict[str, Tensor] = {}
        self._updates = 0

    def on_fit_start(
        self, trainer: Trainer, train_dataloader: Iterable[Any], val_dataloader: Iterable[Any] | None, loop: Loop
    ) -> None:
        if isinstance(trainer.optimizer, SparsityWrapperOptimizer):
            self._remember(trainer.optimizer)
            if trainer.step == 0:
                trainer.log_metrics(**self._sparsities())

    def on_after_optimizer_step(self, trainer: Trainer, model: nn.Module, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, SparsityWrapperOptimizer) or optimizer.sparsity_optimizer.updates == self._updates:
            return
        before = self._masks
        self._remember(optimizer)
        churn = {
            f"churn/{name}": _count(mask & ~before[name].to(mask.device)) / max(_count(mask), 1)
            for name, mask in self._masks.items()
            if name in before
        }
        trainer.log_metrics(**self._sparsities(), **churn)

    def _remember(self, optimizer: SparsityWrapperOptimizer) -> None:
        self._masks, self._updates = optimizer.masks(), optimizer.sparsity_optimizer.updates

    def _sparsities(self) -> dict[str, float]:
        counts = {f"sparsity/{name}": (mask.numel() - _count(mask), mask.numel()) for name, mask in self._masks.items()}
        total = sum(pruned for pruned, _ in counts.values()), sum(size for _, size in counts.values())
        return {name: pruned / max(size, 1) for name, (pruned, size) in {"sparsity": total, **counts}.items()}


def _count(mask: Tensor) -> int:
    return int(mask.count_nonzero())
