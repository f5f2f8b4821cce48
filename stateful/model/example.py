"""Run an example through a model, and see what it does with its layers."""

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...pure.torch_private import tree_leaves
from .. import random_state
from ..layers.lazy_weight import READS_NO_VALUES
from ..modes import evaluating


def run_example(model: nn.Module, example: Any) -> None:
    """Call ``model`` on an input, or on a tuple of them, and leave its statistics and the random state as they were."""
    device = next((param.device for param in model.parameters() if not param.is_meta), torch.device("cpu"))
    with evaluating(model), random_state.preserved(device):
        model(*example if isinstance(example, tuple) else (example,))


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
        with torch.compiler.set_stance("force_eager"), observer:
            run_example(model, example)
    return observer.usages
