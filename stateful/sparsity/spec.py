"""The settings of one group, checked and brought into one form."""

import copy
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor

from ... import pure
from ...pure import plan
from ...pure.algorithms import Score
from ...pure.checks import check_flag, check_integer, check_keys, check_number, choose, construct
from ...pure.config.checks import (
    check_algorithm_settings,
    check_has_update,
    check_pattern_sparsity,
    check_phases_have_sparsity,
)
from ...pure.masks.budgets.shares import DISTRIBUTIONS, Budget, Distribution
from ...pure.optimizers.learning_rate import power_of
from ...pure.schedules.checks import check_is_constant, check_is_reached, schedule_needs_algorithm
from ...pure.unit_plan import Units, check_unit_settings
from ..schedules import (
    Constant,
    Cycling,
    FreqSchedule,
    HyperParameterSchedule,
    ListSchedule,
    UpdateSchedule,
    make_hyperparam_schedule,
    make_update_schedule,
    stated_values,
)


class BuiltIn(NamedTuple):
    """An algorithm that a config can name: its spelling in messages, and the keys that not all algorithms take."""

    name: str
    algorithm: pure.Algorithm | None
    own_keys: tuple[str, ...]


ALGORITHMS = {
    one.name.lower(): one
    for one in (
        BuiltIn("Static", None, ()),
        BuiltIn("GMP", pure.GMP, ("update",)),
        BuiltIn("SET", pure.SET, ("update", "drop_fraction")),
        BuiltIn("RigL", pure.RIGL, ("update", "drop_fraction")),
        BuiltIn("STE", pure.STE, ("update", "decay")),
        BuiltIn("Movement", pure.MOVEMENT, ("update", "decay")),
        BuiltIn("GraNet", pure.GRANET, ("update", "drop_fraction")),
        BuiltIn("ACDC", pure.ACDC, ("total_steps",)),
    )
}
DEFAULTS: dict[str, Any] = {
    "sparsity": None,
    "algorithm": None,
    "update": None,
    "drop_fraction": 0.3,
    "decay": 0.0,
    "total_steps": None,
    "init_method": None,
    "distribution": "uniform",
    "max_sparsity": None,
    "pattern": None,
    "units": None,
    "example": None,
    "multiple_of": None,
    "score": None,
    "rescale": False,
    "scale_lr": False,
    "packed": False,
    "keep_zeros": True,
    "param_filter": None,
    "exclude": None,
}
NEEDS_A_MODEL = "The pattern 'units' needs a whole model: give it to sparsify or prune, with an example."
_PATTERNS: dict[str, Any] = {
    "unstructured": pure.Unstructured,
    "n_of_m": pure.NOfM,
    "blocks": pure.Blocks,
    "channels": pure.Channels,
    "output_groups": pure.OutputGroups,
    "input_groups": pure.InputGroups,
    "units": Units,
}


def make_pattern(config: Any) -> pure.Pattern:
    """Make one weight's pattern from a pattern, ``None``, ``"2:4"``, ``"4x4"``, a name, or ``{"type": name, ...}``."""
    if isinstance(pattern := _pattern_or_units(config), Units):
        raise ValueError(NEEDS_A_MODEL)
    return pattern


def _pattern_or_units(config: Any) -> pure.Pattern | Units:
    if isinstance(config, pure.Pattern | Units):
        return config
    if config is None:
        return pure.Unstructured()
    if isinstance(config, str) and (short := re.fullmatch(r"\s*(\d+)\s*([:xX])\s*(\d+)\s*", config)):
        return (pure.NOfM if short[2] == ":" else pure.Blocks)(int(short[1]), int(short[3]))
    arguments = dict(config) if isinstance(config, Mapping) else {"type": config}
    cls = choose("pattern, unless it is like '2:4' or '4x4',", arguments.pop("type", None), _PATTERNS)
    return construct("pattern", cls, arguments)


@dataclass(frozen=True, eq=False)
class GroupSpec:
    """A group's settings, with schedules, an ``Algorithm`` and a ``Pattern`` in place of their configs.

    The pattern ``"units"`` is held in ``units``. It spans the weights, each of which has no ``pattern`` of its own.
    """

    sparsity: HyperParameterSchedule | None
    algorithm: pure.Algorithm | None
    update: UpdateSchedule
    drop_fraction: HyperParameterSchedule
    decay: float
    total_steps: int | None
    init_method: str | Mapping[str, Tensor] | Callable[[Tensor, float], Tensor] | None
    distribution: Distribution
    max_sparsity: float | None
    pattern: pure.Pattern
    units: Units | None
    example: Any
    multiple_of: int | None
    score: Score | None
    rescale: bool
    scale_lr: float
    packed: bool
    keep_zeros: bool
    param_filter: Any
    exclude: Any

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "GroupSpec":
        """Parse each setting by itself. Other keys, such as those that a user keeps in a live group, are left out."""
        settings = {key: given.get(key, default) for key, default in DEFAULTS.items()}
        algorithm, method, score = settings["algorithm"], settings["init_method"], settings["score"]
        if algorithm is not None and not isinstance(algorithm, pure.Algorithm):
            algorithm = choose("algorithm", algorithm, ALGORITHMS).algorithm
        if score is not None and not callable(score):
            raise ValueError(f"score is {score!r}, but must be a function from a regrow.pure.ScoreInput to a tensor.")
        if method is not None and not callable(method) and not isinstance(method, Mapping):
            choices = {name: name for name in plan.INIT_METHODS}
            method = choose("init_method, unless it is a function or a dict of masks,", method, choices)
        cap, total_steps = settings["max_sparsity"], settings["total_steps"]
        settings.update(
            sparsity=None if settings["sparsity"] is None else _schedule("sparsity", settings["sparsity"]),
            algorithm=plan.with_score(algorithm, score),
            update=make_update_schedule(settings["update"]),
            drop_fraction=_schedule("drop_fraction", settings["drop_fraction"]),
            decay=float(check_number("decay", settings["decay"], 0)),
            total_steps=None if total_steps is None else check_integer("total_steps", total_steps, 1),
            init_method=method,
            distribution=_distribution(settings["distribution"]),
            max_sparsity=None if cap is None else float(check_number("max_sparsity", cap, 0, 1)),
            pattern=_pattern_or_units(settings["pattern"]),
            rescale=check_flag("rescale", settings["rescale"]),
            scale_lr=power_of(settings["scale_lr"]),
            packed=check_flag("packed", settings["packed"]),
            keep_zeros=check_flag("keep_zeros", settings["keep_zeros"]),
        )
        if isinstance(settings["pattern"], Units):
            settings.update(units=settings["pattern"], pattern=pure.Unstructured())
        spec = cls(**settings)
        check_algorithm_settings(spec.algorithm, spec.decay, spec.total_steps)
        for key in ("packed", "rescale"):
            if settings[key] and spec.algorithm is not None and spec.algorithm.latent:
                raise ValueError(f"{key} is True, but this algorithm trains dense latent weights: leave {key} out.")
        return _with_unit_settings(spec, given.get("algorithm"))

    @property
    def planner(self) -> plan.Planner:
        """What decides the masks."""
        return plan if self.units is None else self.units

    def schedules(self) -> dict[str, HyperParameterSchedule]:
        """The schedules that may have state, by key."""
        return {**({} if self.sparsity is None else {"sparsity": self.sparsity}), "drop_fraction": self.drop_fraction}

    def budget_at(self, step: int) -> Budget:
        sparsity = plan.fraction_at(self.sparsity, step)
        return plan.budget_at(step, sparsity, self.distribution, self.max_sparsity, self.algorithm, self.total_steps)

    def by_glob(self) -> Mapping[str, HyperParameterSchedule]:
        """The sparsities that ``distribution`` gives by glob, if it does."""
        return self.distribution if isinstance(self.distribution, Mapping) else {}

    def why_not_compressed(self) -> str | None:
        """Why these settings cannot train a sparse layer, if they cannot."""
        if self.units is not None:
            return "it loses whole units, which shrink removes"
        given = [*self.by_glob().values(), *([] if self.sparsity is None else [self.sparsity])]
        kind = None if not given else "constant" if all(isinstance(one, Constant) for one in given) else "scheduled"
        return plan.why_not_compressed(self.algorithm, kind, self.distribution, self.pattern)


def _with_unit_settings(spec: GroupSpec, algorithm: Any) -> GroupSpec:
    """Settle what only the pattern ``"units"`` has. It keeps the best units by default, whatever the algorithm."""
    if spec.units is None:
        for key in ("example", "multiple_of"):
            if getattr(spec, key) is not None:
                raise ValueError(f"{key} is set, but only the pattern 'units' uses it: leave {key} out.")
        return spec
    name = next((name for name, known in ALGORITHMS.items() if known.algorithm == algorithm), algorithm)
    check_unit_settings(repr(name), spec.algorithm, spec.distribution, spec.init_method)
    for key in ("rescale", "scale_lr"):
        if getattr(spec, key):
            raise ValueError(f"{key} is set, but the pattern 'units' leaves smaller dense layers: leave {key} out.")
    if spec.pattern != pure.Unstructured():
        raise ValueError(f"pattern is {spec.pattern}, but the group prunes units: call sparsify again to change that.")
    if spec.multiple_of is not None:
        spec = replace(spec, units=replace(spec.units, multiple_of=check_integer("multiple_of", spec.multiple_of, 1)))
    return replace(spec, init_method="topk" if spec.init_method is None else spec.init_method)


def _schedule(key: str, config: Any) -> HyperParameterSchedule:
    try:
        return make_hyperparam_schedule(config)
    except ValueError as error:
        raise ValueError(f"{key}: {error}") from None


def _distribution(config: Any) -> Distribution:
    if callable(config):
        return config
    if not isinstance(config, Mapping):
        return choose(
            "distribution, unless it is a dict or a function,", config, {name: name for name in DISTRIBUTIONS}
        )
    if not config or not all(isinstance(glob, str) for glob in config):
        raise ValueError(f"distribution is {config!r}, but as a dict it must hold sparsities by glob.")
    schedules = {glob: _schedule(f"distribution[{glob!r}]", value) for glob, value in config.items()}
    for glob, schedule in schedules.items():
        if schedule.state_dict():
            raise ValueError(
                f"distribution[{glob!r}] is a schedule with state, such as a list. Give those weights a config of "
                "their own, with that schedule as its sparsity."
            )
    return schedules


def check_settings(given: Mapping[str, Any]) -> GroupSpec:
    """Parse the settings of a new group, and refuse those that do not go together."""
    check_keys("The sparsity config", given, list(DEFAULTS))
    spec = GroupSpec.parse(given)
    check_has_update(spec.algorithm, given.get("update"))
    if spec.sparsity is None and not plan.adopts(spec.init_method) and not spec.by_glob():
        spec = replace(spec, sparsity=Constant(plan.implied_sparsity(spec.pattern)))
    check_phases_have_sparsity(spec.algorithm, spec.sparsity is not None or bool(spec.by_glob()))
    own_schedules: dict[str, Any] = {}
    by_glob = {f"distribution[{glob!r}]": schedule for glob, schedule in spec.by_glob().items()}
    for key, schedule in {**spec.schedules(), **by_glob}.items():
        # A formula may run out of range later, and is clamped there. A value that was written down is a mistake.
        for value in schedule.values if isinstance(schedule, Cycling) else [round(float(schedule(0)), 12)]:
            check_number(key, value, 0, 1)
            plan.check_below_cap(value, None if key == "drop_fraction" else spec.max_sparsity)
        for argument, value in stated_values(schedule):
            check_number(f"The {key} schedule's {argument}", value, 0, 1)
        if schedule.state_dict():  # it moves at each update of its group, so no two groups may share it
            own_schedules[key] = copy.deepcopy(schedule)
    if spec.sparsity is not None and spec.pattern.sparsity is not None:
        for first, last in _first_and_last(spec, spec.sparsity):
            check_pattern_sparsity(spec.pattern, spec.algorithm, first, last)
    for key, sparsity in {"sparsity": spec.sparsity, **by_glob}.items():
        if sparsity is not None and not isinstance(sparsity, Constant):
            _check_is_followed(key, sparsity, spec)
    return replace(spec, **own_schedules)


def _check_is_followed(key: str, sparsity: HyperParameterSchedule, spec: GroupSpec) -> None:
    if spec.algorithm is not None:
        check_is_reached(key, sparsity, _last_update(spec.algorithm, spec), spec.max_sparsity)
    elif isinstance(sparsity, Cycling) and len(set(sparsity.values)) > 1:
        raise schedule_needs_algorithm(key)
    else:
        check_is_constant(key, sparsity)


def _last_update(algorithm: pure.Algorithm, spec: GroupSpec) -> int | None:
    """The step of the last mask update, unless updates never stop or a user's own schedule decides."""
    update = spec.update
    if algorithm.is_dense_step is not None and spec.total_steps is not None:
        return plan.last_phase_change(algorithm.is_dense_step, spec.total_steps)
    if type(update) is FreqSchedule and update.stop is not None:
        return plan.last_periodic_update(algorithm, update.freq, update.start, update.stop)
    return update.stop if type(update) is ListSchedule else None


def _first_and_last(spec: GroupSpec, sparsity: HyperParameterSchedule) -> list[tuple[float, float]]:
    """The sparsity at the first and the last update. Each value of a cycle may be either."""
    if isinstance(sparsity, Cycling):
        return [(value, value) for value in sparsity.values]
    stop = 0 if spec.algorithm is None else getattr(spec.update, "stop", None)
    return [(float(sparsity(0)), float(sparsity(1 << 40 if stop is None else stop)))]
