"""The sparsity state as it is stored. It holds tensors and plain values only, and is a promise to users."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..checks import check_integer
from ..tensors import local
from ..visit import cloned
from .engine import Engine
from .first_masks import as_mask, check_pattern
from .slots import LayerSlot, Slot

VERSION = 1
SEEDS = (torch.iinfo(torch.int64).min, torch.iinfo(torch.int64).max)


def save(engine: Engine) -> dict[str, Any]:
    """Return a copy of all that a resumed run needs. Distributed checkpoints want string keys, and no lists."""
    groups = {
        str(index): {
            "updates": budget.updates,
            **{key: cloned(s.state_dict()) for key, s in budget.schedules().items()},
        }
        for index, budget in enumerate(engine.budgets)
    }
    return {
        "version": VERSION,
        "step": torch.tensor(engine.step, dtype=torch.int64, device="cpu"),
        "seed": torch.tensor(engine.seed, dtype=torch.int64, device="cpu"),
        "masks": {slot.name: slot.copy_mask() for slot in engine.slots()},
        "targets": {slot.name: slot.target for slot in engine.slots()},
        "groups": groups,
    }


@dataclass
class Loaded:
    """A saved state that is known to fit ``engine``."""

    engine: Engine
    step: int
    seed: int
    masks: dict[Slot, Tensor]
    targets: Mapping[str, float]
    groups: list[Mapping[str, Any]]

    def commit(self) -> None:
        """Put it in force. No weight changes."""
        engine = self.engine
        # A load of the engine's own state, as Accelerate makes, says nothing of what the other ranks hold.
        engine.ranks_agree |= (self.step, self.seed) != (engine.step, engine.seed)
        engine.step, engine.seed = self.step, self.seed
        for slot, mask in self.masks.items():
            slot.target = float(self.targets.get(slot.name, slot.target))
            if isinstance(slot, LayerSlot):
                slot.expected = mask
            else:
                engine.set_mask(slot, mask)
        for budget, saved in zip(engine.budgets, self.groups, strict=True):
            budget.updates = int(saved.get("updates", 0))
            for key, schedule in budget.schedules().items():
                if saved.get(key):
                    schedule.load_state_dict(cloned(saved[key]))
        engine.cut.note_load()
        engine.check_again()


def _read_mask(saved: Mapping[str, Any], slot: Slot) -> Tensor:
    if slot.name not in saved:
        raise ValueError(f"The state_dict has no mask for {slot.name!r}. It has: {', '.join(map(str, saved))}.")
    mask = as_mask(saved[slot.name], slot, "the state_dict")
    check_pattern(mask, slot, "the state_dict", partly_pruned=True)
    if not isinstance(slot, LayerSlot):
        return slot.placed(mask)
    if (count := int(local(mask).count_nonzero())) != slot.kept():
        raise ValueError(f"The saved mask of {slot.name!r} keeps {count} weights, but its SparseLinear {slot.kept()}.")
    return mask.cpu().clone()


def read(engine: Engine, state: Any) -> Loaded:
    """Check a saved state against ``engine``, changing neither."""
    if not isinstance(state, Mapping) or not isinstance(state.get("masks"), Mapping):
        raise ValueError("This is no sparsity state: it lacks 'masks'.")
    version = check_integer("The sparsity state's version", state.get("version"), 1)
    if version > VERSION:
        raise ValueError(
            f"The sparsity state has version {version}, newer than this regrow's {VERSION}: upgrade regrow."
        )
    step = check_integer("The saved step", state.get("step"))
    seed = check_integer("The saved seed", state.get("seed"), *SEEDS)
    masks = {slot: _read_mask(state["masks"], slot) for slot in engine.slots()}
    names = {slot.name for slot in masks}
    for name in state["masks"]:
        if name not in names:
            raise ValueError(f"The state_dict has a mask for {name!r}, which this optimizer does not make sparse.")
    groups = [state.get("groups", {}).get(str(index), {}) for index in range(len(engine.budgets))]
    for budget, saved in zip(engine.budgets, groups, strict=True):
        check_integer("The saved count of updates", saved.get("updates", 0))
        for key, schedule in budget.schedules().items():
            if saved.get(key):
                copy.deepcopy(schedule).load_state_dict(cloned(saved[key]))
    return Loaded(engine, step, seed, masks, state.get("targets", {}), groups)
