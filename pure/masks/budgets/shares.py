"""How many weights each layer keeps."""

import math
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from ...algorithms import ScoreInput
from ...lookup import Lookup
from ...scalars import Scalar, as_float, as_int, is_readable, where_float64_works
from ...torch_private import constant_when_compiled
from ..candidates import JointLayers
from ..compressed import Layer
from ..selection.best import keep_best, kept_at
from ..structure.patterns import arranged_shape
from .limits import Limits, fewest_of, limits_of, weights_in_a_step

DISTRIBUTIONS = ("uniform", "erk", "global", "lamp")
Distribution: TypeAlias = str | Mapping[str, Any] | Callable[[Mapping[str, Tensor], Any], Mapping[str, Scalar]]
"""A name, sparsities by glob, or a function from the weights and the sparsity to each weight's sparsity."""


class Budget(NamedTuple):
    """How sparse some layers are together. With no ``sparsity`` each keeps its count. None passes ``max_sparsity``.

    While ``dense`` is true, every weight is kept. Unless ``may_empty``, only a sparsity of 1 leaves a layer no weight.
    """

    sparsity: Scalar | None
    distribution: Distribution = "uniform"
    max_sparsity: float | None = None
    dense: Tensor | None = None
    may_empty: bool = False

    @property
    def is_global(self) -> bool:
        return self.sparsity is not None and self.distribution == "global"

    @property
    def keeps_all(self) -> bool:
        """Whether it is known, without a look at any layer, that nothing is pruned."""
        if self.sparsity is None or not isinstance(self.distribution, str):
            return False
        sparsity = self.capped()
        return is_readable(sparsity) and bool(sparsity <= 0)

    def capped(self, sparsity: Scalar | None = None) -> Scalar:
        """The sparsity of all layers, or the given one of a single layer, held to ``max_sparsity`` and ``dense``."""
        sparsity = self.sparsity if sparsity is None else sparsity
        assert sparsity is not None
        if self.dense is not None:
            sparsity = torch.where(self.dense, 0.0, as_float(sparsity))
        if self.max_sparsity is None:
            return sparsity
        if isinstance(sparsity, Tensor):
            return as_float(sparsity).clamp(max=self.max_sparsity)
        return min(sparsity, self.max_sparsity)

    def sparsity_of(self, names: Sequence[str]) -> Scalar:
        """The sparsity of the first glob that matches one of ``names``, or else that of all layers."""
        if isinstance(self.distribution, Mapping):
            for glob, sparsity in self.distribution.items():
                if [name for name in names if matches(name, glob)]:
                    return self.capped(sparsity)
        return self.capped()


def reads_weights(distribution: Distribution) -> bool:
    """Whether the values of the weights decide how many each layer keeps, so that the counts change in training."""
    return callable(distribution) or distribution in ("global", "lamp")


@constant_when_compiled
def matches(name: str, glob: str) -> bool:
    """Whether ``glob`` selects the parameter ``name``. A name selects itself, even with brackets in it."""
    return name == glob or fnmatchcase(name, glob)


def erk_budget(shapes: Mapping[str, Sequence[int]], sparsity: Scalar) -> dict[str, Tensor]:
    """Divide ``sparsity`` among layers by the Erdős-Rényi-Kernel (ERK) rule, which leaves small ones denser.

    ``shapes`` has each weight's shape by name, and the result the number of weights that it keeps, as a 0-dim int64
    tensor. As under ``distribution="erk"``, a layer's density is ``scale * sum(shape) / prod(shape)``. A layer whose
    density would exceed 1 is dense, and the others share what is left. The total is exact.

    Example:
        >>> from regrow.pure import erk_budget
        >>> budget = erk_budget({"a": (300, 784), "b": (100, 300), "c": (10, 100)}, 0.9)
        >>> [int(kept) for kept in budget.values()]
        [18714, 6906, 1000]

    References:
        Evci et al., 2020, cited in full at :data:`~regrow.pure.RIGL`.
    """
    sizes = [math.prod(shape) for shape in shapes.values()]
    spans = [sum(shape) for shape in shapes.values()]
    return dict(zip(shapes, _erk(sizes, spans, sparsity, None), strict=True))


class Shares(NamedTuple):
    """A budget, divided among its layers. Under a global budget, only the total of the layers is binding."""

    budget: Budget
    counts: dict[str, Tensor]  # how many units each competition of each layer keeps
    sparsities: dict[str, Scalar]  # before each layer's limits. ERK and LAMP divide a count of weights, and give none


def share_out(layers: Sequence[Layer], budget: Budget) -> Shares:
    """Divide ``budget`` among ``layers``, within their limits. This may sort weights, or call a user's function."""
    if budget.sparsity is None:
        return Shares(budget, {}, {})
    counts = {}
    if isinstance(budget.distribution, str) and budget.distribution in ("erk", "lamp"):
        for layer, count in zip(layers, _divided_counts(layers, budget), strict=True):
            counts[layer.name] = limits_of(layer, budget.capped()).clamp(count)
        return Shares(budget, counts, {})
    own = _own_sparsities(layers, budget)
    for layer in layers:
        counts[layer.name] = kept_at(own[layer.name], arranged_shape(layer.shape, layer.pattern)[1])
        if not budget.may_empty and not budget.is_global:
            counts[layer.name] = limits_of(layer, own[layer.name]).clamp(counts[layer.name])
    return Shares(budget, counts, own)


def _divided_counts(layers: Sequence[Layer], budget: Budget) -> list[Tensor]:
    """Under ERK or LAMP: how many units each competition of each layer keeps."""
    steps = [weights_in_a_step(layer.shape, layer.pattern) for layer in layers]
    least = None
    if budget.max_sparsity is not None:
        units = [arranged_shape(layer.shape, layer.pattern)[1] for layer in layers]
        least = [fewest_of(count, budget.max_sparsity) * step for count, step in zip(units, steps, strict=True)]
    if budget.distribution == "lamp":
        weights = _lamp(layers, global_budget(layers, budget), least)
    else:
        spans = [sum(layer.shape) if layer.span is None else layer.span for layer in layers]
        weights = list(_erk([math.prod(layer.shape) for layer in layers], spans, budget.capped(), least))
    return [(2 * kept + step) // (2 * step) for kept, step in zip(weights, steps, strict=True)]  # rounded


def _own_sparsities(layers: Sequence[Layer], budget: Budget) -> dict[str, Scalar]:
    if isinstance(budget.distribution, str):
        return dict.fromkeys([layer.name for layer in layers], budget.capped())
    if isinstance(budget.distribution, Mapping):
        return {layer.name: budget.sparsity_of([layer.name]) for layer in layers}
    weights = Lookup({layer.name: layer for layer in layers}, lambda layer: layer.dense_weight(), "weights has no")
    given = budget.distribution(weights, budget.capped())
    return {layer.name: budget.capped(_returned(given, layer.name)) for layer in layers}


def _returned(given: Any, name: str) -> Scalar:
    """The sparsity of ``name`` in what a user's function has returned."""
    if not isinstance(given, Mapping) or name not in given:
        raise ValueError(
            f"The distribution function must return a dict of sparsities by name, but has none for {name!r}."
        )
    value = given[name]
    is_number = value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, int | float)
    if not is_number or (is_readable(value) and not 0 <= value <= 1):
        raise ValueError(f"The distribution function gives {name!r} {value!r}, but a sparsity is a number in [0, 1].")
    return value


def global_budget(layers: Sequence[Layer], budget: Budget) -> Tensor:
    """Return how many weights all layers keep together."""
    return kept_at(budget.capped(), sum([math.prod(layer.shape) for layer in layers]))


def _lamp(layers: Sequence[Layer], total: Tensor, least: list[int] | None) -> list[Tensor]:
    """How many of the ``total`` weights with the best LAMP scores each layer has. It keeps no fewer than ``least``."""
    joint = JointLayers(tuple([layer.single_weights() for layer in layers]))
    if least is None:
        best = joint.select(_lamp_score, total, "all")
    else:
        best = joint.select_within([Limits(as_int(count), None) for count in least], _lamp_score, total, "all")
    return [layer.kept_weights() for layer in best.layers]


def _lamp_score(layer: ScoreInput) -> Tensor:
    """A weight's square, over the sum of the squares of itself and all larger weights of its layer.

    Lee et al. 2021, "Layer-adaptive sparsity for the magnitude-based pruning", arXiv 2010.07611.
    """
    sizes, order = layer.weight.abs().reshape(-1).nan_to_num(0.0, 0.0).sort(descending=True, stable=True)
    squares = where_float64_works(sizes).double().square()
    shares = (squares / squares.cumsum(0)).nan_to_num(0.0).float().to(order.device)
    scores = torch.zeros_like(shares).scatter(0, order, shares).reshape(layer.weight.shape)
    # A kept zero ranks above the pruned ones, so that counts do not move to whichever layer comes first.
    return torch.where(layer.mask | (scores > 0), scores, -1.0)


def _erk(sizes: list[int], spans: list[int], sparsity: Scalar, least: list[int] | None) -> Sequence[Tensor]:
    """Layer ``i`` keeps ``scale * spans[i]``, but no less than ``least[i]`` and no more than ``sizes[i]``."""
    if not sizes:
        return []
    total = kept_at(sparsity, sum(sizes))
    size = torch.tensor(sizes, dtype=torch.float64, device=total.device)
    span = torch.tensor(spans, dtype=torch.float64, device=total.device).clamp(min=1)
    low = torch.tensor(least or [0] * len(sizes), dtype=torch.float64, device=total.device)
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
    slopes = torch.cat([span, -span])[order].cumsum(0)[:-1]
    widths = bends.diff()
    before = low.sum() + (slopes * widths).cumsum(0) - slopes * widths
    covered = torch.where(slopes > 0, (total - before) / slopes.clamp(min=1), (total > before) * widths)
    return bends[0] + torch.minimum(covered.clamp(min=0), widths).sum()
