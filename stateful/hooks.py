"""A hook on a user's module that is in its copies but not in its pickles, which therefore open without regrow."""

import copy
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn


def add_load_hook(module: nn.Module, hook: Callable[..., None]) -> None:
    """As ``register_load_state_dict_pre_hook``, but only once for each module."""
    handle = module.register_load_state_dict_pre_hook(hook)
    hooks = handle.hooks_dict_ref()
    if "__reduce_ex__" in vars(hooks):
        handle.remove()
    else:
        _leave_out_of_pickles(hooks, handle.id)


def _leave_out_of_pickles(hooks: OrderedDict[int, Any], key: int) -> OrderedDict[int, Any]:
    """The dict gets methods of its own, since the handles of other hooks would not follow it into a subclass."""
    vars(hooks).update(__reduce_ex__=partial(_reduce, hooks, key), __deepcopy__=partial(_deep_copy, hooks, key))
    return hooks


def _reduce(hooks: OrderedDict[int, Any], key: int, protocol: int) -> tuple[Any, ...]:
    return OrderedDict, (), None, None, (item for item in hooks.items() if item[0] != key)


def _deep_copy(hooks: OrderedDict[int, Any], key: int, memo: dict[int, Any]) -> OrderedDict[int, Any]:
    return _leave_out_of_pickles(OrderedDict(copy.deepcopy(dict(hooks), memo)), key)
