"""Mask gradients as backward makes them, so that clipping and logging see the kept weights alone."""

import functools
import weakref
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from ..tensors import mask_
from .bystanders import params_of, unwatch, watch
from .engine import Engine
from .slots import LayerSlot, MaskSlot, Slot

_OWNERS = WeakIdKeyDictionary()  # parameter -> weak reference to the Gradients that hooks it


def _call(reference: "weakref.ref[Gradients]", method: str, key: int, tensor: Tensor) -> None:
    if (gradients := reference()) is not None:
        getattr(gradients, method)(gradients.slots[key])


def _unhook(handles: dict[int, list[RemovableHandle]]) -> None:
    for key in list(handles):
        for handle in handles.pop(key):
            handle.remove()


class Gradients:
    """The hooks of one wrapper. They hold it weakly, and go when it does."""

    def __init__(self, engine: Engine, inner: torch.optim.Optimizer) -> None:
        self.engine, self.inner = engine, inner
        self.slots: dict[int, Slot] = {}
        self.lost: str | None = None
        self._handles: dict[int, list[RemovableHandle]] = {}
        self._lent: set[int] = set()
        self._dense: tuple[Any, set[Slot]] = (None, set())
        self._accumulated: dict[Slot, int] = {}
        weakref.finalize(self, _unhook, self._handles)

    def hook(self, slot: Slot) -> None:
        """Take ``slot`` over from any earlier wrapper."""
        param, key = slot.param, id(slot.param)
        if (earlier := _OWNERS.get(param, lambda: None)()) is not None and earlier is not self:
            earlier.lost = slot.name
            _unhook({key: earlier._handles.pop(key, [])})
        _OWNERS[param], self.slots[key] = weakref.ref(self), slot
        if param.is_floating_point() or param.is_complex():
            trainable = param.requires_grad
            param.requires_grad_(True)  # a frozen weight may thaw, but takes no hook while frozen
            call = functools.partial(_call, weakref.ref(self))
            handles = [param.register_post_accumulate_grad_hook(functools.partial(call, "_after_accumulating", key))]
            if isinstance(slot, LayerSlot):
                handles.append(param.register_hook(_unsaved(functools.partial(call, "_before_accumulating", key))))
            self._handles[key] = handles
            param.requires_grad_(trainable)
        watch(self)

    def unhook(self) -> None:
        """Let go of every parameter."""
        for key, slot in self.slots.items():
            if key in self._handles and isinstance(slot, LayerSlot):
                slot.layer._factors = None
        _unhook(self._handles)
        unwatch(self)

    def before_other_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Weights that a plain optimizer takes over get dense gradients, until the wrapper steps again."""
        if optimizer is not self.inner:
            for key in self.slots.keys() & map(id, params_of(optimizer)):
                self._lent.add(key)
                if key in self._handles and isinstance(slot := self.slots[key], LayerSlot):
                    slot.layer._factors = None

    def _wants_dense(self) -> set[Slot]:
        due = self.engine.due()
        if self._dense[0] is not due:
            self._dense = due, set(self.engine.wanting_dense_gradients())
        return self._dense[1]

    def expect_step(self) -> None:
        """Get ready for the backward passes of the coming step."""
        self._lent.clear()
        self._accumulated.clear()
        for slot in self.slots.values():
            if isinstance(slot, LayerSlot):
                slot.layer._factors = [] if slot in self._wants_dense() else None

    def forget(self) -> None:
        """The gradients were zeroed, so what a ``SparseLinear`` noted of them goes too."""
        self._accumulated.clear()
        for slot in self.slots.values():
            if isinstance(slot, LayerSlot) and slot.layer._factors:
                slot.layer._factors.clear()

    def _before_accumulating(self, slot: LayerSlot) -> None:
        if slot.layer._factors and slot.param.grad is None:  # model.zero_grad() has thrown the earlier passes away
            del slot.layer._factors[: self._accumulated.get(slot, 0)]

    @torch._disable_dynamo
    def _after_accumulating(self, slot: Slot) -> None:
        if isinstance(slot, LayerSlot):
            self._accumulated[slot] = len(slot.layer._factors or ())
            return
        grad = slot.param.grad
        if grad is None or grad.layout != torch.strided or grad.requires_grad or id(slot.param) in self._lent:
            return
        # Until the ranks have agreed, this rank's mask may be the wrong one; the step masks in any case.
        if slot not in self._wants_dense() and (self.engine.ranks_agree or not self.engine.replicas.several):
            mask_([grad], slot.mask)

    def read(self, copied: Collection[Slot]) -> tuple[Mapping[Slot, Any], bool]:
        """Return what the due groups score by, and whether it is finite. ``copied`` are about to be masked."""
        grads, finite = self.engine.due_gradients()
        for slot in self.engine.wanting_dense_gradients():  # in the same order on every rank
            if grads[slot] is None:
                continue
            if isinstance(slot, MaskSlot):
                grads[slot] = grads[slot].detach().clone() if slot in copied else grads[slot]
            else:
                used = any(self.engine.replicas.gather(bool(slot.layer._factors)))
                grads[slot] = self._rows_of(slot) if used else None
        return grads, finite

    def _rows_of(self, slot: LayerSlot) -> Callable[[int, int], Tensor]:
        # A rank that has not used the layer still takes part in the sum, with a batch of no rows.
        no_rows = slot.param.new_zeros(0, slot.shape[1]), slot.param.new_zeros(0, slot.shape[0])
        factors = list(slot.layer._factors or [no_rows])

        def rows(start: int, stop: int) -> Tensor:
            total = factors[0][1][:, start:stop].T @ factors[0][0]
            for inputs, grad in factors[1:]:
                total.addmm_(grad[:, start:stop].T, inputs)
            # A pruned weight's product may overflow unseen; it then ranks last.
            return self.engine.replicas.sum_(total).nan_to_num_(0.0, 0.0, 0.0)

        return rows


def _unsaved(hook: Any) -> Any:
    """Mark a hook as one that a pickled model is meant to lose, so that torch does not warn of it."""
    return torch.utils.hooks.unserializable_hook(hook)
