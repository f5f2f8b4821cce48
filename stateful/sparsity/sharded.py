"""One contest over sharded layers, of which no rank holds more than one whole at a time."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from torch import Tensor

from ...pure.algorithms import Score
from ...pure.masks.contest import Among, Layer
from ...pure.masks.kernel import count_true
from ...pure.masks.selection import keep_best
from ...pure.masks.streaming import split_count
from ...pure.scalars import as_int
from ..tensors import whole
from .slots import MaskSlot


def cut_from_first_rank(mask: Tensor, like: Any) -> Tensor:
    """Shard the first rank's ``mask`` as ``like`` is. Shards of several ranks' masks would have no exact count."""
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole(mask).to(like.device).contiguous(), like.device_mesh, like.placements)


@dataclass(frozen=True)
class ShardedLayers:
    """Selects what ``Layers`` selects. Every rank gathers the same layers in turn, and so finds the same masks."""

    masks: Mapping[MaskSlot, Tensor]
    grads: Mapping[MaskSlot, Tensor | None]
    seed: int
    step: int

    def _gather(self, slot: MaskSlot) -> Layer:
        return slot.contest(self.grads[slot], self.seed, self.step, self.masks[slot])

    def count(self) -> Tensor:
        return as_int(sum(count_true(whole(mask)) for mask in self.masks.values()))

    def select(self, score: Score, count: Tensor, among: Among) -> Self:
        slots = list(self.masks)

        def choose(slot: MaskSlot, share: int) -> Tensor:
            layer = self._gather(slot)
            scores, rivals = layer.entries(score, among)
            return slot.placed(layer.with_entries(keep_best(scores, share, rivals), among).mask)

        shares = split_count(len(slots), lambda part: self._gather(slots[part]).entries(score, among), int(count))
        return replace(self, masks={slot: choose(slot, share) for slot, share in zip(slots, shares, strict=True)})
