"""The training loop."""

import copy
import logging
import math
import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ...pure.checks import check_integer, check_number
from ..files.checkpoint import read_checkpoint, write_checkpoint
from ..host import random_state
from ..host.modes import evaluating
from ..host.replicas import Replicas
from ..layers.saving import state_for_files
from ..optimizers.base import params_of
from . import distributed
from .batches import Batch, Loss, split_batch
from .callback import Callback, Loop, check_callback
from .checkpoint import Checkpoint
from .optimizer_callbacks import OptimizerCallback
from .position import Position
from .precision import Precision, needs_closure
from .saved_weights import fit_checkpoint, kept_zeros, not_finite
from .signals import STOP_SIGNALS, deferred_signals


class Trainer:
    """A training loop with callbacks, whose checkpoints resume bit for bit.

    A batch is a pair ``(input, target)``, whose loss is ``loss(model(input), target)``, or a dict, which is passed as
    ``model(**batch)``. Inside a ``torch.distributed`` process group, training is data-parallel, and each rank passes
    loaders for its own share of the data. :doc:`/reference/trainer` has the details.

    Args:
        model: The module to train.
        loss: A function of the output and the target that returns the batch's mean loss. With dict batches it may be
            ``None``, and the model then returns its own loss, as a Transformers model does.
        callbacks: :class:`~regrow.stateful.training.Callback` instances, which are called in this order. To train,
            one must be an :class:`~regrow.stateful.training.OptimizerCallback`. That one is called first, and a
            :class:`~regrow.stateful.training.Checkpoint` last.
        device: Where the model and the batches are moved. By default, the model stays where it is.
        clip_grad_norm: If given, the gradient is scaled down to at most this norm before each step.
        precision: ``"bfloat16"`` or ``"float16"`` runs the model and the loss under ``torch.autocast``, and
            ``"float32"`` runs them as they are. The ``torch.dtype`` of that name is accepted too.
        accumulate: How many batches make one optimizer step. Their gradients add up to that of one large batch.

    Attributes:
        optimizer: The optimizer that the ``OptimizerCallback`` has set, or ``None``.
        step: The number of steps done, including those before a resume.
        metrics: The latest value that was logged under each name.
        logger: The ``logging.Logger`` named ``"regrow"``, which gets the trainer's warnings.
        stop_requested: Whether ``stop`` has been called since ``fit`` began. A signal does not set it.
        checkpoint_files: The real paths of the checkpoints that this trainer has loaded or saved.

    Example:
        >>> from regrow.stateful import sparsify
        >>> from regrow.stateful.training import OptimizerCallback, Trainer
        >>> model = torch.nn.Linear(8, 2)
        >>> optimizer = sparsify(model, torch.optim.SGD(model.parameters(), lr=0.1), 0.75)
        >>> batches = [(torch.randn(4, 8), torch.tensor([0, 1, 0, 1])) for _ in range(6)]
        >>> trainer = Trainer(model, torch.nn.CrossEntropyLoss(), [OptimizerCallback(optimizer)], accumulate=2)
        >>> trainer.fit(batches, epochs=2)
        >>> trainer.step, int(model.weight.count_nonzero())
        (6, 4)
    """

    def __init__(
        self,
        model: nn.Module,
        loss: Loss | None = None,
        callbacks: Iterable[Callback] = (),
        *,
        device: torch.device | str | None = None,
        clip_grad_norm: float | None = None,
        precision: str | torch.dtype = "float32",
        accumulate: int = 1,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise ValueError(f"model is {model!r}, but must be a torch.nn.Module.")
        check_loss(loss)
        check_clipping(clip_grad_norm)
        self._accumulate = check_integer("accumulate", accumulate, 1)
        self.callbacks = list(callbacks)
        for index, callback in enumerate(self.callbacks):
            check_callback(f"callbacks[{index}]", callback)
        if sum(isinstance(callback, OptimizerCallback) for callback in self.callbacks) > 1:
            raise ValueError("callbacks holds more than one OptimizerCallback, but the trainer steps one optimizer.")
        self.callbacks.sort(key=lambda one: (not isinstance(one, OptimizerCallback), isinstance(one, Checkpoint)))
        self.device = torch.device(device) if device is not None else next(model.parameters(), torch.empty(0)).device
        self._precision = Precision(precision, self.device)
        self.model = model if device is None else model.to(self.device)
        self.loss = loss.to(self.device) if isinstance(loss, nn.Module) else loss
        self.clip_grad_norm = clip_grad_norm
        self.optimizer: Optimizer | None = None
        self.logger = logging.getLogger("regrow")
        self.step = 0
        self.metrics: dict[str, Any] = {}
        self.stop_requested = False
        self.checkpoint_files: set[str] = set()
        self._position = Position()
        self._pending_metrics: dict[str, Any] = {}
        self._fitting = self._has_skipped = False
        self._never_finite = not_finite(self.model.state_dict())  # such as an attention mask that holds -inf
        self._call("setup")

    @property
    def rank(self) -> int:
        """This process's rank in the process group, or 0 without one. Only rank 0 should write or print."""
        return distributed.rank()

    def fit(
        self,
        train_dataloader: Iterable[Any],
        val_dataloader: Iterable[Any] | None = None,
        *,
        epochs: int | None = None,
        steps: int | None = None,
        validate_every: int | None = None,
    ) -> None:
        """Train until the run has done ``epochs`` or ``steps`` in total, counting those before a resume.

        Ctrl-C and SIGTERM take effect after the current step and the callbacks' ``on_fit_end``, so that
        :class:`~regrow.stateful.training.Checkpoint` can save first. If the model comes to hold NaN or infinity,
        ``FloatingPointError`` is raised, and no checkpoint is replaced.

        Args:
            train_dataloader: Any iterable of batches that starts again each time it is iterated.
            val_dataloader: The batches to validate on, if any.
            epochs: The length of the run in passes over ``train_dataloader``, which must then have a length.
            steps: The length of the run in optimizer steps. Give either this or ``epochs``.
            validate_every: The steps between validations, by default those of one epoch. The last step is always
                followed by a validation.
        """
        if self.optimizer is None:
            raise RuntimeError("Fitting needs an optimizer: pass OptimizerCallback(optimizer) among the callbacks.")
        self._precision.check(self.model, self.optimizer)
        loop = _plan(train_dataloader, self._accumulate, epochs, steps, validate_every)
        if any(steps != loop.steps for steps in Replicas().gather(loop.steps)):
            raise ValueError("The ranks would train for different numbers of steps. Give each as many batches.")
        replica = distributed.replicate(self.model, self.device)
        groups = self._position.groups(train_dataloader, self._accumulate, self.device)
        self._fitting = True
        self.stop_requested = False
        with deferred_signals() as signals:
            try:
                self._call("on_fit_start", train_dataloader, val_dataloader, loop)
                self._send_metrics()
                replica.train()
                while not self._ranks_must_stop(signals) and self.step < loop.steps:
                    self._train_on(next(groups), replica, self.optimizer)
                    if val_dataloader is not None and (self.step % loop.validate_every == 0 or self.step == loop.steps):
                        self.validate(val_dataloader)
                    self._send_metrics()
                    if not math.isfinite(self.metrics["loss"]):
                        self._check_finite()
                    self._call("on_step_end")
                self._check_finite()
                self._call("on_fit_end")
                self._send_metrics()
            finally:
                self._fitting = False
                self._pending_metrics = {}
                self._call("teardown")

    def validate(self, val_dataloader: Iterable[Any]) -> dict[str, float]:
        """Evaluate the model. The random generators and the modules' modes are left as they were.

        Logs and returns ``val_loss``, the mean over ``val_dataloader`` on all ranks, and ``val_accuracy`` if the
        targets are class labels.
        """
        distributed.share_buffers(self.model)
        totals = [0.0] * 4
        with random_state.preserved(self.device), evaluating(self.model):
            for batch in (split_batch(one, self.loss).to(self.device) for one in val_dataloader):
                weight = batch.weight()
                with self._precision.autocast():
                    output = batch.inputs.call(self.model)
                    value = float(batch.loss_of(output)) if weight else 0.0  # a mean over no labels is NaN
                counts = value * weight, weight, *batch.count_correct(output)
                totals = [total + count for total, count in zip(totals, counts, strict=True)]
        total_loss, weight, correct, labels = distributed.add_up(totals, self.device)
        if not weight:
            raise ValueError("val_dataloader gave no batch, or only labels that the loss ignores.")
        metrics = {"val_loss": total_loss / weight} | ({"val_accuracy": correct / labels} if labels else {})
        self.log_metrics(**metrics)
        self._call("on_validate_end", metrics)
        return metrics

    def stop(self) -> None:
        """End ``fit`` after the current step, on every rank. A callback calls this to stop early."""
        self.stop_requested = True

    def log_metrics(self, /, **values: Any) -> None:
        """Log ``values`` for the current step: numbers, strings, tensors or lists of them, by any name but ``step``.

        They go to ``metrics``, and to the callbacks' ``on_log_metrics``.
        """
        plain = {name: _plain(name, value) for name, value in values.items()}
        self.metrics.update(plain)
        self._pending_metrics.update(plain)
        if not self._fitting:
            self._send_metrics()

    def save_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Save all that a bit-identical resume needs. Call it on every rank; rank 0 writes the file.

        An existing ``path`` is replaced only once the new file is complete. If the model holds NaN or infinity, nothing
        is written, and ``FloatingPointError`` is raised.
        """
        self._check_finite()
        state = {
            "step": self.step,
            "model": state_for_files(self.model),
            "kept_zeros": kept_zeros(self.model),
            "metrics": self.metrics,
            "ranks": Replicas().gather(self._position.state_dict(self.device)),
            **self._precision.state_dict(),
        }
        for callback in self.callbacks:
            before = dict(state)
            callback.on_save_checkpoint(self, state)
            if replaced := [key for key in before if state.get(key) is not before[key]]:
                raise ValueError(
                    f"{type(callback).__name__} replaces the checkpoint's entry {replaced[0]!r}, which the trainer or "
                    "another callback needs to resume. Give each callback's state a key of its own."
                )
        distributed.on_first_rank(lambda: write_checkpoint(state, path))
        self.checkpoint_files.add(os.path.realpath(path))

    def load_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Restore the model, the callbacks' state and the position in the data, so that ``fit`` continues the run.

        A ``path`` that is damaged or does not fit this trainer raises ``ValueError``, and changes nothing.
        """
        state = read_checkpoint(path)
        weights = fit_checkpoint(self.model, state, path)
        ranks = state["ranks"]
        position = Position(**ranks[self.rank % len(ranks)])
        if not position.can_restore(self.device):
            raise ValueError(f"Cannot load {path}: the random state in its 'ranks' is damaged.")
        precision = self._precision.loaded(state, path)
        self._load_callbacks(state, path)
        self.model.load_state_dict(weights)
        self._precision = precision
        self._position = position
        self.step = state["step"]
        self.metrics = state["metrics"]
        self.checkpoint_files.add(os.path.realpath(path))
        if len(ranks) != distributed.world_size():
            self.logger.warning(
                f"{path} was saved by {len(ranks)} ranks and is resumed by {distributed.world_size()}, so the run will "
                "not be bit-identical."
            )

    def _load_callbacks(self, state: Mapping[str, Any], path: str | os.PathLike[str]) -> None:
        """Load every callback, and if one fails, restore those that were loaded before it."""
        before: dict[str, Any] = {}
        self._call("on_save_checkpoint", before)
        before = copy.deepcopy(before)
        for count, callback in enumerate(self.callbacks):
            try:
                callback.on_load_checkpoint(self, state)
            except (ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
                for loaded in self.callbacks[:count]:
                    loaded.on_load_checkpoint(self, before)
                raise ValueError(f"{path} does not fit {type(callback).__name__}: {error}") from error

    def _train_on(self, group: list[Any], replica: nn.Module, optimizer: Optimizer) -> None:
        batches = [split_batch(batch, self.loss) for batch in group]
        shares = distributed.shares_of([batch.weight() for batch in batches], self.device)
        backward = partial(self._backward, batches, shares, replica, optimizer)
        if needs_closure(optimizer):
            loss = self._step_with_closure(backward, optimizer)
            stepped = True
        else:
            loss, stepped = self._precision.find_gradients(backward, optimizer)
            if stepped:
                self._clip(optimizer)
                self._call("on_before_optimizer_step", self.model, optimizer)
                optimizer.step()
        self.step += 1
        self._log_step(loss, stepped)
        if stepped:
            self._call("on_after_optimizer_step", self.model, optimizer)
        self._call("on_train_batch_end", loss)

    def _backward(self, batches: list[Batch], shares: list[float], replica: nn.Module, optimizer: Optimizer) -> float:
        """Set the gradients to those of the mean loss over all the batches of all ranks, and return that loss."""
        optimizer.zero_grad()
        total = 0.0
        for count, (batch, share) in enumerate(zip(batches, shares, strict=True), 1):
            with distributed.averaging_gradients(replica, count == len(batches)):
                with self._precision.autocast():
                    moved = batch.to(self.device)
                    loss = moved.loss_of(moved.inputs.call(replica))
                self._precision.scaled(loss * share).backward()
            if share:  # a mean over no labels is NaN
                total += share * loss.item()
        return distributed.add_up([total], self.device)[0] / distributed.world_size()

    def _step_with_closure(self, backward: Callable[[], float], optimizer: Optimizer) -> float:
        """Return the loss at the weights that the step started from."""
        losses: list[float] = []

        def closure() -> float:
            losses.append(backward())
            self._clip(optimizer)
            return losses[-1]

        self._call("on_before_optimizer_step", self.model, optimizer)
        optimizer.step(closure)
        return losses[0]

    def _clip(self, optimizer: Optimizer) -> None:
        """Clip only the gradients that the optimizer holds, since the others are neither reset nor unscaled."""
        if self.clip_grad_norm is not None:
            held = set(params_of(optimizer))
            nn.utils.clip_grad_norm_([one for one in self.model.parameters() if one in held], self.clip_grad_norm)

    def _log_step(self, loss: float, stepped: bool) -> None:
        if not stepped and not self._has_skipped:
            self._has_skipped = True
            self.logger.warning(
                "The loss or its gradient is not finite in float16 at any loss scale, so the optimizer skips such "
                "steps. Try the precision 'bfloat16' or a lower lr, and look for NaN in the data."
            )
        elif stepped and not math.isfinite(loss) and math.isfinite(self.metrics.get("loss", 0.0)):
            self.logger.warning("The loss is %s at step %d. Try a lower lr, or clip_grad_norm.", loss, self.step)
        self.log_metrics(loss=loss)
        if (scale := self._precision.loss_scale) is not None:
            self.log_metrics(loss_scale=scale)

    def _check_finite(self) -> None:
        """Raise on every rank if the model of any rank has diverged."""
        names = [name for name in not_finite(self.model.state_dict()) if name not in self._never_finite]
        if distributed.add_up([len(names)], self.device)[0]:
            where = repr(names[0]) if names else "the model of another rank"
            raise FloatingPointError(
                f"The run diverged: after step {self.step}, {where} holds NaN or infinity. Try a lower lr, or "
                "clip_grad_norm, and look for NaN in the data."
            )

    def _ranks_must_stop(self, signals: set[int]) -> bool:
        """Whether any rank was stopped or got a signal. Its signals are added to every rank's ``signals``."""
        requests = [self.stop_requested, *(number in signals for number in STOP_SIGNALS)]
        stops, *received = distributed.add_up(requests, self.device)
        signals.update(number for number, count in zip(STOP_SIGNALS, received, strict=True) if count)
        return bool(stops) or any(received)

    def _send_metrics(self) -> None:
        if self._pending_metrics:
            values, self._pending_metrics = self._pending_metrics, {}
            self._call("on_log_metrics", values)

    def _call(self, hook: str, *arguments: Any) -> None:
        for callback in self.callbacks:
            getattr(callback, hook)(self, *arguments)


def check_loss(loss: object) -> None:
    if isinstance(loss, Optimizer):
        raise ValueError("loss is an optimizer. Pass it among the callbacks, as OptimizerCallback(optimizer).")
    if loss is not None and not callable(loss):
        raise ValueError(f"loss is {loss!r}, but must be a function of the output and the target, or None.")
    settings = loss.keywords if isinstance(loss, partial) else getattr(loss, "__dict__", {})
    if settings.get("reduction") == "sum":
        raise ValueError("loss has the reduction 'sum', but accumulation and validation need the batch's 'mean'.")


def check_clipping(norm: float | None) -> None:
    if norm is not None and check_number("clip_grad_norm", norm) <= 0:
        raise ValueError(f"clip_grad_norm is {norm}, but must be above 0. Leave it out for no clipping.")


def steps_in_epoch(batches: int, accumulate: int) -> int:
    """The batches that are left over at the end of an epoch make a step of their own."""
    return math.ceil(batches / accumulate)


def _plan(loader: Any, accumulate: int, epochs: int | None, steps: int | None, validate_every: int | None) -> Loop:
    if (epochs is None) == (steps is None):
        raise ValueError(f"epochs is {epochs} and steps is {steps}, but fit needs exactly one of them.")
    try:
        steps_per_epoch = steps_in_epoch(len(loader), accumulate)
    except TypeError:
        steps_per_epoch = None
    if steps_per_epoch == 0:
        raise ValueError("train_dataloader is empty. With drop_last, its data set must hold at least one batch.")
    if epochs is not None:
        if steps_per_epoch is None:
            raise ValueError("train_dataloader has no length, so fit needs steps, not epochs.")
        steps = check_integer("epochs", epochs, 1) * steps_per_epoch
    steps = check_integer("steps", steps, 1)
    if validate_every is None:
        validate_every = steps_per_epoch or steps
    return Loop(steps, steps_per_epoch, check_integer("validate_every", validate_every, 1))


def _plain(name: str, value: Any) -> Any:
    """Return a metric as data that JSON and a checkpoint can hold."""
    if name == "step":
        raise ValueError("A metric cannot be named 'step': the loggers add that themselves.")
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_plain(name, item) for item in value]
    if value is None or isinstance(value, int | float | str):
        return value
    raise ValueError(f"The metric {name!r} is {value!r:.60}, but must be a number, a string, a tensor or a list.")
