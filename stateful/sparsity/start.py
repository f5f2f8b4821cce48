"""Add groups to a run, and prune them."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from ...pure import Unstructured
from ...pure.masks.budgets.pruned_layers import why_refills
from ..inplace.tensors import local
from ..inplace.writes import Write, commit
from .first_masks import first_masks, pruning_writes
from .group import Group
from .resume import counts_that_remove
from .run import Run
from .weights import SparseWeight


@torch.no_grad()
def start_groups(run: Run, groups: list[Group], more_writes: list[Write]) -> None:
    """Prune ``groups`` and add them to ``run``. Nothing changes until all first masks are known to be good."""
    masks, targets = first_masks(groups, run.replicas, run.seed, run.count)
    weights = [weight for group in groups for weight in group.weights]
    counts = counts_that_remove(masks)
    guarded = _must_not_be_refilled(groups, masks)

    # A mask that removes nothing may be about to be replaced by a checkpoint's, so the first step judges it.
    removing = {name for names in run.replicas.gather(list(counts)) for name in names}
    judged = [weight for weight in guarded if weight.name in removing]
    refills = [why_refills(weight.name, local(weight.param), local(masks[weight])) for weight in judged]
    if message := run.replicas.first_on_any_rank(refills):
        raise ValueError(message)

    writes = pruning_writes(groups, masks, run.inners)
    writes += [partial(_note_target, weight, targets.get(weight.name)) for weight in weights]
    ranks_agree = run.replicas.several and (run.ranks_agree or not run.groups)
    grown = {"groups": run.groups + groups, "weights": run.weights + weights, "ranks_agree": ranks_agree}
    writes += [partial(vars(run).update, grown), partial(run.check.after_pruning, list(masks), counts, guarded)]
    commit([*writes, run.start_afresh, *more_writes])


def _must_not_be_refilled(groups: list[Group], masks: Mapping[SparseWeight, Tensor]) -> list[SparseWeight]:
    """The weights whose first masks must not keep zeros. Masks that the user gives without a pattern may."""
    guarded = []
    for group in groups:
        config = group.config
        has_pattern = config.units is not None or config.pattern != Unstructured()
        is_given = isinstance(config.init_method, Mapping) or callable(config.init_method)
        if config.keep_zeros and (has_pattern or not is_given):
            guarded += [weight for weight in group.weights if weight in masks]
    return guarded


def _note_target(weight: SparseWeight, target: float | None) -> None:
    """Where no budget has set a target, the weight's own sparsity is it."""
    if target is None:
        target = 1 - weight.count() / max(weight.shape.numel(), 1)
    weight.target = target
