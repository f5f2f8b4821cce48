"""An optimizer from a config."""

import inspect
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any

import torch

from ...pure.checks import check_flag, check_number, choose, construct
from . import classes
from .hyperparameters import CheckedOptimizer

_Classes = dict[str, type[torch.optim.Optimizer]]


def _subclasses_in(module: ModuleType, base: type[torch.optim.Optimizer]) -> _Classes:
    found = (value for value in vars(module).values() if inspect.isclass(value) and issubclass(value, base))
    return {cls.__name__: cls for cls in found if cls is not base}


def _class_named(name: object) -> type[torch.optim.Optimizer]:
    ours = _subclasses_in(classes, CheckedOptimizer)
    theirs = _subclasses_in(torch.optim, torch.optim.Optimizer)
    choices = theirs | ours
    for prefix, own in (("regrow.", ours), ("torch.", theirs)):
        if isinstance(name, str) and name.lower().startswith(prefix):
            choices = {prefix + key: cls for key, cls in own.items()}
    return choose("The optimizer's type", name, choices)


def _check_needs_no_torch_class(cls: type[torch.optim.Optimizer], keys: Iterable[str]) -> None:
    ours = inspect.signature(cls).parameters
    theirs = inspect.signature(getattr(torch.optim, cls.__name__, cls)).parameters
    for key in keys:
        if key in theirs and key not in ours:
            raise ValueError(
                f"The optimizer {cls.__name__} has the unknown key {key!r}, which only torch's class takes. Leave it "
                f"out, or use the type 'torch.{cls.__name__.lower()}'."
            )


def make_optimizer(params: Any, config: str | Mapping[str, Any]) -> torch.optim.Optimizer:
    """Make an optimizer from a name or a config.

    A name gives regrow's class if there is one, and otherwise the class in ``torch.optim``. A prefix insists on one of
    them: ``"torch.adamw"`` or ``"regrow.adamw"``. Letter case does not matter. See :doc:`/reference/optimizers`.

    Args:
        params: The parameters, or dicts that define parameter groups, as in ``torch.optim``.
        config: A name, or a dict of ``"type"``, which is the name, and that class's arguments.

    Example:
        >>> from regrow.stateful import make_optimizer
        >>> params = list(torch.nn.Linear(4, 4).parameters())
        >>> make_optimizer(params, {"type": "adamw", "lr": 0.01}).defaults["lr"]
        0.01
        >>> [type(make_optimizer(params, name)).__module__ for name in ("nadam", "torch.nadam")]
        ['regrow.stateful', 'torch.optim.nadam']
    """
    arguments: dict[str, Any] = dict(config) if isinstance(config, Mapping) else {"type": config}
    cls = _class_named(arguments.pop("type", None))
    _check_needs_no_torch_class(cls, arguments)
    parameters = inspect.signature(cls).parameters
    for key in arguments.keys() & parameters.keys():  # torch.optim checks ranges, but not types
        default = parameters[key].default
        value = arguments[key]
        if isinstance(default, bool):
            check_flag(key, value)
        elif isinstance(default, int | float):
            check_number(key, value)
        elif isinstance(default, tuple):
            if not isinstance(value, list | tuple) or len(value) != len(default):
                raise ValueError(f"{key} is {value!r}, but must be {len(default)} numbers, such as {list(default)}.")
            arguments[key] = tuple(entry if entry is None else check_number(key, entry) for entry in value)
    return construct(f"The optimizer {cls.__name__}", cls, arguments, params)
