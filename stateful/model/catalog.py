"""Describe all parameters of a model, or tensors that come with only their names."""

import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrize

from ...pure.checks import a_type
from ...pure.parameters.roles import Role, output_names, role_by_name
from ..layers.base import SparseLayer, layer_of
from .adapters.structure import Place, places_in
from .info import ParameterInfo
from .names import WRAPPER_NAMES, clean_modules, join
from .parametrizations import computed_name, gain_name, has_weight_norm_hook, is_gain_of, is_weight_norm
from .roles import DeclaredRoles, role_in


class Catalog:
    """The parameters that a sparsity optimizer knows, dense ones too, and the model if it was given one."""

    def __init__(self, infos: Iterable[ParameterInfo] = (), model: nn.Module | None = None) -> None:
        self.infos = {info.param: info for info in infos}
        self._model = None if model is None else weakref.ref(model)

    @classmethod
    def of(cls, model: nn.Module) -> "Catalog":
        return cls(describe(model), model)

    @property
    def model(self) -> nn.Module | None:
        return None if self._model is None else self._model()

    def copy(self) -> "Catalog":
        return Catalog(self.infos.values(), self.model)

    def add(self, params: Any) -> list[ParameterInfo]:
        """Describe ``params``. What is known already stays as it is."""
        return [self.infos.setdefault(info.param, info) for info in describe(params, len(self.infos))]


def describe(params: Any, first: int = 0) -> list[ParameterInfo]:
    """List a module's, named or bare parameters, each once. Bare ones are named by position, from ``first``."""
    if isinstance(params, nn.Module):
        return _from_module(params)
    if isinstance(params, set):
        raise TypeError("params is a set, whose order changes between runs: pass a list.")
    if isinstance(params, dict):
        params = params.items()
    return _from_items([params] if isinstance(params, Tensor) else params, first)


def _note_role(info: ParameterInfo, role: Role) -> None:
    """A tied parameter is sparse by default only if it is a weight everywhere, and has the axes of its first layer."""
    if role.axes is not None and not info.multiplies:
        info.multiplies, info.axes, info.guessed = True, role.axes, role.guessed
    info.by_default &= role.axes is not None


def _note_place(info: ParameterInfo, place: Place) -> None:
    """Under adapters, a config applies to the base model's weights, and to the copies that stand in for some."""
    if place.part in ("base", "copy"):
        info.aliases += (place.plain_name,)
    info.only_by_name = not info.aliases


def _compare_weights(weights: dict[str, ParameterInfo], is_one_layer: bool) -> None:
    """Note which weights are frozen among others that train, and which give the model's outputs."""
    frozen = [info for info in weights.values() if info.frozen]
    for info in frozen:
        info.frozen_alone = 2 * len(frozen) <= len(weights)
    if not is_one_layer:  # which may be any part of a model
        for name in output_names(tuple(weights)):
            weights[name].is_output = True


def _checked_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for path, module in clean_modules(model):
        if type(module).__name__ == "FullyShardedDataParallel":
            raise ValueError("FullyShardedDataParallel flattens the weights: shard with fully_shard instead.")
        if any(cls.__name__ == "FSDPModule" for cls in type(module).__mro__):
            module.reshard()  # type: ignore[operator]  # after a forward pass it may still hold gathered copies
        for key, param in module.named_parameters(recurse=False):
            if nn.parameter.is_lazy(param):
                raise ValueError(f"{join(path, key)!r} has no shape yet: run the lazy model on one batch first.")
        yield path, module


def _from_module(model: nn.Module) -> list[ParameterInfo]:
    infos: dict[Tensor, ParameterInfo] = {}
    weights: dict[str, ParameterInfo] = {}
    modules: dict[str, nn.Module] = {}
    declared = DeclaredRoles(model)
    places = {name: place for name, _, place in places_in(model)}
    for path, holder in _checked_modules(model):
        modules[path] = holder
        for key, param in holder.named_parameters(recurse=False, remove_duplicate=False):
            layer = holder if isinstance(holder, SparseLayer) and key == "values" else None
            key = key if layer is None else "weight"
            module_path, used_as = _where_used(path, holder, key)
            module = modules[module_path]
            if param not in infos:
                infos[param] = ParameterInfo(param, [], layer=layer, owner=weakref.ref(module))
            info = infos[param]
            info.names.append(join(path, key))
            if (place := places.get(info.names[-1])) is not None:
                _note_place(info, place)
            is_gain = _note_parametrization(info, holder, key, used_as)
            role = Role() if is_gain or info.only_by_name else declared.role_of(join(module_path, used_as), info.shape)
            info.frozen = role is None and not param.requires_grad
            _note_role(info, role or role_in(module, used_as.partition(".")[0], info.shape))
            if info.multiplies:
                weights[info.names[-1]] = info
    declared.check_all_used()
    _compare_weights(weights, is_one_layer=[info.module for info in weights.values()] == [model])
    return list(infos.values())


def _where_used(path: str, holder: nn.Module, key: str) -> tuple[str, str]:
    """The path of the layer that uses the parameter ``key`` of ``holder``, and what that layer calls its tensor."""
    parts = path.split(".")
    if isinstance(holder, parametrize.ParametrizationList) and len(parts) > 1:
        return ".".join(parts[:-2]), parts[-1]
    if isinstance(holder, nn.ParameterList) and path:
        return ".".join(parts[:-1]), f"{parts[-1]}.{key}"
    if key.endswith(("_g", "_v")) and has_weight_norm_hook(holder, key[:-2]):
        return path, key[:-2]
    computed = key.removesuffix("_orig")  # by spectral_norm's hook, or by prune's
    return path, computed if isinstance(vars(holder).get(computed), Tensor) else key


def _note_parametrization(info: ParameterInfo, holder: nn.Module, key: str, used_as: str) -> bool:
    """Note from what else the layer computes its weight. Return whether ``info`` is a weight normalization's gain."""
    if isinstance(holder, parametrize.ParametrizationList):
        normalized = is_weight_norm(holder)
        if normalized and key == "original0":
            return True
        info.gain = holder.get_parameter("original0") if normalized else None
        info.chain = None if normalized and len(holder) == 1 else holder
    elif key == f"{used_as}_v":
        info.gain = holder.get_parameter(f"{used_as}_g")
    return key == f"{used_as}_g"


def _named_items(items: Iterable[Any], first: int) -> list[ParameterInfo]:
    infos: dict[Tensor, ParameterInfo] = {}
    for position, item in enumerate(items, first):
        name, param = item if isinstance(item, tuple) and len(item) == 2 else (str(position), item)
        if not isinstance(param, Tensor):
            raise TypeError(f"params holds {a_type(param)}, but must hold tensors, or names with tensors.")
        parts = [part for part in str(name).split(".") if part not in WRAPPER_NAMES]
        layer = layer_of(param)
        if layer is not None and parts[-1] == "values":
            parts[-1] = "weight"
        infos.setdefault(param, ParameterInfo(param, [], layer=layer)).names.append(".".join(parts))
    if all(info.name.startswith("module.") for info in infos.values()):
        for info in infos.values():
            info.names = [name.removeprefix("module.") for name in info.names]
    return list(infos.values())


def _from_items(items: Iterable[Any], first: int) -> list[ParameterInfo]:
    """Without a module, only names and shapes can tell what a tensor is."""
    infos = _named_items(items, first)
    by_name = {name: info for info in infos for name in info.names}
    gains = set()
    for name, info in by_name.items():
        if (gain := by_name.get(gain_name(name) or "")) is not None and is_gain_of(gain.param, info.param):
            info.gain = gain.param
            gains.add(gain)
    for name, info in by_name.items():
        _note_role(info, Role() if info in gains else role_by_name(computed_name(name, by_name), info.shape))
        info.frozen = isinstance(info.param, nn.Parameter) and not info.param.requires_grad
    weights = {name: info for name, info in by_name.items() if info.multiplies}
    _compare_weights(weights, is_one_layer=len(weights) < 2)
    return infos
