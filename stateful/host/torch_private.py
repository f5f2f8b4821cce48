"""The one patch of torch's private state. Private APIs that change nothing are in ``pure/torch_private.py``."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from torch import nn


@contextlib.contextmanager
def intercepting_calls(modules: Iterable[nn.Module], intercept: Callable[..., Any]) -> Iterator[None]:
    """A call of one of ``modules`` becomes ``intercept(module, call, *args, **kwargs)``. ``call`` runs the hooks."""
    key = "_compiled_call_impl"  # where Module.compile puts its replacement
    earlier = {module: vars(module).get(key) for module in modules}
    try:
        for module in earlier:
            vars(module)[key] = partial(intercept, module, module._call_impl)
        yield
    finally:
        for module, call in earlier.items():
            vars(module)[key] = call
            if call is None:
                del vars(module)[key]
