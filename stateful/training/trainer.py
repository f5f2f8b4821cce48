"""The training loop."""

import copy
import logging
import math
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from .. import random_state
from ..checks import check_integer, check_number
from ..files.checkpoint import read_checkpoint, write_checkpoint
from ..layers.saving import state_for_files
from ..replicas import Replicas
from . import distributed
from .callback import Callback, Loop
from .evaluation import evaluate, split_batch
from .optimizer_callbacks import OptimizerCallback
from .position import Position
from .saved_weights import fit_checkpoint
from .signals import STOP_SIGNALS, deferred_signals


class Trainer:
    """Fits ``model`` to batches of ``(input, target)`` by ``loss(model(input), target)``, a mean over the batch.

    The model moves to ``device`` if one is given. Inside a ``torch.distributed`` process group, training is
    data-parallel, and each rank passes loaders for its own share of the data.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: Callable[[Any, Any], Tensor],
        callbacks: Iterable[Callback] = (),
        *,
        device: torch.device | str | None = None,
        clip_grad_norm: float | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise ValueError(f"model is {model!r}, but must be a torch.nn.Module.")
        if not callable(loss):
            raise ValueError(f"loss is {loss!r}, but must be a function of the output and the target.")
        check_clipping(clip_grad_norm)
        # The optimizer comes first, because the other callbacks look for it.
        self.callbacks = sorted(callbacks, key=lambda callback: not isinstance(callback, OptimizerCallback))
        for callback in self.callbacks:
            if not isinstance(callback, Callback):
                raise ValueError(f"callbacks holds {callback!r}, but each must be an instance of Callback.")
        self.device = torch.device(device) if device is not None else next(model.parameters(), torch.empty(0)).device
        self.model = model if device is None else model.to(self.device)
        self.loss = loss.to(self.device) if isinstance(loss, nn.Module) else loss
        self.clip_grad_norm = clip_grad_norm
        self.optimizer: Optimizer | None = None
        self.logger = logging.getLogger("regrow")
        self.step = 0
        self.metrics: dict[str, Any] = {}
        self._position = Position()
        self._pending_metrics: dict[str, Any] = {}
        self._fitting = self._stopping = False
        self._call("setup")

    @property
    def rank(self) -> int:
        """This process's rank, or 0 if it is alone. Only rank 0 should write or print."""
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
        """Train until ``epochs`` or ``steps`` are done in all, those before a resume included.

        Validation runs every ``validate_every`` steps (by default each epoch) and after the last. Ctrl-C and SIGTERM
        take effect after the current step and ``on_fit_end``, so that `Checkpoint` can save.
        """
        if self.optimizer is None:
            raise RuntimeError("Fitting needs an optimizer: pass OptimizerCallback(optimizer) among the callbacks.")
        loop = _plan(train_dataloader, epochs, steps, validate_every)
        replica = distributed.replicate(self.model, self.device)
        batches = self._position.batches(train_dataloader, self.device)
        self._fitting, self._stopping = True, False
        with deferred_signals() as signals:
            try:
                self._call("on_fit_start", train_dataloader, val_dataloader, loop)
                self._send_metrics()
                replica.train()
                while self.step < loop.steps and not self._stopping:
                    self._train_on(next(batches), replica, self.optimizer)
                    if val_dataloader is not None and (self.step % loop.validate_every == 0 or self.step == loop.steps):
                        self.validate(val_dataloader)
                    self._send_metrics()
                    self._call("on_step_end")
                    self._agree_on_stopping(signals)
                self._call("on_fit_end")
                self._send_metrics()
            finally:
                self._fitting, self._pending_metrics = False, {}
                self._call("teardown")

    def validate(self, val_dataloader: Iterable[Any]) -> dict[str, float]:
        """Log and return ``val_loss``, and ``val_accuracy`` for class labels. Training goes on as without it."""
        with random_state.preserved(self.device):
            metrics = evaluate(self.model, self.loss, val_dataloader, self.device)
        self.log_metrics(**metrics)
        self._call("on_validate_end", metrics)
        return metrics

    def stop(self) -> None:
        """Make the current step the last of this ``fit``, on every rank."""
        self._stopping = True

    def log_metrics(self, /, **values: Any) -> None:
        """Record values for the current step. ``metrics`` keeps the latest of each name."""
        plain = {name: _plain(name, value) for name, value in values.items()}
        self.metrics.update(plain)
        self._pending_metrics.update(plain)
        if not self._fitting:
            self._send_metrics()

    def save_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Write, atomically, all that a bit-identical resume needs. Call it on every rank; rank 0 writes."""
        weights = state_for_files(self.model)
        state = {
            "step": self.step,
            "model": weights,
            "sparse_layers": {name: value for name, value in self.model.state_dict().items() if name not in weights},
            "metrics": self.metrics,
            "ranks": Replicas().gather(self._position.state_dict(self.device)),
        }
        self._call("on_save_checkpoint", state)
        distributed.on_first_rank(lambda: write_checkpoint(state, path))

    def load_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Restore a checkpoint. One that is damaged or does not fit is a ``ValueError``, and changes nothing."""
        state = read_checkpoint(path)
        weights = fit_checkpoint(self.model, state, path)
        ranks = state["ranks"]
        position = Position(**ranks[self.rank % len(ranks)])
        if not position.can_restore(self.device):
            raise ValueError(f"Cannot load {path}: the random state in its 'ranks' is damaged.")
        self._load_callbacks(state, path)
        self.model.load_state_dict(weights)
        self.step, self.metrics, self._position = state["step"], state["metrics"], position
        if len(ranks) != distributed.world_size():
            self.logger.warning(
                "%s was saved by %d ranks and is resumed by %d, so the run will not be bit-identical.",
                *(path, len(ranks), distributed.world_size()),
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

    def _train_on(self, batch: Any, replica: nn.Module, optimizer: Optimizer) -> None:
        inputs, targets = split_batch(batch, self.device)
        losses: list[float] = []

        def compute_gradients() -> float:
            optimizer.zero_grad()
            loss = self.loss(replica(inputs), targets)
            loss.backward()
            if self.clip_grad_norm is not None:
                nn.utils.clip_grad_norm_(self.model.parameters(), self.clip_grad_norm)
            losses.append(distributed.add_up([loss.item()], self.device)[0] / distributed.world_size())
            return losses[-1]

        if isinstance(getattr(optimizer, "optimizer", optimizer), LBFGS):
            self._call("on_before_optimizer_step", self.model, optimizer)
            optimizer.step(compute_gradients)
        else:
            compute_gradients()
            self._call("on_before_optimizer_step", self.model, optimizer)
            optimizer.step()
        self.step += 1
        if not math.isfinite(losses[0]) and math.isfinite(self.metrics.get("loss", 0.0)):
            self.logger.warning("The loss is %s at step %d. Try a lower lr, or clip_grad_norm.", losses[0], self.step)
        self.log_metrics(loss=losses[0])
        self._call("on_after_optimizer_step", self.model, optimizer)
        self._call("on_train_batch_end", losses[0])

    def _agree_on_stopping(self, signals: set[int]) -> None:
        """Stop every rank after the same step, whichever of them was asked to."""
        requests = distributed.add_up([self._stopping, *(number in signals for number in STOP_SIGNALS)], self.device)
        signals.update(number for number, count in zip(STOP_SIGNALS, requests[1:], strict=True) if count)
        self._stopping = any(requests)

    def _send_metrics(self) -> None:
        if self._pending_metrics:
            values, self._pending_metrics = self._pending_metrics, {}
            self._call("on_log_metrics", values)

    def _call(self, hook: str, *arguments: Any) -> None:
        for callback in self.callbacks:
            getattr(callback, hook)(self, *arguments)


def check_clipping(norm: float | None) -> None:
    if norm is not None and check_number("clip_grad_norm", norm) <= 0:
        raise ValueError(f"clip_grad_norm is {norm}, but must be above 0. Leave it out for no clipping.")


def _plan(loader: Any, epochs: int | None, steps: int | None, validate_every: int | None) -> Loop:
    if (epochs is None) == (steps is None):
        raise ValueError(f"epochs is {epochs} and steps is {steps}, but fit needs exactly one of them.")
    try:
        steps_per_epoch = len(loader)
    except TypeError:
        steps_per_epoch = None
    if steps_per_epoch == 0:
        raise ValueError("train_dataloader is empty.")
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
