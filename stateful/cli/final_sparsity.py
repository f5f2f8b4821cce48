"""Whether a run of some length gets as sparse as its config says. ``sparsify`` does not know that length."""

import copy

from torch.optim import Optimizer

from ...pure.schedules.checks import check_is_reached
from ..schedules import Constant
from ..sparsity import SparsityWrapperOptimizer
from ..sparsity.group import Group
from ..sparsity.optimizer import run_of


def shortfall(optimizer: Optimizer, steps: int | None = None) -> str | None:
    """Say how the sparsity falls short after ``steps``, by default those that the optimizer has taken, if it does."""
    if not isinstance(optimizer, SparsityWrapperOptimizer):
        return None
    run = run_of(optimizer.sparsity_optimizer)
    steps = run.count if steps is None else steps
    for group in run.groups:
        if group.spec.budget_at(steps).keeps_all:
            return f"Step {steps} is in a dense phase, since total_steps is {group.spec.total_steps}."
        by_glob = {f"distribution[{glob!r}]": schedule for glob, schedule in group.spec.by_glob().items()}
        for key, schedule in {"sparsity": group.spec.sparsity, **by_glob}.items():
            if schedule is None or isinstance(schedule, Constant):
                continue
            try:
                check_is_reached(key, schedule, _last_update(group, steps), None)
            except ValueError as error:
                return str(error)
    return None


def _last_update(group: Group, steps: int) -> int:
    """The step of the last mask update that is made, or 0 if there is none."""
    as_planned = copy.copy(group)
    as_planned.overdue = False
    latest = min(steps, getattr(group.spec.update, "stop", None) or steps)
    updates = (step for step in range(latest, 0, -1) if as_planned.is_due(step))
    if group.overdue:
        next(updates, None)
    return next(updates, 0)
