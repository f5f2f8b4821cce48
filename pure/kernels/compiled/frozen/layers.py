"""The compiled form of a frozen layer: from a tensor to the call of a kernel.

The weights of a layer push Python's own code and data out of the CPU's caches, after which each step of it takes
microseconds. So a call is one kernel, which takes the tensors by their addresses and allocates what else it needs.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numba
import numpy as np
import torch
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from ...frozen.definition import BLOCK
from ...frozen.packing import PANEL, WORD, Packed, affine_of, panel_counts
from ...window import Axis, Window, axes_of
from ..jit import allocating_kernel
from ..threads import in_parallel
from ..tiles import SPARE
from ..vectors import SIDE
from .inputs import round_images, round_rows
from .matrices import CHUNK, ROWS, STEP, multiply_matrices
from .panels import expand_and_multiply_panels, multiply_panels, undo_bias
from .processor import HAS_AMX, HAS_AVX512
from .streams import BLOCK_WORDS, Stream, stream_of
from .tiles import PART, Scratch, Source, multiply_share

_ONE_ROW = (0,)
_SOME_ROWS = (0,) * (4 if HAS_AVX512 else 2)  # whose sums fill half the registers
_TILE_ROWS = 128 if HAS_AVX512 else 64  # whose sums fill eight registers
_TILE, _HALF_TILE = (0,) * (_TILE_ROWS // SIDE), (0,) * (_TILE_ROWS // 2 // SIDE)
_WORK_A_THREAD = 1 << 12  # vector instructions; less does not pay for waking a thread
_NO_WINDOW = (1, 1, 1, 0, 0) * 2


def for_few_rows(packed: Packed) -> Callable[[Tensor], Tensor]:
    (outputs, columns), counts, values = packed.matrix_shape, panel_counts(packed), packed.values.numpy()
    bits = packed.bits.numpy() if len(packed.bits) else None
    starts, affine = (counts.cumsum(0) - counts).numpy(), affine_of(packed, outputs).numpy()
    word = np.int32(0) if values.dtype == np.int8 else np.float32(0)
    weight = packed.shape[0], columns, values, bits, starts, affine, packed.input_scales.numpy(), word, _WORK_A_THREAD
    return partial(_on_few_rows, weight, HAS_AMX and values.dtype == np.int8, bits is None)


def for_many_rows(packed: Packed, window: Window) -> Callable[[Tensor], Tensor]:
    stream, in_pairs = stream_of(packed)
    entry = np.int8(0) if stream.weights.dtype == np.int32 else np.float32(0)
    rounds, input_scales = packed.values.dtype == torch.int8, packed.input_scales.numpy()
    weight = *stream, in_pairs or None, input_scales, packed.channels, entry, rounds, _WORK_A_THREAD
    if window is None:
        return partial(_on_many_rows, packed.shape[0], weight)
    return partial(_on_images, packed.shape[0], weight, tuple(window), axes_of(window))


def _on_few_rows(weight: tuple[Any, ...], has_amx: bool, is_dense: bool, x: Tensor) -> Tensor:
    x, leading = _plain(x), x.shape[:-1]
    out, rows = x.new_empty(*leading, weight[0]), leading.numel()
    if has_amx and rows > len(_SOME_ROWS):
        _rows_in_amx(out.data_ptr(), x.data_ptr(), rows, *weight)
    else:
        threads = None if is_dense or rows <= len(_SOME_ROWS) else torch.get_num_threads()
        _few_rows(out.data_ptr(), x.data_ptr(), rows, _ONE_ROW if rows == 1 else _SOME_ROWS, threads, *weight)
    return out


def _on_many_rows(outputs: int, weight: tuple[Any, ...], x: Tensor) -> Tensor:
    x, leading = _plain(x), x.shape[:-1]
    out, rows = x.new_empty(*leading, outputs), leading.numel()
    sizes = rows, (rows, 1, 1), False, _NO_WINDOW, _width(rows), torch.get_num_threads()
    _many_rows(out.data_ptr(), x.data_ptr(), *sizes, *weight)
    return out


def _on_images(
    outputs: int, weight: tuple[Any, ...], window: tuple[int, ...], axes: tuple[Axis, Axis], x: Tensor
) -> Tensor:
    x, (images, _, height, width) = _plain(x, torch.channels_last), x.shape
    out = _empty_images(images, outputs, axes[0].output_size(height), axes[1].output_size(width))
    rows = out.numel() // outputs
    sizes = rows, (images, height, width), True, window, _width(rows), torch.get_num_threads()
    _many_rows(out.data_ptr(), x.data_ptr(), *sizes, *weight)
    return out


def _empty_images(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device="cpu", memory_format=torch.channels_last)


def _plain(x: Tensor, memory_format: torch.memory_format = torch.contiguous_format) -> Tensor:
    """``x`` with its values in its memory, in order. That of a lazily negated or zero tensor does not hold them."""
    if x.is_contiguous(memory_format=memory_format) and x.data_ptr() and not x.is_neg():
        return x
    return x.clone(memory_format=memory_format)


def _width(rows: int) -> tuple[int, ...]:
    """Half a tile takes two thirds of the time of a whole one."""
    return _HALF_TILE if 2 * -(-2 * rows // _TILE_ROWS) < 3 * -(-rows // _TILE_ROWS) else _TILE


@intrinsic
def _floats_at(typing: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

    return types.CPointer(types.float32)(types.intp), generate


@allocating_kernel
def _few_rows(
    out_address: int,
    x_address: int,
    rows: int,
    at_once: Any,
    threads: int | None,
    outputs: int,
    columns: int,
    values: Any,
    bits: Any,
    starts: Any,
    affine: Any,
    input_scales: Any,
    word: Any,
    work_a_thread: int,
) -> None:
    """``at_once`` has an item for each row that is taken together. ``word`` is any value of a word's type.

    With a number of ``threads``, all rows share one expansion of the weights, for which each thread needs memory.
    """
    x = numba.carray(_floats_at(x_address), (rows, len(input_scales)))
    out = numba.carray(_floats_at(out_address), (rows, outputs))
    height, blocks, rounds = -(-rows // len(at_once)) * len(at_once), -(-columns // BLOCK), values.itemsize == 1
    words = np.full((height, columns * values.itemsize // WORD), word)
    scales, offsets = np.zeros((height, blocks), np.float32), np.full((height, blocks), word)
    source = words.view(values.dtype)
    round_rows(0, rows, source, scales, x, input_scales, rounds)
    if rounds:
        undo_bias(offsets, source)
    padded = np.empty((height, affine.shape[1]), np.float32)
    grain = 1 + work_a_thread // (2 * words.size)
    per_block = BLOCK * values.itemsize // WORD
    inputs, weight = (padded, words, scales, offsets, per_block), (values, bits, starts, affine, at_once)
    if threads is None:
        in_parallel(multiply_panels, len(starts), grain, inputs + weight)
    else:
        shares = max(min(threads, len(starts) // grain), 1)
        expanded = np.empty((shares, words.shape[1] * PANEL + SPARE), words.dtype)
        in_parallel(expand_and_multiply_panels, shares, 1, (expanded, np.zeros_like(starts), inputs, *weight))
    for row in range(rows):
        for output in range(np.uint64(outputs)):
            out[row, output] = padded[row, output]


@allocating_kernel
def _rows_in_amx(
    out_address: int,
    x_address: int,
    rows: int,
    outputs: int,
    columns: int,
    values: Any,
    bits: Any,
    starts: Any,
    affine: Any,
    input_scales: Any,
    word: Any,
    work_a_thread: int,
) -> None:
    x = numba.carray(_floats_at(x_address), (rows, len(input_scales)))
    out = numba.carray(_floats_at(out_address), (rows, outputs))
    length = columns // WORD
    height, stride = -(-rows // ROWS) * ROWS, (-(-length // STEP) | 1) * STEP  # odd, to spread rows over the cache
    room = np.full(height * stride + STEP, word)
    skipped = -np.int64(room.ctypes.data) // WORD % STEP  # up to the start of a cache line
    words = room[skipped : skipped + height * stride].reshape((height, stride))
    scales = np.empty((rows, -(-columns // BLOCK)), np.float32)
    in_parallel(
        round_rows, rows, 1 + 8 * work_a_thread // columns, (words.view(np.int8), scales, x, input_scales, True)
    )
    arguments = out, words, scales, length, values, bits, starts, affine
    in_parallel(multiply_matrices, -(-rows // CHUNK) * len(starts), 1 + work_a_thread // (8 * length), arguments)


@allocating_kernel
def _many_rows(
    out_address: int,
    x_address: int,
    rows: int,
    batch: tuple[int, int, int],
    are_images: bool,
    window: tuple[int, ...],
    tile: Any,
    threads: int,
    starts: Any,
    offsets: Any,
    weights: Any,
    lines: Any,
    affine: Any,
    pairs: Any,
    input_scales: Any,
    channels: int,
    entry: Any,
    rounds: bool,
    work_a_thread: int,
) -> None:
    """``batch`` has the number of images, their height and their width. ``entry`` is any value of the inputs' type."""
    (images, height, width), inputs, outputs = batch, len(input_scales), affine.shape[1]
    down, across = Axis(*window[:5]), Axis(*window[5:])
    shape = images, down.before + height + down.after, across.before + width + across.after, channels
    like = np.full(1, entry)
    per_pixel = channels * like.itemsize // WORD
    size, words_a_row = images * shape[1] * shape[2] * per_pixel, down.kernel * across.kernel * per_pixel
    words = np.empty(size + SIDE, weights.dtype)  # what pads a row meets only weights that are zero
    if shape[1] * shape[2] > height * width:
        words.fill(0)
    source = words[:size].view(like.dtype)
    grain = 1 + 8 * work_a_thread // (height * width * channels)
    if are_images:
        scales, blocks_a_scale = np.empty((images, 1), np.float32), -(-words_a_row // BLOCK_WORDS)
        repeated = np.empty(width * inputs, np.float32)
        for index in range(len(repeated)):
            repeated[index] = repeated[index - inputs] if index >= inputs else input_scales[index]
        pixels = numba.carray(_floats_at(x_address), (images, height, width, inputs))
        arguments = source.reshape(shape), scales, pixels, repeated, rounds, down.before, across.before
        in_parallel(round_images, images, grain, arguments)
    else:
        scales, blocks_a_scale = np.empty((rows, -(-channels // BLOCK)), np.float32), like.itemsize
        x = numba.carray(_floats_at(x_address), (rows, inputs))
        in_parallel(round_rows, rows, grain, (source.reshape((rows, channels)), scales, x, input_scales, rounds))
    tile_rows = SIDE * len(tile)
    threads = max(min(threads, (len(weights) + len(offsets)) * -(-rows // tile_rows) // work_a_thread), 1)
    scratch = Scratch(
        np.empty((threads, (words_a_row + SIDE) * tile_rows + SPARE), weights.dtype),
        np.empty((threads, scales.shape[1] * tile_rows), np.float32),
        np.empty((threads, min(outputs, PART) * tile_rows + SPARE), np.float32),
        np.empty((threads, tile_rows), np.int64),
    )
    rounded = Source(words, (images, shape[1], shape[2], per_pixel), scales, blocks_a_scale, down, across)
    out = numba.carray(_floats_at(out_address), (rows, outputs))
    stream = Stream(starts, offsets, weights, lines, affine)
    in_parallel(multiply_share, threads, 1, (out, rounded, stream, pairs, scratch, tile))
