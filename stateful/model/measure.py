"""Fill in a report from a live model."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, Protocol

from torch import Tensor, nn

from ..inplace.tensors import whole
from .catalog import Catalog
from .example import run_example
from .info import ParameterInfo
from .names import clean_modules
from .report import Report, Row, count_zeros, uses_without_example

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


class Sparse(Protocol):
    """What the report asks of a sparse weight."""

    param: Tensor
    target: float

    def count(self) -> int: ...

    def param_mask(self) -> Tensor | None: ...


def _layers_of(model: nn.Module, catalog: Catalog) -> dict[nn.Module, dict[ParameterInfo, None]]:
    """The weights that each module applies when it is called."""
    modules = dict(clean_modules(model))
    layers: dict[nn.Module, dict[ParameterInfo, None]] = defaultdict(dict)
    for info in catalog.infos.values():
        for name in info.names if info.multiplies else ():
            paths = [".".join(name.split(".")[:end]) for end in range(name.count("."), -1, -1)]
            around = [modules[path] for path in paths if path in modules]
            # Containers are never called, and attention applies its output projection without calling it.
            called: list[nn.Module] = [one for one in around if isinstance(one, nn.MultiheadAttention)]
            called += [one for one in around if not isinstance(one, _CONTAINERS)]
            if called and not isinstance(called[0], nn.Embedding | nn.EmbeddingBag):
                layers[called[0]][info] = None
    return layers


def _positions(info: ParameterInfo, module: nn.Module, inputs: list[Tensor], output: Tensor, alone: bool) -> float:
    """How often one call uses each weight. Experts share the tokens, so for a stack it is the mean."""
    layers, groups, outputs, in_channels, *kernel = info.axes.sizes(info.shape)
    if kernel and getattr(module, "transposed", False) is True:
        return inputs[0].numel() / max(groups * in_channels, 1)
    if kernel or (alone and layers > 1):
        return output.numel() / max(layers * groups * outputs, 1)
    routes = [tensor for tensor in inputs[1:] if layers > 1 and not tensor.is_floating_point()]
    return (routes[0].numel() if routes else output.shape[:-1].numel()) / max(layers, 1)


def count_uses(model: nn.Module, catalog: Catalog, example: Any) -> Mapping[ParameterInfo, float]:
    """Run ``example`` through ``model``, and count at how many positions each weight is applied."""
    uses: dict[ParameterInfo, float] = defaultdict(float)

    def note(infos: list[ParameterInfo], module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        while isinstance(output, tuple | list):
            output = output[0]
        inputs = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        for info in infos if isinstance(output, Tensor) and output.dim() else ():
            uses[info] += _positions(info, module, inputs, output, alone=len(infos) == 1)

    layers = _layers_of(model, catalog).items()
    handles = [module.register_forward_hook(partial(note, list(infos)), with_kwargs=True) for module, infos in layers]
    try:
        run_example(model, example if isinstance(example, tuple) else (example,))
    except Exception:  # a dict is the model's one argument wherever that works, and otherwise its keywords
        if not isinstance(example, Mapping):
            raise
        uses.clear()
        run_example(model, example)
    finally:
        for handle in handles:
            handle.remove()
    return uses


def _zeros(info: ParameterInfo, mask: Tensor | None) -> tuple[float | None, int]:
    """The share of zeros in the weight that the layer uses, and how many others it has where ``mask`` prunes."""
    if info.param.is_meta:
        return None, 0
    nonzero = whole(info.computed_weight() != 0)
    size = nonzero.numel() if info.layer is None else info.shape.numel()
    return count_zeros(nonzero, None if mask is None else whole(mask), size)


def measure(catalog: Catalog, weights: Iterable[Sparse], example: Any, optimizer_bytes: int) -> Report:
    """Report on the catalog's parameters, of which ``weights`` are the sparse ones."""
    model, sparse = catalog.model, {weight.param: weight for weight in weights}
    if example is not None and model is None:
        raise ValueError(
            "report(example) needs the model, but this optimizer was given only parameters, or is a copy. Call "
            "report() without an example."
        )
    uses = None if example is None or model is None else count_uses(model, catalog, example)

    def row(info: ParameterInfo, kept: int, target: float | None, mask: Tensor | None) -> Row:
        times = uses_without_example(info.axes if info.multiplies else None, info.shape) if uses is None else uses[info]
        indexed = info.layer is not None and not info.layer.was_dense
        return Row.of(info.name, info.shape, info.param.itemsize, kept, target, times, *_zeros(info, mask), indexed)

    layers = [row(catalog.infos[param], one.count(), one.target, one.param_mask()) for param, one in sparse.items()]
    dense = [row(info, param.numel(), None, None) for param, info in catalog.infos.items() if param not in sparse]
    return Report(layers, dense, optimizer_bytes)
