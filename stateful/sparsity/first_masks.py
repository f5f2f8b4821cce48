"""The masks that a group starts with."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from ... import pure
from ...pure.masks.contest import layout
from ...pure.updates import default_init_method, first_mask_algorithm
from ..tensors import is_sharded, whole
from .budget import Budget
from .settings import adopts
from .sharded import cut_from_first_rank
from .slots import LayerSlot, MaskSlot, Slot


def as_mask(value: Any, slot: Slot, source: str) -> Tensor:
    """Return ``value`` as a bool mask for ``slot``, if it is one, or holds only zeros and ones."""
    if not isinstance(value, Tensor) or value.shape != slot.shape:
        found = f"has shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"is a {type(value).__name__}"
        raise ValueError(
            f"The mask of {slot.name!r} in {source} {found}, but the weight has shape {tuple(slot.shape)}."
        )
    if value.dtype == torch.bool:
        return value
    value = whole(value)
    if not ((value == 0) | (value == 1)).all():
        raise ValueError(f"The mask of {slot.name!r} in {source} is {value.dtype}, with values other than 0 and 1.")
    return value != 0


def check_pattern(mask: Tensor, slot: Slot, source: str, partly_pruned: bool = False) -> None:
    """Refuse a mask that does not have the slot's pattern. ``partly_pruned`` lets N:M be on its way still."""
    if slot.pattern == pure.Unstructured():
        return
    mask = whole(mask)
    units, spread = slot.pattern.unit_mask(mask)
    counts, fixed = units.sum(-1), slot.pattern.sparsity
    if fixed is None or partly_pruned:
        balanced = (counts == counts[:1]).all()
    else:  # a kept weight may happen to be zero, and fewer than n of m is still n:m
        balanced = (counts <= round((1 - fixed) * units.shape[-1])).all()
    if not balanced or not torch.equal(spread(units), mask):
        raise ValueError(
            f"The mask of {slot.name!r} in {source} does not have the pattern {slot.pattern}. "
            "Leave the pattern out, or use init_method='topk' to prune to it."
        )


def _given(slot: MaskSlot, method: Any, sparsity: float | None) -> Tensor:
    if isinstance(method, Mapping):
        names = [name for name in slot.entry.names if name in method]
        if not names:
            raise ValueError(f"init_method has no mask for {slot.name!r}: add one, or name the weight in exclude.")
        value = method[names[0]]
    elif callable(method):
        value = method(whole(slot.param), sparsity)
    else:
        value = whole(slot.param) != 0
    mask = as_mask(value, slot, "init_method")
    if is_sharded(slot.param):
        mask = cut_from_first_rank(mask, slot.param)
    check_pattern(mask, slot, "init_method")
    return slot.placed(mask)


def init_method_of(budget: Budget) -> Any:
    """The group's ``init_method``, or its default."""
    if budget.group["init_method"] is not None:
        return budget.group["init_method"]
    return "topk" if budget.group["score"] is not None else default_init_method(budget.algorithm)


def first_masks(budget: Budget, seed: int, step: int) -> dict[Slot, Tensor]:
    """Work out the masks of the group's dense weights; a ``SparseLinear`` has its own already."""
    method, sparsity = init_method_of(budget), budget.sparsity_at(step)
    _check_layer_counts(budget, sparsity)
    slots = [slot for slot in budget.slots if isinstance(slot, MaskSlot)]
    if adopts(method) or callable(method):
        levels = {} if sparsity is None else budget.layer_sparsities(sparsity)
        return {slot: _given(slot, method, levels.get(slot)) for slot in slots}
    starts: dict[Slot, Tensor] = {slot: torch.ones_like(slot.param, dtype=torch.bool) for slot in slots}
    if sparsity is not None and sparsity <= 0:
        return starts  # no score is needed, and one that reads a gradient has none yet
    score = budget.group["score"] or (budget.algorithm.drop if budget.algorithm else pure.magnitude_score)
    grads: dict[Slot, Any] = {slot: slot.param.grad for slot in slots if method == "topk"}
    return budget.select(first_mask_algorithm(method, score), starts, grads, seed, step)


def _check_layer_counts(budget: Budget, sparsity: Tensor | None) -> None:
    if budget.algorithm is None and adopts(budget.group["init_method"]):
        return
    layers = [slot for slot in budget.slots if isinstance(slot, LayerSlot)]
    targets = budget.unit_targets(sparsity) if layers else {}
    for slot in layers:
        competitions, _, size = layout(slot.shape, slot.pattern)
        if slot.name in targets and (wanted := int(targets[slot.name]) * competitions * size) != slot.kept():
            raise ValueError(
                f"{slot.name!r} is a SparseLinear of {slot.kept()} weights, but the sparsity asks for {wanted}. Give "
                "to_sparse_layers the same config, or use init_method='from_zeros' with no sparsity."
            )


def check_no_harm(budgets: Iterable[Budget], masks: Mapping[Slot, Tensor]) -> None:
    """Refuse a random mask that nobody asked for, where it would cut into a model that looks pruned already."""
    by_chance = [
        budget for budget in budgets if budget.group["init_method"] is None and init_method_of(budget) == "random"
    ]
    slots = [slot for budget in by_chance for slot in budget.slots if slot in masks]
    pruned = [slot for slot in slots if 0 < whole(slot.param).count_nonzero() < 0.9 * slot.shape.numel()]
    if pruned and any(((whole(slot.param) != 0) & ~whole(masks[slot])).any() for slot in slots):
        raise ValueError(
            f"{pruned[0].name!r} looks pruned already, and a random mask would remove weights that are not zero. Set "
            "init_method: 'from_zeros' keeps the zeros as they are, 'topk' prunes the smallest, 'random' goes ahead."
        )
