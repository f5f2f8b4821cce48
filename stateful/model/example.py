"""Run an example through a model, and see what it does with its layers."""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...pure.torch_private import tree_leaves
from ..host import random_state
from ..host.modes import evaluating, uncompiled
from ..layers.lazy_weight import READS_NO_VALUES
from .names import clean_modules


def run_example(model: nn.Module, example: Any, as_in_training: bool = False) -> Any:
    """Call ``model``, and leave its statistics and the random state as they were.

    ``example`` is an input, a tuple of them, or a dict of keywords. With ``as_in_training``, modules that hold others
    take the branches that they take in training.
    """
    device = next((param.device for param in model.parameters() if not param.is_meta), torch.device("cpu"))
    with evaluating(model), random_state.preserved(device):
        for module in model.modules() if as_in_training else ():
            module.training = next(module.children(), None) is not None and not hasattr(module, "running_mean")
        if isinstance(example, Mapping) and _takes_keywords(unwrapped(model), example):
            return model(**example)
        return model(*example if isinstance(example, tuple) else (example,))


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside the wrappers of ``torch.compile`` and DDP."""
    return [module for path, module in clean_modules(model) if not path][-1]


def _takes_keywords(model: nn.Module, example: Mapping[Any, Any]) -> bool:
    """A model may also take a whole dict as its one argument."""
    try:
        signature = inspect.signature(model.forward)
        signature.bind(**example)
    except (TypeError, ValueError):
        return False
    named = [one.name for one in signature.parameters.values() if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
    return not named or any(name in example for name in named)


def output_tensors(output: Any, name: str = "the output") -> dict[str, Tensor]:
    """The tensors in what a model returns, by name. A Transformers cache is the model's own, and is left out."""
    if isinstance(output, Tensor):
        return {name: output}
    if isinstance(output, nn.Module | type) or any(cls.__name__ == "Cache" for cls in type(output).__mro__):
        return {}
    fields = output if isinstance(output, Mapping) else getattr(output, "__dict__", {})
    items = enumerate(output) if isinstance(output, tuple | list) else fields.items()
    return {path: one for key, value in items for path, one in output_tensors(value, f"{name}[{key!r}]").items()}


@dataclass
class Usage:
    """What one pass did with a layer.

    Attributes:
        shapes: those of the input and the output, for each call.
        by_keyword: whether a call gave the input by name.
        read_directly: whether the values of its weight were used outside those calls.
    """

    shapes: list[tuple[torch.Size, torch.Size]] = field(default_factory=list)
    by_keyword: bool = False
    read_directly: bool = False


class _Observer(TorchFunctionMode):
    def __init__(self, layers: Iterable[nn.Module]) -> None:
        super().__init__()
        self.usages = {layer: Usage() for layer in layers}
        self._layer_by_weight = {id(layer.weight): layer for layer in self.usages}
        self._running: nn.Module | None = None

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for argument in () if func in READS_NO_VALUES else tree_leaves((args, kwargs)):
            layer = self._layer_by_weight.get(id(argument))
            if layer is not None and layer is not self._running:
                self.usages[layer].read_directly = True
        return func(*args, **kwargs or {})

    def before_call(self, layer: nn.Module, args: Any) -> None:
        self._running = layer

    def after_call(self, layer: nn.Module, args: Any, kwargs: Any, output: Tensor) -> None:
        self._running, usage = None, self.usages[layer]
        usage.by_keyword |= not args
        usage.shapes.append(([*args, *kwargs.values()][0].shape, output.shape))


def observe(model: nn.Module, layers: Iterable[nn.Module], example: Any) -> dict[nn.Module, Usage]:
    """Run ``example``, and return the usage of each of ``layers``, which have a ``weight`` and take one input."""
    observer = _Observer(layers)
    with contextlib.ExitStack() as stack:
        for layer in observer.usages:  # inside the user's hooks, which may change shapes or read the weight
            stack.enter_context(layer.register_forward_pre_hook(observer.before_call))
            stack.enter_context(layer.register_forward_hook(observer.after_call, prepend=True, with_kwargs=True))
        with uncompiled(), observer:
            run_example(model, example)
    return observer.usages
