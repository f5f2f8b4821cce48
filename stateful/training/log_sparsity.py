"""The callback that logs sparsity and churn."""

from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.optim import Optimizer

from ..sparsity import SparsityWrapperOptimizer
from ..sparsity.churn import ChurnMeter
from ..sparsity.optimizer import run_of
from .callback import Callback, Loop
from .trainer import Trainer


class LogSparsity(Callback):
    """Log the sparsity of the masks at the start and after each mask update, and the churn of that update.

    ``"sparsity"`` is taken over all masked weights, and ``"sparsity/<name>"`` over one. ``"churn/<name>"`` is the share
    of a weight's kept entries that were pruned before the update, as :class:`~regrow.stateful.ChurnMeter` reads it.
    With a dense optimizer, nothing is logged.

    Example:
        >>> from regrow.stateful import sparsify
        >>> from regrow.stateful.training import LogSparsity, OptimizerCallback, Trainer
        >>> model = torch.nn.Linear(10, 4)
        >>> config = {"algorithm": "set", "sparsity": 0.5, "update": {"freq": 2}}
        >>> optimizer = sparsify(model, torch.optim.SGD(model.parameters(), lr=0.1), config)
        >>> trainer = Trainer(model, torch.nn.MSELoss(), [OptimizerCallback(optimizer), LogSparsity()])
        >>> trainer.fit([(torch.randn(8, 10), torch.randn(8, 4))], steps=2)
        >>> trainer.metrics["sparsity"], "churn/weight" in trainer.metrics
        (0.5, True)
    """

    def __init__(self) -> None:
        self._meter: ChurnMeter | None = None

    def on_fit_start(
        self, trainer: Trainer, train_dataloader: Iterable[Any], val_dataloader: Iterable[Any] | None, loop: Loop
    ) -> None:
        self._meter = None
        if isinstance(trainer.optimizer, SparsityWrapperOptimizer):
            self._meter = ChurnMeter(trainer.optimizer)
            if trainer.step == 0:
                trainer.log_metrics(**_sparsities(trainer.optimizer))

    def on_after_optimizer_step(self, trainer: Trainer, model: nn.Module, optimizer: Optimizer) -> None:
        if self._meter is None or not isinstance(optimizer, SparsityWrapperOptimizer):
            return
        if churn := self._meter.read():
            trainer.log_metrics(**_sparsities(optimizer), **{f"churn/{name}": share for name, share in churn.items()})


def _sparsities(optimizer: SparsityWrapperOptimizer) -> dict[str, float]:
    weights = run_of(optimizer.sparsity_optimizer).weights
    sizes = {weight.name: weight.shape.numel() for weight in weights}
    pruned = {weight.name: sizes[weight.name] - weight.count() for weight in weights}
    by_name = {f"sparsity/{name}": pruned[name] / max(size, 1) for name, size in sizes.items()}
    return {"sparsity": sum(pruned.values()) / max(sum(sizes.values()), 1), **by_name}
