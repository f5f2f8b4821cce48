"""One scheduler for any key of a parameter group."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from ...pure.checks import a_type, check_integer, suggestion
from ..schedules import make_hyperparam_schedule


class HyperParameterScheduler(LRScheduler):
    """Set the learning rate, or any other hyperparameter of an optimizer, from a schedule.

    It is a ``torch.optim.lr_scheduler.LRScheduler``: call its ``step`` after the optimizer's. The value of step 0 is
    set at construction.

    Args:
        optimizer: Any optimizer, or the wrapper that :func:`~regrow.stateful.sparsify` returns.
        schedule: Anything that :func:`~regrow.stateful.make_hyperparam_schedule` takes. Its values replace the
            optimizer's; they are not factors on them.
        key: The hyperparameter, such as ``"lr"``, ``"weight_decay"``, or ``"betas.0"`` for one entry of a pair.
        groups: The indices of the parameter groups to set. By default, all of them.
        last_epoch: The step before the first, as in ``torch.optim.lr_scheduler``.

    Example:
        >>> from regrow.stateful import AdamW, HyperParameterScheduler
        >>> optimizer = AdamW(torch.nn.Linear(4, 4).parameters())
        >>> scheduler = HyperParameterScheduler(optimizer, {"type": "power", "init": 0.1, "beta": 0.5})
        >>> optimizer.step()
        >>> scheduler.step()
        >>> optimizer.param_groups[0]["lr"]
        0.05
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        schedule: Any,
        key: str = "lr",
        *,
        groups: Iterable[int] | None = None,
        last_epoch: int = -1,
    ) -> None:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError(f"optimizer is {a_type(optimizer)}, but must be a torch.optim.Optimizer.")
        self.optimizer = optimizer
        self.schedule = make_hyperparam_schedule(schedule)
        self.key = key
        last = len(optimizer.param_groups) - 1
        self.groups = None if groups is None else [check_integer("Each of groups", group, 0, last) for group in groups]
        for group in self._scheduled_groups():
            keys = _numeric_keys(group)
            if key not in keys:
                raise ValueError(f"key is {key!r}, but must be one of: {', '.join(keys)}.{suggestion(key, keys)}")
        for group in optimizer.param_groups:  # an absolute schedule needs no earlier run to start late
            group.setdefault("initial_lr", float(group["lr"]))
        super().__init__(optimizer, check_integer("last_epoch", last_epoch, -1))

    def _scheduled_groups(self) -> list[dict[str, Any]]:
        groups = self.optimizer.param_groups
        return groups if self.groups is None else [groups[index] for index in self.groups]

    def _write(self) -> None:
        value = float(self.schedule(self.last_epoch))
        name, _, entry = self.key.partition(".")
        for group in self._scheduled_groups():
            if entry:
                group[name] = tuple(_set(old, value) if i == int(entry) else old for i, old in enumerate(group[name]))
            else:
                group[name] = _set(group[name], value)
        self._last_value = value
        self._last_lr = [float(group["lr"]) for group in self.optimizer.param_groups]

    def _update_lr(self, epoch: int | None = None) -> None:
        """Stand in for the base class's write of ``lr``; its ``step`` keeps the checks of call order."""
        if self._step_count > 1:
            self.schedule.update(True)
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        self._write()

    def get_last_value(self) -> float:
        """Return the value that was last set in the parameter groups."""
        return self._last_value

    def state_dict(self) -> dict[str, Any]:
        """Return the step and the schedule's state. The schedule itself is not saved."""
        return {"last_epoch": self.last_epoch, "_step_count": self._step_count, "schedule": self.schedule.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from a ``state_dict`` of the same schedule, and set its step's value in the parameter groups."""
        steps = [check_integer(f"The saved {key}", state_dict.get(key)) for key in ("last_epoch", "_step_count")]
        self.schedule.load_state_dict(state_dict.get("schedule", {}))
        self.last_epoch, self._step_count = steps
        self._write()


def _set(old: Any, value: float) -> Any:
    """The group's new entry. A tensor is filled in place, since a compiled step holds on to it."""
    return old.fill_(value) if isinstance(old, Tensor) else value


def _numeric_keys(group: dict[str, Any]) -> list[str]:
    entries = dict(group)
    for key, value in group.items():
        if isinstance(value, tuple | list) and key != "params":
            entries.update({f"{key}.{index}": entry for index, entry in enumerate(value)})
    return [
        key for key, value in entries.items() if isinstance(value, int | float | Tensor) and type(value) is not bool
    ]
