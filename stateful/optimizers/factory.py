"""An optimizer from a config."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from ...pure.checks import check_flag, check_number, choose, construct
from . import classes
from .hyperparameters import CheckedOptimizer

_Classes = dict[str, type[torch.optim.Optimizer]]

# Programs rely on the class that each bare name gives, with its arguments and its state, so this list never grows.
_OURS_BY_DEFAULT = ("SGD", "Adagrad", "Adam", "AdamW", "RMSprop", "Lamb", "Lion")


def _subclasses_among(values: Iterable[Any], base: type[torch.optim.Optimizer]) -> _Classes:
    return {cls.__name__: cls for cls in values if inspect.isclass(cls) and issubclass(cls, base) and cls is not base}


def _ours() -> _Classes:
    return _subclasses_among(vars(classes).values(), CheckedOptimizer)


def _class_named(name: object) -> type[torch.optim.Optimizer]:
    ours, theirs = _ours(), _subclasses_among(vars(torch.optim).values(), torch.optim.Optimizer)
    choices = {**ours, **theirs, **{key: ours[key] for key in _OURS_BY_DEFAULT}}
    for prefix, own in (("regrow.", ours), ("torch.", theirs)):
        if isinstance(name, str) and name.lower().startswith(prefix):
            choices = {prefix + key: cls for key, cls in own.items()}
    return choose("The optimizer's type", name, choices)


def _as_arguments(config: str | Mapping[str, Any]) -> dict[str, Any]:
    return dict(config) if isinstance(config, Mapping) else {"type": config}


def for_packed_state(config: str | Mapping[str, Any]) -> dict[str, Any]:
    """``config``, with a bare name turned into that of regrow's class, since torch's cannot keep packed state."""
    arguments = _as_arguments(config)
    if str(arguments.get("type")).lower() in map(str.lower, _ours()):
        arguments["type"] = f"regrow.{arguments['type']}"
    return arguments


def make_optimizer(params: Any, config: str | Mapping[str, Any]) -> torch.optim.Optimizer:
    """Make an optimizer from a name or a config.

    The names SGD, Adagrad, Adam, AdamW, RMSprop, Lamb and Lion give regrow's class. Every other name gives the class in
    ``torch.optim``, even where regrow has one too. A prefix chooses either: ``"regrow.nadam"`` or ``"torch.adamw"``.
    Letter case does not matter. See :doc:`/reference/optimizers`.

    Args:
        params: The parameters, or dicts that define parameter groups, as in ``torch.optim``.
        config: A name, or a dict of ``"type"``, which is the name, and that class's arguments.

    Returns:
        The optimizer.

    Raises:
        ValueError: If the name or a key is unknown, or a value is of the wrong type or out of range.

    Example:
        >>> from regrow.stateful import make_optimizer
        >>> params = list(torch.nn.Linear(4, 4).parameters())
        >>> make_optimizer(params, {"type": "adamw", "lr": 0.01}).defaults["lr"]
        0.01
        >>> [type(make_optimizer(params, name)).__module__ for name in ("nadam", "regrow.nadam")]
        ['torch.optim.nadam', 'regrow.stateful']
    """
    arguments = _as_arguments(config)
    cls = _class_named(arguments.pop("type", None))
    parameters = inspect.signature(cls).parameters
    for key in arguments.keys() & parameters.keys():  # torch.optim checks ranges, but not types
        default, value = parameters[key].default, arguments[key]
        if isinstance(default, bool):
            check_flag(key, value)
        elif isinstance(default, int | float):
            check_number(key, value)
        elif isinstance(default, tuple):
            if not isinstance(value, list | tuple) or len(value) != len(default):
                raise ValueError(f"{key} is {value!r}, but must be {len(default)} numbers, such as {list(default)}.")
            arguments[key] = tuple(entry if entry is None else check_number(key, entry) for entry in value)
    return construct(f"The optimizer {cls.__name__}", cls, arguments, params)
