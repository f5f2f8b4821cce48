"""Whether a run of some length gets as sparse as its config says. ``sparsify`` does not know that length."""

from torch.optim import Optimizer

from ...schedules import Exp, stated_values
from ...sparsity import SparsityWrapperOptimizer
from ...sparsity.group import Group
from ...sparsity.optimizer import run_of

_ROUNDING, _NEAR_ITS_LIMIT = 1e-9, 1e-3  # an exponential schedule only approaches its final value


def shortfall(optimizer: Optimizer, steps: int | None = None) -> str | None:
    """Say how the sparsity falls short after ``steps``, by default those that the optimizer has taken, if it does."""
    if not isinstance(optimizer, SparsityWrapperOptimizer):
        return None
    run = run_of(optimizer.sparsity_optimizer)
    steps = run.count if steps is None else steps
    for group in run.groups:
        if group.spec.budget_at(steps).keeps_all:
            return f"step {steps} is in a dense phase of the {group.spec.total_steps} total_steps"
        for schedule in (group.spec.sparsity, *group.spec.by_glob().values()):
            if schedule is None or schedule.state_dict():  # a cycle has no end
                continue
            stated = stated_values(schedule)
            if len(stated) < 2 or stated[-1][0] == "init" or stated[-1][1] == 1:  # it is constant, or names no end
                continue
            final, reached = stated[-1][1], float(schedule(_last_update(group, steps)))
            if reached < final - (_NEAR_ITS_LIMIT if isinstance(schedule, Exp) else _ROUNDING):
                return f"the mask updates up to step {steps} reach a sparsity of {reached:.6g}, not {final:.6g}"
    return None


def _last_update(group: Group, steps: int) -> int:
    latest = min(steps, getattr(group.spec.update, "stop", None) or steps)
    return next((step for step in range(latest, 0, -1) if group.is_due(step)), 0)
