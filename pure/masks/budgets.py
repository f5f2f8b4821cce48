"""How many weights each layer keeps."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..scalars import Scalar, as_float
from .patterns import Pattern, arranged_shape
from .selection import keep_best, kept_at

DISTRIBUTIONS = ("uniform", "erk", "global")


class Budget(NamedTuple):
    """How sparse some layers are together. With no ``sparsity`` each keeps its count. None passes ``max_sparsity``."""

    sparsity: Scalar | None
    distribution: str = "uniform"
    max_sparsity: float | None = None

    @property
    def is_global(self) -> bool:
        return self.sparsity is not None and self.distribution == "global"

    def capped(self) -> Scalar:
        """The sparsity, where a schedule that would pass ``max_sparsity`` stops there."""
        sparsity, cap = self.sparsity, self.max_sparsity
        assert sparsity is not None
        if cap is None:
            return sparsity
        return as_float(sparsity).clamp(max=cap) if isinstance(sparsity, Tensor) else min(sparsity, cap)


class Budgeted(Protocol):
    """What a budget asks of a layer. ``span`` is what ERK goes by, if that is not the sum of the shape."""

    @property
    def name(self) -> str: ...
    @property
    def shape(self) -> torch.Size: ...
    @property
    def pattern(self) -> Pattern: ...
    @property
    def span(self) -> int | None: ...


def erk_budget(shapes: Mapping[str, Sequence[int]], sparsity: Scalar) -> dict[str, Tensor]:
    """Return the kept count of each layer, at a density proportional to ``sum(shape) / prod(shape)``.

    A layer that would pass density 1 is dense, and the others share what is left. The total is exact.

    >>> budget = erk_budget({"a": (300, 784), "b": (100, 300), "c": (10, 100)}, 0.9)
    >>> [int(kept) for kept in budget.values()]
    [18714, 6906, 1000]
    """
    sizes, spans = [math.prod(shape) for shape in shapes.values()], [sum(shape) for shape in shapes.values()]
    return dict(zip(shapes, _erk(sizes, spans, sparsity, None), strict=True))


def layer_budgets(layers: Sequence[Budgeted], budget: Budget) -> dict[str, Tensor]:
    """Return how many units each competition of each layer keeps, under a uniform or an ERK budget."""
    sparsity, arranged = budget.capped(), [arranged_shape(layer.shape, layer.pattern) for layer in layers]
    if budget.distribution == "uniform":
        return {layer.name: kept_at(sparsity, shape[1]) for layer, shape in zip(layers, arranged, strict=True)}
    # The weights that one more unit in each competition adds.
    steps = [max(competitions * unit_size, 1) for competitions, _, unit_size in arranged]
    cap = budget.max_sparsity
    least = None if cap is None else [fewest_units(one, cap) * step for one, step in zip(layers, steps, strict=True)]
    sizes = [math.prod(layer.shape) for layer in layers]
    spans = [sum(layer.shape) if layer.span is None else layer.span for layer in layers]
    counts = zip(layers, _erk(sizes, spans, sparsity, least), steps, strict=True)
    return {layer.name: (2 * kept + step) // (2 * step) for layer, kept, step in counts}


def global_budget(layers: Sequence[Budgeted], budget: Budget) -> Tensor:
    """Return how many weights all layers keep together."""
    return kept_at(budget.capped(), sum([math.prod(layer.shape) for layer in layers]))


def fewest_units(layer: Budgeted, max_sparsity: float) -> int:
    """How many units each competition must keep, so that the layer does not pass ``max_sparsity``."""
    units = arranged_shape(layer.shape, layer.pattern)[1]
    return units - math.floor(max_sparsity * units + 1e-9)


def _erk(sizes: list[int], spans: list[int], sparsity: Scalar, least: list[int] | None) -> Sequence[Tensor]:
    """Layer ``i`` keeps ``scale * spans[i]``, but no less than ``least[i]`` and no more than ``sizes[i]``."""
    if not sizes:
        return []
    total = kept_at(sparsity, sum(sizes))
    size, span, low = (
        torch.tensor(values, dtype=torch.float64, device=total.device)
        for values in (sizes, [max(span, 1) for span in spans], least or [0] * len(sizes))
    )
    scale = _scale(as_float(total), size, span) if least is None else _scale_above(as_float(total), size, span, low)
    ideal = torch.maximum(torch.minimum(size, scale * span), low)
    whole = ideal.floor()  # the largest remainders are rounded up, so that the total is exact
    return (whole.long() + keep_best(ideal - whole, total - whole.sum().long(), whole < size)).unbind()


def _scale(total: Tensor, size: Tensor, span: Tensor) -> Tensor:
    """Solve once for each number of dense layers. A wrong number gives too small a scale, so the largest is right."""
    order = torch.argsort(size / span)  # in which layers become dense
    dense_weights, dense_spans = (values[order].cumsum(0) - values[order] for values in (size, span))
    return ((total - dense_weights) / (span.sum() - dense_spans)).amax()


def _scale_above(total: Tensor, size: Tensor, span: Tensor, low: Tensor) -> Tensor:
    """The total is piecewise linear in the scale, with a bend wherever a layer leaves ``low`` or reaches ``size``."""
    bends, order = torch.cat([low / span, size / span]).sort(stable=True)
    slopes, widths = torch.cat([span, -span])[order].cumsum(0)[:-1], bends.diff()
    before = low.sum() + (slopes * widths).cumsum(0) - slopes * widths
    covered = torch.where(slopes > 0, (total - before) / slopes.clamp(min=1), (total > before) * widths)
    return bends[0] + torch.minimum(covered.clamp(min=0), widths).sum()
