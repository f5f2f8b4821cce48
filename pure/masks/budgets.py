"""How many weights each layer keeps."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ..scalars import Scalar, as_float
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
    # Layer i keeps min(size[i], scale * span[i]). Row j supposes that the layers that fill up before j are dense and
    # solves for the scale; a wrong guess can only make it smaller.
    fills_at = size / span
    dense = fills_at[None, :] < fills_at[:, None]
    scales = (as_float(total) - (dense * size).sum(1)) / (~dense * span).sum(1)
    ideal = torch.minimum(size, scales.amax() * span) if sizes else size
    whole = ideal.floor()
    kept = whole.long() + keep_best(ideal - whole, total - whole.sum().long(), whole < size)
    return dict(zip(shapes, kept.unbind(), strict=True))
