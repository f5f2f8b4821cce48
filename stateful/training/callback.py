"""The hooks that a `Trainer` calls."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.optim import Optimizer

if TYPE_CHECKING:
    from .trainer import Trainer


@dataclass(frozen=True)
class Loop:
    """The plan of one call of ``fit``."""

    steps: int
    """The step at which training ends."""
    steps_per_epoch: int | None
    """``None`` for a loader that has no length."""
    validate_every: int


class Callback:
    """Override the hooks you need. They are listed in the order of their calls, and run on every rank."""

    def setup(self, trainer: Trainer) -> None:
        """Called once, as the trainer is built."""

    def on_fit_start(
        self, trainer: Trainer, train_dataloader: Iterable[Any], val_dataloader: Iterable[Any] | None, loop: Loop
    ) -> None:
        """Called before the first step of ``fit``; ``trainer.step`` is above zero if the run is resumed."""

    def on_before_optimizer_step(self, trainer: Trainer, model: nn.Module, optimizer: Optimizer) -> None:
        """Called with the gradients in place and clipped, except under LBFGS, which computes its own."""

    def on_after_optimizer_step(self, trainer: Trainer, model: nn.Module, optimizer: Optimizer) -> None:
        """Called with ``trainer.step`` already counting this step."""

    def on_train_batch_end(self, trainer: Trainer, loss: float) -> None:
        """Called with the batch's loss, before any validation. Schedulers step here."""

    def on_validate_end(self, trainer: Trainer, metrics: Mapping[str, float]) -> None:
        """Called after each validation, inside ``fit`` or not."""

    def on_log_metrics(self, trainer: Trainer, values: Mapping[str, Any]) -> None:
        """Called once a step with all that was logged in it; outside ``fit``, at each ``log_metrics``."""

    def on_step_end(self, trainer: Trainer) -> None:
        """Called last in each step. A checkpoint that is saved here resumes exactly."""

    def on_fit_end(self, trainer: Trainer) -> None:
        """Called after the last step, also where a signal or ``trainer.stop()`` made it the last."""

    def teardown(self, trainer: Trainer) -> None:
        """Called as ``fit`` is left, even by an exception. Close files here."""

    def on_save_checkpoint(self, trainer: Trainer, state_dict: dict[str, Any]) -> None:
        """Add state under a key of your own: tensors, numbers, strings, and lists and dicts of them."""

    def on_load_checkpoint(self, trainer: Trainer, state_dict: Mapping[str, Any]) -> None:
        """Restore what ``on_save_checkpoint`` added."""
