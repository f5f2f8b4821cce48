"""Undo what a call of a model leaves in it, such as a cache or a recurrent state."""

import contextlib
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ...pure.torch_private import version_of
from ..inplace.writes import commit


class ModelState:
    """A snapshot of the modules' attributes and buffers, and of the containers and caches among them. No parameters."""

    def __init__(self, model: nn.Module) -> None:
        self._containers: list[tuple[Any, Any]] = []
        self._tensors: list[tuple[Tensor, Tensor]] = []
        seen = set()
        pending: list[Any] = [model]
        while pending:
            value = pending.pop()
            if id(value) not in seen:
                seen.add(id(value))
                pending += self._save(value)

    def _save(self, value: Any) -> list[Any]:
        """Save ``value``, and return what it holds."""
        if isinstance(value, nn.Module) or any("Cache" in cls.__name__ for cls in type(value).__mro__):
            return [getattr(value, "__dict__", None)]
        if isinstance(value, dict):
            self._containers.append((value, dict(value)))
            return list(value.values())
        if isinstance(value, list | set | deque):
            self._containers.append((value, list(value)))
            return list(value)
        if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
            self._tensors.append((value, value.detach().clone()))
        return list(value) if isinstance(value, tuple) else []

    def undone_after(self, call: Callable[[], Any]) -> Any:
        """Make ``call``, go back to the snapshot, and return the call's result."""
        # A tensor may share memory with a weight that was pruned since the snapshot, so only this call's writes count.
        versions = [version_of(tensor) for tensor, _ in self._tensors]
        try:
            return call()
        finally:
            commit([lambda: self._restore(versions)])

    def _restore(self, versions: list[int]) -> None:
        for container, saved in self._containers:
            if container or saved:
                refill(container, saved)
        for (tensor, saved), version in zip(self._tensors, versions, strict=True):
            if version_of(tensor) != version:
                with torch.no_grad():
                    tensor.copy_(saved)
                if tensor.grad_fn is not None:  # it was written to in a pass that takes gradients
                    with contextlib.suppress(RuntimeError):  # which a view refuses
                        tensor.detach_()


def refill(container: Any, saved: Any) -> None:
    """Give a dict, list, set or deque the contents of ``saved``."""
    if isinstance(container, dict):
        for key in container.keys() - saved.keys():
            del container[key]
        for key, value in saved.items():
            if key not in container or container[key] is not value:
                container[key] = value
    elif list(map(id, container)) != list(map(id, saved)):
        container.clear()
        if isinstance(container, set):
            container.update(saved)
        else:
            container.extend(saved)
