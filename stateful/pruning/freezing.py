"""``freeze``: a copy of a model whose layers are packed for inference."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...pure.checks import check_is_module
from ...pure.kernels.frozen import forms
from ...pure.kernels.frozen.definition import in_float32, in_int8
from ...pure.kernels.frozen.packing import why_too_large
from ..host.modes import uncompiled
from ..host.warning import warn
from ..inplace.tensors import check_kernels, is_sharded
from ..layers.base import SparseLayer
from ..layers.frozen import make_frozen, packed_shape
from ..layers.frozen_product import FrozenProduct
from ..layers.replacing import to_dense_layers
from ..model.inputs import Inputs
from ..model.names import unwrapped
from ..model.outputs import Output, main_outputs
from ..model.roles import can_be_frozen, is_transposed
from ..model.units.outputs import widened
from ..model.units.resizing import copy_with, deep_copy, tensors_of
from .model_state import ModelState


def freeze(model: nn.Module, example: Any, *, dtype: torch.dtype = torch.int8) -> nn.Module:
    """Return a copy of a model for inference on the CPU, whose layers are packed without their zeros.

    Each linear layer and convolution, dense ones too, becomes a :class:`~regrow.stateful.FrozenLayer` where that is
    faster. The copy is compared with the model on ``example``, and a layer that int8 harms stays in float32. To be
    fast it needs the ``fast`` extra. See :doc:`/guides/freezing`.

    Args:
        model: The model, on the CPU. It may be masked, have sparse layers, or be in bfloat16. It is not changed.
        example: Real inputs: a batch, a tuple of the model's arguments, or a dict of its keywords. They show which
            features have outliers, and which layers int8 harms. A layer that they do not reach stays as it is.
        dtype: ``torch.int8``, or ``torch.float32``, which keeps the model's results up to rounding.

    Returns:
        A model of the same class, in evaluation mode. :func:`~regrow.stateful.load_frozen` loads its ``state_dict``.

    Raises:
        ValueError: If the model is not on the CPU, gives NaN or no floats, or does not give the same outputs twice.

    Example:
        >>> from torch import nn
        >>> from regrow.stateful import freeze, prune
        >>> model, x = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 2)), torch.randn(8, 256)
        >>> config = prune(model, 0.8)
        >>> frozen = freeze(model, x)
        >>> frozen[0], torch.allclose(frozen(x), model(x), atol=0.02)
        (FrozenLayer(Linear, weight=(512, 256), int8, sparsity=0.80), True)
    """
    check_is_module(model)
    if dtype not in (torch.int8, torch.float32):
        raise ValueError(f"dtype is {dtype!r}, but must be torch.int8 or torch.float32.")
    model = unwrapped(model)
    _check_is_on_the_cpu(model)
    if not check_kernels():
        warn("Without the compiled kernels, a frozen model is slower than the original. Install regrow's extra 'fast'.")
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False), uncompiled():
        frozen = deep_copy(model).eval().requires_grad_(False)
        for sparse in [one for one in frozen.modules() if isinstance(one, SparseLayer)]:
            if forms.may_be_made_dense(sparse.weight_shape.numel(), len(sparse.values)):
                to_dense_layers(sparse)
        twin, inputs = _in_float32(frozen, Inputs.of(example, frozen))
        with _calling_every_layer():
            products = _Trial(twin, inputs).products(dtype == torch.int8)
        for layer, its_twin in list(zip(frozen.modules(), twin.modules(), strict=True)):
            if its_twin in products:
                make_frozen(layer, is_transposed(layer), products[its_twin])
    if not products:
        warn("No layer gains from freezing, so the copy is no faster. In float32, only large and sparse layers do.")
    return frozen


def _check_is_on_the_cpu(model: nn.Module) -> None:
    if isinstance(model, torch.jit.ScriptModule):
        raise ValueError("freeze cannot change a TorchScript model. Pass the model that it was made from.")
    for name, tensor in tensors_of(model).items():
        if is_sharded(tensor) or not tensor.is_cpu:
            place = "sharded" if is_sharded(tensor) else f"on {tensor.device}"
            raise ValueError(f"A frozen model runs on the CPU, but {name!r} is {place}. Load all of the model there.")


def _in_float32(model: nn.Module, example: Inputs) -> tuple[nn.Module, Inputs]:
    """In half precision, a model's own rounding would be taken for harm that int8 does."""
    widen = partial(widened, dtype=torch.float32)
    narrow = [one for one in tensors_of(model).values() if one.is_floating_point() and one.itemsize < 4]
    if not narrow:
        return model, example
    return copy_with(model, {one: widen(one.detach()) for one in narrow}), example.map(widen)


@contextlib.contextmanager
def _calling_every_layer() -> Iterator[None]:
    """torch's Transformer layers have a fused form that calls none of their parts, unless those are frozen."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


@dataclass
class _Seen:
    """What the example gives a layer."""

    largest: Tensor  # of each input or channel
    rows: int  # or places of the window, in the largest call


class _Trial:
    """Runs the example through ``model``, with some of its layers packed."""

    def __init__(self, model: nn.Module, example: Inputs) -> None:
        self._model, self._example = model, example
        self._state = ModelState(model)
        self._seen: dict[nn.Module, _Seen] = {}
        with contextlib.ExitStack() as stack:
            for layer in filter(can_be_frozen, model.modules()):
                stack.enter_context(layer.register_forward_hook(self._see, prepend=True))
            self._expected = self._outputs({})
        if not self._expected:
            raise ValueError("The model's output holds no floating-point tensor to compare the frozen copy by.")
        if any(output.values.isnan().any() for output in self._expected):
            raise ValueError("The model gives NaN on the example, so the frozen copy cannot be compared with it.")

    def products(self, allows_int8: bool) -> dict[nn.Module, FrozenProduct]:
        """For each layer that gains from it, its packed form."""
        rounded = self._packed(list(self._seen) if allows_int8 else [], is_int8=True)
        self._choose_memory_format(rounded)
        harmless = forms.harmless(list(rounded), lambda layers: self._error({one: rounded[one] for one in layers}))
        products = {layer: rounded[layer] for layer in harmless}
        exact = self._packed([layer for layer in self._seen if layer not in products], is_int8=False)
        self._choose_memory_format(exact)
        if self._error(products | exact) <= forms.MOST_ERROR:
            return products | exact
        if self._error(products) <= forms.MOST_ERROR:  # as when a layer gets infinite inputs, which become NaN
            return products
        raise ValueError("The model gives other outputs each time that it runs, so a copy cannot be compared with it.")

    def _see(self, layer: Any, args: tuple[Tensor, ...], output: Tensor) -> None:
        if not args or not output.numel():
            return
        dim = 1 - layer.weight.dim()  # of the features or channels
        largest = args[0].abs().movedim(dim, 0).reshape(args[0].shape[dim], -1).amax(1)
        seen = self._seen.setdefault(layer, _Seen(largest, 0))
        seen.largest, seen.rows = seen.largest.maximum(largest), max(seen.rows, output.numel() // output.shape[dim])

    def _packed(self, layers: Sequence[Any], is_int8: bool) -> dict[nn.Module, FrozenProduct]:
        products = {}
        for layer in layers:
            seen, weight = self._seen[layer], layer.weight.detach()
            shape = packed_shape(weight.shape, is_transposed(layer))
            if why_too_large(shape) or not weight.isfinite().all():
                continue
            if forms.is_worth_packing(shape, int(weight.count_nonzero()), seen.rows, is_int8):
                weight = weight.T if is_transposed(layer) else weight.reshape(shape)
                packed = in_int8(weight, layer.bias, seen.largest) if is_int8 else in_float32(weight, layer.bias)
                products[layer] = FrozenProduct(layer, packed, channels_last=False)
        return products

    def _choose_memory_format(self, products: dict[nn.Module, FrozenProduct]) -> None:
        """Images are faster with their channels last, but a model that takes a ``view`` of them then raises."""
        on_images = [product for layer, product in products.items() if isinstance(layer, nn.Conv2d)]
        for product in on_images:
            product.channels_last = True
        try:
            if on_images:
                self._outputs(products)
        except RuntimeError:
            for product in on_images:
                product.channels_last = False

    def _error(self, products: dict[nn.Module, FrozenProduct]) -> float:
        found = self._outputs(products)
        if [one.values.shape for one in found] != [one.values.shape for one in self._expected]:
            return float("inf")  # as when a detector finds other objects
        return forms.worst_error((one.values, *wanted) for one, wanted in zip(found, self._expected, strict=True))

    def _outputs(self, products: dict[nn.Module, FrozenProduct]) -> list[Output]:
        with _computing_with(products):
            return main_outputs(self._state.undone_after(partial(self._example.evaluate, self._model)))


@contextlib.contextmanager
def _computing_with(products: dict[nn.Module, FrozenProduct]) -> Iterator[None]:
    for layer, product in products.items():
        vars(layer)["forward"] = product
    try:
        yield
    finally:
        for layer in products:
            vars(layer).pop("forward", None)
