"""One parameter group: layers that share settings and a sparsity budget."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ... import pure
from ...pure.masks.contest import Layers, check_fit, global_target, layer_targets, layout
from ...pure.scalars import Scalar
from ...pure.updates import rewire
from ..schedules import Constant, FreqSchedule, HyperParameterSchedule, make_hyperparam_schedule, make_update_schedule
from ..tensors import is_sharded
from .catalog import Entry
from .sharded import ShardedLayers
from .slots import LayerSlot, MaskSlot, Slot


def why_not_sparse_layer(settings: Mapping[str, Any]) -> str | None:
    """Why these settings cannot train a ``SparseLinear``, if they cannot."""
    algorithm, sparsity = settings["algorithm"], settings["sparsity"]
    if algorithm is None:
        return None
    if algorithm not in (pure.SET, pure.RIGL):
        return "only Static, SET and RigL train a SparseLinear"
    if sparsity is not None and not isinstance(sparsity, Constant):
        return "a scheduled sparsity changes the count of its weights"
    if sparsity is not None and settings["distribution"] == "global":
        return "a global budget changes the count of its weights"
    return None if settings["pattern"] == pure.Unstructured() else "a SparseLinear regrows without a pattern"


class Budget:
    """Works out a group's masks and changes nothing. ``group`` is the live dict in ``param_groups``."""

    def __init__(self, group: dict[str, Any], entries: list[Entry], states: dict[Tensor, Any]) -> None:
        self.group = group
        self.updates = 0
        self.slots: list[Slot] = [
            MaskSlot(entry, group["pattern"], states) if entry.layer is None else LayerSlot(entry, group["pattern"])
            for entry in entries
        ]
        for slot in self.slots:
            self._check(slot)

    def _check(self, slot: Slot) -> None:
        if slot.param.is_meta:
            raise ValueError(f"{slot.name!r} is on the meta device: give the weights their values, then sparsify.")
        if slot.name.endswith("_orig") and hasattr(slot.entry.owner and slot.entry.owner(), _mask_name(slot.name)):
            raise ValueError(
                f"{slot.name!r} is pruned by torch.nn.utils.prune: use the config from adopt_pruned(model)."
            )
        check_fit(slot.name, slot.shape, slot.pattern, self.group["distribution"])
        if isinstance(slot, LayerSlot) and (reason := why_not_sparse_layer(self.group)):
            raise ValueError(
                f"{slot.name!r} is a SparseLinear, but {reason}. Train it masked, after to_dense_layers(model), and "
                "convert afterwards."
            )
        if self.group["packed"] and is_sharded(slot.param):
            raise ValueError(f"packed is True, but {slot.name!r} is sharded. Leave packed out: masked state shards.")

    @property
    def algorithm(self) -> pure.Algorithm | None:
        return self.group["algorithm"]

    def schedules(self) -> dict[str, HyperParameterSchedule]:
        """The group's schedules, also where the user has written a number over one."""
        keys = [key for key in ("sparsity", "drop_fraction") if self.group[key] is not None]
        self.group.update({key: make_hyperparam_schedule(self.group[key]) for key in keys})
        return {key: self.group[key] for key in keys}

    def sparsity_at(self, step: int) -> Tensor | None:
        schedule = self.schedules().get("sparsity")
        return None if schedule is None else schedule(step)

    def is_due(self, step: int) -> bool:
        """Whether the masks change when the counter reaches ``step``."""
        if self.algorithm is None:
            return False
        update = make_update_schedule(self.group["update"])
        if self.algorithm.grow is None and type(update) is FreqSchedule:
            return bool(pure.is_gmp_update_step(step, update.freq, update.start, update.stop))
        return bool(update(step))

    def _is_global(self, sparsity: Tensor | None) -> bool:
        return sparsity is not None and self.group["distribution"] == "global"

    def _shapes(self) -> dict[str, Any]:
        return {slot.name: slot.shape for slot in self.slots}

    def unit_targets(self, sparsity: Tensor | None) -> Mapping[str, Tensor]:
        """What each competition of each layer keeps; nothing where layers have no budgets of their own."""
        if sparsity is None or self._is_global(sparsity):
            return {}
        patterns = {slot.name: slot.pattern for slot in self.slots}
        return layer_targets(self._shapes(), patterns, sparsity, self.group["distribution"])

    def layer_sparsities(self, sparsity: Tensor) -> dict[Slot, float]:
        """The sparsity that each layer is meant to have."""
        if self.group["distribution"] != "erk":
            return dict.fromkeys(self.slots, float(sparsity.clamp(0, 1)))
        targets = self.unit_targets(sparsity)
        return {slot: 1 - int(targets[slot.name]) / max(layout(slot.shape, slot.pattern)[1], 1) for slot in self.slots}

    def select(
        self,
        algorithm: pure.Algorithm,
        starts: Mapping[Slot, Tensor | None],
        grads: Mapping[Slot, Any],
        seed: int,
        step: int,
        drop_fraction: Scalar = 0,
    ) -> dict[Slot, Tensor]:
        """Run ``algorithm`` on the slots of ``starts``, from the masks there or their own.

        Return the new masks, or for a ``SparseLinear`` the new positions. The group's other slots stay as they are.
        """
        sparsity = self.sparsity_at(step)
        if not self._is_global(sparsity):
            targets = self.unit_targets(sparsity)

            def alone(slot: Slot) -> Tensor:
                grad, target = grads.get(slot), targets.get(slot.name)
                if isinstance(slot, LayerSlot):
                    rows = grad if algorithm.reads_grad else None  # otherwise it is the gradient of the values
                    return rewire(slot.contest(rows, seed, step), algorithm, None, drop_fraction).positions
                layer = slot.contest(grad, seed, step, starts[slot])
                return slot.placed(rewire(layer, algorithm, target, drop_fraction).mask)

            return {slot: alone(slot) for slot in starts}
        assert sparsity is not None
        masks = {
            slot: slot.mask if start is None else start for slot, start in starts.items() if isinstance(slot, MaskSlot)
        }
        if not masks:
            return {}
        target = global_target(self._shapes(), sparsity) - sum(slot.kept() for slot in self.slots if slot not in masks)
        if any(map(is_sharded, masks.values())):
            sharded = ShardedLayers(masks, {slot: grads.get(slot) for slot in masks}, seed, step)
            return dict(rewire(sharded, algorithm, target, drop_fraction).masks.items())
        layers = Layers(tuple(slot.contest(grads.get(slot), seed, step, mask) for slot, mask in masks.items()))
        results = rewire(layers, algorithm, target, drop_fraction).layers
        return {slot: slot.placed(layer.mask) for slot, layer in zip(masks, results, strict=True)}

    def next_masks(self, grads: Mapping[Slot, Any], seed: int, step: int) -> dict[Slot, Tensor]:
        """Work out one update. A frozen or unused layer cannot learn a new connection, so it is not rewired."""
        algorithm = self.algorithm
        assert algorithm is not None
        used = any(grads.get(slot) is not None for slot in self.slots)

        def rests(slot: Slot) -> bool:
            if algorithm.grow is None and not algorithm.reads_grad:
                return False
            return not slot.param.requires_grad or (grads.get(slot) is None and (used or algorithm.reads_grad))

        resting = dict.fromkeys(filter(rests, self.slots))
        active = dict.fromkeys(slot for slot in self.slots if slot not in resting)
        masks = self.select(algorithm, active, grads, seed, step, self.schedules()["drop_fraction"](step))
        if resting and not self._is_global(self.sparsity_at(step)):  # they still follow a changing sparsity
            masks.update(self.select(pure.SET, resting, {}, seed, step))
        return masks


def _mask_name(name: str) -> str:
    return name.rpartition(".")[2].removesuffix("_orig") + "_mask"
