"""The algorithms and patterns that a config can name."""

import re
from collections.abc import Mapping
from typing import Any

from ..algorithms import ACDC, GMP, GRANET, MOVEMENT, RIGL, SET, STE, Algorithm
from ..checks import choose, construct
from ..masks.structure.patterns import Blocks, Channels, InputGroups, NOfM, OutputGroups, Pattern, Unstructured
from ..unit_plan import Units

ALGORITHMS = {
    "static": None,
    "gmp": GMP,
    "set": SET,
    "rigl": RIGL,
    "ste": STE,
    "movement": MOVEMENT,
    "granet": GRANET,
    "acdc": ACDC,
}
_PATTERNS: dict[str, Any] = {
    "unstructured": Unstructured,
    "n_of_m": NOfM,
    "blocks": Blocks,
    "channels": Channels,
    "output_groups": OutputGroups,
    "input_groups": InputGroups,
    "units": Units,
}


def as_algorithm(config: Any) -> Algorithm | None:
    """Read an algorithm or its name. Masks that never change have none."""
    if config is None or isinstance(config, Algorithm):
        return config
    return choose("algorithm", config, ALGORITHMS)


def as_pattern(config: Any) -> Pattern | Units:
    """Read a pattern, ``None``, ``"2:4"``, ``"4x4"``, a name, or ``{"type": name, ...}``."""
    if isinstance(config, Pattern | Units):
        return config
    if config is None:
        return Unstructured()
    if isinstance(config, str) and (short := re.fullmatch(r"\s*(\d+)\s*([:xX])\s*(\d+)\s*", config)):
        first, sign, second = short.groups()
        cls = NOfM if sign == ":" else Blocks
        return cls(int(first), int(second))
    arguments = dict(config) if isinstance(config, Mapping) else {"type": config}
    cls = choose("pattern, unless it is like '2:4' or '4x4',", arguments.pop("type", None), _PATTERNS)
    return construct("pattern", cls, arguments)
