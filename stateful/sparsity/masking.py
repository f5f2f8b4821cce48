"""Hold the invariant around the inner optimizer's step, with as few passes over memory as it allows."""

import inspect
import operator

import torch
from torch import Tensor

from ..optimizers import RuleOptimizer
from ..tensors import SMALL, follow, local, mask_, tile_size, tiles
from .bystanders import params_of
from .engine import Engine
from .slots import MaskSlot

# Their moments are averages of the gradient: with no decay coupled to it, a zero gradient keeps a zero moment.
_AVERAGING = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW, torch.optim.Adagrad)
_ROOTED: dict[type, str] = {
    torch.optim.Adam: "exp_avg_sq",
    torch.optim.AdamW: "exp_avg_sq",
    torch.optim.Adagrad: "sum",
    torch.optim.RMSprop: "square_avg",
}


def masks_itself(inner: torch.optim.Optimizer) -> bool:
    """Whether ``inner`` steps with our adapter, which masks each tile while it is in the cache."""
    return inspect.unwrap(type(inner).step) is inspect.unwrap(RuleOptimizer.step)


def _same(first: list[Tensor], second: list[Tensor]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _versions(tensors: list[Tensor]) -> list[int]:
    return [tensor._version for tensor in tensors]


class Masking:
    """Masks gradients before the inner step, and weights after it. Moments are masked only when they can need it."""

    def __init__(self, engine: Engine, inner: torch.optim.Optimizer) -> None:
        self.engine, self.inner = engine, inner
        self.fused = inner if isinstance(inner, RuleOptimizer) and masks_itself(inner) else None
        self._slots: list[MaskSlot] = []
        self.unfused: list[MaskSlot] = []
        self._lifted: dict[MaskSlot, Tensor] = {}
        self._homes: dict[int, tuple[torch.dtype, torch.device]] = {}
        # As they stood when the invariant last held.
        self._tensors: list[Tensor] = []
        self._stamps: list[int] | None = None
        self._versions: list[int] = []

    def track(self) -> None:
        """Take in every slot, and hand the inner optimizer the masks that it applies in its own step."""
        held = set(params_of(self.inner)) if self.fused is not None else set()
        self._slots = self.engine.mask_slots()
        self.unfused = [slot for slot in self._slots if slot.param not in held]
        for budget in self.engine.budgets:
            for slot in budget.slots:
                if self.fused is not None and isinstance(slot, MaskSlot) and slot.param in held:
                    self.fused._keep(slot.param, slot.mask, budget.group["packed"])
        self._stamps, self._versions = None, [-1] * len(self._slots)

    def release(self) -> None:
        """Give the inner optimizer whole moments again."""
        if self.fused is not None:
            for param in list(self.fused._kept):
                self.fused._keep(param, None)

    def _state_tensors(self) -> list[Tensor]:
        states = [*self.inner.state.values(), *self._slots[0].states.values()] if self._slots else []
        return [value for state in states for value in state.values() if isinstance(value, Tensor)]

    def _follow_moves(self) -> bool:
        """Move the state after parameters that ``model.to`` has moved, and say whether it has."""
        params = params_of(self.inner)
        homes = {id(param): (param.dtype, param.device) for param in params}
        moved = homes != self._homes
        for param in params if moved else ():
            if self._homes.get(id(param), homes[id(param)]) != homes[id(param)]:
                follow(param, self.inner.state.get(param, {}))
        self._homes = homes
        return moved

    def before(self) -> None:
        """Clean up after whatever has replaced or written to the weights, masks or state since the last step."""
        moved = self._follow_moves()
        earlier, self._tensors = self._tensors, self._state_tensors()
        touched = moved or not _same(earlier, self._tensors) or self._stamps != _versions(self._tensors)
        for slot, version in zip(self._slots, self._versions, strict=True):
            if touched:
                self.engine.set_mask(slot, slot.mask)
            if touched or slot.param._version != version:
                mask_([slot.param], slot.mask)

    def mask_gradients(self) -> None:
        """Let the inner optimizer see only the kept weights' gradients."""
        for slot in self.unfused:
            if (grad := slot.param.grad) is None:
                continue
            if grad.layout != torch.strided:
                raise RuntimeError(f"{slot.name!r} has a sparse gradient, but a masked weight needs a dense one.")
            mask_([grad], slot.mask)
            if slot not in self._lifted and (squares := self._slow_at_zero(slot)) is not None:
                self._lifted[slot] = squares
                for part, kept in tiles([local(squares), local(slot.mask)], tile_size(squares)):
                    part.add_(~kept)

    def _slow_at_zero(self, slot: MaskSlot) -> Tensor | None:
        """The moment whose root torch takes with MKL, which is seven times slower at zero.

        Its pruned entries are lifted to 1 for the length of the step. Their update stays zero.
        """
        param, name = slot.param, _ROOTED.get(type(self.inner))
        if (
            name is None
            or not param.is_cpu
            or param.numel() <= SMALL
            or param.dtype not in (torch.float32, torch.float64)
        ):
            return None
        if self.inner.defaults.get("fused") or not torch.backends.mkl.is_available():
            return None
        return self.inner.state.get(param, {}).get(name)

    def after(self) -> None:
        """Zero what the inner step may have written to pruned entries."""
        own = next(moments for moments in self.engine.managed if moments.optimizer is self.inner)
        for moments in self.engine.managed:
            for slot in self._slots if moments is not own else ():
                mask_(moments.of(slot.param), slot.mask)
        if not self.unfused:
            return
        groups = self.inner.param_groups
        averaging = type(self.inner) in _AVERAGING
        clean = (
            averaging
            and all(not group["weight_decay"] or group.get("decoupled_weight_decay") for group in groups)
            and not any(group.get("amsgrad") for group in groups)
            and _same(self._state_tensors(), self._tensors)
        )
        for slot in self.unfused:
            if slot.param.grad is not None or not averaging:
                lifted = [self._lifted.pop(slot)] if slot in self._lifted else []
                mask_([slot.param, *(lifted if clean else own.of(slot.param))], slot.mask)

    def lower(self) -> None:
        """Zero the moments that are still lifted, as after a step that has failed."""
        while self._lifted:
            slot, squares = self._lifted.popitem()
            mask_([squares], slot.mask)

    def remember(self, updated: bool) -> None:
        """Note that the invariant holds now."""
        if self.fused is None or updated:  # our step replaces no tensor
            self._tensors = self._state_tensors()
        self._stamps = _versions(self._tensors)
        self._versions = [slot.param._version for slot in self._slots]
