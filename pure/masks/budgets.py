"""How many weights each layer keeps."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ..scalars import Scalar, as_float
from .patterns import Pattern, arranged_shape
from .selection import keep_best, kept_at

DISTRIBUTIONS = ("uniform", "erk", "global")


def erk_budget(shapes: Mapping[str, Sequence[int]], sparsity: Scalar) -> dict[str, Tensor]:
    """Return the kept count of each layer, at a density proportional to ``sum(shape) / prod(shape)``.

    A layer that would pass density 1 is dense, and the others share what is left. The total is exact.

    >>> budget = erk_budget({"a": (300, 784), "b": (100, 300), "c": (10, 100)}, 0.9)
    >>> [int(kept) for kept in budget.values()]
    [18714, 6906, 1000]
    """
    sizes = [math.prod(shape) for shape in shapes.values()]
    spans = [max(sum(shape), 1) for shape in shapes.values()]
    total = kept_at(sparsity, sum(sizes))
    size, span = (torch.tensor(values, dtype=torch.float64, device=total.device) for values in (sizes, spans))
    # Layer i keeps min(size[i], scale * span[i]), so layers become dense in the order of size / span. Solve for the
    # scale once for each number of dense layers. A wrong number gives too small a scale, so the largest is right.
    order = torch.argsort(size / span)
    dense_weights, dense_spans = (values[order].cumsum(0) - values[order] for values in (size, span))
    scales = (as_float(total) - dense_weights) / (span.sum() - dense_spans)
    ideal = torch.minimum(size, scales.amax() * span) if sizes else size
    whole = ideal.floor()
    kept = whole.long() + keep_best(ideal - whole, total - whole.sum().long(), whole < size)
    return dict(zip(shapes, kept.unbind(), strict=True))


def layer_budgets(
    shapes: Mapping[str, Sequence[int]], patterns: Mapping[str, Pattern], sparsity: Scalar, distribution: str
) -> dict[str, Tensor]:
    """Return how many units each competition of each layer keeps, under a uniform or an ERK budget."""
    arranged = {name: arranged_shape(shape, patterns[name]) for name, shape in shapes.items()}
    if distribution == "uniform":
        return {name: kept_at(sparsity, units) for name, (_, units, _) in arranged.items()}
    budgets = {}
    for name, kept in erk_budget(shapes, sparsity).items():
        competitions, _, unit_size = arranged[name]
        weights_per_unit = max(competitions * unit_size, 1)  # one more unit in each competition
        budgets[name] = (2 * kept + weights_per_unit) // (2 * weights_per_unit)
    return budgets


def global_budget(shapes: Mapping[str, Sequence[int]], sparsity: Scalar) -> Tensor:
    """Return how many weights all layers keep together."""
    return kept_at(sparsity, sum([math.prod(shape) for shape in shapes.values()]))
