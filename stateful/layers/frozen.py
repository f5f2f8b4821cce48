"""A linear layer or convolution that is packed for inference."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ...pure.kernels.frozen.packing import Packed, weight_of
from .base import is_inside_save_pretrained
from .frozen_entries import KEYS, from_entries, to_entries
from .frozen_product import FrozenProduct
from .read_only import lazy_weight


class FrozenLayer(nn.Module):
    """A linear layer or a convolution whose weight is packed for inference, in int8 or float32, without its zeros.

    :func:`~regrow.stateful.freeze` and :func:`~regrow.stateful.load_frozen` make these. One keeps the attributes of
    the layer that it was, such as ``stride``, but has no parameters. It runs on the CPU, gives its output the dtype of
    its input, and has no derivative.

    Example:
        >>> from regrow.stateful import freeze
        >>> freeze(torch.nn.Linear(256, 256), torch.randn(8, 256))  # doctest: +ELLIPSIS
        FrozenLayer(Linear, weight=(256, 256), int8, sparsity=0.0...)
    """

    dense_name: str  # of the class that it had
    weight_shape: torch.Size
    transposed: bool  # whether the weight is (inputs, outputs)
    dtype_holder: Tensor  # empty. It follows model.to(dtype), which the packed tensors must not.
    _entries: dict[str, Tensor]

    def __init__(self) -> None:
        raise TypeError("A FrozenLayer is made by freeze, which also takes a single layer.")

    @cached_property
    def _product(self) -> FrozenProduct:
        """Unpickled entries are checked here. ``__setstate__`` is too soon for torch's old file format."""
        return self._take(*self._checked(self._entries, ""))

    def forward(self, input: Tensor) -> Tensor:
        """Return what the ordinary layer would for ``input``, up to the rounding of int8."""
        if torch.compiler.is_dynamo_compiling() and not torch.compiler.is_exporting():
            return self._outside_the_graph(input)
        return self._product(input)

    @torch.compiler.disable
    def _outside_the_graph(self, input: Tensor) -> Tensor:
        return self._product(input)

    @property
    def weight(self) -> Tensor:
        """A read-only dense copy of the weight, which is built when its values are first used."""
        if torch.compiler.is_compiling():
            return self._dense_weight()
        return lazy_weight(self.weight_shape, self.dtype_holder, self._dense_weight)

    @property
    def bias(self) -> Tensor | None:
        """A read-only copy of the bias, if there is one."""
        bias, like = self._product.packed.bias, self.dtype_holder
        return lazy_weight(bias.shape, like, lambda: bias.to(like, copy=True)) if len(bias) else None

    def _dense_weight(self) -> Tensor:
        weight = weight_of(self._product.packed).to(self.dtype_holder)
        return weight.T.contiguous() if self.transposed else weight.view(self.weight_shape)

    def _checked(self, state: Mapping[str, Any], prefix: str) -> tuple[Packed, bool]:
        packed, channels_last = from_entries(state, prefix)
        if packed.shape != (own := packed_shape(self.weight_shape, self.transposed)):
            raise ValueError(f"The frozen layer {prefix.removesuffix('.')!r} has the shape {packed.shape}, not {own}.")
        return packed, channels_last

    def _take(self, packed: Packed, channels_last: bool) -> FrozenProduct:
        self._entries = to_entries(packed, channels_last)
        self._product = FrozenProduct(self, packed, channels_last)
        return self._product

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in super().__getstate__().items() if key != "_product"}

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """Copies, since kernels trust the tensors. ``save_pretrained`` gets what an ordinary model loads."""
        save: Callable[..., None] = super()._save_to_state_dict
        save(destination, prefix, keep_vars)
        if not is_inside_save_pretrained():
            destination.update({prefix + key: tensor.clone() for key, tensor in self._entries.items()})
            return
        destination[f"{prefix}weight"] = self._dense_weight()
        if len(bias := self._product.packed.bias):
            destination[f"{prefix}bias"] = bias.to(self.dtype_holder, copy=True)

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *args: Any) -> None:
        _, _, missing_keys, _, error_messages = args
        own = [prefix + key for key in KEYS]
        load: Callable[..., None] = super()._load_from_state_dict
        load({key: value for key, value in state_dict.items() if key not in own}, prefix, *args)
        if not any(key in state_dict for key in own):
            missing_keys += own
            return
        try:
            self._take(*self._checked(state_dict, prefix))
        except ValueError as error:
            error_messages.append(str(error))

    def extra_repr(self) -> str:
        packed = self._product.packed
        dtype = str(packed.values.dtype).removeprefix("torch.")
        return f"{self.dense_name}, weight={tuple(self.weight_shape)}, {dtype}, sparsity={1 - packed.density:.2f}"


def make_frozen(layer: Any, transposed: bool, product: FrozenProduct) -> None:
    """Turn the ordinary ``layer`` itself into a frozen one, so that its hooks and every reference to it hold."""
    weight = layer.weight
    del layer.weight, layer.bias
    layer.dense_name, layer.weight_shape, layer.transposed = type(layer).__name__, weight.shape, transposed
    layer.register_buffer("dtype_holder", weight.new_empty(0), persistent=False)
    layer.__class__ = FrozenLayer
    layer._entries, layer._product = to_entries(product.packed, product.channels_last), product


def packed_shape(shape: torch.Size, transposed: bool) -> tuple[int, ...]:
    """That of a packed weight: its outputs come first, and a one-dimensional convolution has a kernel of one row."""
    if len(shape) == 3:
        return shape[0], shape[1], 1, shape[2]
    return tuple(reversed(shape) if transposed else shape)
