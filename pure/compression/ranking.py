"""Rank units by what the others cannot make up for.

Take a layer that reads them, with the weight ``W``, the damped covariance ``H`` of its inputs, ``K = H⁻¹``, and the
covariance ``S`` of its outputs' gradients. If the columns ``g`` go and the others are refitted, the model's loss rises
by about ``tr(S W_g K_gg⁻¹ W_gᵀ)``. The cheapest unit goes first, and ``W`` and ``K`` then become their Schur
complements. This is ZipLM (Kurtic et al., 2023), with the ``S`` of LLM Surgeon (van der Ouderaa et al., 2024).
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..one_shot.problem import cholesky, diagonal_of, identity_like
from ..one_shot.statistics import topped_up
from ..scalars import where_float64_works
from .readers import covariances, input_deviations

_DAMPING = 0.01
_DAMPING_FOR_FEW_SAMPLES = 0.1  # is added where a layer has as many inputs as samples, and more for fewer
_LEAST_GRADIENT = 0.1  # of an output, as a share of the mean, since the samples show only some of what matters
_ROUNDS = 24


class Reader(NamedTuple):
    """The columns of one matrix that read some units, equally many for each."""

    units: Tensor  # (units,), on the CPU
    weight: Tensor  # √S W, as (units, columns of a unit, outputs)
    inverse: Tensor  # K, with the columns in the same order

    def costs(self) -> Tensor:
        """What it costs to remove each unit alone."""
        count, width, _ = self.weight.shape
        blocks = self.inverse.reshape(count, width, count, width).diagonal(0, 0, 2).movedim(-1, 0)
        if width == 1:
            return (self.weight.square().sum((1, 2)) / blocks[:, 0, 0]).cpu()
        return torch.linalg.solve(blocks, self.weight @ self.weight.mT).diagonal(0, 1, 2).sum(1).cpu()

    def only(self, flags: Tensor) -> "Reader":
        """The same reader, if only the flagged units are ever removed. ``flags`` has one for each unit of the group."""
        here, columns = self._places(flags)
        return Reader(self.units[here], self.weight[here], self.inverse[columns[:, None], columns])

    def without(self, flags: Tensor) -> "Reader":
        """The reader after the flagged units have gone, and the others have been refitted."""
        gone, gone_columns = self._places(flags)
        if not len(gone):
            return self
        left, left_columns = self._places(~flags)
        rows = self.inverse[gone_columns]
        coupling = rows[:, left_columns]
        solved = torch.linalg.solve(rows[:, gone_columns], coupling).T
        weight = self.weight[left]
        weight = torch.addmm(weight.flatten(0, 1), solved, self.weight[gone].flatten(0, 1), alpha=-1).view_as(weight)
        inverse = torch.addmm(self.inverse[left_columns[:, None], left_columns], solved, coupling, alpha=-1)
        return Reader(self.units[left], weight, inverse)

    def _places(self, flags: Tensor) -> tuple[Tensor, Tensor]:
        """The indices of the flagged units among this reader's, and those of their columns."""
        here, width = flags[self.units].nonzero()[:, 0], self.weight.shape[1]
        return here, (here[:, None] * width + torch.arange(width, device="cpu")).flatten()


class Layer(NamedTuple):
    """A reading layer, ready for ranking. Its inputs are scaled to about the same size."""

    weight: Tensor  # √S W, as (matrices, inputs, outputs)
    inverse: Tensor  # K for each matrix
    whole_cost: float  # of losing all its inputs

    def readers(self, units: Tensor) -> list[Reader]:
        """Its readers of one group. ``units`` has, for each input of each matrix, the unit that it reads or -1."""
        readers = []
        for weight, inverse, of_columns in zip(self.weight, self.inverse, units, strict=True):
            ordered, columns = of_columns.sort(stable=True)
            found, widths = ordered.unique_consecutive(return_counts=True)
            for width in widths[found >= 0].unique().tolist():
                is_taken = (found >= 0) & (widths == width)
                taken = columns[is_taken.repeat_interleave(widths)]
                rows = weight[taken].unflatten(0, (-1, width))
                readers.append(Reader(found[is_taken], rows, inverse[taken[:, None], taken]))
        return readers


def prepare(matrices: Tensor, moments: Tensor, gradients: Tensor | None, has_offset: bool) -> Layer:
    """``moments`` are the products of the inputs with ones, and ``gradients`` those of the outputs' gradients.

    Of the latter, the diagonal will do. Without them, a cost is the error relative to the layer's outputs.
    """
    samples = moments[:, -1, -1]
    covariance = topped_up(covariances(moments, has_offset), samples)
    deviations = input_deviations(covariance)
    covariance = covariance / deviations / deviations.mT
    weight = where_float64_works(matrices).double() * deviations
    is_usable = gradients is not None and bool(gradients.isfinite().all() and gradients.any())
    if gradients is not None and is_usable:
        weight = _times_root(where_float64_works(gradients).double() / samples.clamp(min=1)[:, None, None], weight)
    whole_cost = float(((weight @ covariance) * weight).sum())
    if not is_usable and whole_cost > 0:
        weight, whole_cost = weight / whole_cost**0.5, 1.0
    damping = _DAMPING + _DAMPING_FOR_FEW_SAMPLES * weight.shape[-1] / samples.clamp(min=1)
    damped = covariance + damping[:, None, None] * identity_like(covariance)
    return Layer(weight.mT, torch.cholesky_inverse(cholesky(damped)), whole_cost)


def _times_root(gradients: Tensor, weight: Tensor) -> Tensor:
    floor = _LEAST_GRADIENT * diagonal_of(gradients).mean()
    if gradients.shape[-2] == 1:
        return (gradients + floor).sqrt().mT * weight
    return cholesky(gradients + floor * identity_like(gradients)).mT @ weight


def unit_costs(size: int, readers: Sequence[Reader]) -> Tensor:
    """For each of a group's units, what it costs once all cheaper ones have gone. The costs rise in that order."""
    order, costs = zip(*_remove_cheapest(readers, torch.ones(size, dtype=torch.bool, device="cpu"), size), strict=True)
    rising = torch.tensor(_made_rising(costs), dtype=torch.float64, device="cpu").clamp(min=1e-200)
    rising = rising * (1 + 1e-9 * torch.arange(size, dtype=torch.float64, device="cpu"))  # no two are equal
    return rising[torch.tensor(order, device="cpu").argsort()]


def _remove_cheapest(readers: Sequence[Reader], present: Tensor, count: int) -> list[tuple[int, float]]:
    """Remove ``count`` of the ``present`` units one by one, and return each with its cost.

    Updating a large matrix for each unit would be slow. So a round takes the cheapest few as candidates, removes half
    of them in the small matrices of those alone, and then updates the large ones once.
    """
    removed: list[tuple[int, float]] = []
    at_once = max(int(present.sum()) // _ROUNDS, 1)
    while len(removed) < count:
        costs = torch.zeros(len(present), dtype=torch.float64, device="cpu").masked_fill(~present, torch.inf)
        for reader in readers:
            costs = costs.index_add(0, reader.units, reader.costs().nan_to_num())
        step = min(at_once, count - len(removed))
        if step == 1:
            chosen = [(int(costs.argmin()), float(costs.min()))]
        else:
            candidates = torch.zeros_like(present).index_fill(0, costs.argsort()[: 2 * step], True) & present
            chosen = _remove_cheapest(_not_empty([one.only(candidates) for one in readers]), candidates, step)
        removed += chosen
        gone = torch.zeros_like(present).index_fill(0, torch.tensor([unit for unit, _ in chosen], device="cpu"), True)
        present = present & ~gone
        if len(removed) < count:
            readers = _not_empty([reader.without(gone) for reader in readers])
    return removed


def _not_empty(readers: list[Reader]) -> list[Reader]:
    return [reader for reader in readers if len(reader.units)]


def _made_rising(costs: Sequence[float]) -> list[float]:
    """Where a later cost is lower than an earlier one, both get their mean. The curve of their sums becomes convex."""
    runs: list[tuple[float, int]] = []  # each with its total and its length
    for cost in costs:
        total, length = cost, 1
        while runs and runs[-1][0] / runs[-1][1] > total / length:
            earlier_total, earlier_length = runs.pop()
            total, length = total + earlier_total, length + earlier_length
        runs.append((total, length))
    return [total / length for total, length in runs for _ in range(length)]
