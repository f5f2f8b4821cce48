"""Hooks on a user's module that are in its copies but not in its pickles, which therefore open without regrow."""

import contextlib
import copy
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from torch import nn
from torch.utils.hooks import RemovableHandle

Hooks: TypeAlias = OrderedDict[Any, Any]


def add_load_hook(module: nn.Module, hook: Callable[..., None]) -> None:
    """As ``register_load_state_dict_pre_hook``, but only once for each module."""
    with module.register_load_state_dict_pre_hook(hook) as handle:
        hooks: Any = handle.hooks_dict_ref()
        put_hook(hooks, hook.__name__, hooks[handle.id])


def hooks_of(register: Callable[[Any], RemovableHandle]) -> Hooks:
    """The dict to which a module's method ``register`` adds hooks. A handle is the one public way to it."""
    with register(lambda *_: None) as handle:
        hooks: Any = handle.hooks_dict_ref()
    return hooks


def put_hook(hooks: Hooks, name: str, hook: Callable[..., None]) -> None:
    """Add ``hook``, in place of an earlier one of this name. torch's own keys are numbers."""
    hooks[name] = _LeftOutOfPickles(hook)


@dataclass(eq=False)
class _LeftOutOfPickles:
    """A hook whose pickle is a method of the standard library that takes any arguments and does nothing."""

    hook: Callable[..., None]

    def __call__(self, *args: Any) -> None:
        self.hook(*args)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_LeftOutOfPickles":
        return _LeftOutOfPickles(copy.deepcopy(self.hook, memo))

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (contextlib.nullcontext(), "__exit__")
