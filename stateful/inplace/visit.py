"""Walk nested state."""

from collections.abc import Callable, MutableMapping
from typing import Any

from torch import Tensor


def visit_values(state: MutableMapping[Any, Any], fn: Callable[[Any], Any]) -> None:
    """Call ``fn`` on each value of nested dicts, and replace the value where ``fn`` returns something."""
    for key, value in list(state.items()):
        if isinstance(value, MutableMapping):
            visit_values(value, fn)
        elif (replacement := fn(value)) is not None:
            state[key] = replacement


def cloned(state: Any) -> Any:
    """Copy nested dicts, lists and tuples, and the tensors in them."""
    if isinstance(state, Tensor):
        return state.detach().clone()
    if isinstance(state, dict):
        return {key: cloned(value) for key, value in state.items()}
    return type(state)(map(cloned, state)) if type(state) in (list, tuple) else state
