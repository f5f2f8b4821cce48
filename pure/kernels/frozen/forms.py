"""Which form a layer takes when it is frozen, and which layers int8 harms. Nothing is timed."""

import heapq
import math
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from ...recovery.loss import at_least_float32
from .packing import Packed

T = TypeVar("T")

MOST_ERROR = 0.005  # as a share of the outputs' variance. For a language model it is about 1.5% of perplexity.
_FEWEST_PRODUCTS = 1 << 16  # in a call. For fewer, torch is done before a kernel has started.
_ACTIVATION = 28  # products that take as long as one input or output in int8
_SPARSEST = 256  # weights for each kept one. Beyond it, a bit for each takes more memory than a sparse layer.
_SPARSEST_IN_AMX = 0.06  # a density. Below it, skipping the zeros is faster for many rows.


def most_few_rows(packed: Packed, has_avx512: bool, has_amx: bool) -> float:
    """Up to how many rows the kernel for few rows is the faster one. Its time does not fall with the density."""
    if has_amx and packed.values.dtype == torch.int8 and packed.density >= _SPARSEST_IN_AMX:
        return math.inf
    rows = (16 if has_avx512 else 4) + 96 * min(packed.density, 0.5)  # without it, the other kernel's tiles are smaller
    return round(rows if packed.values.dtype == torch.int8 else rows / 2)


def is_worth_packing(shape: tuple[int, ...], kept: int, rows: int, in_int8: bool) -> bool:
    """Whether a kernel beats torch's dense one, for a weight that is applied to ``rows`` in a call.

    Times are counted in torch's products. A kernel saves some of those, but rounds and transposes its activations.
    """
    size, activations = math.prod(shape), shape[0] + shape[1]
    if size * rows < _FEWEST_PRODUCTS:
        return False
    if in_int8:
        return min(kept, size / 2) + _ACTIVATION * activations < size
    return (1.5 if rows <= 8 else 2.25) * kept + 2 * _ACTIVATION * activations < size


def may_be_made_dense(size: int, kept: int) -> bool:
    """Whether a sparse layer is frozen as the ordinary layer would be. Otherwise it stays as it is."""
    return size <= _SPARSEST * kept


def worst_error(outputs: Iterable[tuple[Tensor, Tensor, bool]]) -> float:
    """Of a model's outputs, each with its target and whether they are logits. NaN counts as infinite."""
    return max(float(_error(*one).nan_to_num(torch.inf, torch.inf)) for one in outputs)


def _error(output: Tensor, target: Tensor, is_logits: bool) -> Tensor:
    """The squared error as a share of the target's variance along its last dimension.

    Logits have a unit of their own: a constant added to them does not count, and nor does an error that is small
    beside 1. Entries that are not finite in the target are left out.
    """
    is_finite = target.isfinite()
    output, target = (at_least_float32(one).where(is_finite, 0) for one in (output, target))
    error = output - target
    if target.dim() > 1 and target.shape[-1] > 1:
        target = target - target.mean(-1, keepdim=True)
    variance = target.square().mean()
    if is_logits:
        error, variance = error - error.mean(-1, keepdim=True), variance.clamp(min=1)
    return error.square().mean() / variance.clamp(min=1e-30) if target.numel() else error.sum()


def harmless(layers: Sequence[T], error_of: Callable[[Sequence[T]], float]) -> list[T]:
    """The ``layers`` that can be in int8 together. ``error_of`` gives the model's error with some of them in int8.

    The worst layer is dropped until the error is small enough. To find it, the worst set of layers is halved again and
    again, so a few bad ones among many take few passes.
    """
    left = dict(enumerate(layers))
    error = error_of(layers) if layers else 0
    worst_first = [(-error, 0, len(layers))]
    while error > MOST_ERROR and left:
        _, start, stop = heapq.heappop(worst_first)
        if stop - start == 1:
            del left[start]
            error = error_of(list(left.values()))
        else:
            middle = (start + stop) // 2
            for first, end in ((start, middle), (middle, stop)):
                heapq.heappush(worst_first, (-error_of(layers[first:end]), first, end))
    return list(left.values())
