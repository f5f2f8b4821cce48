"""Hooks on a user's module that are in its copies but not in its pickles, which therefore open without regrow."""

import copy
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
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
    """Add ``hook``, in place of an earlier one of this name. Pickles hold only torch's keys, which are numbers."""
    hooks[name] = hook
    _leave_named_out_of_pickles(hooks)


def _leave_named_out_of_pickles(hooks: Hooks) -> Hooks:
    """The dict gets methods of its own, since the handles of other hooks would not follow it into a subclass."""
    vars(hooks).update(__reduce_ex__=partial(_reduce, hooks), __deepcopy__=partial(_deep_copy, hooks))
    return hooks


def _reduce(hooks: Hooks, protocol: int) -> tuple[Any, ...]:
    return OrderedDict, (), None, None, (item for item in hooks.items() if not isinstance(item[0], str))


def _deep_copy(hooks: Hooks, memo: dict[int, Any]) -> Hooks:
    return _leave_named_out_of_pickles(OrderedDict(copy.deepcopy(dict(hooks), memo)))
