"""What the hyperparameters of the built-in optimizers may be."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar, TypeAlias

from ...pure.checks import check_flag, check_number
from .adapter import RuleOptimizer, hyperparameter_names

Check: TypeAlias = Callable[[str, Any], object]
"""Takes a key and its value, and raises a ``ValueError`` that names both."""


def within(low: float = -math.inf, high: float = math.inf, *, below: bool = False) -> Check:
    """A finite number from ``low`` to ``high``; ``below`` leaves ``high`` out."""
    return partial(check_number, low=low, high=high, below=below)


def or_else(special: object, check: Check) -> Check:
    """What ``check`` takes, or the one value ``special``."""
    return lambda key, value: (isinstance(value, type(special)) and value == special) or check(key, value)


def each(*checks: Check) -> Check:
    """A tuple or a list, with one entry for each of ``checks``."""

    def check_entries(key: str, value: Any) -> None:
        if not isinstance(value, tuple | list) or len(value) != len(checks):
            raise ValueError(f"{key} is {value!r}, but must be {len(checks)} numbers.")
        for index, (check, entry) in enumerate(zip(checks, value, strict=True)):
            check(f"{key}[{index}]", entry)

    return check_entries


_SHARED: dict[str, Check] = {
    **dict.fromkeys(("maximize", "nesterov", "amsgrad", "centered", "decoupled_weight_decay"), check_flag),
    "betas": each(within(0, 1, below=True), within(0, 1, below=True)),
}


class CheckedOptimizer(RuleOptimizer):
    """Flags are bools, betas lie in [0, 1), and the rest are numbers from 0 up, unless ``_checks`` has their key.

    A key with ``None`` there is left to the subclass's own ``check_group``.
    """

    _checks: ClassVar[Mapping[str, Check | None]] = {}

    def check_group(self, group: Mapping[str, Any]) -> None:
        checks = {**_SHARED, **self._checks}
        for key in hyperparameter_names(self):
            check = checks.get(key, within(0))
            if check is not None:
                check(key, group[key])


def hyperparameters_in(arguments: dict[str, Any]) -> dict[str, Any]:
    """A constructor's arguments by name, so that its signature is the one list of them."""
    return {key: value for key, value in arguments.items() if key not in ("self", "params", "__class__")}
