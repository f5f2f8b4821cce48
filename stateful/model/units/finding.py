"""The groups of units that a model can lose, and why its other layers keep theirs."""

import contextlib
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from ....pure.masks.structure.units import Slices, UnitGroup
from ...host.modes import uncompiled
from ...inplace.tensors import is_sharded
from ..inputs import Inputs
from ..names import unwrapped
from .labels import Axis, Labels
from .resizing import tensors_of
from .tracing import module_paths, traced
from .trial import StandIn

_WEIGHT_NAMES = ("weight", "weight.original", "weight.original1", "weight_v", "weight_orig")
_Found = tuple[list[UnitGroup], dict[str, str]]  # groups in the order of use, and by weight why its outputs stay
_Key = tuple[str, int]  # a tensor's name, and one of its dimensions
_Producer = tuple[str, int]  # a weight's name, and how many of its output channels one unit has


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
        groups, staying = _groups(traced(stand_in), stand_in.tensors)
        left_out = {group.name: why for group in groups if (why := why_not(group))}
        failures = left_out | stand_in.failures([group for group in groups if group.name not in left_out])
        if tries_all:
            failures |= stand_in.failures([group for group in groups if group.name in left_out])
    for group in groups:
        if group.name in failures:
            staying |= dict.fromkeys(group.producers(), failures[group.name])
    groups = [group for group in groups if group.name not in failures]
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


def _groups(trace: Labels, tensors: Mapping[str, Tensor]) -> _Found:
    """Units that the same weights produce, with as many channels each, are one group."""
    reasons = trace.ties.reasons()
    units_along = {key: trace.ties.units(axis.labels).tolist() for key, axis in trace.axes.items()}
    axes_of: dict[int, list[_Key]] = defaultdict(list)
    producers_of: dict[int, list[_Producer]] = defaultdict(list)
    staying = {name: why for name, why in trace.fixed.items() if name.endswith(_WEIGHT_NAMES)}
    for (name, dim), axis in trace.axes.items():
        for unit, channels in Counter(units_along[name, dim]).items():
            axes_of[unit].append((name, dim))
            if "outputs" in axis.roles and unit in reasons:
                staying.setdefault(name, reasons[unit])
            elif "outputs" in axis.roles:
                producers_of[unit].append((name, channels))
    by_producers: dict[tuple[_Producer, ...], list[int]] = defaultdict(list)
    for unit, its_producers in producers_of.items():
        by_producers[tuple(its_producers)].append(unit)
    heads = {unit for labels in trace.heads for unit in trace.ties.units(labels).flatten().tolist()}
    balanced = [trace.ties.units(labels).tolist() for labels in trace.balanced]

    groups: dict[str, UnitGroup] = {}
    for producers, units in by_producers.items():
        weights = [name for name, _ in producers]
        parts = _parts(units, balanced)
        is_read = all(any("inputs" in trace.axes[key].roles for key in axes_of[unit]) for unit in units)
        if why := _why_not(parts, is_read):
            staying = dict.fromkeys(weights, why) | staying
            continue
        numbers = {unit: number for number, unit in enumerate(chain(*parts))}
        keys = dict.fromkeys(key for unit in units for key in axes_of[unit])
        slices = tuple(_slices(key, trace.axes[key], units_along[key], numbers) for key in keys)
        name = weights[0].removesuffix(".weight")
        if name in groups:
            name += f" ({len(groups)})"
        kind = "channels" if tensors[weights[0]].dim() > 2 else "neurons"
        groups[name] = UnitGroup(name, "heads" if units[0] in heads else kind, len(units), slices, len(parts))
    return list(groups.values()), staying


def _slices(key: _Key, axis: Axis, units: list[int], numbers: Mapping[int, int]) -> Slices:
    """``units`` are those along the axis, and ``numbers`` has the place of each one that is in the group."""
    numbered = tuple(numbers.get(unit, -1) for unit in units)
    if not axis.roles:
        return Slices(*key, "own", numbered, axis.groups)
    return Slices(*key, "outputs" if "outputs" in axis.roles else "inputs", numbered, axis.groups)


def _parts(units: list[int], balanced: list[list[list[int]]]) -> list[list[int]]:
    """Sort units by the groups of the convolutions that they lie in. Empty if those cannot stay equal."""
    places: dict[int, list[tuple[int, int]]] = {unit: [] for unit in units}
    for convolution, channels in enumerate(balanced):
        inside = [(unit, group) for group, row in enumerate(channels) for unit in row if unit in places]
        counts = Counter(group for _, group in inside)
        if inside and (len(counts) < len(channels) or len(set(counts.values())) > 1):
            return []
        for unit, group in inside:
            places[unit].append((convolution, group))
    parts: dict[tuple[tuple[int, int], ...], list[int]] = defaultdict(list)
    for unit, place in places.items():
        parts[tuple(place)].append(unit)
    return list(parts.values()) if len(set(map(len, parts.values()))) == 1 else []


def _why_not(parts: list[list[int]], is_read: bool) -> str | None:
    if not parts:
        return "the groups of a grouped convolution would become unequal"
    if len(parts[0]) == 1:
        return "there is only one" + (" for each group of a convolution" if len(parts) > 1 else "")
    return None if is_read else "no layer reads them"
