"""The convolution that stores only its kept weights."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.grad import conv2d_weight

from ...pure.checks import choose
from ...pure.kernels.convolution import Pair, sparse_conv2d, window_axes
from ...pure.kernels.layout import SparseLayout
from ...pure.masks.compressed import GradientRows
from .base import SparseLayer
from .gradient_record import rows_of_dense

_PADDING_MODES = {mode: mode for mode in ("zeros", "reflect", "replicate", "circular")}


class SparseConv2d(SparseLayer):
    """A two-dimensional convolution that stores and computes only its kept weights.

    See :class:`~regrow.stateful.SparseLinear`, which is to ``nn.Linear`` what this is to ``nn.Conv2d``. It has no
    groups. To be fast it needs the compiled kernels of the ``fast`` extra.

    Args:
        weight: A dense or COO tensor of shape ``(out_channels, in_channels, height, width)``.
        mask: Which entries of a dense weight are kept. By default those that are not zero.
        bias: The bias to copy, or ``None`` for a layer without one.
        stride: As in ``nn.Conv2d``, like ``padding``, ``dilation`` and ``padding_mode``.

    Example:
        >>> from regrow.stateful import SparseConv2d
        >>> SparseConv2d(torch.eye(3).repeat(8, 4, 1, 1), padding=1)
        SparseConv2d(4, 8, kernel_size=(3, 3), padding=(1, 1), kept=96, bias=False)
    """

    dense_class = nn.Conv2d
    groups = 1

    def __init__(
        self,
        weight: Tensor,
        mask: Tensor | None = None,
        bias: Tensor | None = None,
        *,
        stride: Pair = 1,
        padding: Pair | str = 0,
        dilation: Pair = 1,
        padding_mode: str = "zeros",
    ) -> None:
        super().__init__(weight, mask, bias, dimensions=4)
        height, width = window_axes(weight.shape[2:], stride, padding, dilation)
        self.out_channels, self.in_channels = weight.shape[:2]
        self.kernel_size, self.stride, self.dilation, sides, _ = zip(height, width, strict=True)
        self.padding = padding if isinstance(padding, str) else sides
        self.padding_mode = choose("padding_mode", padding_mode, _PADDING_MODES)

    @property
    def weight_shape(self) -> torch.Size:
        """The shape of the dense weight: ``(out_channels, in_channels, height, width)``."""
        return torch.Size((self.out_channels, self.in_channels, *self.kernel_size))

    def dense_attributes(self) -> dict[str, Any]:
        """Return the attributes that ``nn.Conv2d`` needs besides this layer's, when it is converted back."""
        sizes = self.in_channels, self.out_channels, self.kernel_size, self.stride, self.padding, self.dilation
        dense = nn.Conv2d(*sizes, padding_mode=self.padding_mode, device="meta")  # type: ignore[arg-type]
        return {name: value for name, value in vars(dense).items() if name not in vars(self)}

    def _padded(self, x: Tensor) -> Tensor:
        height, width = window_axes(self.kernel_size, self.stride, self.padding, self.dilation)
        mode = "constant" if self.padding_mode == "zeros" else self.padding_mode
        return nn.functional.pad(x, (width.before, width.after, height.before, height.after), mode)

    def _product(self, x: Tensor, values: Tensor, layout: SparseLayout) -> Tensor:
        padding: Pair | str = self.padding
        if self.padding_mode != "zeros":
            x, padding = self._padded(x), 0
        return sparse_conv2d(x, values, layout, self.kernel_size, self.bias, self.stride, padding, self.dilation)

    def _gradient_rows(self, x: Tensor, grad: Tensor) -> GradientRows:
        padding: Pair | str = self.padding
        if self.padding_mode != "zeros" or isinstance(padding, str):
            x, padding = self._padded(x), 0
        images, outputs = (tensor if tensor.dim() == 4 else tensor[None] for tensor in (x, grad))
        shape = self.weight_shape
        window = self.stride, padding, self.dilation
        if shape.numel() <= images.numel() + outputs.numel():  # the gradient takes less memory than its factors
            return rows_of_dense(conv2d_weight(images, shape, outputs, *window))
        images, outputs = images.clone(), outputs.clone()

        def rows(start: int, stop: int) -> Tensor:
            tile = conv2d_weight(images, (stop - start, *shape[1:]), outputs[:, start:stop], *window)
            return tile.flatten(1).contiguous()

        return rows

    def extra_repr(self) -> str:
        defaults = {"stride": (1, 1), "padding": (0, 0), "dilation": (1, 1), "padding_mode": "zeros"}
        given = [f"{name}={getattr(self, name)}" for name, value in defaults.items() if getattr(self, name) != value]
        sizes = f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}"
        return ", ".join([sizes, *given, super().extra_repr()])
