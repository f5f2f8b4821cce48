"""What a frozen layer computes, in torch's own operations. Every compiled kernel is tested against this."""

import torch
from torch import Tensor
from torch.nn import functional

from ...one_shot.precision import without_autocast
from ..window import Window, axes_of
from .packing import LARGEST, Packed, along, entries_of, pack

BLOCK = 256  # of a row's features share a scale. An outlier then coarsens no more than these.
LEAST = 1e-30  # that counts as a block's largest value, so that the inverse of its scale is finite


def in_float32(weight: Tensor, bias: Tensor | None) -> Packed:
    """Pack a weight as it is."""
    scales, input_scales = (torch.ones(size, dtype=torch.float32, device="cpu") for size in weight.shape[:2])
    return pack(weight.float(), scales, input_scales, bias)


def in_int8(weight: Tensor, bias: Tensor | None, largest_inputs: Tensor) -> Packed:
    """Round a weight, with a scale for each output. ``largest_inputs`` has the largest size seen of each input.

    Inputs that are larger than the typical one are scaled down, and their weights up, by the root of that ratio. This
    is SmoothQuant (Xiao et al., 2023), but no input is scaled up, since one that is faint here may be strong elsewhere.
    """
    sizes = largest_inputs.float().nan_to_num(0, 0)
    typical = torch.where(sizes > 0, sizes, torch.nan).nanmedian().nan_to_num(1)
    input_scales = (sizes / typical).clamp(1, 2.0**20).rsqrt()
    entries, scales = rounded((weight.float() / along(input_scales, 1, weight)).flatten(1))
    return pack(entries.to(torch.int8).reshape(weight.shape), scales[:, 0], input_scales, bias)


def rounded(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Each row as whole numbers of up to 127 in size, and the scale that they are to be multiplied by."""
    scales = rows.abs().amax(-1, keepdim=True).clamp(min=LEAST) * (1 / LARGEST)
    return (rows * scales.reciprocal()).round(), scales


def frozen_product(x: Tensor, packed: Packed, window: Window) -> Tensor:
    """The outputs for float32 rows ``(..., inputs)``, or with a ``window``, for images ``(images, channels, h, w)``.

    With int8 weights, the inputs are rounded to int8 too: each block of a row, or each whole image, with a scale of its
    own. A row or an image that has a value which is not finite gives NaN in all its outputs.
    """
    if window is None and x.dim() != 2:
        return frozen_product(x.reshape(-1, x.shape[-1]), packed, None).view(*x.shape[:-1], packed.shape[0])
    inputs = (x * along(packed.input_scales, 1, x)).flatten(1)
    is_finite = inputs.isfinite().all(1)
    if packed.values.dtype == torch.int8:
        blocks = inputs.split(BLOCK, 1) if window is None else [inputs]
        inputs = torch.cat([torch.mul(*rounded(block)) for block in blocks], 1)
    inputs, entries = inputs.reshape(x.shape), entries_of(packed).float()
    with without_autocast(x.device):
        if window is None:
            out = functional.linear(inputs, entries)
        else:
            _, stride, dilation, (top, left), (bottom, right) = zip(*axes_of(window), strict=True)
            padded = functional.pad(inputs, (left, right, top, bottom))
            out = functional.conv2d(padded, entries, None, stride, 0, dilation)
    out = out * along(packed.scales, 1, out)
    if len(packed.bias):
        out = out + along(packed.bias, 1, out)
    return torch.where(along(is_finite, 0, out), out, torch.nan)
