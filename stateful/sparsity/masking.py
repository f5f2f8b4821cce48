"""Hold the invariant around the inner optimizer's step, with as few passes over memory as it allows."""

import inspect
from typing import Any

import torch
from torch import Tensor

from ..optimizers import RuleOptimizer
from ..tensors import follow, mask_
from .bystanders import params_of
from .engine import Engine
from .moments import Moments
from .slots import MaskSlot

# Their moments are averages of the gradient: with no decay coupled to it, a zero gradient keeps a zero moment.
_AVERAGING = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW, torch.optim.Adagrad)


def masks_itself(inner: torch.optim.Optimizer) -> bool:
    """Whether ``inner`` steps with our adapter, which masks each tile while it is in the cache."""
    return inspect.unwrap(type(inner).step) is inspect.unwrap(RuleOptimizer.step)


class Masking:
    """Masks gradients before the inner step, and weights after it. Moments are masked only when they can need it."""

    def __init__(self, engine: Engine, inner: torch.optim.Optimizer) -> None:
        self.engine, self.inner = engine, inner
        self.fused = inner if isinstance(inner, RuleOptimizer) and masks_itself(inner) else None
        self.slots: dict[MaskSlot, bool] = {}
        self._stamps: dict[MaskSlot, list[Any]] = {}
        self._homes: list[tuple[torch.dtype, torch.device]] = []

    def _moments(self) -> Moments:
        return next(moments for moments in self.engine.managed if moments.optimizer is self.inner)

    def track(self) -> None:
        """Take in every slot, and note whether the inner optimizer masks it in its own step."""
        held = set(params_of(self.inner))
        for budget in self.engine.budgets:
            for slot in budget.slots:
                if isinstance(slot, MaskSlot):
                    self.slots[slot] = self.fused is not None and slot.param in held
                    if self.fused is not None and slot.param in held:
                        self.fused._keep(slot.param, slot.mask, budget.group["packed"])
        self._stamps.clear()

    def release(self) -> None:
        """Give the inner optimizer whole moments again."""
        for param in list(self.fused._kept) if self.fused is not None else ():
            self.fused._keep(param, None)  # type: ignore[union-attr]

    def _stamp(self, slot: MaskSlot) -> list[Any]:
        """Changes whenever the weight, its mask or its state is replaced, or written to through autograd's eyes."""
        mask = slot.mask
        stamp = [slot.param._version, id(mask), mask._version]
        for value in self.inner.state.get(slot.param, {}).values():
            if isinstance(value, Tensor):
                stamp += id(value), value._version
        return stamp

    def before(self) -> None:
        """Clean up after whatever has touched the weights, masks or state since the last step."""
        if self.fused is None:
            homes = [(param.dtype, param.device) for param in params_of(self.inner)]
            if homes != self._homes:
                for param, old, new in zip(params_of(self.inner), self._homes, homes, strict=False):
                    if old != new:
                        follow(param, self.inner.state.get(param, {}))
                self._homes = homes
        for slot in self.slots:
            if self._stamps.get(slot) != (stamp := self._stamp(slot)):
                if slot not in self._stamps or self._stamps[slot][1:] != stamp[1:]:
                    follow(slot.param, self.inner.state.get(slot.param, {}) if self.fused else {})
                    self.engine.set_mask(slot, slot.mask)
                mask_([slot.param], slot.mask)
                self._stamps[slot] = self._stamp(slot)

    def mask_gradients(self) -> None:
        """Let the inner optimizer see only the kept weights' gradients."""
        for slot, fused in self.slots.items():
            grad = slot.param.grad
            if grad is not None and grad.layout != torch.strided:
                raise RuntimeError(f"{slot.name!r} has a sparse gradient, but a masked weight needs a dense one.")
            if grad is not None and not fused:
                mask_([grad], slot.mask)

    def after(self) -> None:
        """Zero what the inner step may have written to pruned entries."""
        others = [moments for moments in self.engine.managed if moments.optimizer is not self.inner]
        own = self._moments()
        averaging = type(self.inner) in _AVERAGING and all(
            not group["weight_decay"] or group.get("decoupled_weight_decay") for group in self.inner.param_groups
        )
        for slot, fused in self.slots.items():
            tensors = [tensor for moments in others for tensor in moments.of(slot.param)]
            if not fused:
                stamp, before = self._stamp(slot), self._stamps[slot]
                if slot.param.grad is not None or stamp != before:
                    clean = averaging and stamp[3::2] == before[3::2]  # the same tensors, so none is new
                    tensors += [slot.param] if clean else [slot.param, *own.of(slot.param)]
            if tensors:
                mask_(tensors, slot.mask)

    def remember(self) -> None:
        """Note that the invariant holds now."""
        self._stamps = {slot: self._stamp(slot) for slot in self.slots}
