"""Callbacks that show or store logged metrics. Only rank 0 writes."""

import json
import math
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..host.extras import require
from . import distributed
from .callback import Callback, Loop
from .trainer import Trainer


class ProgressBar(Callback):
    """Show a progress bar on standard error, with the loss and the latest validation result.

    It needs the ``train`` extra, and only rank 0 shows it. See :class:`~regrow.stateful.training.Checkpoint`.
    """

    def __init__(self) -> None:
        require("ProgressBar", "tqdm")
        self._bar: Any = None

    def on_fit_start(self, trainer: Trainer, train_dataloader: Any, val_dataloader: Any, loop: Loop) -> None:
        from tqdm.auto import tqdm

        if trainer.rank == 0 and trainer.step < loop.steps:
            interval = 0.1 if sys.stderr.isatty() else 10.0  # a log file keeps every redraw
            self._bar = tqdm(
                total=loop.steps, initial=trainer.step, unit="step", mininterval=interval, dynamic_ncols=True
            )

    def on_step_end(self, trainer: Trainer) -> None:
        if self._bar is not None:
            validation = "val_accuracy" if "val_accuracy" in trainer.metrics else "val_loss"
            shown = {key: trainer.metrics[key] for key in ("loss", validation) if key in trainer.metrics}
            self._bar.set_postfix(shown, refresh=False)
            self._bar.update()

    def teardown(self, trainer: Trainer) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None


class MetricsFile(Callback):
    """Write a line of JSON for each step to ``path``, with ``"step"`` and all that was logged in that step.

    NaN and infinity are written as ``null``. A resumed run first drops the lines that came after its checkpoint. If the
    file holds another run's lines, ``fit`` raises ``FileExistsError``. Only rank 0 writes.
    See :class:`~regrow.stateful.training.Checkpoint` for an example.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self._is_ours = False
        self._resumed_at: int | None = None

    def on_fit_start(self, trainer: Trainer, train_dataloader: Any, val_dataloader: Any, loop: Loop) -> None:
        distributed.on_first_rank(lambda: self._claim_path(trainer))
        if trainer.rank == 0:
            self._resumed_at = trainer.step  # the later lines stay for now, since another callback may refuse the run

    def _claim_path(self, trainer: Trainer) -> None:
        """Refuse another run's file. It is this run's if it has the loss of the step that the trainer is at."""
        if not self._is_ours and self.path.exists() and self.path.stat().st_size:
            with self.path.open("rb") as file:
                if not b'{"step": '.startswith(file.read(9)):
                    raise FileExistsError(f"{self.path} is not a metrics file. Choose another path.")
            losses = [row["loss"] for row in read_metrics(self.path) if row["step"] == trainer.step and "loss" in row]
            if trainer.step == 0 or _for_json(trainer.metrics.get("loss")) not in losses:
                raise FileExistsError(
                    f"{self.path} holds another run's metrics. Resume that run, or choose another path."
                )
        self._is_ours = True

    def _drop_later_lines(self) -> None:
        if self._resumed_at is not None and self.path.exists():
            with self.path.open("r+b") as file:
                end = 0
                for line in file:
                    if (row := _parse(line)) is None or row["step"] > self._resumed_at:
                        break
                    end += len(line)
                file.truncate(end)
        self._resumed_at = None

    def on_fit_end(self, trainer: Trainer) -> None:
        self._drop_later_lines()

    def on_log_metrics(self, trainer: Trainer, values: Mapping[str, Any]) -> None:
        if trainer.rank != 0:
            return
        self._claim_path(trainer)
        self._drop_later_lines()
        self.path.parent.mkdir(parents=True, exist_ok=True)
        row = {"step": trainer.step} | {name: _for_json(value) for name, value in values.items()}
        with self.path.open("ab") as file:
            file.write(json.dumps(row).encode() + b"\n")

    def on_save_checkpoint(self, trainer: Trainer, state_dict: dict[str, Any]) -> None:
        if trainer.rank == 0 and self.path.exists():  # so a power cut loses no line before the checkpoint
            with self.path.open("ab") as file:
                os.fsync(file.fileno())


class TensorBoardLogger(Callback):
    """Write every logged number as a TensorBoard scalar into ``folder``, on rank 0.

    After a resume, TensorBoard hides the points that came after the checkpoint. It needs the ``tensorboard`` extra.
    See :class:`~regrow.stateful.training.Checkpoint` for an example.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        require("Logging to TensorBoard", "tensorboard", extra="tensorboard")
        self.folder = Path(folder)
        self._writer: Any = None

    def on_fit_start(self, trainer: Trainer, train_dataloader: Any, val_dataloader: Any, loop: Loop) -> None:
        if trainer.rank == 0:
            self._writer = self._open(purge_step=trainer.step + 1 if trainer.step else None)

    def on_log_metrics(self, trainer: Trainer, values: Mapping[str, Any]) -> None:
        if trainer.rank != 0:
            return
        writer = self._writer or self._open()
        for name, value in values.items():
            scalars = {name: value}
            if isinstance(value, list):
                scalars = {f"{name}/{index}": item for index, item in enumerate(value)}
            for tag, scalar in scalars.items():
                if isinstance(scalar, int | float):
                    writer.add_scalar(tag, scalar, trainer.step)
        if writer is not self._writer:
            writer.close()

    def on_save_checkpoint(self, trainer: Trainer, state_dict: dict[str, Any]) -> None:
        if self._writer is not None:
            self._writer.flush()

    def teardown(self, trainer: Trainer) -> None:
        if self._writer is not None:
            self._writer.close()
            self._writer = None

    def _open(self, purge_step: int | None = None) -> Any:
        from torch.utils.tensorboard import SummaryWriter

        return SummaryWriter(os.fspath(self.folder), purge_step=purge_step)


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """Return the rows of a `MetricsFile`."""
    if not path.exists():
        return []
    with path.open("rb") as file:
        return [row for row in map(_parse, file) if row is not None]


def _parse(line: bytes) -> dict[str, Any] | None:
    """Return a line's row, or ``None`` if a kill cut it short."""
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if line.endswith(b"\n") and isinstance(row, dict) and isinstance(row.get("step"), int) else None


def _for_json(value: Any) -> Any:
    """Replace NaN and infinity, which JSON lacks, by ``None``."""
    if isinstance(value, list):
        return [_for_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
