"""The smallest module that holds a group, and the inputs that it gets. A trial of that module alone is quick."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from os.path import commonprefix
from typing import Any, NamedTuple

import torch
from torch import nn

from ....pure.masks.structure.units import UnitGroup
from ..inputs import Inputs
from ..names import clean_modules
from ..transformers.conventions import is_cache


class Scope(NamedTuple):
    """A module, with the inputs on which it is tried. The ``path`` of the whole model is empty."""

    path: str
    module: nn.Module
    examples: list[Inputs]
    for_training: list[Inputs]


def module_paths(model: nn.Module) -> dict[nn.Module, str]:
    """The first path of each module within ``model`` that takes hooks."""
    inner = [(path, one) for path, one in clean_modules(model) if path and not isinstance(one, torch.jit.ScriptModule)]
    return {module: path for path, module in reversed(inner)}


def by_scope(groups: Sequence[UnitGroup], modules: Mapping[str, nn.Module]) -> dict[str, list[UnitGroup]]:
    """The groups within each module that can be called. Those that only the whole model holds are left out."""
    scopes = defaultdict(list)
    for group in groups:
        parts = list(commonprefix([one.name.split(".")[:-1] for one in group.slices]))  # noqa: RUF071
        while parts and not _is_callable(modules.get(".".join(parts))):
            parts.pop()
        if parts:
            scopes[".".join(parts)].append(group)
    return scopes


def first_inputs(modules: Collection[nn.Module], run: Callable[[], Any]) -> dict[nn.Module, Inputs]:
    """The arguments of each module's first call within ``run``, without the cache of keys and values."""
    inputs: dict[nn.Module, Inputs] = {}

    def note(module: nn.Module, args: Any, kwargs: Any) -> None:
        if module not in inputs:
            inputs[module] = Inputs(args, kwargs).map(lambda leaf: None if is_cache(leaf) else leaf).copy()

    with contextlib.ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.register_forward_pre_hook(note, prepend=True, with_kwargs=True))
        run()
    return inputs


def _is_callable(module: nn.Module | None) -> bool:
    return module is not None and type(module).forward is not nn.Module.forward
