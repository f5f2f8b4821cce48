"""Whether a run of some length gets as sparse as its config says. ``sparsify`` does not know that length."""

from torch.optim import Optimizer

from ...pure.config.checks import check_is_reached
from ...pure.config.timing import last_update
from ...pure.schedules.values import is_constant
from ..sparsity import SparsityWrapperOptimizer
from ..sparsity.optimizer import run_of


def shortfall(optimizer: Optimizer, steps: int | None = None) -> str | None:
    """Say how the sparsity falls short after ``steps``, by default those that the optimizer has taken, if it does."""
    if not isinstance(optimizer, SparsityWrapperOptimizer):
        return None
    run = run_of(optimizer.sparsity_optimizer)
    steps = run.count if steps is None else steps
    for group in run.groups:
        config = group.config
        if config.budget_at(steps).dense:
            return f"Step {steps} is in a dense phase, since total_steps is {config.total_steps}."
        if all(map(is_constant, config.sparsities().values())):
            continue
        last = last_update(config, steps)
        if last and group.overdue:  # that one has not been made
            last = last_update(config, last - 1)
        try:
            check_is_reached(config, last)
        except ValueError as error:
            return str(error)
    return None
