"""One scheduler for any key of a parameter group."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from .checks import check_integer, suggestion
from .schedules import make_hyperparam_schedule


class HyperParameterScheduler(LRScheduler):
    """Set ``key`` in the parameter groups to a schedule's value. Call :meth:`step` after the optimizer's.

    Args:
        schedule: any form that ``make_hyperparam_schedule`` takes. Its values are absolute, not factors.
        key: such as ``"lr"``, ``"weight_decay"``, ``"momentum"``, or ``"betas.0"`` for one entry of a pair.
        groups: the indices of the groups to drive; by default all.
        last_epoch: the step before the first, as in ``torch.optim.lr_scheduler``.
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
            raise TypeError(f"{type(optimizer).__name__} is not an Optimizer")
        self.optimizer, self.schedule, self.key = optimizer, make_hyperparam_schedule(schedule), key
        last = len(optimizer.param_groups) - 1
        self.groups = None if groups is None else [check_integer("Each of groups", group, 0, last) for group in groups]
        for group in self._driven():
            if key not in (keys := _numeric_keys(group)):
                raise ValueError(f"key is {key!r}, but must be one of: {', '.join(keys)}.{suggestion(key, keys)}")
        for group in optimizer.param_groups:  # an absolute schedule needs no earlier run to start late
            group.setdefault("initial_lr", float(group["lr"]))
        super().__init__(optimizer, check_integer("last_epoch", last_epoch, -1))

    def _driven(self) -> list[dict[str, Any]]:
        groups = self.optimizer.param_groups
        return groups if self.groups is None else [groups[index] for index in self.groups]

    def _write(self) -> None:
        value = float(self.schedule(self.last_epoch))
        name, _, entry = self.key.partition(".")
        for group in self._driven():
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
        """Return the value in force."""
        return self._last_value

    def state_dict(self) -> dict[str, Any]:
        """Return the step and the schedule's state, without the schedule itself."""
        return {"last_epoch": self.last_epoch, "_step_count": self._step_count, "schedule": self.schedule.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from a saved step, and set its value in the groups."""
        steps = [check_integer(f"The saved {key}", state_dict.get(key)) for key in ("last_epoch", "_step_count")]
        self.schedule.load_state_dict(state_dict.get("schedule", {}))
        self.last_epoch, self._step_count = steps
        self._write()


def _set(old: Any, value: float) -> Any:
    """Fill a tensor in place, since a compiled step holds on to it."""
    return old.fill_(value) if isinstance(old, Tensor) else value


def _numeric_keys(group: dict[str, Any]) -> list[str]:
    entries = dict(group)
    for key, value in group.items():
        if isinstance(value, tuple | list) and key != "params":
            entries.update({f"{key}.{index}": entry for index, entry in enumerate(value)})
    return [
        key for key, value in entries.items() if isinstance(value, int | float | Tensor) and type(value) is not bool
    ]
