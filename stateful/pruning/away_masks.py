"""Work out the masks of weights that are away, with one weight and one mask in memory at a time."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ...pure import Pattern, plan
from ...pure.masks.bits import packed, unpacked
from ...pure.masks.candidates import MaskedLayer, Shards
from ..model.info import ParameterInfo
from ..sparsity.weights import Gradient
from ..sparsity.weights.masked import MaskedWeight
from .tensor_file import Stored, TensorFile
from .weight_store import WeightStore


class MaskFile:
    """Masks in a temporary file, at a bit for each weight."""

    def __init__(self) -> None:
        self._file = TensorFile()
        self._stored: dict[Tensor, Stored] = {}

    def put(self, mask: Tensor) -> Tensor:
        """Return a placeholder, which has the shape and the device of the mask, and takes no memory."""
        placeholder = _all_kept(mask)
        self._stored[placeholder] = self._file.put(packed(mask.cpu()))
        return placeholder

    def get(self, tensor: Tensor) -> Tensor:
        """The mask of a placeholder. Any other tensor is returned as it is."""
        if tensor not in self._stored:
            return tensor
        return unpacked(self._file.get(self._stored[tensor]), tensor.shape).to(tensor.device)


class AwayWeight(MaskedWeight):
    """A weight that ``plan`` ranks as it does a sharded one: it asks for each whole tensor only while it needs it."""

    def __init__(self, info: ParameterInfo, store: WeightStore, masks: MaskFile) -> None:
        super().__init__(info, {info.param: {}})
        self._store, self._masks = store, masks

    def candidates(
        self, pattern: Pattern, grad: Gradient, seed: int, step: int, moments: Mapping[str, Tensor] | None = None
    ) -> plan.Layer:
        return MaskedLayer(
            self.name,
            self.param,
            self._store.original(self.param).grad,
            _all_kept(self.param),
            pattern,
            seed,
            step,
            Shards(self._whole, self._masks.put),
            self.info.span,
            most_kept=self.most_kept,
        )

    def _whole(self, tensor: Tensor) -> Tensor:
        if tensor is not self.param:
            return self._masks.get(tensor).to(self.param.device).contiguous()
        chain = self.info.chain
        with self._store.loaded([self.param] if chain is None else chain.parameters()):
            return self.info.effective_weight()


def _all_kept(like: Tensor) -> Tensor:
    return like.new_ones((), dtype=torch.bool).expand(like.shape)
