"""The callback that saves checkpoints."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..checks import check_flag, check_integer
from ..files.atomic import remove_leftovers
from .callback import Callback, Loop
from .trainer import Trainer


class Checkpoint(Callback):
    """Keep the latest checkpoint at ``path``: every ``every`` steps (by default each epoch), and as ``fit`` ends.

    Resume with ``trainer.load_checkpoint(path)``. A run that starts from step 0 refuses to replace the file, unless
    ``overwrite`` is true.
    """

    def __init__(self, path: str | os.PathLike[str], every: int | None = None, *, overwrite: bool = False) -> None:
        self.path, self.overwrite = Path(path), check_flag("overwrite", overwrite)
        self.every = None if every is None else check_integer("every", every, 1)
        self._period = 1
        self._saved_step = 0

    def on_fit_start(
        self, trainer: Trainer, train_dataloader: Iterable[Any], val_dataloader: Iterable[Any] | None, loop: Loop
    ) -> None:
        self._period = self.every or loop.steps_per_epoch or loop.validate_every
        self._saved_step = trainer.step
        if trainer.rank != 0:
            return
        if trainer.step == 0 and self.path.exists() and not self.overwrite:
            raise FileExistsError(
                f"{self.path} is another run's checkpoint. Resume with trainer.load_checkpoint, or choose another path."
            )
        self.path.parent.mkdir(parents=True, exist_ok=True)
        remove_leftovers(self.path)

    def on_step_end(self, trainer: Trainer) -> None:
        if trainer.step % self._period == 0:
            self._save(trainer)

    def on_fit_end(self, trainer: Trainer) -> None:
        if trainer.step != self._saved_step:
            self._save(trainer)

    def _save(self, trainer: Trainer) -> None:
        trainer.save_checkpoint(self.path)
        self._saved_step = trainer.step
