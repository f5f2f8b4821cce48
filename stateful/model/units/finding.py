"""The groups of units that a model can lose, and why its other layers keep theirs."""

import contextlib
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from ....pure.masks.structure.units import UnitGroup
from ...host.modes import uncompiled
from ...inplace.tensors import is_sharded
from ..inputs import Inputs
from ..names import unwrapped
from .grouping import Grouping
from .resizing import tensors_of
from .scopes import module_paths
from .tracing import traced
from .trial import StandIn

_Found = tuple[list[UnitGroup], dict[str, str]]  # groups in the order of use, and by weight why its outputs stay


def find_units(
    model: nn.Module, example: Any, why_not: Callable[[UnitGroup], str | None], tries_all: bool = False
) -> _Found:
    """Find the groups of ``model``, which does not change. They do not depend on its weights.

    ``why_not`` gives the caller's own reason to leave a group out, which then needs no trial. With ``tries_all`` it
    is tried all the same, and a failure of that trial replaces the caller's reason.
    """
    _check_is_whole(model)
    with torch.inference_mode(), uncompiled(), warnings.catch_warnings(action="ignore"):
        stand_in = StandIn(unwrapped(model))
        inputs = Inputs.of(example, model)
        _check_runs(stand_in, model, inputs)
        stand_in.use_example(inputs)
        found = Grouping(traced(stand_in), stand_in.tensors)
        left_out = {name: why for name, group in found.groups.items() if (why := why_not(group))}
        chosen = {name: group for name, group in found.groups.items() if name not in left_out}
        failures = left_out | stand_in.failures(list(chosen.values()))
        if retried := {name: found.fallbacks[name] for name in chosen if name in failures and name in found.fallbacks}:
            retried = {name: group for name, group in retried.items() if not why_not(group)}
            failures = {name: why for name, why in failures.items() if name not in retried}
            chosen |= retried
            failures |= stand_in.failures([group for name, group in chosen.items() if name not in failures])
        if tries_all:
            failures |= stand_in.failures([found.fallbacks.get(name, found.groups[name]) for name in left_out])
    staying = found.staying | {one: why for name, why in failures.items() for one in found.groups[name].producers()}
    groups = [group for name, group in chosen.items() if name not in failures]
    return groups, {name: staying[name] for name in stand_in.tensors if name in staying}


def _check_is_whole(model: nn.Module) -> None:
    if isinstance(model, torch.jit.ScriptModule):
        raise ValueError("The model is TorchScript, whose layers cannot be resized. Shrink it first, then script it.")
    for name, tensor in tensors_of(model).items():
        if nn.parameter.is_lazy(tensor):
            raise ValueError(f"{name!r} has no shape yet: run the lazy model once.")
        if tensor.is_meta or is_sharded(tensor):
            raise ValueError(
                f"{name!r} is {'on the meta device' if tensor.is_meta else 'sharded'}, but the pattern 'units' and "
                "shrink need all of the model's weights in memory. Load them, prune and shrink, and shard afterwards."
            )


def _check_runs(stand_in: StandIn, original: nn.Module, example: Inputs) -> None:
    """The copy must run, and by itself: ``deepcopy`` leaves a lambda pointing at the ``original``."""

    def refuse(path: str, *_: Any) -> None:
        raise RuntimeError(
            f"A deep copy of the model still calls the original {path!r}, as through a lambda stored on the model. "
            "Replace that lambda with a method."
        )

    with contextlib.ExitStack() as stack:
        for module, path in module_paths(original).items():
            stack.enter_context(module.register_forward_pre_hook(partial(refuse, path), prepend=True))
        try:
            outputs = stand_in.run(stand_in.model, example)
        except Exception as error:
            raise ValueError(f"The model does not run on example. {type(error).__name__}: {error}") from error
    if not outputs:
        raise ValueError(
            "The model returns no tensor when it is called with example, so its outputs cannot be traced. Have "
            "forward return tensors, alone or in a tuple, list or dict."
        )
