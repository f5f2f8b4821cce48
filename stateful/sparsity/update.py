"""A mask update: read the gradients before the optimizer's step, and afterwards work it out and commit it."""

from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ...pure import plan
from ..host.replicas import Replicas
from ..inplace.tensors import local, local_mask_for
from ..inplace.visit import cloned
from ..inplace.writes import Write, commit
from .group import Group
from .inner import Inner, writes_for
from .weights import Change, Gradient, SparseWeight


class Gradients(NamedTuple):
    by_weight: dict[SparseWeight, Gradient]  # of the groups that are about to update
    finite: bool  # whether all that the update sees of them is
    writes: Sequence[Write] = ()  # which move the algorithms' state on by this step's gradients


def read_gradients(
    due: Sequence[Group], dense: Collection[SparseWeight], inner: Inner | None, replicas: Replicas
) -> Gradients:
    """Read the gradients of the ``due`` groups, before ``inner`` steps. Those of ``dense`` include pruned entries."""
    if not due:
        return Gradients({}, True)
    finite = all(replicas.gather(bool(plan.all_finite(_seen_gradients(due)))))

    def read(weight: SparseWeight) -> Gradient:
        if weight not in dense:
            return Gradient(weight.param.grad)
        return weight.dense_grad(replicas, copy=inner is not None and inner.overwrites_gradient(weight))

    return Gradients({weight: read(weight) for group in due for weight in group.weights}, finite)


def _seen_gradients(due: Sequence[Group]) -> Iterator[Tensor]:
    """This rank's part of each gradient, as the update sees it."""
    for group in due:
        algorithm = group.config.algorithm
        for weight in group.weights:
            grad, mask = weight.param.grad, weight.param_mask()
            if grad is not None and algorithm is not None:
                own_mask = None if mask is None else local_mask_for(grad, mask)
                yield plan.seen_gradient(algorithm, local(grad), own_mask)


def update_masks(
    due: Sequence[Group], gradients: Gradients, seed: int, step: int, inners: Sequence[Inner], replicas: Replicas
) -> None:
    """Update the ``due`` groups, whole or not at all."""
    schedules = [schedule for group in due for schedule in group.config.schedules().values()]
    rollback = [partial(schedule.load_state_dict, cloned(schedule.state_dict())) for schedule in schedules]
    try:
        with torch.inference_mode(False), torch.no_grad():  # what is made here lasts, so it is no inference tensor
            for schedule in schedules:
                schedule.update(True)
            changes, bookkeeping = _work_out(due, gradients, seed, step, inners, replicas)
            writes = [*writes_for(changes, inners), *(inner.after_update for inner in inners), *bookkeeping]
        commit([rollback.clear, *writes])  # once the first write is made, all are
    except BaseException:
        commit(rollback)
        raise


def _work_out(
    due: Sequence[Group], gradients: Gradients, seed: int, step: int, inners: Sequence[Inner], replicas: Replicas
) -> tuple[dict[SparseWeight, Change], list[Write]]:
    """Return each weight's change, and the writes to the groups' counts of updates and the weights' targets."""
    kept: dict[str, Tensor] = {}
    bookkeeping: list[Write] = []
    for group in due:
        masks, targets = group.next_masks(gradients.by_weight, seed, step, inners)
        kept.update(masks)
        bookkeeping += [partial(setattr, one, "target", targets.get(one.name, one.target)) for one in group.weights]
        bookkeeping.append(partial(vars(group).update, updates=group.updates + 1, overdue=False))
    if differing := replicas.differing(kept):
        raise RuntimeError(
            f"The ranks disagree on the new mask of {differing[0]!r}, so their weights or gradients differ. "
            "Wrap the model in DistributedDataParallel, or pass process_group=False for independent runs."
        )
    changed = [weight for group in due for weight in group.weights if weight.name in kept]
    return {weight: weight.prepare_update(kept[weight.name]) for weight in changed}, bookkeeping
