"""The dense gradient of a sparse layer, for the steps on which RigL grows by it.

The record keeps each use's input and output gradient, and multiplies out a few rows at a time. Only a convolution
whose weight is smaller than those keeps the product.
It must hold just what ``values.grad`` does, so it follows how that is accumulated, zeroed, scaled or assigned.
"""

from collections import deque
from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle, unserializable_hook

from ...pure.masks.compressed import GradientRows
from ..host.replicas import Replicas

_UNACCUMULATED_PASSES = 8  # how many results of torch.autograd.grad are remembered, in case one becomes the gradient


class _Gradient(NamedTuple):
    """A gradient of ``values``, and the dense gradient that it is part of, as a weighted sum of terms."""

    kept: Tensor
    terms: list[tuple[float, GradientRows]]


class GradientRecord:
    """Records the backward passes through the layer whose parameter is ``values``, until :meth:`close`."""

    def __init__(self, values: Tensor) -> None:
        self._values = values
        self._handles: list[RemovableHandle] = []
        self._this_pass: list[GradientRows] = []
        self._unaccumulated: deque[_Gradient] = deque(maxlen=_UNACCUMULATED_PASSES)
        self._accumulated: _Gradient | None = None  # what values.grad was when it was last seen

    def close(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    @torch.compiler.disable
    def watch(
        self, values: Tensor, compute: Callable[[Tensor], Tensor], term_of: Callable[[Tensor], GradientRows]
    ) -> Tensor:
        """Return ``compute(values)``. ``term_of`` turns its gradient into this use's part of the dense gradient.

        The result must not be a view, whose hook would be lost to an in-place activation.
        """
        if values is not self._values or not (values.requires_grad and torch.is_grad_enabled()):
            return compute(values)
        if not self._handles:
            self._handles = [
                values.register_hook(unserializable_hook(lambda grad: self._end_pass(grad))),
                values.register_post_accumulate_grad_hook(self._accumulate),
            ]
        # A hook on this view runs only in a pass that wants the weights' gradient, not in one for the input's alone.
        used = values.view_as(values)
        output = compute(used)
        latest: dict[str, Tensor | None] = {}

        def note_use(_: Tensor) -> None:
            if (grad := latest.pop("grad", None)) is not None and self._handles:
                self._this_pass.append(term_of(grad.detach()))

        output.register_hook(lambda grad: latest.update(grad=grad))
        used.register_hook(note_use)
        return output

    @torch.compiler.disable
    def _end_pass(self, grad: Tensor | None) -> None:
        terms = [(1.0, rows) for rows in self._this_pass]
        self.follow_edits()
        kept = torch.zeros_like(self._values) if grad is None else grad.detach().clone()
        self._unaccumulated.append(_Gradient(kept, terms))

    @torch.compiler.disable
    def _accumulate(self, values: Tensor) -> None:
        if values.grad is not None and self._unaccumulated:
            earlier = [] if self._accumulated is None else self._accumulated.terms
            self._accumulated = _Gradient(values.grad.detach().clone(), earlier + self._unaccumulated.pop().terms)

    def follow_edits(self) -> None:
        """Catch up with ``values.grad``, which may have been zeroed, scaled, or set from ``torch.autograd.grad``."""
        self._this_pass = []
        grad = self._values.grad
        if grad is None or not grad.any():
            # A gradient that was zero when it was accumulated may still be large where weights are pruned.
            if grad is None or (self._accumulated is not None and self._accumulated.kept.any()):
                self._accumulated = None
            return
        accumulated = [] if self._accumulated is None else [self._accumulated]
        if accumulated and torch.equal(grad, accumulated[0].kept):
            return
        for parts in (accumulated, [*accumulated, *self._unaccumulated]):
            if scales := _coefficients(grad, [part.kept for part in parts]):
                pairs = zip(scales, parts, strict=True)
                terms = [(scale * factor, rows) for scale, part in pairs for factor, rows in part.terms if scale]
                self._accumulated = _Gradient(grad.detach().clone(), terms)
                return

    def dense_rows(self, width: int, replicas: Replicas) -> GradientRows | None:
        """The dense gradient over all ranks, or ``None`` where ``values.grad`` has come from no recorded pass."""
        self.follow_edits()
        grad = self._values.grad
        assert grad is not None
        known = replicas.gather(self._accumulated is not None or not grad.any())
        if not any(known):
            return None
        kept, terms = self._accumulated or _Gradient(torch.zeros_like(grad), [])
        # The ranks' gradients have been averaged since, and perhaps clipped or unscaled.
        if len(known) > 1:
            kept = replicas.sum_(kept.clone())
        (scale,) = _coefficients(grad, [kept]) or [1 / len(known)]

        def rows(start: int, stop: int) -> Tensor:
            parts = (_scaled(term(start, stop), factor * scale) for factor, term in terms)
            total = reduce(Tensor.add_, parts) if terms else grad.new_zeros(stop - start, width)
            return replicas.sum_(total).nan_to_num_(0.0, 0.0, 0.0)  # a pruned weight's product may overflow unseen

        return rows


def rows_of_dense(grad: Tensor) -> GradientRows:
    """The rows of a copy of a dense weight's gradient."""
    rows = grad.clone(memory_format=torch.contiguous_format).flatten(1)
    return lambda start, stop: rows[start:stop].clone()


def _scaled(tile: Tensor, factor: float) -> Tensor:
    return tile if factor == 1 else tile.mul_(factor)


def _coefficients(target: Tensor, parts: Sequence[Tensor]) -> list[float] | None:
    """The factors with which ``parts`` add up to ``target``, to rounding, if there are such."""
    if len(parts) == 1 and target.any() and torch.equal(target, parts[0]):
        return [1.0]
    if not parts:
        return None
    basis = torch.stack(list(parts)).double()
    wanted = target.detach().double()
    products = basis @ basis.T
    tolerance = 100 * torch.finfo(target.dtype).eps * wanted.norm()
    if not (products.isfinite().all() and 0 < tolerance < torch.inf):
        return None
    factors = torch.linalg.pinv(products, rtol=1e-12, hermitian=True) @ (basis @ wanted)
    if (factors @ basis - wanted).norm() > tolerance:
        return None
    return torch.where(factors.abs() * basis.norm(dim=1) > tolerance, factors, 0).tolist()
