"""The callback that saves checkpoints."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...pure.checks import check_flag, check_integer
from ..files.atomic import remove_leftovers
from . import distributed
from .callback import Callback, Loop

if TYPE_CHECKING:
    from .trainer import Trainer


class Checkpoint(Callback):
    """Save a checkpoint at regular steps and when ``fit`` ends, each time replacing the one before.

    It is saved to ``path`` every ``every`` steps, by default each epoch, after all other callbacks have run. A run that
    diverges keeps its last finite one. To resume, call ``trainer.load_checkpoint(path)`` before ``fit``. Without
    ``overwrite``, ``fit`` raises ``FileExistsError`` for a file that the trainer has neither loaded nor saved.

    Example:
        >>> import os, tempfile
        >>> from regrow.stateful import training
        >>> batches = [(torch.randn(8, 4), torch.randn(8, 1))] * 3
        >>> sgd = training.OptimizerCallback(lambda model: torch.optim.SGD(model.parameters(), lr=0.1))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     checkpoint = training.Checkpoint(f"{folder}/checkpoint.pt")
        ...     logs = [training.MetricsFile(f"{folder}/metrics.jsonl"), training.TensorBoardLogger(f"{folder}/events")]
        ...     callbacks = [sgd, checkpoint, *logs, training.ProgressBar()]
        ...     training.Trainer(torch.nn.Linear(4, 1), torch.nn.MSELoss(), callbacks).fit(batches, steps=5)
        ...     resumed = training.Trainer(torch.nn.Linear(4, 1), torch.nn.MSELoss(), [sgd])
        ...     resumed.load_checkpoint(checkpoint.path)
        ...     resumed.step, sorted(os.listdir(folder))
        (5, ['checkpoint.pt', 'events', 'metrics.jsonl'])
    """

    def __init__(self, path: str | os.PathLike[str], every: int | None = None, *, overwrite: bool = False) -> None:
        self.path = Path(path)
        self.overwrite = check_flag("overwrite", overwrite)
        self.every = None if every is None else check_integer("every", every, 1)
        self._period = 1
        self._saved_step = 0
        self._loss_is_finite = True

    def on_fit_start(self, trainer: Trainer, train_dataloader: Any, val_dataloader: Any, loop: Loop) -> None:
        self._period = self.every or loop.steps_per_epoch or loop.validate_every
        self._saved_step = trainer.step
        distributed.on_first_rank(lambda: self._claim_path(trainer))

    def _claim_path(self, trainer: Trainer) -> None:
        if self.path.exists() and not self.overwrite and os.path.realpath(self.path) not in trainer.checkpoint_files:
            raise FileExistsError(
                f"{self.path} is another run's checkpoint. Resume it with trainer.load_checkpoint, choose another "
                "path, or pass overwrite=True."
            )
        self.path.parent.mkdir(parents=True, exist_ok=True)
        remove_leftovers(self.path)

    def on_train_batch_end(self, trainer: Trainer, loss: float) -> None:
        self._loss_is_finite = math.isfinite(loss)

    def on_validate_end(self, trainer: Trainer, metrics: Mapping[str, float]) -> None:
        self._loss_is_finite |= math.isfinite(metrics["val_loss"])

    def on_step_end(self, trainer: Trainer) -> None:
        if trainer.step % self._period == 0:
            self._save(trainer)

    def on_fit_end(self, trainer: Trainer) -> None:
        if trainer.step != self._saved_step:
            self._save(trainer)

    def _save(self, trainer: Trainer) -> None:
        if self._loss_is_finite:  # weights that are still finite may be too large to compute with
            trainer.save_checkpoint(self.path)
            self._saved_step = trainer.step
