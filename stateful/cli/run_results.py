"""What a run leaves when it ends: its weights, its picture, and the table of its layers."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ..files.atomic import replacing
from ..files.torch_file import save_to
from ..host.warning import warn
from ..layers.saving import state_for_files
from ..model.report import Report
from ..pruning.shrinking import shrink
from ..sparsity import SparsityWrapperOptimizer
from ..sparsity.optimizer import run_of
from ..training.batches import split_batch
from ..training.loggers import read_metrics
from .config import held_out_name
from .experiment import Experiment
from .loaders import first_example
from .messages import RunFailed
from .picture import corner_of, draw_summary
from .run_folder import CHECKPOINT, CONFIG, METRICS, MODEL, PICTURE, SHRUNK


def save_results(
    experiment: Experiment, folder: Path, first_mask: dict[str, Tensor], metrics: Mapping[str, Any]
) -> None:
    """Write the final weights and the picture, and print the result."""
    _save_model(experiment.model, folder / MODEL)
    models = [MODEL]
    held_out = held_out_name(experiment.settings).capitalize()
    if "val_accuracy" in metrics:
        result = f"{held_out} accuracy: {metrics['val_accuracy']:.2%}"
    else:
        result = f"{held_out} loss: {metrics['val_loss']:.4g}"
    save_picture(experiment, folder, first_mask, result)
    if experiment.example is not None:
        try:
            _save_model(shrink(experiment.model, experiment.example), folder / SHRUNK)
        except RuntimeError as error:
            raise RunFailed(f"{folder / MODEL} is saved, but {SHRUNK} is not. {error}") from None
        models.append(SHRUNK)
    if isinstance(experiment.optimizer, SparsityWrapperOptimizer):
        print(f"\n{_report(experiment.optimizer, experiment)}")
    print(f"\n{result}\nSaved in {folder}: {', '.join((*models, CHECKPOINT, METRICS, PICTURE, CONFIG))}")


def save_picture(experiment: Experiment, folder: Path, first_mask: dict[str, Tensor], title: str) -> None:
    masks = None
    for name, last_mask in pictured_mask(experiment).items():
        masks = name, first_mask[name], last_mask
    figure = draw_summary(read_metrics(folder / METRICS), masks, title, held_out_name(experiment.settings))
    with replacing(folder / PICTURE) as file:
        figure.savefig(file, format="png")


def pictured_mask(experiment: Experiment) -> dict[str, Tensor]:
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
        batch = split_batch(first_example(experiment.train_loader), experiment.loss)
        return optimizer.report(batch.to(experiment.device).inputs)
    except Exception as error:  # the user's model may need a larger batch, and the run itself has succeeded
        warn(f"The multiply-adds are not measured, since the model fails on a batch of one example: {error}")
        return optimizer.report()
