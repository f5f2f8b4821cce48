"""The hooks that a `Trainer` calls."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.optim import Optimizer

if TYPE_CHECKING:
    from .trainer import Trainer


@dataclass(frozen=True)
class Loop:
    """The length and the rhythm of one call of ``fit``, as ``on_fit_start`` is told them.

    Training ends at the optimizer step ``steps``, and validates every ``validate_every`` steps. ``steps_per_epoch`` is
    ``None`` for a loader that has no length. See :class:`~regrow.stateful.training.Callback` for an example.
    """

    steps: int
    steps_per_epoch: int | None
    validate_every: int


class Callback:
    """The base class of all that extends a :class:`~regrow.stateful.training.Trainer`.

    Override the hooks that you need; the others do nothing. They run on every rank. Those of training are listed in
    the order of their calls, and there is none for epochs. The trainer refuses any other method whose name starts with
    ``on_``, and a ``state_dict`` without ``on_save_checkpoint``.

    Each hook gets the ``trainer`` that calls it. ``optimizer`` and ``model`` are the trainer's, with no wrapper for
    data-parallel training. ``train_dataloader`` and ``val_dataloader`` are those that ``fit`` was given.

    Example:
        >>> from regrow.stateful.training import Callback, OptimizerCallback, Trainer
        >>> class StopAtFive(Callback):
        ...     def on_fit_start(self, trainer, train_dataloader, val_dataloader, loop):
        ...         print(loop)
        ...     def on_step_end(self, trainer):
        ...         if trainer.step == 5:
        ...             trainer.stop()
        >>> batches = [(torch.randn(8, 4), torch.randn(8, 1))] * 3
        >>> sgd = OptimizerCallback(lambda model: torch.optim.SGD(model.parameters(), lr=0.1))
        >>> trainer = Trainer(torch.nn.Linear(4, 1), torch.nn.MSELoss(), [sgd, StopAtFive()])
        >>> trainer.fit(batches, steps=100)
        Loop(steps=100, steps_per_epoch=3, validate_every=3)
        >>> trainer.step
        5
    """

    def setup(self, trainer: Trainer) -> None:
        """Called once, when the trainer is constructed."""

    def on_fit_start(
        self, trainer: Trainer, train_dataloader: Iterable[Any], val_dataloader: Iterable[Any] | None, loop: Loop
    ) -> None:
        """Called before the first step of the ``loop``. In a resumed run, ``trainer.step`` is above zero here."""

    def on_before_optimizer_step(self, trainer: Trainer, model: nn.Module, optimizer: Optimizer) -> None:
        """Called just before the optimizer steps, with the gradients accumulated, unscaled and clipped.

        LBFGS computes the gradients inside its step, so with it they are not there yet.
        """

    def on_after_optimizer_step(self, trainer: Trainer, model: nn.Module, optimizer: Optimizer) -> None:
        """Called after the optimizer has stepped. ``trainer.step`` already counts this step."""

    def on_train_batch_end(self, trainer: Trainer, loss: float) -> None:
        """Called once a step, before any validation, with the mean ``loss`` of all ranks. Schedulers step here."""

    def on_validate_end(self, trainer: Trainer, metrics: Mapping[str, float]) -> None:
        """Called after each validation, whether ``fit`` or you started it, with the ``metrics`` that it returns."""

    def on_log_metrics(self, trainer: Trainer, values: Mapping[str, Any]) -> None:
        """Called once a step with all ``values`` logged in it, and outside ``fit`` at each ``log_metrics``."""

    def on_step_end(self, trainer: Trainer) -> None:
        """Called last in each step. A checkpoint that is saved here resumes exactly."""

    def on_fit_end(self, trainer: Trainer) -> None:
        """Called after the last step, also if a signal or ``trainer.stop()`` ended the run early."""

    def teardown(self, trainer: Trainer) -> None:
        """Called whenever ``fit`` returns or raises. Close files here."""

    def on_save_checkpoint(self, trainer: Trainer, state_dict: dict[str, Any]) -> None:
        """Add this callback's state to ``state_dict``, the checkpoint that is being saved, under a key of its own.

        It may hold tensors, numbers, strings, and lists and dicts of them. ``load_checkpoint`` calls this hook too, on
        an empty dict, to be able to undo a load that fails.
        """

    def on_load_checkpoint(self, trainer: Trainer, state_dict: Mapping[str, Any]) -> None:
        """Restore the state that ``on_save_checkpoint`` added, from the ``state_dict`` that is being loaded."""


def check_callback(key: str, callback: object) -> None:
    """Refuse what is no callback, and a method that is meant as a hook but that the trainer would never call."""
    if not isinstance(callback, Callback):
        raise ValueError(f"{key} is {callback!r:.60}, but must be an instance of regrow.stateful.training.Callback.")
    cls = type(callback)
    hooks = [name for name in vars(Callback) if not name.startswith("_")]
    spellings = {hook.replace("_", "") for hook in hooks}
    for name, value in inspect.getmembers_static(callback):
        if name in hooks or name.startswith("_") or not inspect.isroutine(value):
            continue
        saves_nothing = name == "state_dict" and cls.on_save_checkpoint is Callback.on_save_checkpoint
        if name.startswith("on_") or name.lower().replace("_", "") in spellings or saves_nothing:
            raise ValueError(
                f"{cls.__name__}.{name} is not a hook, so the trainer would never call it. Use one of "
                f"{', '.join(hooks)}, or start the name of a helper with an underscore."
            )
