"""What is known of each parameter: its names, its kind, and whether it is sparse by default."""

import re
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..sparse_linear import SparseLinear, layers_by_values

_WRAPPER_NAMES = ("_orig_mod", "_checkpoint_wrapped_module")
_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)
_DENSE_BY_NAME = re.compile(r"emb|norm|(^|\.)(wte|wpe|ln(_?\w)?)\.", re.IGNORECASE)


@dataclass(eq=False)
class Entry:
    """One parameter. For a ``SparseLinear``, ``names`` and ``shape`` are those of the weight that it stands for."""

    param: Tensor
    names: list[str]
    by_default: bool
    multiplies: bool
    transposed: bool = False
    layer: SparseLinear | None = None
    owner: "weakref.ref[nn.Module] | None" = field(default=None, repr=False)

    @property
    def name(self) -> str:
        """The first name, under which a tied weight has its one mask."""
        return self.names[0]

    @property
    def shape(self) -> torch.Size:
        return self.param.shape if self.layer is None else torch.Size((self.layer.out_features, self.layer.in_features))

    def is_orphan(self) -> bool:
        """Whether the module has swapped this parameter for another."""
        owner = None if self.owner is None else self.owner()
        return owner is not None and all(param is not self.param for param in owner.parameters())

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "owner": None}


def clean_names(model: nn.Module) -> dict[str, str]:
    """Map each module's path to the one without the prefixes of compile, DDP and activation checkpointing."""
    clean = {"": ""}

    def walk(module: nn.Module, path: str) -> None:
        for key, child in module._modules.items():
            if child is not None:
                hidden = key in _WRAPPER_NAMES or (key == "module" and isinstance(module, _PARALLEL))
                clean[join(path, key)] = clean[path] if hidden else join(clean[path], key)
                walk(child, join(path, key))

    walk(model, "")
    return clean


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


def _from_module(model: nn.Module) -> list[Entry]:
    entries: dict[Tensor, Entry] = {}
    for path, clean in clean_names(model).items():
        module = model
        for key in filter(None, path.split(".")):
            module = module._modules[key]  # type: ignore[assignment]
        if type(module).__name__ == "FullyShardedDataParallel":
            raise ValueError("FullyShardedDataParallel flattens the weights: shard with fully_shard, then sparsify.")
        if any(cls.__name__ == "FSDPModule" for cls in type(module).__mro__):
            module.reshard()  # type: ignore[operator]  # after a forward pass it may still show gathered stand-ins
        for key, param in module._parameters.items():
            if param is None:
                continue
            if nn.parameter.is_lazy(param):
                raise ValueError(f"{join(clean, key)!r} has no shape yet: run the lazy model once, then sparsify.")
            layer = module if isinstance(module, SparseLinear) and key == "values" else None
            weight = (param.dim() > 1 or layer is not None) and not _is_lookup_or_norm(module, key)
            fresh = Entry(
                param, [], True, False, _is_transposed(module) and param.dim() > 1, layer, weakref.ref(module)
            )
            entry = entries.setdefault(param, fresh)
            entry.names.append(join(clean, key if layer is None else "weight"))
            entry.by_default &= weight
            entry.multiplies |= weight
    return list(entries.values())


def _from_items(items: Iterable[Any], first: int) -> list[Entry]:
    """Without a module, only its name can tell an embedding or a norm."""
    entries: dict[Tensor, Entry] = {}
    layers = layers_by_values()
    for position, item in enumerate(items, first):
        name, param = item if isinstance(item, tuple) and len(item) == 2 else (str(position), item)
        if not isinstance(param, Tensor):
            raise TypeError(f"params holds a {type(param).__name__}, but must hold tensors, or names with tensors.")
        parts = [part for part in str(name).split(".") if part not in _WRAPPER_NAMES]
        layer = layers.get(param)
        if layer is not None and parts[-1] == "values":
            parts[-1] = "weight"
        entries.setdefault(param, Entry(param, [], True, True, layer=layer)).names.append(".".join(parts))
    if all(entry.name.startswith("module.") for entry in entries.values()):
        for entry in entries.values():
            entry.names = [name.removeprefix("module.") for name in entry.names]
    for entry in entries.values():
        weight = len(entry.shape) > 1 and not any(map(_DENSE_BY_NAME.search, entry.names))
        entry.by_default = entry.multiplies = weight
    return list(entries.values())


def catalog(params: Any, first: int = 0) -> list[Entry]:
    """List a module's, named or bare parameters, each once. Bare ones are named by position, from ``first``."""
    if isinstance(params, nn.Module):
        return _from_module(params)
    if isinstance(params, set):
        raise TypeError("params is a set, whose order changes between runs: pass a list.")
    if isinstance(params, dict):
        params = params.items()
    items: list[Any] = [params] if isinstance(params, Tensor) else list(params)
    if items and all(isinstance(item, Entry) for item in items):
        return items
    return _from_items(items, first)
