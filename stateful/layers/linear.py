"""The linear layer that stores only its kept weights."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...pure.kernels.layout import SparseLayout, is_layout, layout_positions, sparse_layout
from ...pure.kernels.operators import is_supported
from ...pure.linear import sparse_linear
from ...pure.masks.compressed import GradientRows
from ...pure.masks.make import check_mask
from .base import SparseLayer

_SAVED = ("row_starts", "columns")


class SparseLinear(SparseLayer):
    """``nn.Linear`` with no dense weight or gradient: the parameter ``values`` holds the kept weights in row order.

    Args:
        weight: a dense ``(out_features, in_features)`` matrix, whose kept entries are copied.
        mask: which entries are kept; by default those that are not zero.
        bias: copied too, if there is one.
    """

    bias: nn.Parameter | None
    row_starts: Tensor
    columns: Tensor

    def __init__(self, weight: Tensor, mask: Tensor | None = None, bias: Tensor | None = None) -> None:
        super().__init__()
        if weight.dim() != 2 or not is_supported(weight):
            raise ValueError(
                "SparseLinear takes a float32 or float64 matrix on the CPU, but the weight is "
                f"{weight.dtype} of shape {tuple(weight.shape)} on {weight.device}."
            )
        mask = weight != 0 if mask is None else mask
        check_mask(mask, weight, "weight")
        self.out_features, self.in_features = weight.shape
        positions = mask.reshape(-1).nonzero().squeeze(1)
        self.values = nn.Parameter(weight.detach().take(positions))
        self.register_parameter("bias", None if bias is None else nn.Parameter(bias.detach().clone()))
        for name, indices in self.buffers_for(positions).items():
            self.register_buffer(name, indices, persistent=name in _SAVED)

    @property
    def weight_shape(self) -> torch.Size:
        return torch.Size((self.out_features, self.in_features))

    def positions(self) -> Tensor:
        return layout_positions(self.row_starts, self.columns, self.in_features)

    def buffers_for(self, positions: Tensor) -> dict[str, Tensor]:
        return sparse_layout(positions, self.out_features, self.in_features)._asdict()

    def forward(self, x: Tensor) -> Tensor:
        if not is_supported(self.values):
            raise ValueError(
                f"SparseLinear runs in float32 or float64 on the CPU, not {self.values.dtype} on {self.values.device}: "
                "call to_dense_layers(model) before moving the model."
            )
        if torch.is_autocast_enabled("cpu"):
            x = x.to(self.values.dtype)
        layout = SparseLayout(*[getattr(self, name) for name in SparseLayout._fields])
        if self.gradient_record is None:
            return sparse_linear(x, self.values, layout, self.bias)
        compute = partial(sparse_linear, x, layout=layout, bias=self.bias)
        return self.gradient_record.watch(self.values, compute, partial(_gradient_rows, x.detach()))

    def _saved_positions(self, state_dict: Mapping[str, Any], prefix: str) -> Tensor:
        values, starts, columns = (state_dict.get(prefix + name, getattr(self, name)) for name in ("values", *_SAVED))
        same_count = values.shape == columns.shape == self.values.shape
        if not same_count or not is_layout(starts, columns, self.out_features, self.in_features):
            raise ValueError(
                f"{prefix}values, {prefix}row_starts and {prefix}columns are not {len(self.values)} weights of a "
                f"{self.out_features} by {self.in_features} matrix: convert with the config that the run used."
            )
        return layout_positions(starts, columns, self.in_features)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, kept={len(self.values)}, bias={self.bias is not None}"


def _gradient_rows(x: Tensor, grad: Tensor) -> GradientRows:
    inputs = x.reshape(-1, x.shape[-1]).clone()  # the caller may fill the same tensor with the next batch
    outputs = grad.reshape(-1, grad.shape[-1])
    return lambda start, stop: outputs[:, start:stop].T @ inputs
