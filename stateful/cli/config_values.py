"""Walk the values of a config: change each one, resolve its percentages, or compare two configs."""

import math
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

Config = dict[str, Any]
KeyPath = tuple[str, ...]

VERBATIM = {"args", "target", "path", "weights", "code_folder", "param_filter", "exclude"}
"""The keys whose values keep their letter case, and in which no percentage is resolved."""

_TIME_SCALES = {"half_period", "timescale"}  # these may be longer than the run
_PERIODS = {"freq", *_TIME_SCALES, "validate_every", "checkpoint_every"}
_STEP_COUNTS = {"start", "stop", "steps", "total_steps", "milestones", *_PERIODS}
_PERCENTAGE = re.compile(r"(\d+\.?\d*|\.\d+)\s*%", re.ASCII)


def map_values(node: Any, change: Callable[[KeyPath, Any], Any], path: KeyPath = ()) -> Any:
    """Copy dicts and lists, with ``change(path, value)`` in place of each other value."""
    if isinstance(node, dict):
        return {key: map_values(item, change, (*path, str(key))) for key, item in node.items()}
    if isinstance(node, list):
        return [map_values(item, change, (*path, str(index))) for index, item in enumerate(node)]
    return change(path, node)


def resolve_shares(config: Config, steps: int | None) -> Config:
    """Replace each percentage: by that share of ``steps`` where a step count is due, and elsewhere by a fraction.

    Without ``steps``, the shares of the run stay as they are.
    """

    def resolve(path: KeyPath, value: Any) -> Any:
        match = isinstance(value, str) and _PERCENTAGE.fullmatch(value)
        if not match or VERBATIM.intersection(path):
            return value
        key = [part for part in path if not part.isdigit()][-1]
        share = Fraction(match[1]) / 100
        if key not in _STEP_COUNTS:
            return float(share)
        if steps is None:
            return value
        if share > 1 and key not in _TIME_SCALES:
            raise ValueError(f"{key} is {value!r}, but a share of the run must be from 0% to 100%.")
        rounded = math.floor(share * steps + Fraction(1, 2))
        return max(rounded, 1) if key in _PERIODS and share else rounded

    return map_values(config, resolve)


def first_difference(ours: Any, theirs: Any, path: KeyPath = ()) -> str | None:
    """Say which key first differs between our config and an earlier one. A missing key is the same as null."""
    if not (isinstance(ours, dict) and isinstance(theirs, dict)):
        return None if ours == theirs else f"{'.'.join(path)} is {ours!r}, but was {theirs!r}"
    for key in ours | theirs:
        if difference := first_difference(ours.get(key), theirs.get(key), (*path, str(key))):
            return difference
    return None
