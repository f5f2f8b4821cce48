"""The kept weights of a frozen layer, in the order in which the kernel for many rows reads them.

A *line* of a tile holds one word of the inputs for each of its rows. The lines are cut into blocks that stay in the
first-level cache. A *segment* is what one output takes from one block: a list of lines, each with a word of weights.
Words that are all zero are left out. With many zeros, few words of four int8 weights are. There are two remedies:

- With VNNI, a line holds one byte for each row, and the kept weights go in pairs. Two lines are interleaved for each.
- Without it, the int8 values are held as floats. Their sums are exact, and a word is a single weight.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ...frozen.packing import WORD, Packed, affine_of, matrix_of
from .processor import HAS_AVX2, HAS_VNNI
from .words import BIAS

BLOCK_WORDS = 64
_MOST_FOR_PAIRS = 0.35  # the share of the weights that are kept
_MOST_FOR_FLOATS = 0.6 if HAS_AVX2 else 1


class Stream(NamedTuple):
    """The segments, block by block and within a block output by output."""

    starts: Any  # where each segment begins among the weights, and the end
    offsets: Any  # at which each segment's sum starts, to undo the bias of the inputs
    weights: Any  # words. The first is not used.
    lines: Any  # uint8: for each of the weights its line in the block, or for pairs its two
    affine: Any  # two rows: each output's scale, and its bias


def stream_of(packed: Packed) -> tuple[Stream, bool]:
    """The stream, and whether it has pairs."""
    matrix = matrix_of(packed)[: packed.shape[0]]
    is_int8 = matrix.dtype == torch.int8
    in_pairs = is_int8 and HAS_VNNI and packed.density <= _MOST_FOR_PAIRS
    if is_int8 and not HAS_VNNI and packed.density <= _MOST_FOR_FLOATS:
        matrix = matrix.float()
    blocks = matrix.split(BLOCK_WORDS * WORD // matrix.itemsize, 1)
    counts, weights, lines = map(torch.cat, zip(*map(_pairs if in_pairs else _words, blocks), strict=True))
    offsets = torch.zeros_like(counts, dtype=weights.dtype)
    if matrix.dtype == torch.int8:
        offsets = -BIAS * torch.cat([block.sum(1, dtype=torch.int32) for block in blocks])
    starts = functional.pad(counts, (1, 0), value=1).cumsum(0).int()
    weights, lines = functional.pad(weights, (1, 0)), functional.pad(lines, (2 if in_pairs else 1, 0))
    return Stream(
        starts.numpy(), offsets.numpy(), weights.numpy(), lines.numpy(), affine_of(packed, len(matrix)).numpy()
    ), in_pairs


def _words(block: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The length of each of a block's segments, their weights, and their lines."""
    words = block.clone(memory_format=torch.contiguous_format)
    if block.dtype == torch.int8:
        words = words.view(torch.int32)
    outputs, lines = words.nonzero(as_tuple=True)
    return words.count_nonzero(1), words[outputs, lines], lines.to(torch.uint8)


def _pairs(block: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The same in pairs. An odd number of kept weights is filled up with the first zero."""
    is_kept = block != 0
    counts = is_kept.count_nonzero(1)
    first_zeros = is_kept.view(torch.uint8).argmin(1, keepdim=True)
    is_kept |= torch.zeros_like(is_kept).scatter(1, first_zeros, counts[:, None] % 2 == 1)
    outputs, lines = is_kept.nonzero(as_tuple=True)
    words = functional.pad(block[outputs, lines].view(-1, 2), (0, 2)).view(torch.int32)[:, 0]
    return (counts + 1) // 2, words, lines.to(torch.uint8)
