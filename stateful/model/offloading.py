"""What regrow uses of Accelerate: where it keeps offloaded tensors, and the hooks by which it moves them."""

from collections import ChainMap
from collections.abc import Hashable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..files.stored import tie_key
from ..inplace.writes import Write


class Offloaded(NamedTuple):
    """A tensor on the meta device, whose values ``hook`` finds under ``key``."""

    hook: Any
    key: str

    def read(self) -> Tensor:
        return self.hook.weights_map[self.key]

    def is_in_memory(self) -> bool:
        """Whether :meth:`read` gives the same memory each time, as opposed to what it has just read from a file."""
        first, second = self.read(), self.read()
        return tie_key(first) == tie_key(second)

    def source(self) -> Hashable:
        """What tied weights have in common. Their meta tensors are no longer one once the model has run."""
        weights, key = self._in_whole_model()
        in_memory = weights if isinstance(weights, dict) else getattr(weights, "state_dict", {})
        if key in in_memory:
            return tie_key(in_memory[key])
        entry = getattr(weights, "index", {}).get(key, {})
        return entry.get("safetensors_file", id(weights)), entry.get("weight_name", key)

    def read_as(self, dtype: torch.dtype) -> None:
        """Set the dtype to which the values are cast when they are read from a safetensors file."""
        weights, key = self._in_whole_model()
        if key in weights.index:
            weights.index[key]["dtype"] = str(dtype).removeprefix("torch.")

    def replacement(self, values: Mapping[str, Tensor]) -> tuple[Write, Write]:
        """The write by which the hook looks into ``values`` first, and the one that undoes it. No file changes."""
        use = partial(setattr, self.hook, "weights_map")
        weights: list[Any] = [values, self.hook.weights_map]
        return partial(use, ChainMap(*weights)), partial(use, self.hook.weights_map)

    def _in_whole_model(self) -> tuple[Any, str]:
        """The hook sees one module's part of the model's weights. Return all of them, and the tensor's key there."""
        weights, key = self.hook.weights_map, self.key
        while hasattr(weights, "prefix"):
            weights, key = weights.dataset, weights.prefix + key
        return weights, key


def offloaded_tensors(model: nn.Module) -> dict[tuple[nn.Module, str], Offloaded]:
    """The offloaded parameters and buffers, each by its module and its name there."""
    found = {}
    for module in model.modules():
        for hook in _hooks_of(module):
            if not getattr(hook, "offload", False):
                continue
            for key, tensor in named_tensors(module, recurse=hook.place_submodules):
                path, _, name = key.rpartition(".")
                if tensor.is_meta:
                    found[module.get_submodule(path), name] = Offloaded(hook, key)
    return found


def named_tensors(module: nn.Module, recurse: bool = False) -> Iterator[tuple[str, Tensor]]:
    """The parameters and the buffers of ``module``, under all of their names."""
    yield from module.named_parameters(recurse=recurse, remove_duplicate=False)
    yield from module.named_buffers(recurse=recurse, remove_duplicate=False)


def execution_device(model: nn.Module) -> torch.device | None:
    """The first device to which Accelerate sends the model's inputs, if it does."""
    hooks = (hook for module in model.modules() for hook in _hooks_of(module))
    return next((torch.device(hook.execution_device) for hook in hooks if _moves_tensors(hook)), None)


def pausing_writes(model: nn.Module) -> Iterator[tuple[Write, Write]]:
    """For each module whose tensors Accelerate moves, the write that stops this, and the one that undoes it."""
    for module in model.modules():
        hooks = _hooks_of(module)
        if any(map(_moves_tensors, hooks)):
            from accelerate.hooks import SequentialHook  # type: ignore[import-untyped]

            others = SequentialHook(*(hook for hook in hooks if not _moves_tensors(hook)))
            yield partial(setattr, module, "_hf_hook", others), partial(setattr, module, "_hf_hook", module._hf_hook)


def _hooks_of(module: nn.Module) -> list[Any]:
    def single_hooks(hook: Any) -> list[Any]:
        if not hasattr(hook, "hooks"):
            return [hook]
        return [one for part in hook.hooks for one in single_hooks(part)]

    # A wrapper, such as that of torch.compile, would answer getattr with the hook of the model inside it.
    return single_hooks(module._hf_hook) if "_hf_hook" in vars(module) else []


def _moves_tensors(hook: Any) -> bool:
    return getattr(hook, "execution_device", None) is not None
