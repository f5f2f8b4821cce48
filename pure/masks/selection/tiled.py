"""Selection in large masked weights, whose scores are worked out a tile at a time, and so never take a weight's memory.

The result is that of the selection over all scores. It serves the scores that look at each weight alone.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ...algorithms.scores import Score, ScoreInput, evaluate, may_read_grad, traits_of
from ...scalars import is_traced
from ..structure.patterns import Unstructured
from .best import comparable
from .kernel import count_true, sampling_stride
from .streaming import fill_with_best

if TYPE_CHECKING:
    from ..candidates import Among, MaskedLayer

_TILED_FROM = 1 << 22
_TILE = 1 << 18


def can_select_in_tiles(layers: Sequence["MaskedLayer"], score: Score, count: Tensor) -> bool:
    """Whether the layers are large, unstructured and on the CPU, and nothing traces or batches the call."""
    if torch.compiler.is_compiling() or sum(layer.shape.numel() for layer in layers) < max(_TILED_FROM, 1):
        return False
    used = [count, *(value for one in layers for value in (one.weight, one.grad, one.kept, one.seed, one.step))]
    tensors = [value.detach() for value in used if isinstance(value, Tensor)]
    is_plain = all(type(tensor) is Tensor and tensor.is_cpu and not is_traced(tensor) for tensor in tensors)
    return is_plain and traits_of(score).reads is not None and all(layer.pattern == Unstructured() for layer in layers)


def select_in_tiles(layers: Sequence["MaskedLayer"], score: Score, count: Tensor, among: "Among") -> list[Tensor]:
    """Return each layer's mask after one ``select`` over them all."""

    def scored(layer: "MaskedLayer", cut: Callable[[Tensor], Tensor], start: int = 0) -> tuple[Tensor, Tensor | None]:
        grad = cut(layer.grad) if layer.grad is not None and may_read_grad(score) else None
        part = ScoreInput(cut(layer.weight), grad, layer.seed, layer.step, layer.name, start)
        scores = comparable(evaluate(score, part))
        if among == "all":
            return scores, None
        eligible = cut(layer.kept) if among == "kept" else ~cut(layer.kept)
        return scores, eligible if layer.grows_within is None else eligible & cut(layer.grows_within)

    def sample_of(layer: "MaskedLayer") -> Tensor:
        """A sample of the layer's scores. Random scores are those of other positions, which serve as well."""
        size = layer.shape.numel()
        sampled = torch.arange(0, size, sampling_stride(size or 1, total), device="cpu")
        scores, flags = scored(layer, partial(torch.take, index=sampled))
        return scores if flags is None else scores[flags]

    def read(part: int) -> tuple[Tensor, Tensor | None]:
        layer, _, start, stop = tiles[part]
        scores, flags = scored(layer, partial(_flat_span, start=start, stop=stop), start)
        return scores.to(sample.dtype), flags  # the layers may differ in dtype

    total = sum(layer.shape.numel() for layer in layers)
    masks = [torch.empty(layer.shape, dtype=torch.bool, device="cpu") for layer in layers]
    tiles = [(layer, mask, *span) for layer, mask in zip(layers, masks, strict=True) for span in _spans(layer.shape)]
    sample = torch.cat([sample_of(layer) for layer in layers])
    outs = [mask.view(-1)[start:stop] for _, mask, start, stop in tiles]
    fill_with_best(outs, read, int(count), sum(_count_eligible(layer, among) for layer in layers), sample)
    return [mask.logical_or_(one.kept) if among == "pruned" else mask for one, mask in zip(layers, masks, strict=True)]


def _count_eligible(layer: "MaskedLayer", among: "Among") -> int:
    if among == "all":
        return layer.shape.numel()
    if layer.grows_within is not None:
        return count_true((layer.kept if among == "kept" else ~layer.kept) & layer.grows_within)
    return count_true(layer.kept) if among == "kept" else layer.shape.numel() - count_true(layer.kept)


def _spans(shape: torch.Size) -> list[tuple[int, int]]:
    return [(start, min(start + _TILE, shape.numel())) for start in range(0, shape.numel(), _TILE)]


def _flat_span(tensor: Tensor, start: int, stop: int) -> Tensor:
    """``tensor.flatten()[start:stop]``. In another memory format, it copies only the rows that hold the span."""
    width = tensor.shape[1:].numel()
    first = start // width
    rows = torch.atleast_1d(tensor.detach())[first : math.ceil(stop / width)]
    return rows.reshape(-1)[start - first * width : stop - first * width]
