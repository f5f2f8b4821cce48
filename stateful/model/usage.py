"""Run an example through a model, and see how it uses each weight."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from ...pure.torch_private import tree_leaves
from ..host.modes import uncompiled
from .info import ParameterInfo
from .inputs import Inputs
from .names import clean_modules
from .products import Product, ProductFinder, first_result

# The last is the output projection of torch's attention.
_NEVER_CALLED = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict, NonDynamicallyQuantizableLinear)


@dataclass
class Usage:
    """What one pass did with a weight."""

    shapes: list[tuple[torch.Size, torch.Size]] = field(default_factory=list)  # of the input and output of each call
    by_keyword: bool = False  # whether a call gave the layer its input by name
    read_directly: bool = False  # whether the weight's values were used outside the calls of its layer
    uses: float = 0  # how often each of its entries was multiplied by. For a stack of experts it is the mean.


def find_usages(model: nn.Module, infos: Collection[ParameterInfo], example: Any) -> dict[ParameterInfo, Usage]:
    """Run ``example``, and return the usage of each of these weights."""
    finder = _UsageFinder(infos)
    with contextlib.ExitStack() as stack:
        # These hooks run inside the user's, which may change shapes or read the weight.
        for layer, held in _layers_of(model, infos).items():
            stack.enter_context(layer.register_forward_pre_hook(partial(finder.before_layer, held)))
            after_layer = partial(finder.after_layer, held)
            stack.enter_context(layer.register_forward_hook(after_layer, prepend=True, with_kwargs=True))
        with uncompiled(), finder:
            Inputs.of(example, model).evaluate(model)
    return finder.usages


class _UsageFinder(ProductFinder):
    def __init__(self, infos: Collection[ParameterInfo]) -> None:
        super().__init__([info for info in infos if info.chain is None])  # a chain's products only compute the weight
        self.usages = {info: Usage() for info in infos}
        self._infos = {id(info.param): info for info in infos}
        self._running: dict[ParameterInfo, float] = {}  # the weights of the running layers, with their earlier uses

    def on_call(self, func: Callable[..., Any], args: Any, kwargs: Any, products: list[Product]) -> Any:
        for argument in tree_leaves((args, kwargs)):
            info = self._infos.get(id(argument))
            if info is not None and info not in self._running:
                self.usages[info].read_directly = True
        result = func(*args, **kwargs)
        for product in products:
            self.usages[product.info].uses += product.uses(first_result(result))
        return result

    def before_layer(self, held: set[ParameterInfo], layer: nn.Module, args: Any) -> None:
        self._running.update({info: self.usages[info].uses for info in held})

    def after_layer(self, held: set[ParameterInfo], layer: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        while isinstance(output, tuple | list):
            output = output[0]
        inputs = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        for info in held:
            usage = self.usages[info]
            usage.by_keyword |= not args
            made_no_product = self._running.pop(info, None) == usage.uses
            if not isinstance(output, Tensor) or not output.dim():
                continue
            if inputs:
                usage.shapes.append((inputs[0].shape, output.shape))
            if made_no_product:
                usage.uses += _uses_by_shapes(info, layer, inputs, output, alone=len(held) == 1)


def _layers_of(model: nn.Module, infos: Collection[ParameterInfo]) -> dict[nn.Module, set[ParameterInfo]]:
    """The weights that each module applies when it is called. An embedding only looks its weight up."""
    modules = dict(clean_modules(model))
    layers = defaultdict(set)
    for info in infos:
        for name in info.names:
            path = name.rpartition(".")[0]
            while path and (path not in modules or isinstance(modules[path], _NEVER_CALLED)):
                path = path.rpartition(".")[0]
            if not isinstance(modules[path], nn.Embedding | nn.EmbeddingBag):
                layers[modules[path]].add(info)
    return layers


def _uses_by_shapes(info: ParameterInfo, layer: nn.Module, inputs: list[Tensor], output: Tensor, alone: bool) -> float:
    """The uses in a call that shows no product: that of a sparse, recurrent or parametrized layer, or of experts."""
    experts, groups, out_channels, in_channels, *kernel = info.axes.sizes(info.shape)
    if kernel and getattr(layer, "transposed", False) is True:
        return inputs[0].numel() / max(groups * in_channels, 1)
    if kernel or (alone and experts > 1):
        return output.numel() / max(experts * groups * out_channels, 1)
    chosen_experts = [tensor for tensor in inputs[1:] if not tensor.is_floating_point()]
    if experts > 1 and chosen_experts:
        return chosen_experts[0].numel() / experts
    return output.shape[:-1].numel() / max(experts, 1)
