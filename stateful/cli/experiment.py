"""Build all that a config describes, so that any mistake in it shows before training starts."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, TensorDataset

from ...pure.config import SparsityConfig, as_configs, parsed_of
from ...pure.config.checks import check_is_reached
from ...pure.config.timing import last_update
from ...pure.schedules.values import is_constant
from ..files.migrations import upgrade_optimizer_section
from ..host import random_state
from ..model.inputs import Inputs
from ..optimizers.factory import make_optimizer
from ..optimizers.scheduler import HyperParameterScheduler
from ..pruning.conversion import to_sparse_layers
from ..sparsity import SparsityWrapperOptimizer, sparsify
from ..sparsity.optimizer import run_of
from ..training import distributed
from ..training.batches import Loss, split_batch
from ..training.callback import Callback, check_callback
from ..training.datasets import DATASETS
from ..training.models import LOSSES, MODELS
from ..training.optimizer_callbacks import OptimizerCallback
from ..training.precision import Precision
from ..training.trainer import check_loss, steps_in_epoch
from .config_values import Config, resolve_shares
from .loaders import as_datasets, make_loaders
from .starting_weights import keep_saved_layers, load_weights, start_from_checkpoint
from .targets import call_target, explain_errors, make_loss_target


@dataclass(frozen=True)
class Experiment:
    settings: Config  # the config, with steps set and every share of the run resolved
    device: torch.device
    model: nn.Module
    loss: Loss | None
    optimizer: Optimizer
    schedulers: list[HyperParameterScheduler]
    callbacks: list[Callback]  # the user's own
    train_loader: DataLoader
    val_loader: DataLoader
    conversion: str | None  # what sparse_layers chose
    example: Inputs | None  # under the pattern "units", the batch by which they are found


def build_experiment(config: Config, checkpoint: Path | None = None) -> Experiment:
    """``checkpoint`` is the one that the run will resume from. It takes the place of the config's ``weights``."""
    device = distributed.choose_device(config["device"])
    random_state.seed_all(config["seed"])
    if "target" in config["data"]:
        train, val = as_datasets(call_target("data", config["data"], config["code_folder"]))
    else:
        train, val = _built_in(DATASETS, config["data"])
    train_loader, val_loader = make_loaders(train, val, config["batch_size"], config["seed"], config["workers"])
    steps = config["steps"] or config["epochs"] * steps_in_epoch(len(train_loader), config["accumulate"])
    settings = resolve_shares(config | {"steps": steps}, steps)
    sparsity = () if config["sparsity"] is None else as_configs(settings["sparsity"])
    if any(group.example is not None for group in sparsity):
        raise ValueError("sparsity has an example, but regrow train takes a batch of the data: leave example out.")
    if checkpoint is not None:
        settings["optimizer"] = upgrade_optimizer_section(settings["optimizer"])
    _try_optimizer(settings["optimizer"], device)
    for key, schedule in settings["schedules"].items():
        _check_schedule(key, schedule, settings, device)

    random_state.seed_all(config["seed"])  # again, since a data target may draw only when its cache is cold
    model = _model(settings, train, val).to(device)
    loss = _loss(settings, device)
    precision = Precision(config["precision"], device)
    inputs = _try_a_batch(model, loss, train_loader, precision)
    saved_layers = None
    if config["weights"] is not None:
        if checkpoint is None:
            load_weights(model, config["weights"])
        elif sparsity:
            saved_layers = start_from_checkpoint(model, checkpoint)

    sparsity = tuple(replace(group, example=inputs) if _has_units(group) else group for group in sparsity)
    example = inputs if any(map(_has_units, sparsity)) else None
    conversion = None
    if config["sparse_layers"]:
        conversion = str(to_sparse_layers(model, sparsity, example=inputs, autocast=precision.dtype))
        if saved_layers is not None:
            keep_saved_layers(model, saved_layers)
            conversion = None
    optimizer = make_optimizer(model.parameters(), settings["optimizer"])
    if sparsity:
        optimizer = sparsify(model, optimizer, sparsity)
    if checkpoint is None and (problem := shortfall(optimizer, steps)):
        raise ValueError(f"The run, of {steps} steps, is too short for its sparsity. {problem}")
    precision.check(model, optimizer)
    schedulers = [HyperParameterScheduler(optimizer, value, key=key) for key, value in settings["schedules"].items()]
    folder = config["code_folder"]
    callbacks = [_callback(f"callbacks.{index}", entry, folder) for index, entry in enumerate(config["callbacks"])]
    random_state.seed_all(config["seed"] + 1 + distributed.rank())  # each rank has its own dropout
    loaders = train_loader, val_loader
    return Experiment(settings, device, model, loss, optimizer, schedulers, callbacks, *loaders, conversion, example)


def _has_units(config: SparsityConfig) -> bool:
    return parsed_of(config).units is not None


def _built_in(choices: Mapping[str, Callable[..., Any]], section: Config, *leading: Any) -> Any:
    return choices[section["type"]](*leading, **{key: value for key, value in section.items() if key != "type"})


def _model(settings: Config, train: Any, val: Any) -> nn.Module:
    if "target" in settings["model"]:
        model = call_target("model", settings["model"], settings["code_folder"])
        if not isinstance(model, nn.Module):
            raise ValueError(f"model.target returned {model!r:.60}, but must return a torch.nn.Module.")
        return model
    if isinstance(train[0], Mapping):
        raise ValueError("The data set holds dicts, but the built-in models take (input, target). Set a model.target.")
    with explain_errors("A built-in model needs tensors for inputs and targets"):
        inputs, target = map(torch.as_tensor, train[0])
    if target.is_floating_point() or target.ndim or (settings["loss"] or {}).get("type") == "mse":
        outputs = target.numel()
    else:
        outputs = max(_largest_label(train), _largest_label(val)) + 1
    try:
        return _built_in(MODELS, settings["model"], inputs.shape, outputs)
    except RuntimeError as error:
        raise ValueError(f"model is {settings['model']}, which cannot be built: {error}") from error


def _largest_label(dataset: Any) -> int:
    if type(dataset) is TensorDataset:
        return int(dataset.tensors[1].max())
    return max(int(dataset[index][1]) for index in range(len(dataset)))


def _loss(settings: Config, device: torch.device) -> Loss | None:
    if (section := settings["loss"]) is None:
        return None
    loss = make_loss_target(section, settings["code_folder"]) if "target" in section else _built_in(LOSSES, section)
    if loss is None:
        raise ValueError("loss.target returned None, but must return a function of output and target.")
    check_loss(loss)
    return loss.to(device) if isinstance(loss, nn.Module) else loss


def _callback(key: str, section: Config, folder: str) -> Callback:
    callback = call_target(key, section, folder)
    check_callback(f"The result of {key}.target", callback)
    if isinstance(callback, OptimizerCallback):
        raise ValueError(f"{key}.target returned an OptimizerCallback, but the key 'optimizer' sets the optimizer.")
    return callback


def _try_a_batch(model: nn.Module, loss: Loss | None, loader: DataLoader, precision: Precision) -> Inputs:
    """Check that data, model and loss go together, and return the inputs. This also gives lazy layers their shapes."""
    with explain_errors("The data cannot be batched"):
        first = next(iter(loader))
    batch = split_batch(first, loss).to(precision.device)
    has_keywords = bool(batch.inputs.kwargs)
    hint = " (if the model computes its own loss, set loss: null)" if has_keywords and loss is not None else ""
    with torch.no_grad(), precision.autocast():
        inputs = batch.inputs.args[0] if batch.inputs.args else batch.inputs.kwargs
        with explain_errors(f"The model fails on a batch of {_describe(inputs)}{hint}"):
            output = batch.inputs.call(model.eval())
        given = f"outputs of {_describe(batch.predictions_in(output))} and targets of {_describe(batch.targets)}"
        with explain_errors("loss is null" if loss is None else f"The loss fails on {given}{hint}"):
            value = batch.loss_of(output)
    model.train()
    if not isinstance(value, Tensor) or value.numel() != 1:
        raise ValueError(f"The loss returned {_describe(value)}, but must return a tensor of one number.")
    return batch.inputs


def _describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')} {tuple(value.shape)}"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_describe(item)}" for key, item in value.items()) + "}"
    return f"type {type(value).__name__}"


def _try_optimizer(config: Config, device: torch.device) -> torch.optim.Optimizer:
    """Step the optimizer on a dummy weight, since ``torch.optim`` refuses some settings only then."""
    weight = nn.Parameter(torch.ones(2, 2, device=device))
    optimizer = make_optimizer([weight], config)

    def closure() -> float:
        weight.grad = weight.detach().clone()
        return 1.0

    with explain_errors(f"optimizer is {config}, which cannot step"):
        optimizer.step(closure)
    return optimizer


def _check_schedule(key: str, schedule: Any, settings: Config, device: torch.device) -> None:
    """Check the schedule's values at both ends of the run, by giving them to the optimizer's constructor."""
    for step in (0, settings["steps"] - 1):
        spare = _try_optimizer(settings["optimizer"], device)
        with explain_errors(f"schedules.{key}"):
            HyperParameterScheduler(spare, schedule, key=key, last_epoch=step - 1)
        name = key.partition(".")[0]
        with explain_errors(f"schedules.{key} at step {step}"):
            make_optimizer(spare.param_groups[0]["params"], settings["optimizer"] | {name: spare.param_groups[0][name]})


def shortfall(optimizer: Optimizer, steps: int | None = None) -> str | None:
    """Say how the sparsity falls short after ``steps``, by default those that the optimizer has taken, if it does."""
    if not isinstance(optimizer, SparsityWrapperOptimizer):
        return None
    run = run_of(optimizer.sparsity_optimizer)
    steps = run.count if steps is None else steps
    for group in run.groups:
        config = group.config
        if config.budget_at(steps).dense:
            return f"Step {steps} is in a dense phase, since total_steps is {config.total_steps}."
        if all(map(is_constant, config.sparsities().values())):
            continue
        last = last_update(config, steps)
        if last and group.overdue:  # that one has not been made
            last = last_update(config, last - 1)
        try:
            check_is_reached(config, last)
        except ValueError as error:
            return str(error)
    return None
