"""Notice when the first masks have removed weights that a checkpoint, loaded afterwards, keeps.

Lightning resumes in that order. Where the checkpoint is denser than step 0, the run would go on without those weights.
"""

from collections.abc import Mapping

from torch import Tensor

from ...pure.masks.kernel import count_true
from ..tensors import local
from .slots import MaskSlot, Slot


def _fingerprint(slot: MaskSlot) -> float:
    return float(local(slot.param).detach().sum().real)


class FirstCut:
    """What pruning to ``masks`` takes from this rank's trainable weights. Make it before, and :meth:`seal` it after."""

    def __init__(self, masks: Mapping[Slot, Tensor]) -> None:
        self._kept = {
            slot: count_true(local(mask))
            for slot, mask in masks.items()
            if isinstance(slot, MaskSlot) and slot.param.requires_grad and slot.has_weights_outside(mask)
        }
        self._slots = [slot for slot in masks if isinstance(slot, MaskSlot)] if self._kept else []
        self._left: dict[MaskSlot, float] = {}
        self._denser: list[str] = []

    def seal(self) -> None:
        """Note the weights as pruning left them; uncut ones too, since an emptied layer shows no load."""
        self._left = {slot: _fingerprint(slot) for slot in self._slots}

    def note_load(self) -> None:
        """The masks have been replaced by saved ones."""
        self._denser = [slot.name for slot, kept in self._kept.items() if count_true(local(slot.mask)) > kept]

    def losses(self) -> list[str]:
        """The names whose loaded masks keep more than the cut left, unless weights have been loaded since."""
        untouched = self._denser and all(_fingerprint(slot) == left for slot, left in self._left.items())
        return self._denser if untouched else []
