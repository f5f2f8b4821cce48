"""Make a pattern from the way in which a config names it."""

import re
from collections.abc import Mapping
from typing import Any

from ..checks import choose, construct
from ..masks.structure.patterns import Blocks, Channels, InputGroups, NOfM, OutputGroups, Pattern, Unstructured
from ..unit_plan import Units

_PATTERNS: dict[str, Any] = {
    "unstructured": Unstructured,
    "n_of_m": NOfM,
    "blocks": Blocks,
    "channels": Channels,
    "output_groups": OutputGroups,
    "input_groups": InputGroups,
    "units": Units,
}


def pattern_or_units(config: Any) -> Pattern | Units:
    """Read a pattern, ``None``, ``"2:4"``, ``"4x4"``, a name, or ``{"type": name, ...}``."""
    if isinstance(config, Pattern | Units):
        return config
    if config is None:
        return Unstructured()
    if isinstance(config, str) and (short := re.fullmatch(r"\s*(\d+)\s*([:xX])\s*(\d+)\s*", config)):
        return (NOfM if short[2] == ":" else Blocks)(int(short[1]), int(short[3]))
    arguments = dict(config) if isinstance(config, Mapping) else {"type": config}
    cls = choose("pattern, unless it is like '2:4' or '4x4',", arguments.pop("type", None), _PATTERNS)
    return construct("pattern", cls, arguments)
