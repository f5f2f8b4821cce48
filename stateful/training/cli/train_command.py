"""``regrow train``: one run, from its config to the files in its folder."""

import contextlib
import shlex
from pathlib import Path
from typing import Any

from torch import Tensor

from ...extras import require
from ...files.atomic import replacing
from ...layers.replacing import dense_state_dict
from ...sparsity import SparsityWrapperOptimizer
from .. import distributed
from ..callback import Callback
from ..checkpoint import Checkpoint
from ..checkpoint_file import write_weights
from ..log_sparsity import LogSparsity
from ..loggers import MetricsFile, ProgressBar, TensorBoardLogger, read_metrics
from ..optimizer_callbacks import LogOptimizerParamGroup, OptimizerCallback, SchedulerCallback
from ..trainer import Trainer
from . import run_folder
from .config import Config, load_config
from .experiment import Experiment, build_experiment
from .picture import draw_summary
from .run_folder import CHECKPOINT, CONFIG, METRICS, MODEL, PICTURE, TENSORBOARD
from .yaml_file import format_yaml


class _SaveConfig(Callback):
    """Keeps the config in the checkpoint too, where no edit reaches it."""

    def __init__(self, config: Config) -> None:
        self.text = format_yaml(config)

    def on_save_checkpoint(self, trainer: Trainer, state_dict: dict[str, Any]) -> None:
        state_dict["config"] = self.text


def train(config_path: Path | None, out: Path | None, *, resume: bool, overwrite: bool) -> None:
    if resume:
        wanted = out
        out = distributed.on_first_rank(lambda: run_folder.find_run(config_path, wanted))
        config_path = config_path or out / CONFIG
    config = load_config(config_path)
    if config["tensorboard"]:
        require("tensorboard: true", "tensorboard", extra="tensorboard")
    experiment = build_experiment(config)
    first_masks = dict(list(_masks(experiment).items())[:1])  # a resumed run has just drawn the same one again

    with contextlib.ExitStack() as stack:

        def claim() -> tuple[Path, bool]:
            folder = out or run_folder.new_folder()
            stack.enter_context(run_folder.locked(folder))
            return folder, run_folder.prepare(folder, config, config_path, resume=resume, overwrite=overwrite)

        folder, has_checkpoint = distributed.on_first_rank(claim)
        trainer = _make_trainer(experiment, config, folder)
        if has_checkpoint:
            trainer.load_checkpoint(folder / CHECKPOINT)
        _fit(trainer, experiment, folder)
        distributed.on_first_rank(lambda: _finish(trainer, experiment, folder, first_masks))


def _make_trainer(experiment: Experiment, config: Config, folder: Path) -> Trainer:
    settings = experiment.settings
    callbacks = [
        OptimizerCallback(experiment.optimizer),
        *map(SchedulerCallback, experiment.schedulers),
        LogOptimizerParamGroup(dict.fromkeys(["lr", *(key.partition(".")[0] for key in settings["schedules"])])),
        LogSparsity(),
        ProgressBar(),
        MetricsFile(folder / METRICS),
        *([TensorBoardLogger(folder / TENSORBOARD)] if settings["tensorboard"] else []),
        _SaveConfig(config),
        Checkpoint(folder / CHECKPOINT, settings["checkpoint_every"]),
    ]
    return Trainer(experiment.model, experiment.loss, callbacks, clip_grad_norm=settings["clip_grad_norm"])


def _fit(trainer: Trainer, experiment: Experiment, folder: Path) -> None:
    steps = experiment.settings["steps"]
    if trainer.rank == 0:
        if experiment.conversion:
            print(experiment.conversion)
        ranks = distributed.world_size()
        where = f"{experiment.device}" if ranks == 1 else f"{ranks} ranks ({experiment.device.type})"
        action = f"Resuming at step {trainer.step} of {steps}" if trainer.step else f"Training for {steps} steps"
        print(f"{action} on {where}, {'sparse' if _is_sparse(experiment) else 'dense'}, in {folder}", flush=True)
    try:
        trainer.fit(
            experiment.train_loader,
            experiment.val_loader,
            steps=steps,
            validate_every=experiment.settings["validate_every"],
        )
        if trainer.step < steps:  # another rank got a signal that this one ignores
            raise KeyboardInterrupt
    except KeyboardInterrupt:
        if trainer.rank == 0:
            command = f"regrow train --resume --out {shlex.quote(str(folder))}"
            print(f"Stopped at step {trainer.step} of {steps}. To go on from the last checkpoint: {command}")
        raise


def _finish(trainer: Trainer, experiment: Experiment, folder: Path, first_masks: dict[str, Tensor]) -> None:
    weights = dense_state_dict(trainer.model)
    if experiment.device.type != "cpu":
        weights = {name: value.cpu() if isinstance(value, Tensor) else value for name, value in weights.items()}
    write_weights(weights, folder / MODEL)

    held_out = "Validation" if "target" in experiment.settings["data"] else "Test"
    if "val_accuracy" in trainer.metrics:
        result = f"{held_out} accuracy: {trainer.metrics['val_accuracy']:.2%}"
    else:
        result = f"{held_out} loss: {trainer.metrics['val_loss']:.4g}"
    last_masks = _masks(experiment)
    masks = next(((name, mask, last_masks[name]) for name, mask in first_masks.items()), None)
    with replacing(folder / PICTURE) as file:
        draw_summary(read_metrics(folder / METRICS), masks, result, held_out.lower()).savefig(file, format="png")

    if isinstance(experiment.optimizer, SparsityWrapperOptimizer):
        print(f"\n{experiment.optimizer.report()}")
    print(f"\n{result}\nSaved in {folder}: {', '.join((MODEL, CHECKPOINT, METRICS, PICTURE, CONFIG))}")


def _is_sparse(experiment: Experiment) -> bool:
    return isinstance(experiment.optimizer, SparsityWrapperOptimizer)


def _masks(experiment: Experiment) -> dict[str, Tensor]:
    return experiment.optimizer.masks() if isinstance(experiment.optimizer, SparsityWrapperOptimizer) else {}
