"""Callbacks that bring the optimizer and its schedulers to a trainer, and log their settings."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ...pure.checks import suggestion
from .callback import Callback

if TYPE_CHECKING:
    from .trainer import Trainer


class OptimizerCallback(Callback):
    """Give a trainer its optimizer, and keep the optimizer's state in the checkpoints.

    The masks are part of the state of what :func:`~regrow.stateful.sparsify` returns, so they are saved too.

    Args:
        optimizer: An optimizer, or a function that makes one from the model. The function is called after the model
            has moved to the trainer's device. With ``None`` the trainer can only validate.

    Example:
        >>> from regrow.stateful.training import LogOptimizerParamGroup, OptimizerCallback, SchedulerCallback, Trainer
        >>> sgd = OptimizerCallback(lambda model: torch.optim.SGD(model.parameters(), lr=0.1))
        >>> halve = SchedulerCallback(lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5))
        >>> trainer = Trainer(torch.nn.Linear(4, 1), torch.nn.MSELoss(), [sgd, halve, LogOptimizerParamGroup("lr")])
        >>> trainer.fit([(torch.randn(8, 4), torch.randn(8, 1))], steps=3)
        >>> trainer.metrics["lr/0"]
        0.025
    """

    def __init__(self, optimizer: Optimizer | Callable[[nn.Module], Optimizer] | None = None) -> None:
        if not (optimizer is None or isinstance(optimizer, Optimizer) or callable(optimizer)):
            raise ValueError(f"optimizer is {optimizer!r}, but must be an optimizer, a function of the model, or None.")
        self.optimizer = optimizer

    def setup(self, trainer: Trainer) -> None:
        if self.optimizer is None or isinstance(self.optimizer, Optimizer):
            trainer.optimizer = self.optimizer
            return
        optimizer = self.optimizer(trainer.model)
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

    ``ReduceLROnPlateau`` steps after every validation instead, on ``val_loss``. A trainer may have several schedulers.
    See :class:`~regrow.stateful.training.OptimizerCallback` for an example.

    Args:
        scheduler: A ``torch.optim.lr_scheduler.LRScheduler``, or a function that makes one from the optimizer.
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

    Each value is logged as ``"<key>/<index of the group>"``.
    See :class:`~regrow.stateful.training.OptimizerCallback` for an example.

    Args:
        keys: One key of the parameter groups, or several.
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
