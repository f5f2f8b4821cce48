"""The layer that stores only its kept weights."""

import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..pure.linear import SparseLayout, layout_positions, serves, sparse_layout, sparse_linear
from ..pure.masks.make import check_mask

_LAYERS: "weakref.WeakSet[SparseLinear]" = weakref.WeakSet()
_SAVED = ("row_starts", "columns")


class SparseLinear(nn.Module):
    """``nn.Linear`` with no dense weight or gradient: the parameter ``values`` holds the kept weights in row order.

    Args:
        weight: a dense ``(out_features, in_features)`` matrix, whose kept entries are copied.
        mask: which entries are kept; by default those that are not zero.
        bias: copied too, if there is one.
    """

    values: nn.Parameter
    bias: nn.Parameter | None
    row_starts: Tensor
    columns: Tensor

    def __init__(self, weight: Tensor, mask: Tensor | None = None, bias: Tensor | None = None) -> None:
        super().__init__()
        self.register_parameter("bias", None if bias is None else nn.Parameter(bias.detach().clone()))
        self._take(weight, weight != 0 if mask is None else mask)

    def _take(self, weight: Tensor, mask: Tensor) -> None:
        if weight.dim() != 2 or not serves(weight):
            raise ValueError(
                "SparseLinear takes a float32 or float64 matrix on the CPU, but the weight is "
                f"{weight.dtype} of shape {tuple(weight.shape)} on {weight.device}."
            )
        check_mask(mask, weight, "weight")
        self.out_features, self.in_features = weight.shape
        positions = mask.reshape(-1).nonzero().squeeze(1)
        self._parameters = {"values": nn.Parameter(weight.detach().take(positions)), "bias": self.bias}
        for name, indices in sparse_layout(positions, *weight.shape)._asdict().items():
            self.register_buffer(name, indices, persistent=name in _SAVED)
        self._start_unwatched()

    def _start_unwatched(self) -> None:
        # While a wrapper that is about to grow by gradient sets this, backward notes (input, output gradient) pairs.
        self._factors: list[tuple[Tensor, Tensor]] | None = None
        _LAYERS.add(self)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_factors": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._start_unwatched()

    @property
    def _layout(self) -> SparseLayout:
        return SparseLayout(*[getattr(self, name) for name in SparseLayout._fields])

    def _positions(self) -> Tensor:
        return layout_positions(self.row_starts, self.columns, self.in_features)

    def _move_to(self, positions: Tensor) -> None:
        """Take as many other positions, in place, since DDP and compiled graphs hold on to the buffers."""
        for old, new in zip(self._layout, sparse_layout(positions, self.out_features, self.in_features), strict=True):
            old.copy_(new)

    def _spread(self, values: Tensor) -> Tensor:
        return values.new_zeros(self.out_features, self.in_features).put_(self._positions(), values)

    @property
    def weight(self) -> Tensor:
        """A dense copy of the weight, made anew each time. Writing to it changes nothing."""
        return self._spread(self.values)

    @property
    def mask(self) -> Tensor:
        """A dense copy of the mask."""
        return self._spread(torch.ones_like(self.values, dtype=torch.bool))

    def forward(self, x: Tensor) -> Tensor:
        if not serves(self.values):
            raise ValueError(
                f"SparseLinear runs in float32 or float64 on the CPU, not {self.values.dtype} on {self.values.device}: "
                "call to_dense_layers(model) before moving the model."
            )
        if torch.is_autocast_enabled("cpu"):
            x = x.to(self.values.dtype)
        out = sparse_linear(x, self.values, self._layout, self.bias)
        if self._factors is not None and out.requires_grad:
            out = self._noted(x, out)
        return out

    @torch._disable_dynamo
    def _noted(self, x: Tensor, out: Tensor) -> Tensor:
        factors, inputs = self._factors, x.detach().reshape(-1, self.in_features)
        assert factors is not None
        out = out.clone()  # a hook on a view would be lost to an in-place activation
        out.register_hook(lambda grad: factors.append((inputs, grad.detach().reshape(-1, self.out_features))))
        return out

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *args: Any) -> None:
        starts, columns = (state_dict.get(prefix + name, getattr(self, name)) for name in _SAVED)
        values = state_dict.get(prefix + "values", self.values)
        if values.shape != self.values.shape or not self._fits(starts, columns):
            args[-1].append(
                f"{prefix}values, {prefix}row_starts and {prefix}columns are not {len(self.values)} weights of a "
                f"{self.out_features} by {self.in_features} matrix: convert with the config that the run used."
            )
            return
        super()._load_from_state_dict(state_dict, prefix, *args)
        self._move_to(self._positions())

    def _fits(self, starts: Tensor, columns: Tensor) -> bool:
        if starts.shape != self.row_starts.shape or columns.shape != self.columns.shape:
            return False
        if starts[0] != 0 or starts[-1] != len(columns) or (starts.diff() < 0).any():
            return False
        in_range = ((columns >= 0) & (columns < self.in_features)).all()
        return bool(in_range and (layout_positions(starts, columns, self.in_features).diff() > 0).all())

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, kept={len(self.values)}, bias={self.bias is not None}"


def layers_by_values() -> dict[Tensor, SparseLinear]:
    """Every live layer under its ``values``, since a bare parameter does not know its module."""
    return {layer.values: layer for layer in _LAYERS}


def make_sparse(linear: nn.Linear, mask: Tensor) -> None:
    """Turn ``linear`` itself into a :class:`SparseLinear`, so that its hooks and every reference to it hold."""
    weight = linear.weight
    layer: Any = linear
    layer.__class__ = SparseLinear
    layer._take(weight, mask)
    layer.values.requires_grad_(weight.requires_grad)


def make_dense(layer: SparseLinear) -> None:
    """Undo :func:`make_sparse`."""
    weight = nn.Parameter(layer.weight.detach(), layer.values.requires_grad)
    for name in (*SparseLayout._fields, "_factors"):
        delattr(layer, name)
    _LAYERS.discard(layer)
    layer._parameters = {"weight": weight, "bias": layer.bias}
    layer.__class__ = nn.Linear  # type: ignore[assignment]
