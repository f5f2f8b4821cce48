"""Which indices of which parameters must go together: a union-find over tensors of labels.

A label stands for one index along one dimension of a parameter or a buffer. The labels of an activation say, for each
entry, which index it depends on. They have its number of dimensions, and size 1 wherever they do not vary.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Operand(NamedTuple):
    """An argument of an operator that broadcasts. A constant has no ``labels``."""

    labels: Tensor | None
    shape: Sequence[int]


def compact(labels: Tensor) -> Tensor:
    """``labels``, with size 1 along each dimension in which they do not vary."""
    for dim, size in enumerate(labels.shape):
        if size > 1 and (labels == labels.narrow(dim, 0, 1)).all():
            labels = labels.narrow(dim, 0, 1)
    return labels.contiguous()


class Ties:
    """Labels that are tied are one unit. A unit with a pinned label cannot be removed."""

    def __init__(self) -> None:
        self._parents = torch.empty(0, dtype=torch.int64, device="cpu")
        self._count = 0  # of the labels given out
        self._pins: list[tuple[Tensor, str]] = []

    def new(self, count: int) -> Tensor:
        """Labels that are tied to nothing."""
        start, self._count = self._count, self._count + count
        if self._count > len(self._parents):
            self._parents = torch.cat([self._parents, torch.arange(len(self._parents), 2 * self._count, device="cpu")])
        return torch.arange(start, self._count, device="cpu")

    def units(self, labels: Tensor) -> Tensor:
        """For each label, the lowest one that it is tied to."""
        roots = self._parents[labels]
        while not torch.equal(above := self._parents[roots], roots):
            roots = above
        self._parents[labels] = roots
        return roots

    def unit_set(self, labels: Tensor) -> set[int]:
        """The units that ``labels`` belong to."""
        return set(self.units(labels).unique().tolist())

    def varying(self, labels: Tensor) -> list[int]:
        """The dimensions along which ``labels`` belong to several units."""
        return [dim for dim, size in enumerate(compact(self.units(labels)).shape) if size > 1]

    def tie(self, first: Tensor, second: Tensor) -> Tensor:
        """Tie labels entry by entry, and return those that stand for both."""
        first, second = torch.broadcast_tensors(first, second)
        while True:
            first, second = self.units(first), self.units(second)
            if torch.equal(first, second):
                return compact(first)
            self._parents.scatter_reduce_(0, first.maximum(second).flatten(), first.minimum(second).flatten(), "amin")

    def tie_along(self, labels: Tensor, dims: Iterable[int], why: str) -> Tensor:
        """Tie all labels along ``dims``. If that makes one unit of several, ``why`` is the reason that they stay."""
        if not labels.dim():
            return labels
        were_several = bool(self.varying(labels))
        for dim in dims:
            labels = self.tie(labels, labels.narrow(dim, 0, 1))
        if were_several and labels.numel() == 1:
            self.pin(labels, why)
        return labels

    def broadcast(self, operands: Sequence[Operand], why: str) -> Tensor | None:
        """The labels of an entry-by-entry result. A constant cannot lose indices, so it ties those that it spans."""
        ndim = max(len(shape) for _, shape in operands)
        result: Tensor | None = None
        spanned: set[int] = set()
        for labels, shape in sorted(operands, key=lambda one: math.prod(one.shape), reverse=True):
            missing = ndim - len(shape)
            shape = [1] * missing + list(shape)
            if labels is not None:
                labels = labels[(None,) * missing]
            outermost = [] if result is None else self.varying(result)[:1]
            if labels is not None and all(shape[dim] > 1 for dim in outermost):
                result = labels if result is None else self.tie(result, labels)
                continue
            if labels is not None:
                self.pin(labels, "they are broadcast across the units of another layer")
            spanned |= {dim for dim, size in enumerate(shape) if size > 1}
        return None if result is None else self.tie_along(result, spanned, why)

    def pin(self, labels: Tensor, why: str) -> None:
        self._pins.append((labels.flatten(), why))

    def reasons(self) -> dict[int, str]:
        """For each unit that must stay, the first reason that was given."""
        return {unit: why for labels, why in reversed(self._pins) for unit in self.unit_set(labels)}
