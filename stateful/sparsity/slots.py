"""Where one parameter's mask lives: beside a dense or sharded weight, or in a ``SparseLinear``'s indices."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ... import pure
from ...pure.masks.contest import Layer
from ...pure.masks.kernel import count_true
from ...pure.masks.packed import PackedLayer
from ..sparse_linear import SparseLinear
from ..tensors import is_sharded, local, placed_like, whole
from .catalog import Entry


class _Slot:
    def __init__(self, entry: Entry, pattern: pure.Pattern) -> None:
        self.entry, self.param, self.name, self.shape = entry, entry.param, entry.name, entry.shape
        self.pattern = pure.Transposed(pattern) if entry.transposed and pattern != pure.Unstructured() else pattern
        self.target = 0.0


class MaskSlot(_Slot):
    """A weight with real zeros. Its mask is ``states[param]["mask"]``, sharded if the weight is."""

    def __init__(self, entry: Entry, pattern: pure.Pattern, states: dict[Tensor, Any]) -> None:
        super().__init__(entry, pattern)
        self.states = states

    @property
    def mask(self) -> Tensor:
        """The live mask, which follows its weight to another device."""
        state = self.states[self.param]
        if state["mask"].device != self.param.device:
            state["mask"] = placed_like(state["mask"], self.param)
        return state["mask"]

    def placed(self, mask: Tensor) -> Tensor:
        """``mask`` where the weight is and in its memory layout, as a tensor of its own."""
        mask = placed_like(mask, self.param)
        return mask.clone() if is_sharded(mask) else torch.empty_like(self.param, dtype=torch.bool).copy_(mask)

    def copy_mask(self) -> Tensor:
        return self.mask.clone()

    def kept(self) -> int:
        return count_true(whole(self.mask))

    def contest(self, grad: Tensor | None, seed: int, step: int, mask: Tensor | None = None) -> Layer:
        """The whole layer, with ``mask`` or else its own."""
        grad = None if grad is None else whole(grad)
        mask = whole(self.mask if mask is None else mask)
        return Layer(self.name, whole(self.param), grad, mask, self.pattern, seed, step)

    def fits(self) -> bool:
        """Whether every pruned weight of this rank is zero."""
        return not self.has_weights_outside(self.mask)

    def has_weights_outside(self, mask: Tensor) -> bool:
        """Whether ``mask`` prunes a weight that is not zero, in this rank's shard."""
        return count_true((local(self.param) != 0) & ~local(mask)) > 0


class LayerSlot(_Slot):
    """The ``values`` of a ``SparseLinear``. The model owns the positions, so a loaded mask is only checked."""

    def __init__(self, entry: Entry, pattern: pure.Pattern) -> None:
        super().__init__(entry, pattern)
        assert entry.layer is not None
        self.layer: SparseLinear = entry.layer
        self.expected: Tensor | None = None

    def copy_mask(self) -> Tensor:
        return self.layer.mask if self.expected is None else self.expected.clone()

    def kept(self) -> int:
        return self.param.numel()

    def contest(self, grad_rows: Callable[[int, int], Tensor] | None, seed: int, step: int) -> PackedLayer:
        shape = (self.shape[0], self.shape[1])
        return PackedLayer(self.name, shape, self.layer._positions(), self.param.detach(), grad_rows, seed, step)

    def fits(self) -> bool:
        """Whether the layer has the positions of the mask that was loaded last."""
        return self.expected is None or torch.equal(self.expected, self.layer.mask)


Slot: TypeAlias = MaskSlot | LayerSlot
