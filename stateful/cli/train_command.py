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
from ..files.torch_file import save_to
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
from ..training.loggers import MetricsFile, ProgressBar, TensorBoardLogger, read_metrics
from ..training.optimizer_callbacks import LogOptimizerParamGroup, LogSparsity, OptimizerCallback, SchedulerCallback
from ..training.trainer import Trainer
from . import run_folder
from .config import for_new_run, held_out_name, load_config
from .config_values import Config
from .environment import expanded, unexpanded_errors
from .experiment import Experiment, build_experiment, shortfall
from .loaders import collate
from .messages import RunFailed, counted
from .overrides import Override, parse_override
from .picture import corner_of, draw_summary
from .run_folder import CHECKPOINT, CONFIG, METRICS, MODEL, PICTURE, SHRUNK, TENSORBOARD
from .yaml_file import format_yaml

Masks = dict[str, Tensor]


class _RunRecord(Callback):
    """Saves in the checkpoint the config, since the user may edit ``config.yaml``, and the picture's first mask.

    It also saves whether a callback has stopped the run for good, so that a resume does not train on.
    """

    def __init__(self, config: Config, first_mask: Masks) -> None:
        self.text = format_yaml(config)
        self.first_mask = first_mask
        self.step_is_validated = False

    def on_train_batch_end(self, trainer: Trainer, loss: float) -> None:
        self.step_is_validated = False

    def on_validate_end(self, trainer: Trainer, metrics: Mapping[str, float]) -> None:
        self.step_is_validated = True

    def on_save_checkpoint(self, trainer: Trainer, state_dict: dict[str, Any]) -> None:
        state_dict.update(config=self.text, first_mask=self.first_mask)
        if _has_stopped(trainer):
            state_dict["stopped_early"] = {"validated": self.step_is_validated}

    def on_load_checkpoint(self, trainer: Trainer, state_dict: Mapping[str, Any]) -> None:
        if "stopped_early" in state_dict:
            self.step_is_validated = state_dict["stopped_early"]["validated"]
            trainer.stop()
        for name, mask in self.first_mask.items():
            saved = state_dict.get("first_mask", {}).get(name, mask)  # 0.1.0 did not save it
            self.first_mask[name] = saved.bool().view(mask.shape)


def _has_stopped(trainer: Trainer) -> bool:
    """Whether a callback has stopped any rank. Every rank must ask."""
    return bool(distributed.add_up([trainer.stop_requested], trainer.device)[0])


def train(config_path: Path | None, changes: Sequence[str], out: Path | None, *, resume: bool, overwrite: bool) -> None:
    """``changes`` are the arguments of ``--set``."""
    if config_path is not None and "=" in str(config_path) and not config_path.exists():
        raise ValueError(f"There is no config file {config_path}. To change a value, put --set before each KEY=VALUE.")
    overrides = [parse_override(change) for change in changes]
    if resume:
        out = distributed.on_first_rank(partial(run_folder.find_run, config_path, overrides, out))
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
            distributed.on_first_rank(lambda: _save_picture(experiment, folder, record.first_mask, "Diverged"))
            kept = f" The last checkpoint is {folder / CHECKPOINT}." if (folder / CHECKPOINT).exists() else ""
            raise RunFailed(f"{error}{kept}") from None
        distributed.on_first_rank(lambda: _save_results(experiment, folder, record.first_mask, trainer.metrics))
    if problem := shortfall(experiment.optimizer):
        raise RunFailed(f"The model is saved, but is less sparse than the config says. {problem}")


def _config_to_resume(folder: Path, path: Path | None, overrides: Sequence[Override]) -> tuple[Config, Path | None]:
    """Return the config, and the file that it comes from: ``path``, or else the folder's own."""
    uses_saved_config = path is None and distributed.on_first_rank((folder / CONFIG).exists)
    if uses_saved_config:
        path = folder / CONFIG
    config = load_config(path, overrides)
    if uses_saved_config and not any(override.path[0] == "code_folder" for override in overrides):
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
    return Trainer(experiment.model, experiment.loss, callbacks, **options)


def _resume(trainer: Trainer, steps: int, path: Path) -> None:
    trainer.load_checkpoint(path)
    if trainer.step > steps:
        raise ValueError(f"Cannot resume {path}: its 'step' is {trainer.step}, but the run has {steps} steps.")
    if trainer.step == steps and "val_loss" not in trainer.metrics:
        raise ValueError(f"Cannot resume {path}: its 'metrics' lacks the last validation.")


def _fit(trainer: Trainer, experiment: Experiment, record: _RunRecord, folder: Path) -> None:
    steps = experiment.settings["steps"]
    if experiment.conversion:
        _say(experiment.conversion)
    ranks = distributed.world_size()
    where = f"{experiment.device}" if ranks == 1 else f"{ranks} ranks ({experiment.device.type})"
    action = f"Resuming at step {trainer.step} of {steps}" if trainer.step else f"Training for {counted(steps, 'step')}"
    _say(f"{action} on {where}, {'dense' if experiment.settings['sparsity'] is None else 'sparse'}, in {folder}")
    try:
        if not _has_stopped(trainer):
            loaders = experiment.train_loader, experiment.val_loader
            trainer.fit(*loaders, steps=steps, validate_every=experiment.settings["validate_every"])
        if _has_stopped(trainer):
            if not record.step_is_validated:
                trainer.validate(experiment.val_loader)
                trainer.save_checkpoint(folder / CHECKPOINT)
            _say(f"A callback has ended the run at step {trainer.step} of {steps}.")
        elif trainer.step < steps:  # another rank got a signal that this one ignores
            raise KeyboardInterrupt
    except KeyboardInterrupt:
        command = f"regrow train --resume --out {shlex.quote(str(folder))}"
        _say(f"Stopped at step {trainer.step} of {steps}. To continue from the last checkpoint: {command}")
        raise
    if not math.isfinite(loss := trainer.metrics["val_loss"]):
        raise FloatingPointError(
            f"The run diverged: its last validation loss is {loss}. Try a lower lr, and look for NaN in the data."
        )


def _say(text: str) -> None:
    if distributed.rank() == 0:
        print(text, flush=True)


def _save_results(experiment: Experiment, folder: Path, first_mask: Masks, metrics: Mapping[str, Any]) -> None:
    """Write the final weights and the picture, and print the result."""
    _save_model(experiment.model, folder / MODEL)
    models = [MODEL]
    held_out = held_out_name(experiment.settings).capitalize()
    if "val_accuracy" in metrics:
        result = f"{held_out} accuracy: {metrics['val_accuracy']:.2%}"
    else:
        result = f"{held_out} loss: {metrics['val_loss']:.4g}"
    _save_picture(experiment, folder, first_mask, result)
    if experiment.example is not None:
        try:
            _save_model(shrink(experiment.model, experiment.example), folder / SHRUNK)
        except RuntimeError as error:
            raise RunFailed(f"{folder / MODEL} is saved, but {SHRUNK} is not. {error}") from None
        models.append(SHRUNK)
    if isinstance(experiment.optimizer, SparsityWrapperOptimizer):
        print(f"\n{_report(experiment.optimizer, experiment)}")
    print(f"\n{result}\nSaved in {folder}: {', '.join((*models, CHECKPOINT, METRICS, PICTURE, CONFIG))}")


def _save_picture(experiment: Experiment, folder: Path, first_mask: Masks, title: str) -> None:
    masks = None
    for name, last_mask in _pictured_mask(experiment).items():
        masks = name, first_mask[name], last_mask
    figure = draw_summary(read_metrics(folder / METRICS), masks, title, held_out_name(experiment.settings))
    with replacing(folder / PICTURE) as file:
        figure.savefig(file, format="png")


def _pictured_mask(experiment: Experiment) -> Masks:
    """The first sparse weight's mask, by name. Of a layer that may be too large to be dense, one corner."""
    if not isinstance(experiment.optimizer, SparsityWrapperOptimizer):
        return {}
    weight = run_of(experiment.optimizer.sparsity_optimizer).weights[0]
    if not weight.saves_positions:
        return {weight.name: weight.for_checkpoint()}
    return {f"a corner of {weight.name}": corner_of(weight.kept(), weight.shape)}


def _save_model(model: nn.Module, path: Path) -> None:
    weights = state_for_files(model)
    weights.update({name: value.cpu() for name, value in weights.items() if isinstance(value, Tensor)})
    with replacing(path) as file:
        save_to(file, weights)


def _report(optimizer: SparsityWrapperOptimizer, experiment: Experiment) -> Report:
    """Count the multiply-adds of one example. Training is over, so a random draw here changes no result."""
    try:
        batch = split_batch(collate([experiment.train_loader.dataset[0]]), experiment.loss)
        return optimizer.report(batch.to(experiment.device).inputs)
    except Exception as error:  # the user's model may need a larger batch, and the run itself has succeeded
        warn(f"The multiply-adds are not measured, since the model fails on a batch of one example: {error}")
        return optimizer.report()
