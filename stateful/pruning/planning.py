"""Choose the widths and the depth with which a model meets the goal of ``compress``."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from ...pure.checks import check_number, listed
from ...pure.compression import goals, sharing
from ...pure.compression.sharing import Counts, Plan
from ...pure.masks.structure.units import UnitGroup
from ..model.inputs import Inputs
from ..model.report import staying_lines
from ..model.stacks import without_blocks
from . import timing
from .shrinking import shrunk
from .units import Costs, multiply_adds_of


class Goal(NamedTuple):
    """The share of the time, or of the multiply-adds, that may be left."""

    share: float
    is_time: bool

    @classmethod
    def of(cls, speedup: float | None, multiply_adds: float | None) -> "Goal":
        if (speedup is None) == (multiply_adds is None):
            raise ValueError("compress needs exactly one goal: speedup, such as 2, or multiply_adds, such as 0.5.")
        if speedup is not None:
            if check_number("speedup", speedup) <= 1:
                raise ValueError(f"speedup is {speedup}, but must be above 1: 2 means twice as fast.")
            return cls(1 / float(speedup), True)
        share = float(check_number("multiply_adds", multiply_adds))
        if not 0 < share < 1:
            raise ValueError(f"multiply_adds is {multiply_adds}, but must lie between 0 and 1: it is the share left.")
        return cls(share, False)

    def __str__(self) -> str:
        return f"a speed-up of {1 / self.share:.3g}" if self.is_time else f"{self.share:.3g} of the multiply-adds"


class Planner:
    """``settings`` list the counts that the groups may have, and ``blocks`` may go. Time is taken on ``batch``."""

    def __init__(
        self,
        model: nn.Module,
        example: Inputs,
        batch: Inputs,
        groups: Sequence[UnitGroup],
        settings: Sequence[Sequence[Counts]],
        blocks: Sequence[str],
        is_time: bool,
    ) -> None:
        self._model, self._example, self._batch = model, example, batch
        self._groups, self._settings, self._blocks = groups, settings, blocks
        self.work = multiply_adds_of(model, batch)
        extremes = [[sharing.width_of(counts, groups, {}) for counts in (one[0], one[-1])] for one in settings]
        narrowest = sharing.narrowing(extremes, self.work, [])[-1]
        smallest = sharing.narrowing(extremes, self.work, blocks)[-1]
        self._estimate, self._least = goals.Estimate(), smallest.work
        if is_time:
            self._least = self._time_of(smallest)
            its_time = self._time_of(narrowest) if blocks else self._least
            self._estimate = goals.Estimate.through(narrowest, its_time, smallest, self._least)

    def can_reach(self, goal: Goal) -> bool:
        return self._least <= goal.share

    def check_is_reachable(self, goal: Goal, staying: Mapping[str, str]) -> None:
        """``staying`` has the weights that keep their outputs, each with the reason."""
        if self.can_reach(goal):
            return
        shrinking = {one.name for group in self._groups for one in group.slices if self._may_narrow(group)}
        fixed = {name: work for name, work in self.work.items() if work and name not in shrinking}
        fixed = {name: work for name, work in fixed.items() if not sharing.is_within(name, self._blocks)}
        lines = [f"This model cannot reach {goal}. At its smallest it has {goal._replace(share=self._least)}."]
        if fixed:
            largest_first = sorted(fixed, key=fixed.__getitem__, reverse=True)
            share = sum(fixed.values()) / sum(self.work.values())
            lines.append(f"{share:.0%} of its multiply-adds are in {listed(largest_first)}, which cannot shrink.")
        if goal.is_time:
            lines.append("The time of norms, activations and calls stays too. It counts for more in small batches.")
        raise ValueError("\n".join([*lines, *staying_lines(staying)]))

    def plans(self, goal: Goal, costs: Costs) -> list[Plan]:
        """Different plans that meet the goal: by the costs, at one or two depths, and with the groups' costs evened."""
        blocks = sharing.block_costs(self._blocks, self._groups, costs.of_readers)
        paths = goals.paths_to_try(self._paths(costs.of_units, blocks), self._estimate, goal.share)
        paths.append(self._paths(sharing.evened(costs.of_units), blocks)[0])
        plans = {}
        for path in paths:
            plan = goals.by_estimate(path, self._estimate, goal.share)
            if (shape := (*plan.counts.items(), *plan.blocks)) in plans:
                continue
            if goal.is_time:
                plan = goals.by_measuring(path, self._estimate, goal.share, self._time_of)
            plans[shape] = plan
        return list(plans.values())

    def _paths(self, costs: Mapping[str, Tensor], blocks: Mapping[str, float]) -> list[list[Plan]]:
        widths = [[sharing.width_of(counts, self._groups, costs) for counts in one] for one in self._settings]
        return goals.paths_by_depth(widths, self.work, blocks)

    def _may_narrow(self, group: UnitGroup) -> bool:
        return any(one[-1].get(group.name, group.size) < group.size for one in self._settings)

    def _time_of(self, plan: Plan) -> float:
        """As a share of the model's own. It does not depend on which units are kept."""
        narrow = shrunk(self._model, self._example, self._groups, sharing.kept_by(plan.counts, self._groups, {}))
        before, after = timing.seconds_of(self._model, without_blocks(narrow, list(plan.blocks)), self._batch)
        return after / before
