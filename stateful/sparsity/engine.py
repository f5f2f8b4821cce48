"""The running state of sparse training: budgets, counter and seed, and the phases of a step."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ... import pure
from ...pure.masks.packed import carry_over
from ...pure.updates import all_finite
from ..tensors import local, mask_, placed_like, whole
from ..visit import cloned
from .budget import Budget
from .bystanders import params_of, unwatch, watch
from .first_cut import FirstCut
from .first_masks import check_no_harm, first_masks, init_method_of
from .moments import Moments
from .replicas import Replicas
from .settings import adopts
from .slots import LayerSlot, MaskSlot, Slot

_WAYS_OUT = (
    "Load the optimizer's state that belongs to these weights too, or call sparsify after loading the weights, or "
    "call apply_masks() to prune them."
)


class Engine:
    """What a ``SparsityOptimizer`` holds. A step is :meth:`begin`, the inner optimizer's step, :meth:`advance`."""

    def __init__(self, seed: int, replicas: Replicas) -> None:
        self.replicas, self.seed, self.step = replicas, replicas.gather(seed)[0], 0
        self.budgets: list[Budget] = []
        self.managed: list[Moments] = []
        self.unchecked = True
        self.ranks_agree = False
        self.cut = FirstCut({})
        self._verdict: list[Slot] | None = None
        self._due: tuple[int, list[Budget]] | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self.unchecked:
            watch(self)

    def slots(self) -> Iterator[Slot]:
        return (slot for budget in self.budgets for slot in budget.slots)

    def mask_slots(self) -> list[MaskSlot]:
        return [slot for slot in self.slots() if isinstance(slot, MaskSlot)]

    @torch.no_grad()
    def add(self, budgets: list[Budget]) -> None:
        """Give new groups their first masks, and prune. Nothing changes until all of them are known to be good."""
        for budget in budgets:
            for slot in budget.slots:
                self.replicas.check_holds_all_shards(slot.name, slot.param)
        masks = {slot: mask for budget in budgets for slot, mask in first_masks(budget, self.seed, self.step).items()}
        check_no_harm(budgets, masks)
        masks.update(self._first_ranks(masks))
        self.ranks_agree = self.replicas.several and (self.ranks_agree or not self.budgets)
        self.cut = FirstCut(masks)
        for budget in budgets:
            for slot in budget.slots:
                if slot in masks and budget.group["rescale"]:
                    slot.param.copy_(placed_like(pure.rescale_kept(whole(slot.param), whole(masks[slot])), slot.param))
                if slot in masks:
                    self._take(slot, masks[slot])
                slot.target = 1 - slot.kept() / max(slot.shape.numel(), 1)
            if not adopts(init_method_of(budget)):
                self._note_targets(budget)
        self.cut.seal()
        self.budgets += budgets
        self.check_again()

    def check_again(self) -> None:
        """Have the next step check that the weights fit the masks."""
        self.unchecked, self._verdict, self._due = True, None, None
        watch(self)

    def _first_ranks(self, masks: Mapping[Slot, Tensor]) -> dict[Slot, Tensor]:
        """The first rank's masks, wherever some rank has another."""
        differing = self.replicas.differing({slot.name: mask for slot, mask in masks.items()})
        slots = [slot for slot in masks if isinstance(slot, MaskSlot) and slot.name in differing]
        return {slot: slot.placed(self.replicas.first_ranks(masks[slot])) for slot in slots}

    def _note_targets(self, budget: Budget) -> None:
        if (sparsity := budget.sparsity_at(self.step)) is not None:
            for slot, target in budget.layer_sparsities(sparsity).items():
                slot.target = target

    def set_mask(self, slot: MaskSlot, mask: Tensor) -> None:
        """Take a mask and zero the optimizer state outside it. The weight stays."""
        slot.states[slot.param]["mask"] = mask
        for moments in self.managed:
            moments.take_mask(slot.param, mask)

    def _take(self, slot: Slot, result: Tensor) -> None:
        if isinstance(slot, MaskSlot):
            self.set_mask(slot, result)
            mask_([slot.param], result)
            return
        move = carry_over(slot.layer._positions(), result)
        for values in (slot.param, slot.param.grad):
            if values is not None:
                values.copy_(move(values))
        for moments in self.managed:
            moments.take_positions(slot.param, move)
        slot.layer._move_to(result)

    def prune(self) -> None:
        """Zero every pruned weight, and its state."""
        for slot in self.mask_slots():
            mask_([slot.param, *(tensor for moments in self.managed for tensor in moments.of(slot.param))], slot.mask)
        self._verdict, self.cut = None, FirstCut({})

    def agree(self) -> None:
        """Take the first rank's masks, seed and counter, if the process group came after construction."""
        if not self.ranks_agree and self.replicas.several:
            self._agree()

    def _agree(self) -> None:
        layers = {slot.name: slot.layer._positions() for slot in self.slots() if isinstance(slot, LayerSlot)}
        if differing := self.replicas.differing(layers):
            raise RuntimeError(
                f"{differing[0]!r} is a SparseLinear whose positions differ between the ranks. Let "
                "DistributedDataParallel broadcast buffers, or pass process_group=False for independent runs."
            )
        self.seed, self.step = self.replicas.gather((self.seed, self.step))[0]
        for slot, mask in self._first_ranks({slot: slot.mask for slot in self.mask_slots()}).items():
            assert isinstance(slot, MaskSlot)
            self.set_mask(slot, mask)
        self.ranks_agree = True

    def before_other_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Without a wrapper the user's optimizer steps first, so the check has to look before that."""
        if not self.unchecked or self._verdict is not None:
            return
        if not {slot.param for slot in self.slots()}.isdisjoint(params_of(optimizer)):
            self._verdict = self._misfits()

    def _misfits(self) -> list[Slot]:
        return [slot for slot in self.slots() if not slot.fits()]

    def begin(self) -> None:
        """Refuse to step, before anything changes, where the weights do not fit the masks."""
        if not self.unchecked:
            self.agree()
            return
        if self.replicas.several:
            self._agree()
        misfits, self._verdict = self._misfits() if self._verdict is None else self._verdict, None
        for names in self.replicas.gather([slot.name for slot in misfits]):
            if names:
                raise RuntimeError(f"{names[0]!r} has weights that are not zero where its mask prunes. {_WAYS_OUT}")
        for names in self.replicas.gather(self.cut.losses()):
            if names:
                raise RuntimeError(
                    f"sparsify pruned weights of {names[0]!r} that the loaded masks keep: the checkpoint is denser "
                    "than step 0. Load the weights again after sparsify, or call apply_masks() to go on without them."
                )
        self.cut = FirstCut({})
        for slot in self.slots():
            if isinstance(slot, LayerSlot):
                slot.expected = None
        self.unchecked = False
        unwatch(self)

    def due(self) -> list[Budget]:
        """The groups whose masks change at the end of the coming step."""
        if self._due is None or self._due[0] != self.step:
            self._due = self.step, [budget for budget in self.budgets if budget.is_due(self.step + 1)]
        return self._due[1]

    def wanting_dense_gradients(self) -> list[Slot]:
        """The slots whose whole gradient the coming step reads."""
        return [
            slot for budget in self.due() if budget.algorithm and budget.algorithm.reads_grad for slot in budget.slots
        ]

    def due_gradients(self) -> tuple[dict[Slot, Any], bool]:
        """The gradients of the due groups, and whether what those see of them is finite, on every rank."""
        grads: dict[Slot, Any] = {slot: slot.param.grad for budget in self.due() for slot in budget.slots}
        if not grads:
            return grads, True
        dense = set(self.wanting_dense_gradients())

        def seen(slot: Slot) -> Tensor:
            if isinstance(slot, LayerSlot):
                return grads[slot]
            return local(grads[slot]) if slot in dense else pure.apply_mask(local(grads[slot]), local(slot.mask))

        slots = [slot for slot, grad in grads.items() if grad is not None]
        return grads, all(self.replicas.gather(bool(all_finite(map(seen, slots)))))

    @torch.no_grad()
    def advance(self, grads: Mapping[Slot, Any], finite: bool) -> None:
        """Count the step, and make the update that is due unless its gradient was not finite."""
        due = self.due() if finite else []
        self.step += 1
        if not due:
            return
        schedules = [schedule for budget in due for schedule in budget.schedules().values()]
        before = [cloned(schedule.state_dict()) for schedule in schedules]
        try:
            for schedule in schedules:
                schedule.update(True)
            results = {slot: new for b in due for slot, new in b.next_masks(grads, self.seed, self.step).items()}
            if differing := self.replicas.differing({slot.name: new for slot, new in results.items()}):
                raise RuntimeError(
                    f"The ranks disagree on the new mask of {differing[0]!r}, so their weights or gradients differ. "
                    "Wrap the model in DistributedDataParallel, or pass process_group=False for independent runs."
                )
        except BaseException:
            for schedule, state in zip(schedules, before, strict=True):
                schedule.load_state_dict(state)
            raise
        for slot, result in results.items():
            self._take(slot, result)
        for budget in due:
            budget.updates += 1
            self._note_targets(budget)
        for moments in self.managed:
            moments.forget_directions()
