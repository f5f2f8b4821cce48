"""Fill in a report from a live model."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from ..inplace.tensors import whole
from .catalog import Catalog
from .info import ParameterInfo
from .report import Report, Row, count_zeros, uses_without_example
from .usage import find_usages


def measure(catalog: Catalog, weights: Iterable[Any], example: Any, optimizer_bytes: int) -> Report:
    """Report on the catalog's parameters, of which ``weights`` has the ``SparseWeight`` of each sparse one."""
    uses = _uses(catalog, example)
    sparse = {weight.param: weight for weight in weights}

    def row(info: ParameterInfo, kept: int, target: float | None, mask: Tensor | None) -> Row:
        indexed = info.layer is not None and not info.layer.was_dense
        zeros = _zeros(info, mask)
        return Row.of(info.name, info.shape, info.param.itemsize, kept, target, uses.get(info, 0), *zeros, indexed)

    layers = [row(catalog.infos[param], one.count(), one.target, one.param_mask()) for param, one in sparse.items()]
    dense = [row(info, param.numel(), None, None) for param, info in catalog.infos.items() if param not in sparse]
    return Report(layers, dense, optimizer_bytes)


def _uses(catalog: Catalog, example: Any) -> dict[ParameterInfo, float | None]:
    """How often a forward pass multiplies by each weight."""
    weights = [info for info in catalog.infos.values() if info.multiplies]
    if example is None:
        return {info: uses_without_example(info.axes, info.shape) for info in weights}
    if catalog.model is None:
        raise ValueError(
            "report(example) needs the model, but this optimizer was given only parameters, or is a copy. Call "
            "report() without an example."
        )
    return {info: usage.uses for info, usage in find_usages(catalog.model, weights, example).items()}


def _zeros(info: ParameterInfo, mask: Tensor | None) -> tuple[float | None, int]:
    """The share of zeros in the weight that the layer uses, and how many others it has where ``mask`` prunes."""
    if info.param.is_meta:
        return None, 0
    nonzero = whole(info.computed_weight() != 0)
    size = nonzero.numel() if info.layer is None else info.shape.numel()
    return count_zeros(nonzero, None if mask is None else whole(mask), size)
