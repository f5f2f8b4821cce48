"""The settings of a Transformers config that decide a model's sizes.

Each family has its own names for them. So a change is guessed from the values, and confirmed by building the class.
"""

import copy
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from itertools import product
from typing import Any, TypeAlias

import torch
from torch import nn

Setting: TypeAlias = tuple[str | int, ...]
"""The path of a setting through nested configs. That of an entry of a list ends in its index."""
Changes: TypeAlias = dict[Setting, Any]

DEPTH = re.compile(r"(\w+_)?(layers|blocks|depths?)|n(um)?_?(\w+_)?(layer|block)s?")
_HEAD_COUNT = re.compile(r"(\w+_)?(num|n|attention)_(\w+_)?heads?")
_RATIO = re.compile(r"(mlp|ffn?|expan\w+)_(ratio|factor)$")
_DEFAULT_WIDTH = re.compile(r"inner|intermediate|ffn?_|_ff")


def has_config(model: nn.Module) -> bool:
    """Whether ``model`` is one that ``from_pretrained`` builds from a config."""
    return hasattr(model, "save_pretrained") and _is_config(getattr(model, "config", None))


def per_layer_settings(config: Any, depth: int) -> dict[Setting, Sequence[Any]]:
    """The lists that have an entry for each of ``depth`` layers, such as ``layer_types``."""
    return {
        (*path, key): value
        for path, settings in _configs(config)
        for key, value in settings.items()
        if "layer" in key and isinstance(value, list | tuple) and len(value) == depth
    }


def depth_changes(config: Any, old: int, new: int) -> Iterator[Changes]:
    """Changes that may take a stack from ``old`` blocks to ``new``."""
    lists = per_layer_settings(config, old)
    for path, settings in _configs(config):
        shorter = {setting: value[:new] for setting, value in lists.items() if setting[:-1] == path}
        for setting, value in _numbers(settings).items():
            if value == old and DEPTH.fullmatch(str(setting[0])):
                if shorter and len(setting) == 1:
                    yield {(*path, *setting): new} | shorter
                yield {(*path, *setting): new}


def width_changes(config: Any, sizes: Sequence[tuple[int, int]]) -> Iterator[Changes]:
    """Changes that may explain ``sizes``, which are pairs of an old and a new one."""
    for path, settings in _configs(config):
        numbers = _numbers(settings)
        defaults = [(key,) for key, value in settings.items() if value is None and _DEFAULT_WIDTH.search(key)]
        ratios = {key: value for key, value in settings.items() if _RATIO.search(key) and type(value) in (int, float)}
        for old, new in sizes:
            for key, value in ratios.items():
                ratio = value * new / old
                yield {(*path, key): type(value)(ratio) if ratio.is_integer() else ratio}
            equal = [setting for setting, value in numbers.items() if value == old]
            yield from ({(*path, *setting): new} for setting in equal + defaults)
            if len(equal) > 1:
                yield {(*path, *setting): new for setting in equal}


def head_changes(config: Any, sizes: Sequence[tuple[int, int]]) -> Iterator[Changes]:
    """Numbers of heads that may explain ``sizes``, for each kind of head alone and in all combinations."""
    for path, settings in _configs(config):
        heads = {key: value for key, value in settings.items() if _HEAD_COUNT.fullmatch(key) and type(value) is int}
        choices = []
        for count in heads.values():
            fewer = {count * new // old for old, new in sizes if count and old % count == 0 == count * new % old}
            choices.append(sorted(fewer | {count}, reverse=True))
        for counts in product(*choices):
            changes: Changes = {(*path, key): new for key, new in zip(heads, counts, strict=True) if new != heads[key]}
            if changes:
                yield changes
                width = getattr(reduce(getattr, path, config), "hidden_size", None)
                if settings.get("head_dim") is None and type(width) is int:  # some classes read it if it is there
                    yield changes | {(*path, "head_dim"): width // max(heads.values())}


def built(model: Any, changes: Changes) -> nn.Module | None:
    """What ``from_pretrained`` would build, without weights. ``None`` if the config or the class refuses the sizes."""
    config = copy.deepcopy(model.config)
    try:
        _apply(config, changes)
        with torch.device("meta"):
            return type(model)(type(config).from_dict(config.to_dict()))
    except Exception:
        return None


def same_constants(before: nn.Module, after: nn.Module) -> bool:
    """Whether the factors and switches that modules derive from the config, such as attention's scale, are the same."""
    modules = dict(before.named_modules())
    return all(
        _constants(modules[path]).get(key) == value
        for path, module in after.named_modules()
        for key, value in _constants(module).items()
        if path in modules and type(value) in (float, bool) and "drop" not in f"{path}.{key}"
    )


def adopt(model: nn.Module, before: nn.Module, after: nn.Module) -> None:
    """Give ``model`` configs of its own, changed as those of two built models differ. A part may have its own."""
    copies: dict[int, Any] = {}  # other models may share the present ones
    befores, afters = dict(before.named_modules()), dict(after.named_modules())
    done = set()
    for path, module in model.named_modules():
        for key, shared in list(vars(module).items()):
            if not _is_config(shared):
                continue
            config = vars(module)[key] = copy.deepcopy(shared, copies)
            old, new = (getattr(modules.get(path), key, None) for modules in (befores, afters))
            if id(config) not in done and _is_config(old) and _is_config(new):
                done.add(id(config))
                _apply(config, _differences(old, new))


def _constants(module: nn.Module) -> dict[str, Any]:
    if isinstance(module, nn.GroupNorm):
        return vars(module) | {"group_size": module.num_channels / module.num_groups}
    return vars(module)


def _is_config(value: object) -> bool:
    return hasattr(value, "to_dict") and hasattr(value, "model_type")


def _configs(config: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], dict[str, Any]]]:
    """The path and the settings of ``config``, and of each config within it."""
    yield path, vars(config)
    for key, value in vars(config).items():
        if _is_config(value):
            yield from _configs(value, (*path, key))


def _numbers(settings: Mapping[str, Any]) -> dict[Setting, int]:
    """The integers among ``settings``, and in their lists."""
    values: Changes = {}
    for key, value in settings.items():
        if isinstance(value, list | tuple):
            values |= {(key, index): entry for index, entry in enumerate(value)}
        else:
            values[key,] = value
    return {setting: value for setting, value in values.items() if type(value) is int}


def _differences(old: Any, new: Any) -> Changes:
    earlier = dict(_configs(old))
    return {
        (*path, key): value
        for path, settings in _configs(new)
        for key, value in settings.items()
        if not _is_config(value) and value != earlier[path].get(key)
    }


def _apply(config: Any, changes: Changes) -> None:
    for setting, value in changes.items():
        *path, key = (part for part in setting if isinstance(part, str))
        owner = reduce(getattr, path, config)
        if isinstance(index := setting[-1], int):
            entries = getattr(owner, key)
            setattr(owner, key, type(entries)([*entries[:index], value, *entries[index + 1 :]]))
        else:
            setattr(owner, key, value)
