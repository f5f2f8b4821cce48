"""The part of a report that says what ``shrink`` will leave."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from ...pure.checks import listed
from ...pure.unit_plan import Units

NOT_SELECTED = "the config does not select it"


def count_units(patterns: Sequence[Units], masks: Mapping[str, Tensor]) -> tuple[dict[str, Any], dict[str, str]]:
    """For each group its kind and its units before and after pruning, and why other layers keep all of theirs."""
    counts: dict[str, tuple[str, int, int]] = {}
    staying: dict[str, str] = {}
    pruned: set[str] = set()
    for pattern in patterns:
        kept = pattern.kept_units(masks)
        counts |= {group.name: (group.kind, group.size, int(kept[group.name].sum())) for group in pattern.groups}
        pruned |= {name for group in pattern.groups for name in group.producers()} - dict(pattern.staying).keys()
        # One entry of a list of configs knows the reason, and the others only that they leave the weight alone.
        staying |= {name: why for name, why in pattern.staying if name not in staying or why != NOT_SELECTED}
    return counts, {name: why for name, why in staying.items() if name not in pruned}


def staying_lines(staying: Mapping[str, str]) -> Iterator[str]:
    """One line for each reason, with the weights that it concerns."""
    by_reason = defaultdict(list)
    for name, why in staying.items():
        by_reason[why].append(name)
    return (f"The units of {listed(names)} stay: {why}." for why, names in by_reason.items())
