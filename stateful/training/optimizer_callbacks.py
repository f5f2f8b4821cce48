"""Callbacks that bring the optimizer and its schedulers to a trainer, and log its settings and its sparsity."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ...pure.checks import suggestion
from ..sparsity import SparsityWrapperOptimizer
from ..sparsity.churn import ChurnMeter
from ..sparsity.optimizer import run_of
from .callback import Callback, Loop

if TYPE_CHECKING:
    from .trainer import Trainer


class OptimizerCallback(Callback):
    """Give a trainer its optimizer, and keep the optimizer's state in the checkpoints.

    ``optimizer`` may also be a function that makes one from the model, once that is on the trainer's device. With
    ``None`` the trainer can only validate. The masks of :func:`~regrow.stateful.sparsify` are part of the saved state.

    Example:
        >>> from regrow.stateful import sparsify, training
        >>> sgd = training.OptimizerCallback(lambda net: sparsify(net, torch.optim.SGD(net.parameters(), lr=0.1), 0.5))
        >>> halve = training.SchedulerCallback(lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5))
        >>> logs = [training.LogOptimizerParamGroup("lr"), training.LogSparsity()]
        >>> trainer = training.Trainer(torch.nn.Linear(10, 4), torch.nn.MSELoss(), [sgd, halve, *logs])
        >>> trainer.fit([(torch.randn(8, 10), torch.randn(8, 4))], steps=3)
        >>> trainer.metrics["lr/0"], trainer.metrics["sparsity"]
        (0.025, 0.5)
    """

    def __init__(self, optimizer: Optimizer | Callable[[nn.Module], Optimizer] | None = None) -> None:
        if not (optimizer is None or isinstance(optimizer, Optimizer) or callable(optimizer)):
            raise ValueError(f"optimizer is {optimizer!r}, but must be an optimizer, a function of the model, or None.")
        self.optimizer = optimizer

    def setup(self, trainer: Trainer) -> None:
        optimizer = self.optimizer
        if optimizer is not None and not isinstance(optimizer, Optimizer):
            optimizer = optimizer(trainer.model)
            if not isinstance(optimizer, Optimizer):
                raise ValueError(f"The optimizer function returned {optimizer!r}, but must return an optimizer.")
        trainer.optimizer = optimizer

    def on_save_checkpoint(self, trainer: Trainer, state_dict: dict[str, Any]) -> None:
        if trainer.optimizer is not None:
            state_dict["optimizer"] = trainer.optimizer.state_dict()

    def on_load_checkpoint(self, trainer: Trainer, state_dict: Mapping[str, Any]) -> None:
        if trainer.optimizer is None:
            return
        if "optimizer" in state_dict:
            trainer.optimizer.load_state_dict(state_dict["optimizer"])
            trainer.logger.info("Optimizer state was found in the checkpoint and loaded.")
        else:
            trainer.logger.warning("Optimizer state is absent from the checkpoint, so the initial state stays.")


class SchedulerCallback(Callback):
    """Step a scheduler after every optimizer step, and keep its state in the checkpoints.

    ``scheduler`` is one of ``torch.optim``, or a function that makes one from the optimizer; a trainer may have
    several. ``ReduceLROnPlateau`` steps after every validation instead, on ``val_loss``.
    See :class:`~regrow.stateful.training.OptimizerCallback` for an example.
    """

    def __init__(self, scheduler: LRScheduler | Callable[[Optimizer], LRScheduler]) -> None:
        if not (isinstance(scheduler, LRScheduler) or callable(scheduler)):
            raise ValueError(f"scheduler is {scheduler!r}, but must be a scheduler, or a function of the optimizer.")
        self._source = scheduler
        self.scheduler: LRScheduler | None = None

    def setup(self, trainer: Trainer) -> None:
        if trainer.optimizer is not None:
            self.scheduler = self._source if isinstance(self._source, LRScheduler) else self._source(trainer.optimizer)
            if not isinstance(self.scheduler, LRScheduler):
                raise ValueError(f"The scheduler function returned {self.scheduler!r}, but must return a scheduler.")

    def on_train_batch_end(self, trainer: Trainer, loss: float) -> None:
        if self.scheduler is not None and not isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step()

    def on_validate_end(self, trainer: Trainer, metrics: Mapping[str, float]) -> None:
        if isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step(metrics["val_loss"])

    def on_save_checkpoint(self, trainer: Trainer, state_dict: dict[str, Any]) -> None:
        if self.scheduler is not None:
            state_dict.setdefault("schedulers", []).append(self.scheduler.state_dict())

    def on_load_checkpoint(self, trainer: Trainer, state_dict: Mapping[str, Any]) -> None:
        if self.scheduler is None:
            return
        peers = [callback for callback in trainer.callbacks if isinstance(callback, SchedulerCallback)]
        saved = state_dict.get("schedulers", [])
        if not saved:
            trainer.logger.warning("Scheduler state is absent from the checkpoint, so the initial state stays.")
        elif len(saved) == len(peers):
            self.scheduler.load_state_dict(saved[peers.index(self)])
        else:
            raise ValueError(f"it holds {len(saved)} schedulers, and the trainer has {len(peers)}.")


class LogOptimizerParamGroup(Callback):
    """Log settings of the optimizer's parameter groups, such as the learning rate, as each step used them.

    ``keys`` is one key of the groups, or several. Each value is logged as ``"<key>/<index of the group>"``.
    See :class:`~regrow.stateful.training.OptimizerCallback` for an example.
    """

    def __init__(self, keys: str | Iterable[str]) -> None:
        listed = [keys] if isinstance(keys, str) or not isinstance(keys, Iterable) else list(keys)
        if not all(isinstance(key, str) for key in listed):
            raise ValueError(f"keys is {keys!r}, but must be a string or an iterable of strings.")
        self.keys = listed
        self._used: dict[str, Any] | None = None

    def setup(self, trainer: Trainer) -> None:
        if trainer.optimizer is not None:
            self._read(trainer.optimizer)  # refuses a wrong key before training starts

    def on_before_optimizer_step(self, trainer: Trainer, model: nn.Module, optimizer: Optimizer) -> None:
        self._used = self._read(optimizer)  # now, because another callback may change them right after the step

    def on_after_optimizer_step(self, trainer: Trainer, model: nn.Module, optimizer: Optimizer) -> None:
        trainer.log_metrics(**(self._used or self._read(optimizer)))
        self._used = None

    def _read(self, optimizer: Optimizer) -> dict[str, Any]:
        values = {}
        for index, group in enumerate(optimizer.param_groups):
            for key in self.keys:
                if key not in group or key == "params":
                    settings = [name for name in group if name != "params"]
                    raise ValueError(
                        f"keys holds {key!r}, but parameter group {index} has only: {', '.join(settings)}."
                        + suggestion(key, settings)
                    )
                values[f"{key}/{index}"] = group[key].tolist() if isinstance(group[key], Tensor) else group[key]
        return values


class LogSparsity(Callback):
    """Log the sparsity of the masks at the start and after each mask update, and the churn of that update.

    ``"sparsity"`` is taken over all masked weights, and ``"sparsity/<name>"`` over one. ``"churn/<name>"`` is the share
    of a weight's kept entries that were pruned before the update, as :class:`~regrow.stateful.ChurnMeter` reads it.
    With a dense optimizer, nothing is logged. See :class:`~regrow.stateful.training.OptimizerCallback` for an example.
    """

    def __init__(self) -> None:
        self._meter: ChurnMeter | None = None

    def on_fit_start(self, trainer: Trainer, train_dataloader: Any, val_dataloader: Any, loop: Loop) -> None:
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
