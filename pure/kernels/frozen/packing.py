"""How a frozen layer holds its weight: a bit for each entry, and the values of those that are not zero.

The weight is taken as a matrix with a row for each output. A convolution's columns go by the kernel's row, its column,
and the channel. A *word* is four bytes of a row: four int8 entries, or one float32. The channels are padded to whole
words. A *panel* is 32 rows, and the rows are padded to whole panels. The entries are stored panel by panel, and within
a panel word by word: the first word of all its rows, then the second. That is the same on every processor.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ...masks import bits as bitwise

WORD = 4  # bytes
PANEL = 32  # outputs
LARGEST = 127  # of an int8 entry. Without -128, no processor's products saturate.
SPARE = 64  # zeros after the values, since kernels read a whole vector at a time
_MOST_ENTRIES = 2**31 - 1


class Packed(NamedTuple):
    """A frozen layer. Its weight is ``scales[:, None] * entries * input_scales``."""

    shape: tuple[int, ...]  # (outputs, inputs), or (outputs, channels, height, width)
    bits: Tensor  # uint8, lowest bit first: which entries are in the values. If it is empty, all are.
    values: Tensor  # int8 or float32
    scales: Tensor  # float32, for each output
    input_scales: Tensor  # float32, for each input or channel
    bias: Tensor  # float32, for each output. It is empty if there is none.

    @property
    def per_word(self) -> int:
        """How many entries a word has."""
        return WORD // self.values.itemsize

    @property
    def channels(self) -> int:
        """The inputs or channels, with their padding."""
        return padded_to(self.shape[1], self.per_word)

    @property
    def matrix_shape(self) -> tuple[int, int]:
        """With the padding."""
        return padded_to(self.shape[0], PANEL), math.prod(self.shape[2:]) * self.channels

    @property
    def density(self) -> float:
        """The share of the weights that are not zero."""
        return int(self.values.count_nonzero()) / math.prod(self.shape)


def padded_to(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def pack(entries: Tensor, scales: Tensor, input_scales: Tensor, bias: Tensor | None) -> Packed:
    """``entries`` has the weight's shape, in int8 or float32. The bits are left out where they would save no memory."""
    outputs, channels = entries.shape[:2]
    per_word = WORD // entries.itemsize
    matrix = functional.pad(entries.movedim(1, -1), (0, -channels % per_word)).flatten(1)
    matrix = functional.pad(matrix, (0, 0, 0, -outputs % PANEL))
    values = matrix.reshape(len(matrix) // PANEL, PANEL, -1, per_word).transpose(1, 2).flatten()
    is_kept = values != 0
    bits = bitwise.packed(is_kept)
    if len(bits) + int(is_kept.count_nonzero()) * values.itemsize < values.nbytes:
        values = values[is_kept]
    else:
        bits = bits.new_empty(0)
    bias = scales.new_empty(0) if bias is None else bias.to(torch.float32, copy=True)
    return Packed(tuple(entries.shape), bits, functional.pad(values, (0, SPARE)), scales, input_scales, bias)


def panel_counts(packed: Packed) -> Tensor:
    """How many values each panel has."""
    rows, columns = packed.matrix_shape
    if not len(packed.bits):
        return torch.full((rows // PANEL,), PANEL * columns, device="cpu")
    panels = packed.bits.view(rows // PANEL, -1)
    return torch.stack([(panels >> place & 1).sum(1) for place in range(8)]).sum(0)


def affine_of(packed: Packed, length: int) -> Tensor:
    """The scales and the bias as two rows, padded with zeros to ``length``."""
    return torch.stack([functional.pad(one, (0, length - len(one))) for one in (packed.scales, packed.bias)])


def matrix_of(packed: Packed) -> Tensor:
    """The entries as a matrix, with its padding."""
    values, (rows, columns) = packed.values[:-SPARE], packed.matrix_shape
    if len(packed.bits):
        is_kept = bitwise.unpacked(packed.bits, torch.Size([rows * columns]))
        values = values.new_zeros(rows * columns).masked_scatter(is_kept, values)
    return values.view(rows // PANEL, -1, PANEL, packed.per_word).transpose(1, 2).reshape(rows, columns)


def entries_of(packed: Packed) -> Tensor:
    """The entries in the weight's shape."""
    outputs, channels, *kernel = packed.shape
    return matrix_of(packed)[:outputs].view(outputs, *kernel, -1)[..., :channels].movedim(-1, 1)


def weight_of(packed: Packed) -> Tensor:
    """The weight in float32."""
    entries = entries_of(packed)
    return (entries * along(packed.input_scales, 1, entries) * along(packed.scales, 0, entries)).contiguous()


def along(vector: Tensor, dim: int, tensor: Tensor) -> Tensor:
    """``vector`` in the shape in which it broadcasts along ``dim`` of ``tensor``."""
    return vector.view(-1, *[1] * (tensor.dim() - dim - 1))


def why_too_large(shape: tuple[int, ...]) -> str | None:
    if padded_to(shape[0], PANEL) * padded_to(shape[1], WORD) * math.prod(shape[2:]) > _MOST_ENTRIES:
        return f"it has more than {_MOST_ENTRIES:,} weights"
    return None


def why_damaged(packed: Packed) -> str | None:
    """What is wrong with a stored layer. If nothing is, no kernel reads outside its tensors."""
    shape, bits, values, *floats = packed
    if len(shape) not in (2, 4) or min(shape) < 1 or why_too_large(shape):
        return f"its shape is {shape}"
    if any(one.dim() != 1 or one.layout != torch.strided or not one.is_cpu for one in (bits, values, *floats)):
        return "its tensors must have one dimension, and be on the CPU"
    if bits.dtype != torch.uint8 or values.dtype not in (torch.int8, torch.float32):
        return f"its bits are {bits.dtype} and its values {values.dtype}, but must be uint8, and int8 or float32"
    if any(one.dtype != torch.float32 for one in floats):
        return "its scales and its bias must be float32"
    if (len(packed.scales), len(packed.input_scales)) != shape[:2] or len(packed.bias) not in (0, shape[0]):
        return f"its scales or its bias do not fit the shape {shape}"
    size = math.prod(packed.matrix_shape)
    if len(bits) not in (0, size // 8):
        return f"it has {8 * len(bits):,} bits for {size:,} entries"
    if len(values) != (needed := int(panel_counts(packed).sum()) + SPARE):
        return f"it has {len(values):,} values, but its bits ask for {needed:,}"
    if values.dtype == torch.int8 and (values < -LARGEST).any():
        return f"it has a value below {-LARGEST}"
    if values.count_nonzero() != entries_of(packed).count_nonzero():
        return "its padding is not zero"
    return None
