"""Check the settings of one group, and bring each into one form."""

import copy
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ... import pure
from ...pure.masks.budgets import DISTRIBUTIONS
from ...pure.updates import INIT_METHODS
from ..checks import check_flag, check_keys, check_number, choose, construct
from ..schedules import Constant, Cycling, HyperParameterSchedule, make_hyperparam_schedule, make_update_schedule

ALGORITHMS = {"static": None, "gmp": pure.GMP, "set": pure.SET, "rigl": pure.RIGL}
DEFAULTS: dict[str, Any] = {
    "sparsity": None,
    "algorithm": None,
    "update": None,
    "drop_fraction": 0.3,
    "init_method": None,
    "distribution": "uniform",
    "pattern": None,
    "score": None,
    "rescale": False,
    "packed": False,
    "param_filter": None,
    "exclude": None,
}
_PATTERNS: dict[str, Any] = {
    "unstructured": pure.Unstructured,
    "n_of_m": pure.NOfM,
    "blocks": pure.Blocks,
    "channels": pure.Channels,
    "output_groups": pure.OutputGroups,
    "input_groups": pure.InputGroups,
}


def make_pattern(config: Any) -> pure.Pattern:
    """Make a pattern from a pattern, ``None``, ``"2:4"``, ``"4x4"``, a name, or ``{"type": name, ...}``."""
    if isinstance(config, pure.Pattern):
        return config
    if config is None:
        return pure.Unstructured()
    if isinstance(config, str) and (short := re.fullmatch(r"\s*(\d+)\s*([:xX])\s*(\d+)\s*", config)):
        return (pure.NOfM if short[2] == ":" else pure.Blocks)(int(short[1]), int(short[3]))
    arguments = dict(config) if isinstance(config, Mapping) else {"type": config}
    cls = choose("pattern, unless it is like '2:4' or '4x4',", arguments.pop("type", None), _PATTERNS)
    return construct("pattern", cls, arguments)


def _fraction(key: str, config: Any) -> HyperParameterSchedule:
    try:
        schedule = make_hyperparam_schedule(config)
    except ValueError as error:
        raise ValueError(f"{key}: {error}") from None
    # A schedule may run out of range later, and is clamped there; a start out of range is a mistake.
    for value in schedule.values if isinstance(schedule, Cycling) else [round(float(schedule(0)), 12)]:
        check_number(key, value, 0, 1)
    return copy.deepcopy(schedule) if schedule.state_dict() else schedule  # one with state moves once an update


def adopts(init_method: Any) -> bool:
    """Whether the first masks are taken as they are."""
    return isinstance(init_method, Mapping) or init_method == "from_zeros"


def _check_fixed_sparsity(settings: dict[str, Any]) -> None:
    """N:M is a sparsity too. An algorithm that only prunes may approach it from below."""
    fixed, schedule, algorithm = settings["pattern"].sparsity, settings["sparsity"], settings["algorithm"]
    if isinstance(schedule, Cycling):
        values = schedule.values
    elif algorithm is None or isinstance(schedule, Constant):
        values = [float(schedule(0))]
    else:
        stop = getattr(settings["update"], "stop", None)
        first, last = float(schedule(0)), float(schedule(1 << 40 if stop is None else stop))
        values = [last] if algorithm.grow is None and first <= last else [first, last]
    for value in values:
        if abs(value - fixed) > 1e-6:
            raise ValueError(
                f"sparsity comes to {value:.6g}, but the pattern {settings['pattern']} means {fixed:.6g}. "
                "Leave sparsity out, or make it end there."
            )


def check_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the complete settings, with schedules, an ``Algorithm`` and a ``Pattern`` in place of their configs."""
    check_keys("The sparsity config", given, list(DEFAULTS))
    settings = {**DEFAULTS, **given}
    algorithm, method, score = settings["algorithm"], settings["init_method"], settings["score"]
    if algorithm is not None and not isinstance(algorithm, pure.Algorithm):
        algorithm = choose("algorithm", algorithm, ALGORITHMS)
    if score is not None and not callable(score):
        raise ValueError(f"score is {score!r}, but must be a function from a regrow.pure.ScoreInput to a tensor.")
    if algorithm is not None and score is not None:
        algorithm = replace(algorithm, drop=score, reads_grad=True)
    if algorithm is not None and algorithm.grow is not None and settings["update"] is None:
        raise ValueError("update is missing, but an algorithm that regrows needs one, such as {'freq': 100}.")
    if method is not None and not callable(method) and not isinstance(method, Mapping):
        choices = {name: name for name in INIT_METHODS}
        settings["init_method"] = choose("init_method, unless it is a function or a dict of masks,", method, choices)
    settings.update(
        algorithm=algorithm,
        update=make_update_schedule(settings["update"]),
        drop_fraction=_fraction("drop_fraction", settings["drop_fraction"]),
        distribution=choose("distribution", settings["distribution"], {name: name for name in DISTRIBUTIONS}),
        pattern=make_pattern(settings["pattern"]),
        rescale=check_flag("rescale", settings["rescale"]),
        packed=check_flag("packed", settings["packed"]),
    )
    fixed = settings["pattern"].sparsity
    if settings["sparsity"] is not None:
        settings["sparsity"] = _fraction("sparsity", settings["sparsity"])
        if fixed is not None:
            _check_fixed_sparsity(settings)
    elif not adopts(settings["init_method"]):
        if fixed is None:
            raise ValueError(
                "sparsity is None, but must be a number in [0, 1] or a schedule, unless init_method is 'from_zeros' "
                "or a dict of masks."
            )
        settings["sparsity"] = Constant(fixed)
    return settings
