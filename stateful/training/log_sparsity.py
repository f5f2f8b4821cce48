"""The callback that logs sparsity and churn."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ...pure.masks.positions import is_kept
from ..sparsity import SparsityWrapperOptimizer
from ..sparsity.optimizer import run_of
from .callback import Callback, Loop
from .trainer import Trainer


class LogSparsity(Callback):
    """Log the real sparsity at the start and after each mask update, and the churn that the update caused.

    ``"sparsity"`` covers all sparse layers, and ``"sparsity/<name>"`` one. ``"churn/<name>"`` is the share of a layer's
    kept weights that were pruned before the update. With a dense optimizer, nothing is logged.
    """

    def __init__(self) -> None:
        self._kept: dict[str, Tensor] = {}  # masks, or the positions of sparse layers
        self._sizes: dict[str, int] = {}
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
        before = self._kept
        self._remember(optimizer)
        churn = {
            f"churn/{name}": _grown(before[name].to(kept.device), kept) / max(_count(kept), 1)
            for name, kept in self._kept.items()
            if name in before
        }
        trainer.log_metrics(**self._sparsities(), **churn)

    def _remember(self, optimizer: SparsityWrapperOptimizer) -> None:
        weights = run_of(optimizer.sparsity_optimizer).weights
        self._kept = {weight.name: weight.kept().clone() for weight in weights}
        self._sizes = {weight.name: weight.shape.numel() for weight in weights}
        self._updates = optimizer.sparsity_optimizer.updates

    def _sparsities(self) -> dict[str, float]:
        counts = {f"sparsity/{name}": (size - _count(self._kept[name]), size) for name, size in self._sizes.items()}
        total = sum(pruned for pruned, _ in counts.values()), sum(size for _, size in counts.values())
        return {name: pruned / max(size, 1) for name, (pruned, size) in {"sparsity": total, **counts}.items()}


def _count(kept: Tensor) -> int:
    return int(kept.count_nonzero()) if kept.dtype == torch.bool else len(kept)


def _grown(before: Tensor, after: Tensor) -> int:
    return _count(after & ~before if after.dtype == torch.bool else ~is_kept(after, before))
