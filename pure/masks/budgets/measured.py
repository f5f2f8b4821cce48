"""Each layer's sparsity, from the measured harm of pruning that layer alone.

A layer's ``curve`` has its harm at each of the rising ``sparsities``. Harm that is not finite rules a sparsity out.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate

Curves = Mapping[str, Sequence[float]]


def harm_curve(values: Sequence[float], baseline: float) -> list[float]:
    """The largest distance from ``baseline`` up to each sparsity. So a loss and an accuracy need no telling apart."""
    distances = [abs(value - baseline) if math.isfinite(value) else math.inf for value in values]
    return list(accumulate(distances, max))


def sparsities_within(curves: Curves, sparsities: Sequence[float], tolerance: float) -> dict[str, float]:
    """For each layer the highest sparsity whose harm is at most ``tolerance``, or else 0.

    >>> from regrow.pure.masks.budgets.measured import sparsities_within
    >>> sparsities_within({"a": [0.1, 3.0], "b": [2.0, 4.0]}, [0.5, 0.9], tolerance=1)
    {'a': 0.5, 'b': 0.0}
    """
    chosen = {}
    for name, curve in curves.items():
        tolerated = [sparsity for sparsity, harm in zip(sparsities, curve, strict=True) if harm <= tolerance]
        chosen[name] = max(tolerated, default=0.0)
    return chosen


def sparsities_for_total(
    curves: Curves, sparsities: Sequence[float], sizes: Mapping[str, int], total: float, interpolate: bool = True
) -> dict[str, float]:
    """Prune wherever that adds the least harm for each weight, until all layers together have the sparsity ``total``.

    The last layer stops between two of the ``sparsities``. Without ``interpolate`` it goes on to the higher one.

    >>> from regrow.pure.masks.budgets.measured import sparsities_for_total
    >>> sparsities_for_total({"a": [0.1, 3.0], "b": [2.0, 9.0]}, [0.5, 0.9], {"a": 10, "b": 10}, total=0.375)
    {'a': 0.5, 'b': 0.25}
    """
    chosen, harms = dict.fromkeys(curves, 0.0), dict.fromkeys(curves, 0.0)
    size = sum(sizes.values())
    missing = total * size
    while missing > 1e-9 * size:
        moves = [
            ((harm - harms[name]) / ((sparsity - chosen[name]) * sizes[name]), sparsity, name, harm)
            for name, curve in curves.items()
            for sparsity, harm in zip(sparsities, curve, strict=True)
            if sparsity > chosen[name] and sizes[name] and math.isfinite(harm)
        ]
        if not moves:
            raise ValueError(
                f"sparsity is {total:.6g}, but the layers together reach only {total - missing / size:.6g} at the "
                "highest sparsities where the sensitivity table is finite. Measure higher sparsities, or ask for less."
            )
        _, sparsity, name, harm = min(moves)
        if interpolate:
            sparsity = min(sparsity, chosen[name] + missing / sizes[name])
        missing -= (sparsity - chosen[name]) * sizes[name]
        chosen[name], harms[name] = sparsity, harm
    return chosen
