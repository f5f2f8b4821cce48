"""An optimizer from a config."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch

from ..checks import check_flag, check_number, choose, construct
from .classes import SGD, Adagrad, Adam, AdamW, Lamb, Lion, RMSprop


def _optimizers() -> dict[str, type[torch.optim.Optimizer]]:
    theirs = [
        cls for cls in vars(torch.optim).values() if inspect.isclass(cls) and issubclass(cls, torch.optim.Optimizer)
    ]
    classes: list[type[torch.optim.Optimizer]] = [*theirs, SGD, Adagrad, Adam, AdamW, RMSprop, Lamb, Lion]
    return {cls.__name__: cls for cls in classes if cls is not torch.optim.Optimizer}


def make_optimizer(params: Any, config: str | Mapping[str, Any]) -> torch.optim.Optimizer:
    """Make an optimizer from a name or ``{"type": name, ...}``: ours where there is one, else ``torch.optim``'s."""
    arguments: dict[str, Any] = dict(config) if isinstance(config, Mapping) else {"type": config}
    cls = choose("The optimizer's type", arguments.pop("type", None), _optimizers())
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
