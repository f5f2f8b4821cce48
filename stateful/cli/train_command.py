"""``regrow train``: one run, from its config to the files in its folder."""

import contextlib
import math
import shlex
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ..files.atomic import replacing
from ..files.torch_file import write_weights
from ..host.extras import require
from ..host.warning import warn
from ..layers.saving import state_for_files
from ..model.report import Report
from ..pruning.shrinking import shrink
from ..sparsity import SparsityWrapperOptimizer
from ..sparsity.optimizer import run_of
from ..training import distributed
from ..training.batches import split_batch
from ..training.callback import Callback
from ..training.checkpoint import Checkpoint
from ..training.log_sparsity import LogSparsity
from ..training.loggers import MetricsFile, ProgressBar, TensorBoardLogger, read_metrics
from ..training.optimizer_callbacks import LogOptimizerParamGroup, OptimizerCallback, SchedulerCallback
from ..training.trainer import Trainer
from . import run_folder
from .config import for_new_run, load_config
from .config_values import Config
from .environment import expanded, unexpanded_errors
from .experiment import Experiment, build_experiment
from .final_sparsity import shortfall
from .loaders import first_example
from .messages import RunFailed
from .overrides import Override, parse_override
from .picture import corner_of, draw_summary
from .run_folder import CHECKPOINT, CONFIG, METRICS, MODEL, PICTURE, SHRUNK, TENSORBOARD
from .yaml_file import format_yaml


class _RunRecord(Callback):
    """Saves in the checkpoint the config, since the user may edit ``config.yaml``, and the picture's first mask.

    It also saves whether a callback has stopped the run for good, so that a resume does not train on.
    """

    def __init__(self, config: Config, first_mask: dict[str, Tensor]) -> None:
        self.text, self.first_mask = format_yaml(config), first_mask
        self.stopped = self.validated = False

    def has_stopped(self, trainer: Trainer) -> bool:
        """Whether any rank has been stopped. Every rank must ask."""
        return bool(distributed.add_up([self.stopped], trainer.device)[0])

    def on_train_batch_end(self, trainer: Trainer, loss: float) -> None:
        self.validated = False

    def on_validate_end(self, trainer: Trainer, metrics: Mapping[str, float]) -> None:
        self.validated = True

    def on_save_checkpoint(self, trainer: Trainer, state_dict: dict[str, Any]) -> None:
        state_dict.update(config=self.text, first_mask=self.first_mask)
        if self.has_stopped(trainer):
            state_dict["stopped_early"] = {"validated": self.validated}

    def on_load_checkpoint(self, trainer: Trainer, state_dict: Mapping[str, Any]) -> None:
        self.stopped = "stopped_early" in state_dict
        self.validated = self.stopped and state_dict["stopped_early"]["validated"]
        for name, mask in self.first_mask.items():
            saved = state_dict.get("first_mask", {}).get(name, mask)  # 0.1.0 did not save it
            self.first_mask[name] = saved.bool().view(mask.shape)


class _RunTrainer(Trainer):
    """Tells a callback's ``stop``, which finishes the run, from a signal, which interrupts it."""

    def stop(self) -> None:
        super().stop()
        for callback in self.callbacks:
            if isinstance(callback, _RunRecord):
                callback.stopped = True


def train(config_path: Path | None, changes: Sequence[str], out: Path | None, *, resume: bool, overwrite: bool) -> None:
    """``changes`` are the arguments of ``--set``."""
    if config_path is not None and "=" in str(config_path) and not config_path.exists():
        raise ValueError(f"There is no config file {config_path}. To change a value, put --set before each KEY=VALUE.")
    overrides = [parse_override(change) for change in changes]
    if resume:
        wanted = out
        out = distributed.on_first_rank(lambda: run_folder.find_run(config_path, overrides, wanted))
        config, config_path = _config_to_resume(out, config_path, overrides)
    else:
        config = for_new_run(load_config(config_path, overrides))
    if config["tensorboard"]:
        require("tensorboard: true", "tensorboard", extra="tensorboard")

    def check(folder: Path) -> int | None:
        return run_folder.check(folder, config, config_path, resume=resume, overwrite=overwrite)

    with unexpanded_errors(config), contextlib.ExitStack() as stack:
        checkpoint = None
        if out is not None and distributed.on_first_rank(partial(check, out)) is not None:  # before any import
            checkpoint = out / CHECKPOINT
        experiment = build_experiment(expanded(config), checkpoint)
        record = _RunRecord(config, _pictured_mask(experiment))

        def take_folder() -> tuple[Path, bool]:
            folder = out or run_folder.new_folder()
            stack.enter_context(run_folder.locked(folder))
            stack.enter_context(run_folder.as_private_as_before(folder))
            step = check(folder)  # again, since another run may have used the folder meanwhile
            run_folder.prepare(folder, config, step)
            return folder, step is not None

        folder, has_checkpoint = distributed.on_first_rank(take_folder)
        trainer = _make_trainer(experiment, record, folder)
        if has_checkpoint:
            _resume(trainer, experiment.settings["steps"], folder / CHECKPOINT)
        elif config["weights"] is not None:  # from here on, the run no longer needs that file
            trainer.save_checkpoint(folder / CHECKPOINT)
        try:
            _fit(trainer, experiment, record, folder)
        except FloatingPointError as error:
            trainer.log_metrics(val_loss=math.nan)  # by which regrow compare knows that the run diverged
            distributed.on_first_rank(lambda: _draw(experiment, folder, record.first_mask, "Diverged"))
            kept = f" The last checkpoint is {folder / CHECKPOINT}." if (folder / CHECKPOINT).exists() else ""
            raise RunFailed(f"{error}{kept}") from None
        distributed.on_first_rank(lambda: _finish(trainer, experiment, folder, record.first_mask))
    if problem := shortfall(experiment.optimizer):
        raise RunFailed(f"The model is saved, but is less sparse than the config says. {problem}")


def _config_to_resume(folder: Path, path: Path | None, overrides: Sequence[Override]) -> tuple[Config, Path | None]:
    """Return the config, and the file that it comes from: ``path``, or else the folder's own."""
    is_the_folders = path is None and distributed.on_first_rank((folder / CONFIG).exists)
    if is_the_folders:
        path = folder / CONFIG
    config = load_config(path, overrides)
    if is_the_folders and not any(override.key == "code_folder" for override in overrides):
        run_folder.check_code_is_elsewhere(folder, config)
    if not distributed.on_first_rank(partial(run_folder.has_config, folder, config)):
        config = for_new_run(config)
    return config, path


def _make_trainer(experiment: Experiment, record: _RunRecord, folder: Path) -> Trainer:
    settings = experiment.settings
    callbacks = [
        OptimizerCallback(experiment.optimizer),
        *map(SchedulerCallback, experiment.schedulers),
        LogOptimizerParamGroup(dict.fromkeys(["lr", *(key.partition(".")[0] for key in settings["schedules"])])),
        LogSparsity(),
        *experiment.callbacks,
        ProgressBar(),
        MetricsFile(folder / METRICS),
        *([TensorBoardLogger(folder / TENSORBOARD)] if settings["tensorboard"] else []),
        record,
        Checkpoint(folder / CHECKPOINT, settings["checkpoint_every"], overwrite=True),  # run_folder has checked it
    ]
    options = {key: settings[key] for key in ("clip_grad_norm", "precision", "accumulate")}
    return _RunTrainer(experiment.model, experiment.loss, callbacks, **options)


def _resume(trainer: Trainer, steps: int, path: Path) -> None:
    trainer.load_checkpoint(path)
    if trainer.step > steps:
        raise ValueError(f"Cannot resume {path}: its 'step' is {trainer.step}, but the run has {steps} steps.")
    if trainer.step == steps and "val_loss" not in trainer.metrics:
        raise ValueError(f"Cannot resume {path}: its 'metrics' lacks the last validation.")


def _fit(trainer: Trainer, experiment: Experiment, record: _RunRecord, folder: Path) -> None:
    steps = experiment.settings["steps"]
    if trainer.rank == 0:
        if experiment.conversion:
            print(experiment.conversion)
        ranks = distributed.world_size()
        where = f"{experiment.device}" if ranks == 1 else f"{ranks} ranks ({experiment.device.type})"
        length = f"{steps} step{'s' * (steps > 1)}"
        action = f"Resuming at step {trainer.step} of {steps}" if trainer.step else f"Training for {length}"
        print(f"{action} on {where}, {'sparse' if _is_sparse(experiment) else 'dense'}, in {folder}", flush=True)
    try:
        if not record.has_stopped(trainer):
            loaders = experiment.train_loader, experiment.val_loader
            trainer.fit(*loaders, steps=steps, validate_every=experiment.settings["validate_every"])
        if record.has_stopped(trainer):
            _end_early(trainer, experiment, record, folder)
        elif trainer.step < steps:  # another rank got a signal that this one ignores
            raise KeyboardInterrupt
    except KeyboardInterrupt:
        if trainer.rank == 0:
            command = f"regrow train --resume --out {shlex.quote(str(folder))}"
            print(f"Stopped at step {trainer.step} of {steps}. To continue from the last checkpoint: {command}")
        raise
    if not math.isfinite(loss := trainer.metrics["val_loss"]):
        raise FloatingPointError(
            f"The run diverged: its last validation loss is {loss}. Try a lower lr, and look for NaN in the data."
        )


def _end_early(trainer: Trainer, experiment: Experiment, record: _RunRecord, folder: Path) -> None:
    if not record.validated:
        trainer.validate(experiment.val_loader)
        trainer.save_checkpoint(folder / CHECKPOINT)
    if trainer.rank == 0:
        print(f"A callback has ended the run at step {trainer.step} of {experiment.settings['steps']}.")


def _finish(trainer: Trainer, experiment: Experiment, folder: Path, first_masks: dict[str, Tensor]) -> None:
    _save_model(trainer.model, experiment, folder / MODEL)
    models = [MODEL]
    if "val_accuracy" in trainer.metrics:
        result = f"{_held_out(experiment)} accuracy: {trainer.metrics['val_accuracy']:.2%}"
    else:
        result = f"{_held_out(experiment)} loss: {trainer.metrics['val_loss']:.4g}"
    _draw(experiment, folder, first_masks, result)
    if experiment.example is not None:
        try:
            _save_model(shrink(trainer.model, experiment.example), experiment, folder / SHRUNK)
        except RuntimeError as error:
            raise RunFailed(f"{folder / MODEL} is saved, but {SHRUNK} is not. {error}") from None
        models.append(SHRUNK)

    if isinstance(experiment.optimizer, SparsityWrapperOptimizer):
        print(f"\n{_report(experiment.optimizer, experiment)}")
    print(f"\n{result}\nSaved in {folder}: {', '.join((*models, CHECKPOINT, METRICS, PICTURE, CONFIG))}")


def _held_out(experiment: Experiment) -> str:
    return "Validation" if "target" in experiment.settings["data"] else "Test"


def _draw(experiment: Experiment, folder: Path, first_masks: dict[str, Tensor], result: str) -> None:
    last_masks = _pictured_mask(experiment)
    masks = next(((name, mask, last_masks[name]) for name, mask in first_masks.items()), None)
    figure = draw_summary(read_metrics(folder / METRICS), masks, result, _held_out(experiment).lower())
    with replacing(folder / PICTURE) as file:
        figure.savefig(file, format="png")


def _save_model(model: nn.Module, experiment: Experiment, path: Path) -> None:
    weights = state_for_files(model)
    if experiment.device.type != "cpu":
        weights = {name: value.cpu() if isinstance(value, Tensor) else value for name, value in weights.items()}
    write_weights(weights, path)


def _report(optimizer: SparsityWrapperOptimizer, experiment: Experiment) -> Report:
    """Count the multiply-adds of one example. Training is over, so a random draw here changes no result."""
    try:
        batch = split_batch(first_example(experiment.train_loader), experiment.loss)
        return optimizer.report(batch.to(experiment.device).inputs)
    except Exception as error:  # the user's model may need a larger batch, and the run itself has succeeded
        warn(f"The multiply-adds are not measured, since the model fails on a batch of one example: {error}")
        return optimizer.report()


def _is_sparse(experiment: Experiment) -> bool:
    return isinstance(experiment.optimizer, SparsityWrapperOptimizer)


def _pictured_mask(experiment: Experiment) -> dict[str, Tensor]:
    """The first sparse weight's mask, by name. Of a layer that may be too large to be dense, one corner."""
    if not isinstance(experiment.optimizer, SparsityWrapperOptimizer):
        return {}
    weight = run_of(experiment.optimizer.sparsity_optimizer).weights[0]
    if not weight.saves_positions:
        return {weight.name: weight.for_checkpoint()}
    return {f"a corner of {weight.name}": corner_of(weight.kept(), weight.shape)}
