"""Refuse a running average of a sparse layer whose positions change.

An average is a deep copy whose ``values`` are mixed, entry by entry, with the original's. After a mask update those
entries stand for other weights. Such writes often go through ``.data``, which torch does not count, so a sample of the
copy's values is compared too.
"""

import weakref
from functools import partial

import torch
from torch import Tensor
from torch.utils.hooks import unserializable_hook

from ...pure.torch_private import version_of

_SAMPLE = 64  # entries
_REFUSAL = (
    "A copy of a sparse layer has been written to, as by AveragedModel or an EMA, but a mask update gives the "
    "original's values other positions, so an average would mix different weights. Start the average after the last "
    "mask update, or train without to_sparse_layers. If the copy is no running average, call to_dense_layers on it."
)


class CopyWatch:
    """Follows one deep copy of a sparse layer, until a backward pass shows that it is trained by itself."""

    def __init__(self, values: Tensor, columns: Tensor, original_columns: Tensor) -> None:
        self._values = values
        self._columns, self._original_columns = columns, original_columns
        self._is_trained = self._may_differ = False
        self._remember_values()
        trainable = values.requires_grad  # a frozen copy may be trained later, but takes no hook while it is frozen
        values.requires_grad_().register_hook(unserializable_hook(partial(_note_training, weakref.ref(self))))
        values.requires_grad_(trainable)

    def _remember_values(self) -> None:
        self._sample = self._take_sample()
        self._version = version_of(self._values)

    def _take_sample(self) -> Tensor:
        return self._values.detach()[:: len(self._values) // _SAMPLE + 1].clone()

    def _is_written(self) -> bool:
        if self._is_trained or not (self._values.is_cpu and self._sample.is_cpu):
            return False
        if version_of(self._values) != self._version:
            return True
        sample = self._take_sample()
        return not torch.allclose(sample, self._sample.to(sample.dtype), rtol=0, atol=0, equal_nan=True)

    def check_before_update(self) -> None:
        """Refuse the original's mask update, while the average is still right."""
        if self._is_written():
            raise RuntimeError(_REFUSAL)

    def check_before_use(self) -> None:
        """Refuse a copy that has taken values from the original, but not their positions."""
        if self._may_differ and self._is_written():
            if not torch.equal(self._columns, self._original_columns):
                raise RuntimeError(_REFUSAL)
            self._may_differ = False

    def note_new_positions(self) -> None:
        """The copy or the original has taken other positions, together with their values."""
        self._remember_values()
        self._may_differ = True


def _note_training(reference: "weakref.ref[CopyWatch]", grad: Tensor) -> None:
    if (watch := reference()) is not None:
        watch._is_trained = True
