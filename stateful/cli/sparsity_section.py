"""The section ``sparsity`` of a config: each algorithm's defaults, and changing the algorithm or the number alone."""

import copy
from collections.abc import Collection, Sequence
from typing import Any

from ...pure.config.names import ALGORITHMS
from ...pure.config.sparsity_config import own_keys

Section = dict[str, Any]

_PERIODIC = {"update": {"freq": 25, "stop": "75%"}}
_REGROWING = _PERIODIC | {"drop_fraction": {"type": "cosine", "init": 0.3, "half_period": "75%"}}
_TIMING: dict[str, Section] = {
    "static": {},
    "set": _REGROWING,
    "rigl": _REGROWING,
    "granet": _REGROWING,
    "gmp": _PERIODIC,
    "ste": {},
    "movement": {},
    "acdc": {"total_steps": "100%"},
}
_GRADUAL = ("gmp", "granet", "ste", "movement")  # their sparsity rises from 0
_PATTERN_KEYS = ("pattern", "balance_in_groups", "balance_out_groups")
DEFAULT_SECTION = {"algorithm": "rigl", "sparsity": 0.9, "distribution": "erk", **_REGROWING}


def with_algorithm_defaults(section: Any) -> Any:
    """Fill in each group that names an algorithm."""
    if isinstance(section, list):
        return [with_algorithm_defaults(group) for group in section]
    if isinstance(section, dict) and isinstance(section.get("groups"), list):
        return section | {"groups": with_algorithm_defaults(section["groups"])}
    if not isinstance(section, dict) or (name := _algorithm_of(section)) not in _TIMING:
        return section
    filled = dict(section)
    key = _sparsity_key(section)
    has_pattern = any(one in section for one in _PATTERN_KEYS)
    has_globs = isinstance(section.get("distribution"), dict)
    if not (has_pattern or has_globs or section.get("init_method") == "from_zeros"):
        filled.setdefault(key, DEFAULT_SECTION["sparsity"])
    # The defaults belong together, so a section that has a timing of its own means what it does in sparsify.
    has_schedule = isinstance(section.get(key), dict | list)
    if "update" not in section and "total_steps" not in section and not (has_schedule and name == "gmp"):
        if is_number(filled.get(key)) and not has_pattern:
            filled.setdefault("distribution", DEFAULT_SECTION["distribution"])
        for own, value in _TIMING[name].items():
            filled.setdefault(own, copy.deepcopy(value))
    if name in _GRADUAL and key in filled:
        filled[key] = _rising(filled[key], filled.get("update"))
    if name in _GRADUAL and has_globs:
        by_glob = filled["distribution"]
        filled["distribution"] = {glob: _rising(value, filled.get("update")) for glob, value in by_glob.items()}
    return filled


def for_override(section: Any, path: Sequence[str], value: Any, given: Collection[str]) -> Any:
    """The section to put ``value`` into, at ``path``. ``given`` has the keys that earlier overrides have set in it."""
    if is_number(section):
        section = {"sparsity": section}
    if not isinstance(section, dict):
        return section
    key = path[0].lower()
    if key == "algorithm":
        return _for_algorithm(section, str(value).lower(), given)
    if len(path) > 1 and not isinstance(section.get(key), dict | list):  # it changes a part of a default
        return with_algorithm_defaults(section)
    return section


def _for_algorithm(section: Section, name: str, given: Collection[str]) -> Section:
    """Replace what suits the section's algorithm but not ``name``. The ``given`` keys are the user's, and stay."""
    if name not in _TIMING or name == _algorithm_of(section):
        return section
    obsolete = {key for one in ALGORITHMS.values() for key in own_keys(one)} - set(own_keys(ALGORITHMS[name]))
    if "update" not in _TIMING[name]:
        obsolete.add("update")
    elif section.get("update") == _PERIODIC["update"]:  # so that the new algorithm's defaults come with it
        section = section | {own: value for own, value in _TIMING[name].items() if own not in section}
    kept = {key: value for key, value in section.items() if key != "type" and (key in given or key not in obsolete)}
    key = _sparsity_key(kept)
    if key not in given and isinstance(ramp := kept.get(key), dict) and "final" in ramp:
        is_default = ramp == _rising(ramp["final"], section.get("update"))
        if is_default or name not in _GRADUAL:
            kept[key] = ramp["final"]
    return kept


def with_number(section: Any, number: Any) -> Any:
    """The section with another sparsity: in place of a constant one, or at the end of a schedule."""
    if is_number(section):
        return number
    if section is None:
        section = DEFAULT_SECTION
    if isinstance(section, dict) and "groups" not in section:
        key = _sparsity_key(section)
        if isinstance(old := section.get(key), dict) and "final" in old:
            return section | {key: old | {"final": number}}
        if not isinstance(old, dict | list) and not isinstance(section.get("distribution"), dict):
            return section | {key: number}
    raise ValueError(
        f"--set sparsity={number} changes one number, but the config's sparsity has several. Name one by its whole "
        "path, or replace the section: --set 'sparsity={key: value}'."
    )


def split_seeds(section: Any) -> tuple[Any, list[Any]]:
    """For comparing runs: the section with its algorithms named and without its seeds, and those seeds."""
    if section is None:
        return {"algorithm": "dense", "sparsity": 0}, []
    if is_number(section):
        section = {"sparsity": section}
    elif isinstance(section, dict) and "groups" in section:
        section = section["groups"]
    groups, seeds = [], []
    for group in section if isinstance(section, list) else [section]:
        if isinstance(group, dict):
            rest = {key: value for key, value in group.items() if key not in ("algorithm", "type", "seed")}
            groups.append({"algorithm": group.get("algorithm") or group.get("type") or "static", **rest})
            if group.get("seed") is not None:
                seeds.append(group["seed"])
    return groups[0] if len(groups) == 1 else groups, seeds


def _rising(sparsity: Any, update: Any) -> Any:
    """The cubic schedule from 0 to a number, which ends with the updates."""
    if not is_number(sparsity):
        return sparsity
    stop = "75%"
    if isinstance(update, dict) and isinstance(update.get("steps"), list) and update["steps"]:
        stop = update["steps"][-1]
    elif isinstance(update, dict) and update.get("stop") is not None:
        stop = update["stop"]
    return {"type": "polynomial", "init": 0, "final": sparsity, "stop": stop}


def is_number(value: object) -> bool:
    """A string may be a percentage."""
    return type(value) in (int, float, str)


def _algorithm_of(section: Section) -> str:
    return str(section.get("algorithm", section.get("type")))  # Model Zoo has both spellings


def _sparsity_key(section: Section) -> str:
    return "schedule" if "schedule" in section else "sparsity"
