"""A convolution that computes only its kept weights."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from torch import Tensor

from .layout import SparseLayout
from .operators import sparse_product
from .window import Axis

Pair: TypeAlias = int | Sequence[int]


def sparse_conv2d(
    x: Tensor,
    values: Tensor,
    layout: SparseLayout,
    kernel_size: Pair,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair | str = 0,
    dilation: Pair = 1,
) -> Tensor:
    """Apply a 2D convolution that stores and multiplies only its kept weights.

    See :func:`~regrow.pure.sparse_linear` for ``values``, ``bias``, and the dtypes and transforms that work. The result
    is that of ``torch.nn.functional.conv2d`` with the dense weight, in the same memory format, and ``stride``,
    ``padding`` and ``dilation`` are as there. :class:`~regrow.stateful.SparseConv2d` is the module.

    Args:
        x: The images, ``(batch, channels, height, width)``. The batch dimension may be left out.
        layout: Where the kept weights lie in ``weight.flatten(1)``, from :func:`~regrow.pure.sparse_layout`.
        kernel_size: The kernel's height and width, or one number for both.

    Example:
        >>> from regrow.pure import sparse_conv2d, sparse_layout
        >>> layout = sparse_layout(torch.tensor([0, 3]), outputs=1, inputs=4)  # the diagonal of one 2 by 2 kernel
        >>> sparse_conv2d(torch.arange(6.0).view(1, 2, 3), torch.tensor([1.0, 10.0]), layout, kernel_size=2)
        tensor([[[40., 51.]]])
    """
    height, width = window_axes(kernel_size, stride, padding, dilation)
    inputs = layout.column_starts.numel() - 1
    taps = height.kernel * width.kernel
    if inputs % taps:
        raise ValueError(f"The kernel is {height.kernel} by {width.kernel}, but the layout has {inputs} inputs.")
    check_images(x, inputs // taps, (height, width))
    if x.dim() == 3:
        return sparse_product(x[None], values, bias, layout, False, [*height, *width])[0]
    return sparse_product(x, values, bias, layout, False, [*height, *width])


def check_images(x: Tensor, channels: int, axes: tuple[Axis, Axis]) -> None:
    """Raise a ``ValueError`` unless a convolution with these input ``channels`` takes ``x``."""
    height, width = axes
    if x.dim() not in (3, 4) or 0 in x.shape[-3:]:
        raise ValueError(f"x has shape {tuple(x.shape)}, but must be (channels, height, width), or a batch of those.")
    if x.shape[-3] != channels:
        raise ValueError(
            f"x has {x.shape[-3]} channels, but the weight has {channels} for a kernel of {height.kernel} by "
            f"{width.kernel}."
        )
    if height.output_size(x.shape[-2]) < 1 or width.output_size(x.shape[-1]) < 1:
        raise ValueError(f"x has shape {tuple(x.shape)}, which with its padding is smaller than the kernel.")


def window_axes(kernel_size: Pair, stride: Pair, padding: Pair | str, dilation: Pair) -> tuple[Axis, Axis]:
    """Check the arguments of a convolution, and return its window along the height and the width."""
    kernels, strides = _pair("kernel_size", kernel_size, 1), _pair("stride", stride, 1)
    dilations = _pair("dilation", dilation, 1)
    if padding == "same":
        if strides != (1, 1):
            raise ValueError(f"padding='same' needs a stride of 1, not {stride}.")
        totals = [dilations[i] * (kernels[i] - 1) for i in (0, 1)]
    else:
        totals = [2 * side for side in _pair("padding", 0 if padding == "valid" else padding, 0)]
    axes = [Axis(kernels[i], strides[i], dilations[i], totals[i] // 2, (totals[i] + 1) // 2) for i in (0, 1)]
    return axes[0], axes[1]


def _pair(name: str, value: Pair | str, lowest: int) -> tuple[int, int]:
    numbers: list[Any] = list(value) if isinstance(value, list | tuple) else [value]
    if len(numbers) not in (1, 2) or not all([isinstance(one, int) and one >= lowest for one in numbers]):  # noqa: C419
        raise ValueError(f"{name} is {value!r}, but must be one or two whole numbers from {lowest} up.")
    return numbers[0], numbers[-1]
