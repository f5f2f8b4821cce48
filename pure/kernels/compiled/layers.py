"""The compiled form of the sparse products: from tensors to the arguments of a kernel.

A kernel leaves the CPU's caches full of its data, which makes the Python around it several times slower than usual. So
whatever follows from sizes alone is worked out once.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import portable
from ..layout import CORRUPT, SparseLayout
from ..results import Wanted, empty_gradients, empty_output
from ..window import Axis, Window, axes_of
from . import few_rows
from .arrays import array_of
from .order import Cuts, Reading, empty_order, fill_order, make_cuts
from .products import Pass, Scratch, run_pass
from .tiles import Placement, tile_size
from .tiling import arange, best_tiling
from .vectors import SIDE

_CHUNK_BYTES = 256  # eight registers of AVX2, which keep its two multiply-add units busy
_WORK_A_THREAD = 1 << 11  # in weights of one chunk; less does not pay for waking a thread
_LARGEST_TILE = 1 << 30  # entries, so that an offset fits in int32
_NO_WINDOW = (Axis(1, 1, 1, 0, 0),) * 2


def forward(
    x: Tensor, values: Tensor, bias: Tensor | None, layout: SparseLayout, transposed: bool, window: Window
) -> Tensor:
    """The product of the batch ``x``."""
    has_few_rows = window is None and x.shape[0] <= few_rows.MOST_ROWS
    if has_few_rows and x.dtype != values.dtype:
        return forward(x.to(values.dtype), values, bias, layout, transposed, window).to(x.dtype)
    out = empty_output(x, layout, transposed, window)
    if out.numel() == 0:
        return out
    weights = array_of(values)
    empty = weights[:0]
    addends = empty if bias is None else array_of(bias)
    if has_few_rows:
        if not few_rows.multiply(array_of(out), array_of(x), *_rows(layout), weights, addends, transposed):
            raise ValueError(CORRUPT)
        return out
    plan = _plan(False, x, out, weights, transposed, window)
    if plan is None:
        return portable.forward(x, values, bias, layout, transposed, window)
    source, source_last = _images(x)
    target, target_last = _images(out)
    _run(
        plan, Pass(source, target, source[:0], source_last, target_last, False, addends, empty, empty), weights, layout
    )
    return out


def backward(
    grad: Tensor, x: Tensor, values: Tensor, layout: SparseLayout, transposed: bool, window: Window, wanted: Wanted
) -> list[Tensor]:
    """The gradients of ``x``, of ``values`` and of the bias."""
    weights = array_of(values)
    plan = _plan(True, x, grad, weights, transposed, window)
    if plan is None:
        return portable.backward(grad, x, values, layout, transposed, window, wanted)
    grad_x, grad_values, grad_bias = empty_gradients(grad, x, values, wanted)
    empty = weights[:0]
    source, source_last = _images(grad)
    target, target_last = _images(grad_x) if grad_x.numel() else (source[:0], False)
    inputs, inputs_last = _images(x) if grad_values.numel() else (source[:0], False)
    sums = [array_of(tensor) if tensor.numel() else empty for tensor in (grad_values, grad_bias)]
    _run(plan, Pass(source, target, inputs, source_last, target_last, inputs_last, empty, *sums), weights, layout)
    return [grad_x, grad_values, grad_bias]


class _Plan(NamedTuple):
    source: Placement
    target: Placement
    reading: Reading
    cuts: Cuts
    width: tuple[int, ...]
    source_tile: int
    target_tiles: int


def _plan(backward: bool, x: Tensor, out: Tensor, weights: Any, transposed: bool, window: Window) -> _Plan | None:
    sizes = (x.shape, out.shape[1], len(weights), weights.itemsize)
    return _make_plan(backward, *sizes, transposed, window and tuple(window), torch.get_num_threads())


@functools.lru_cache(256)
def _make_plan(
    backward: bool,
    shape: torch.Size,
    outputs: int,
    kept: int,
    entry_bytes: int,
    transposed: bool,
    window: tuple[int, ...] | None,
    threads: int,
) -> _Plan | None:
    """Lay out and cut up a pass. Return ``None`` if even one image is too large for a tile."""
    batch, inputs, *image = shape
    chunk = _CHUNK_BYTES // entry_bytes
    at_once = batch if 8 * max(inputs, outputs) * math.prod(image) < _LARGEST_TILE // 8 else 1
    tiling = best_tiling(at_once, image or (1, 1), axes_of(window) if window else _NO_WINDOW, chunk)
    _, _, phases, size = tiling.inputs
    if max(inputs * phases, outputs) * size >= _LARGEST_TILE:
        return None
    into = Placement(batch, tiling.images, arange(inputs) * phases * size, tiling.inputs)
    out_of = Placement(batch, tiling.images, arange(outputs) * size, tiling.outputs)
    source, target = (out_of, into) if backward else (into, out_of)
    channels = len(target.channel_places)
    taps = tiling.tap_phases
    none = np.empty(0, np.int64)
    if backward != transposed:  # the columns are the targets
        planes = arange(channels)[:, None] * phases + taps
        reading = Reading(source.channel_places, np.tile(-tiling.tap_shifts, channels), planes.ravel())
    else:
        reading = Reading(none, (source.channel_places[:, None] + taps * size + tiling.tap_shifts).ravel(), none)
    work = (kept + 8 * (inputs + outputs)) * len(tiling.outputs.chunks)
    threads = max(min(threads, work // _WORK_A_THREAD), 1)
    cuts = make_cuts(reading, channels, target.planes.phases, kept, threads)
    tiles = tile_size(source, len(source.channel_places)), tile_size(target, threads * int(np.diff(cuts.parts).max()))
    return _Plan(source, target, reading, cuts, (0,) * (chunk // SIDE), *tiles)


def _run(plan: _Plan, work: Pass, values: Any, layout: SparseLayout) -> None:
    order = empty_order(plan.cuts, values)
    if not fill_order(order, plan.cuts, plan.reading, *_rows(layout), values):
        raise ValueError(CORRUPT)
    sizes = plan.source_tile, plan.target_tiles, plan.target_tiles * bool(len(work.x))
    source, target, x = (np.empty(size, values.dtype) for size in sizes)
    sums = np.zeros(len(order.offsets) // 2 if len(work.x) else 0, values.dtype)
    run_pass(work, plan.source, plan.target, plan.cuts, order, Scratch(source, target, x, sums), plan.width)


def _rows(layout: SparseLayout) -> tuple[Any, Any]:
    """The row starts and columns, unsigned: a negative index then is too large, so one comparison checks it."""
    return layout.row_starts.contiguous().numpy().view(np.uint32), layout.columns.contiguous().numpy().view(np.uint32)


def _images(tensor: Tensor) -> tuple[Any, bool]:
    """A batch as a flat array, and whether its channels come last. NumPy has no bfloat16, so that is int16."""
    if tensor.dtype == torch.bfloat16:
        tensor = tensor.detach().resolve_neg().view(torch.int16)
    if tensor.dim() == 4 and tensor.is_contiguous(memory_format=torch.channels_last):
        return array_of(tensor.permute(0, 2, 3, 1)).ravel(), True
    return array_of(tensor).ravel(), tensor.dim() == 2
