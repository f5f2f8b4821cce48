"""Find the plans that meet a goal. A goal is the share of the time, or of the multiply-adds, that may be left."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from .sharing import Plan, Width, Work, narrowing

_TOLERANCE = 0.03  # of a measured time
_MOST_TRIES = 6
_TIMING_ERROR = 0.01  # the standard error of a ratio of times, at which timing stops
_FEWEST_ROUNDS, _MOST_ROUNDS = 5, 200
_MOST_SECONDS = 10.0
_DOUBTFUL_RATIO = 3  # of two plans' estimated costs. Below it, measuring decides between them.


class Estimate(NamedTuple):
    """What is left under a plan, as a straight line in its multiply-adds and its blocks."""

    per_work: float = 1.0
    per_block: float = 0.0  # beyond its multiply-adds: norms, activations and calls

    @classmethod
    def through(cls, narrowest: Plan, its_time: float, smallest: Plan, least_time: float) -> "Estimate":
        """The line through the model itself, its narrowest form, and that without any block that can go."""
        per_work = max((1 - its_time) / (1 - narrowest.work), 0.1) if narrowest.work < 1 else 1.0
        unexplained = cls(per_work).of(smallest) - least_time
        return cls(per_work, max(unexplained, 0) / max(len(smallest.blocks), 1))

    def of(self, plan: Plan) -> float:
        return max(1 - self.per_work * (1 - plan.work) - self.per_block * len(plan.blocks), 1e-9)


def paths_by_depth(settings: Sequence[Sequence[Width]], work: Work, blocks: Mapping[str, float]) -> list[list[Plan]]:
    """For each number of removed blocks, from none on, a list of ever smaller plans that ends with the smallest of all.

    ``blocks`` has the cost of each, cheapest first.
    """
    paths = []
    for count, cost in enumerate(accumulate(blocks.values(), initial=0.0)):
        plans = narrowing(settings, work, list(blocks)[:count])
        paths.append([plan._replace(cost=plan.cost + cost) for plan in plans])
    return [path + [later[-1] for later in paths[index + 1 :]] for index, path in enumerate(paths)]


def paths_to_try(paths: Sequence[list[Plan]], estimate: Estimate, goal: float) -> list[list[Plan]]:
    """Of :func:`paths_by_depth`, the one that is estimated to meet the goal best, and perhaps that at full depth."""
    reached = [by_estimate(path, estimate, goal) for path in paths]
    best = min(range(len(paths)), key=lambda index: reached[index].cost)
    if best and reached[0].cost < _DOUBTFUL_RATIO * reached[best].cost:
        return [paths[0], paths[best]]
    return [paths[best]]


def by_estimate(path: Sequence[Plan], estimate: Estimate, goal: float) -> Plan:
    return path[_first_within(path, estimate, goal)]


def by_measuring(path: Sequence[Plan], estimate: Estimate, goal: float, measure: Callable[[Plan], float]) -> Plan:
    """The plan whose measured time is nearest to the goal. Each measurement corrects the estimate for the next."""
    found: dict[int, float] = {}
    first, last, error = 0, len(path) - 1, 1.0
    while first <= last and len(found) < _MOST_TRIES:
        index = first + _first_within(path[first : last + 1], estimate, goal / error)
        found[index] = measure(path[index])
        if abs(found[index] / goal - 1) <= _TOLERANCE:
            break
        error = found[index] / estimate.of(path[index])
        if found[index] > goal:
            first = index + 1
        else:
            last = index - 1

    def miss(index: int) -> tuple[bool, float]:
        return found[index] > goal * (1 + _TOLERANCE), abs(math.log(found[index] / goal))

    return path[min(found, key=miss)]


def is_timed_enough(rounds: Sequence[tuple[float, float]]) -> bool:
    """Whether ``rounds``, each with the seconds of two models, give their ratio precisely, or have taken too long."""
    if len(rounds) >= 3 and sum(map(sum, rounds)) > _MOST_SECONDS:
        return True
    if len(rounds) < _FEWEST_ROUNDS:
        return False
    ratios = [math.log(after / before) for before, after in rounds[1:]]  # the first round warms up
    return len(rounds) >= _MOST_ROUNDS or statistics.stdev(ratios) <= _TIMING_ERROR * len(ratios) ** 0.5


def typical_seconds(rounds: Sequence[tuple[float, float]]) -> tuple[float, float]:
    """The first model's median, and the second's by the median ratio, which a drift in the machine's speed leaves."""
    first = statistics.median(before for before, _ in rounds)
    return first, first * statistics.median(after / before for before, after in rounds)


def _first_within(path: Sequence[Plan], estimate: Estimate, goal: float) -> int:
    return next((index for index, plan in enumerate(path) if estimate.of(plan) <= goal + 1e-12), len(path) - 1)
