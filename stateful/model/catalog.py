"""What is known of each parameter: its names, its kind, and whether it is sparse by default."""

import re
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ...pure import Pattern, Transposed, Unstructured
from ..layers.base import SparseLayer, layer_of

_WRAPPER_NAMES = ("_orig_mod", "_checkpoint_wrapped_module")
_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)
_DENSE_BY_NAME = re.compile(r"emb|norm|(^|\.)(wte|wpe|ln(_?\w)?)\.", re.IGNORECASE)


@dataclass(eq=False)
class ParameterInfo:
    """One parameter. For a sparse ``layer``, ``names`` and ``shape`` are those of the weight that it stands for."""

    param: Tensor
    names: list[str]
    by_default: bool
    multiplies: bool
    transposed: bool = False
    layer: SparseLayer | None = None
    owner: "weakref.ref[nn.Module] | None" = field(default=None, repr=False)

    @property
    def name(self) -> str:
        """The first name, under which a tied weight has its one mask."""
        return self.names[0]

    @property
    def shape(self) -> torch.Size:
        return self.param.shape if self.layer is None else self.layer.weight_shape

    @property
    def module(self) -> nn.Module | None:
        """The module that the parameter was found in, if that is known and still alive."""
        return None if self.owner is None else self.owner()

    @property
    def span(self) -> int:
        """What ERK keeps weights in proportion to: the sum of the layer's dimensions."""
        return sum(self.shape)

    def effective_weight(self) -> Tensor:
        """What scores see as the weight: the tensor, in the parameter's shape, that the layer multiplies by."""
        return self.param.detach()

    def oriented(self, pattern: Pattern) -> Pattern:
        """``pattern``, for the way in which this weight is stored."""
        return Transposed(pattern) if self.transposed and pattern != Unstructured() else pattern

    def has_left_its_module(self) -> bool:
        """Whether the module has swapped this parameter for another."""
        return (module := self.module) is not None and all(param is not self.param for param in module.parameters())

    def plain(self) -> dict[str, Any]:
        """The fields that a pickle holds."""
        return {key: value for key, value in vars(self).items() if key != "owner"}


class Catalog:
    """The parameters that a sparsity optimizer knows, dense ones too, and the model if it was given one."""

    def __init__(self, infos: Iterable[ParameterInfo] = (), model: nn.Module | None = None) -> None:
        self.infos = {info.param: info for info in infos}
        self._model = None if model is None else weakref.ref(model)

    @classmethod
    def of(cls, model: nn.Module) -> "Catalog":
        """All parameters of ``model``."""
        return cls(describe(model), model)

    @property
    def model(self) -> nn.Module | None:
        return None if self._model is None else self._model()

    def copy(self) -> "Catalog":
        return Catalog(self.infos.values(), self.model)

    def add(self, params: Any) -> list[ParameterInfo]:
        """Describe ``params``. What is known already stays as it is."""
        return [self.infos.setdefault(info.param, info) for info in describe(params, len(self.infos))]


def clean_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Each module under each of its paths, less the prefixes of compile, DDP and activation checkpointing."""
    seen: dict[str, tuple[str, nn.Module]] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        parent_path, _, key = path.rpartition(".")
        clean, parent = seen.get(parent_path, ("", model))
        hidden = key in _WRAPPER_NAMES or (key == "module" and isinstance(parent, _PARALLEL))
        seen[path] = clean if hidden else join(clean, key), module
        yield seen[path]


def join(path: str, key: str) -> str:
    """``path.key``."""
    return f"{path}.{key}" if path else key


def _is_lookup_or_norm(module: nn.Module, key: str) -> bool:
    norm = any(cls.__name__.endswith(("Norm", "NormBase")) for cls in type(module).__mro__)
    # Weight normalization renames a class, but its parameters are weights all the same.
    return isinstance(module, nn.Embedding | nn.EmbeddingBag) or "emb" in key or (norm and key in ("weight", "bias"))


def _is_transposed(module: nn.Module) -> bool:
    """Transformers' ``Conv1D`` and transposed convolutions store their weight as ``(inputs, outputs, ...)``."""
    return getattr(module, "transposed", False) is True or (type(module).__name__ == "Conv1D" and hasattr(module, "nf"))


def _from_module(model: nn.Module) -> list[ParameterInfo]:
    infos: dict[Tensor, ParameterInfo] = {}
    for clean, module in clean_modules(model):
        if type(module).__name__ == "FullyShardedDataParallel":
            raise ValueError("FullyShardedDataParallel flattens the weights: shard with fully_shard, then sparsify.")
        if any(cls.__name__ == "FSDPModule" for cls in type(module).__mro__):
            module.reshard()  # type: ignore[operator]  # after a forward pass it may still hold gathered copies
        for key, param in module.named_parameters(recurse=False, remove_duplicate=False):
            if nn.parameter.is_lazy(param):
                raise ValueError(f"{join(clean, key)!r} has no shape yet: run the lazy model once, then sparsify.")
            layer = module if isinstance(module, SparseLayer) and key == "values" else None
            weight = (param.dim() > 1 or layer is not None) and not _is_lookup_or_norm(module, key)
            fresh = ParameterInfo(
                param, [], True, False, _is_transposed(module) and param.dim() > 1, layer, weakref.ref(module)
            )
            info = infos.setdefault(param, fresh)
            info.names.append(join(clean, key if layer is None else "weight"))
            info.by_default &= weight
            info.multiplies |= weight
    return list(infos.values())


def _from_items(items: Iterable[Any], first: int) -> list[ParameterInfo]:
    """Without a module, only its name can tell an embedding or a norm."""
    infos: dict[Tensor, ParameterInfo] = {}
    for position, item in enumerate(items, first):
        name, param = item if isinstance(item, tuple) and len(item) == 2 else (str(position), item)
        if not isinstance(param, Tensor):
            raise TypeError(f"params holds a {type(param).__name__}, but must hold tensors, or names with tensors.")
        parts = [part for part in str(name).split(".") if part not in _WRAPPER_NAMES]
        layer = layer_of(param)
        if layer is not None and parts[-1] == "values":
            parts[-1] = "weight"
        infos.setdefault(param, ParameterInfo(param, [], True, True, layer=layer)).names.append(".".join(parts))
    if all(info.name.startswith("module.") for info in infos.values()):
        for info in infos.values():
            info.names = [name.removeprefix("module.") for name in info.names]
    for info in infos.values():
        weight = len(info.shape) > 1 and not any(map(_DENSE_BY_NAME.search, info.names))
        info.by_default = info.multiplies = weight
    return list(infos.values())


def describe(params: Any, first: int = 0) -> list[ParameterInfo]:
    """List a module's, named or bare parameters, each once. Bare ones are named by position, from ``first``."""
    if isinstance(params, nn.Module):
        return _from_module(params)
    if isinstance(params, set):
        raise TypeError("params is a set, whose order changes between runs: pass a list.")
    if isinstance(params, dict):
        params = params.items()
    return _from_items([params] if isinstance(params, Tensor) else params, first)
