"""Write the sizes of a shrunk Transformers model into its config, so that it loads without regrow.

Each family has its own names for them. So settings are tried one by one, and a change is kept if the class then
builds more of the new shapes.
"""

import copy
import re
from collections.abc import Iterator, Mapping
from functools import partial, reduce
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from ..inputs import Inputs
from ..units.outputs import difference, output_tensors
from ..units.resizing import copy_to_run, resize, shapes_of, tensors_of
from ..units.variation import OtherTokens, varied_example

_Changes: TypeAlias = dict[tuple[str, ...], Any]
"""New values, each under the path of its setting through nested configs."""
_Shapes: TypeAlias = Mapping[str, torch.Size]

_HEAD_COUNT = re.compile(r"(\w+_)?(num|n|attention)_(\w+_)?heads?")
_DEFAULT_WIDTH = re.compile(r"inner|intermediate|ffn?_|_ff")


def update_config(model: nn.Module, before: _Shapes, example: Inputs | None) -> list[str]:
    """Give ``model``, whose tensors had the shapes ``before``, a new config. If none fits, name the tensors at fault.

    With an ``example``, a model that is built from the new config must also compute the same.
    """
    shapes = shapes_of(model)
    resized = [name for name in shapes if shapes[name] != before[name]]
    if not resized or not (hasattr(model, "save_pretrained") and hasattr(getattr(model, "config", None), "to_dict")):
        return []
    sizes = {(old, new) for name in resized for old, new in zip(before[name], shapes[name], strict=True) if old != new}
    candidates = list(_candidates(model.config, sorted(sizes)))
    changes: _Changes = {}
    misfits = _misfits(before, shapes)
    for candidate in candidates * 2:  # one setting may only help once another is right
        if misfits and (twin := _built(model, changes | candidate)) is not None:
            remaining = _misfits(shapes_of(twin), shapes)
            if len(remaining) < len(misfits):
                changes |= candidate
                misfits = remaining
    if misfits:
        return list(dict.fromkeys(misfits))
    twin = _built(model, changes)
    if twin is None:
        return resized
    own = tensors_of(model)
    resize(twin, {tensor: own[name].detach() for name, tensor in tensors_of(twin).items()})
    if example is not None and not _compute_the_same(model, twin, example):
        return resized
    _apply(_own_config(model), changes)
    return []


def _compute_the_same(model: nn.Module, twin: nn.Module, example: Inputs) -> bool:
    def run(one: nn.Module, inputs: Inputs) -> dict[str, Tensor]:
        with OtherTokens():
            return output_tensors(inputs.evaluate(copy_to_run(one, {})))

    varied = varied_example(example, partial(run, model))
    epsilon = max(torch.finfo(one.dtype).eps for one in model.parameters() if one.is_floating_point())
    try:
        return difference(run(model, varied), run(twin, varied), epsilon**0.5) is None
    except Exception:
        return False


def _own_config(model: Any) -> Any:
    """Replace the config, and those within it, by copies in every module, since other models may share them."""
    copies: dict[int, Any] = {}
    config = copy.deepcopy(model.config, copies)
    for module in model.modules():
        shared = {key: one for key, one in vars(module).items() if id(one) in copies and hasattr(one, "to_dict")}
        vars(module).update({key: copies[id(one)] for key, one in shared.items()})
    return config


def _misfits(found: _Shapes, wanted: _Shapes) -> list[str]:
    """The name of a tensor, once for each dimension that is wrong."""
    missing = [name for name in {**wanted, **found} if name not in wanted or name not in found]
    shared = [name for name in wanted if name in found]
    return [name for name in shared for a, b in zip(found[name], wanted[name], strict=False) if a != b] + missing


def _candidates(config: Any, sizes: list[tuple[int, int]], path: tuple[str, ...] = ()) -> Iterator[_Changes]:
    """Changes that may explain ``sizes``, which are pairs of an old and a new one."""
    settings = vars(config)
    new_size = dict(sizes)
    for key, value in settings.items():
        if hasattr(value, "to_dict"):
            yield from _candidates(value, sizes, (*path, key))
        elif type(value) is int or (value is None and _DEFAULT_WIDTH.search(key)):
            yield from ({(*path, key): new} for old, new in sizes if value in (old, None))
        elif isinstance(value, list | tuple) and any(type(one) is int and one in new_size for one in value):
            yield {(*path, key): type(value)(new_size.get(one, one) if type(one) is int else one for one in value)}
    heads = {key: value for key, value in settings.items() if _HEAD_COUNT.fullmatch(key) and type(value) is int}
    for old, new in sizes:
        if heads and all(count * new % old == 0 for count in heads.values()):
            fewer = {(*path, key): count * new // old for key, count in heads.items()}
            yield fewer
            if settings.get("head_dim") is None:  # some classes take it from the config if it is there
                yield fewer | {(*path, "head_dim"): old // max(heads.values())}


def _apply(config: Any, changes: _Changes) -> None:
    for (*path, key), value in changes.items():
        setattr(reduce(getattr, path, config), key, value)


def _built(model: Any, changes: _Changes) -> nn.Module | None:
    """What ``from_pretrained`` would build, without weights. ``None`` if the config or the class refuses the sizes."""
    config = copy.deepcopy(model.config)
    try:
        _apply(config, changes)
        with torch.device("meta"):
            return type(model)(type(config).from_dict(config.to_dict()))
    except Exception:
        return None
