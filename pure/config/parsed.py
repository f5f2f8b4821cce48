"""A config's settings in the one form that the drivers read."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypeAlias

from torch import Tensor

from .. import plan
from ..algorithms import Algorithm, Score
from ..algorithms.scores import may_read_grad
from ..checks import check_flag, check_integer, check_number, choose
from ..masks.budgets.shares import DISTRIBUTIONS, Budget, Distribution, reads_weights
from ..masks.structure.patterns import Pattern, Unstructured
from ..optimizers.learning_rate import power_of
from ..scalars import Step, as_int
from ..schedules.updates import make_update_schedule
from ..schedules.values import HyperParameterSchedule, Scheduled, as_schedule, follows_updates, fraction_at, is_constant
from ..unit_plan import Units
from .names import as_algorithm, as_pattern

InitMethod: TypeAlias = str | Mapping[str, Tensor] | Callable[[Tensor, float], Tensor]
Updates: TypeAlias = Tensor | bool | Callable[[Tensor], Tensor | bool]

_INIT_METHODS = ("random", "topk", "checkerboard", "from_zeros")


@dataclass(frozen=True, eq=False)
class ParsedConfig:
    """The settings of a ``SparsityConfig``, with schedules, an ``Algorithm`` and a ``Pattern`` in place of spellings.

    The pattern ``"units"`` is held in ``units``. It spans the weights, each of which has no ``pattern`` of its own.
    The functional driver puts its arguments in place of ``sparsity``, ``update`` and ``drop_fraction``.
    """

    sparsity: Scheduled | None = None
    algorithm: Algorithm | None = None
    update: Updates | None = None
    drop_fraction: Scheduled = 0.3
    decay: float = 0.0
    total_steps: int | None = None
    init_method: InitMethod | None = None
    distribution: Distribution = "uniform"
    max_sparsity: float | None = None
    pattern: Pattern = field(kw_only=True)  # torch 2.11 cannot compile a default that is an object
    units: Units | None = None
    example: Any = None
    multiple_of: int | None = None
    score: Score | None = None
    rescale: bool = False
    scale_lr: float = 0.0
    packed: bool = False
    keep_zeros: bool = True
    param_filter: Any = None
    exclude: Any = None

    @property
    def by_glob(self) -> Mapping[str, Scheduled]:
        """The sparsities that ``distribution`` gives by glob, if it does."""
        return self.distribution if isinstance(self.distribution, Mapping) else {}

    @property
    def is_latent(self) -> bool:
        return self.algorithm is not None and self.algorithm.latent

    def sparsities(self) -> dict[str, Scheduled]:
        """Each sparsity that is set, under the name by which a message calls it."""
        found = {f"distribution[{glob!r}]": value for glob, value in self.by_glob.items()}
        if self.sparsity is None:
            return found
        return {"sparsity": self.sparsity, **found}

    def schedules(self) -> dict[str, HyperParameterSchedule]:
        """The schedules that may have state, by key."""
        settings = {"sparsity": self.sparsity, "drop_fraction": self.drop_fraction}
        return {key: value for key, value in settings.items() if isinstance(value, HyperParameterSchedule)}

    def budget_at(self, step: Step) -> Budget:
        """The budget at ``step``. Under sparsities by glob, the other layers have ``sparsity``, or else stay dense."""
        sparsity = None if self.sparsity is None else fraction_at(self.sparsity, step)
        distribution = self.distribution
        if self.by_glob:
            distribution = {glob: fraction_at(value, step) for glob, value in self.by_glob.items()}
            if sparsity is None:
                sparsity = 0.0
        is_dense = None
        if self.algorithm is not None and self.algorithm.is_dense_step is not None and self.total_steps is not None:
            is_dense = self.algorithm.is_dense_step(as_int(step), self.total_steps)
        return Budget(sparsity, distribution, self.max_sparsity, is_dense)

    def why_not_compressed(self) -> str | None:
        """Why these settings cannot train a sparse layer, which stores only its kept weights, if they cannot."""
        algorithm, sparsities = self.algorithm, self.sparsities().values()
        if self.units is not None:
            return "it loses whole units, which shrink removes"
        if algorithm is None:
            return None
        if algorithm.prunes or algorithm.state or algorithm.is_dense_step is not None:
            return "only Static, and an algorithm without state that drops and grows as SET and RigL do, can train it"
        if not all(map(is_constant, sparsities)):
            return "a scheduled sparsity changes the count of its weights"
        if sparsities and reads_weights(self.distribution):
            budget = "a distribution function" if callable(self.distribution) else f"a {self.distribution} budget"
            return f"{budget} changes the count of its weights"
        if self.pattern != Unstructured():
            return "a sparse layer cannot follow a pattern when it regrows"
        return None


GROUP_KEYS = tuple(one.name for one in fields(ParsedConfig))


def parse(given: Mapping[str, Any]) -> ParsedConfig:
    """Read each of ``GROUP_KEYS`` that is set, and refuse settings that no step could follow.

    Other keys are passed over, such as those that a user keeps in a live parameter group.
    """
    settings = {key: given[key] for key in GROUP_KEYS if given.get(key) is not None}
    settings.setdefault("drop_fraction", ParsedConfig.drop_fraction)
    for key, read in _READERS.items():
        if key in settings:
            settings[key] = read(settings[key])
    if isinstance(settings.get("pattern"), Units):
        settings["units"] = settings.pop("pattern")
    settings.setdefault("pattern", Unstructured())
    config = ParsedConfig(**settings)
    if config.algorithm is not None and config.score is not None:
        reads_grad = config.algorithm.reads_grad or may_read_grad(config.score)
        config = replace(config, algorithm=replace(config.algorithm, drop=config.score, reads_grad=reads_grad))
    _check_algorithm_settings(config)
    if config.units is not None:
        return _with_unit_settings(config, config.units)
    for key in ("example", "multiple_of"):
        if key in settings:
            raise ValueError(f"{key} is set, but only the pattern 'units' uses it: leave {key} out.")
    if config.pattern.sparsity is not None and not config.sparsities() and not plan.adopts(config.init_method):
        return replace(config, sparsity=as_schedule(config.pattern.sparsity))
    return config


def _schedule(key: str, config: Any) -> HyperParameterSchedule:
    try:
        return as_schedule(config)
    except ValueError as error:
        raise ValueError(f"{key}: {error}") from None


def _distribution(config: Any) -> Distribution:
    if callable(config):
        return config
    if not isinstance(config, Mapping):
        names = {name: name for name in DISTRIBUTIONS}
        return choose("distribution, unless it is a dict or a function,", config, names)
    if not config or [glob for glob in config if not isinstance(glob, str)]:
        raise ValueError(f"distribution is {config!r}, but as a dict it must hold sparsities by glob.")
    by_glob = dict(config)
    for glob, value in config.items():
        if isinstance(value, Tensor):  # it may differ between the members of a sweep
            continue
        by_glob[glob] = _schedule(f"distribution[{glob!r}]", value)
        if follows_updates(by_glob[glob]):
            raise ValueError(
                f"distribution[{glob!r}] is a schedule with state, such as a list. Give those weights a config of "
                "their own, with that schedule as its sparsity."
            )
    return by_glob


def _init_method(config: Any) -> InitMethod:
    if callable(config) or isinstance(config, Mapping):
        return config
    names = {name: name for name in _INIT_METHODS}
    return choose("init_method, unless it is a function or a dict of masks,", config, names)


def _score(config: Any) -> Score:
    if not callable(config):
        raise ValueError(f"score is {config!r}, but must be a function from a regrow.pure.ScoreInput to a tensor.")
    return config


def _filter(key: str, config: Any) -> Any:
    globs = config if isinstance(config, list | tuple | set | frozenset) else [config]
    if not callable(config) and [glob for glob in globs if not isinstance(glob, str)]:
        raise ValueError(f"{key} is {config!r}, but must be a glob, a list of globs, or a function of name and tensor.")
    return config


_READERS: dict[str, Callable[[Any], Any]] = {
    "sparsity": lambda value: _schedule("sparsity", value),
    "algorithm": as_algorithm,
    "update": make_update_schedule,
    "drop_fraction": lambda value: _schedule("drop_fraction", value),
    "decay": lambda value: float(check_number("decay", value, 0)),
    "total_steps": lambda value: check_integer("total_steps", value, 1),
    "init_method": _init_method,
    "distribution": _distribution,
    "max_sparsity": lambda value: float(check_number("max_sparsity", value, 0, 1)),
    "pattern": as_pattern,
    "multiple_of": lambda value: check_integer("multiple_of", value, 1),
    "score": _score,
    "rescale": lambda value: check_flag("rescale", value),
    "scale_lr": power_of,
    "packed": lambda value: check_flag("packed", value),
    "keep_zeros": lambda value: check_flag("keep_zeros", value),
    "param_filter": lambda value: _filter("param_filter", value),
    "exclude": lambda value: _filter("exclude", value),
}


def _check_algorithm_settings(config: ParsedConfig) -> None:
    """Refuse a setting that the algorithm has no use for, and ask for the one that it needs."""
    if config.decay and not config.is_latent:
        raise ValueError(
            f"decay is {config.decay}, but only an algorithm with latent weights, such as 'ste', takes it."
        )
    for key in ("packed", "rescale"):
        if getattr(config, key) and config.is_latent:
            raise ValueError(f"{key} is True, but this algorithm trains dense latent weights: leave {key} out.")
    has_phases = config.algorithm is not None and config.algorithm.is_dense_step is not None
    if has_phases and config.total_steps is None:
        raise ValueError("total_steps is missing, but this algorithm needs the length of the run for its phases.")
    if config.total_steps is not None and not has_phases:
        raise ValueError(
            f"total_steps is {config.total_steps}, but only an algorithm with phases, such as 'acdc', takes it."
        )


def _with_unit_settings(config: ParsedConfig, units: Units) -> ParsedConfig:
    """Refuse what has no meaning for whole units, and give them their ``multiple_of``."""
    algorithm = config.algorithm
    if algorithm is not None and (algorithm.grow or algorithm.state_keys or algorithm.is_dense_step):
        raise ValueError(
            "The algorithm brings pruned weights back, but a pruned unit passes no signal and gets no gradient. With "
            "the pattern 'units', use 'static' or 'gmp'."
        )
    if not config.by_glob and config.distribution not in ("uniform", "global"):
        raise ValueError(
            f"distribution is {config.distribution!r}, which shares out single weights. With the pattern 'units', use "
            "'uniform', 'global' or a dict of sparsities by glob."
        )
    if callable(config.init_method) or config.init_method == "checkerboard":
        raise ValueError(
            f"init_method is {config.init_method!r}, which masks one weight at a time. With the pattern 'units', use "
            "'topk', 'random', 'from_zeros' or a dict of masks."
        )
    for key in ("rescale", "scale_lr"):
        if getattr(config, key):
            raise ValueError(f"{key} is set, but the pattern 'units' leaves smaller dense layers: leave {key} out.")
    if config.pattern != Unstructured():
        raise ValueError(
            f"pattern is {config.pattern}, but the group prunes units: call sparsify again to change that."
        )
    return replace(config, units=replace(units, multiple_of=config.multiple_of or units.multiple_of))
