"""Make a pattern from the way in which a config names it."""

import re
from collections.abc import Mapping
from typing import Any

from .. import pure
from .checks import choose, construct

_PATTERNS: dict[str, Any] = {
    "unstructured": pure.Unstructured,
    "n_of_m": pure.NOfM,
    "blocks": pure.Blocks,
    "channels": pure.Channels,
    "output_groups": pure.OutputGroups,
    "input_groups": pure.InputGroups,
    "units": pure.Units,
}


def pattern_or_units(config: Any) -> pure.Pattern | pure.Units:
    """Read a pattern, ``None``, ``"2:4"``, ``"4x4"``, a name, or ``{"type": name, ...}``."""
    if isinstance(config, pure.Pattern | pure.Units):
        return config
    if config is None:
        return pure.Unstructured()
    if isinstance(config, str) and (short := re.fullmatch(r"\s*(\d+)\s*([:xX])\s*(\d+)\s*", config)):
        return (pure.NOfM if short[2] == ":" else pure.Blocks)(int(short[1]), int(short[3]))
    arguments = dict(config) if isinstance(config, Mapping) else {"type": config}
    cls = choose("pattern, unless it is like '2:4' or '4x4',", arguments.pop("type", None), _PATTERNS)
    return construct("pattern", cls, arguments)
