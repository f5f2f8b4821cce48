"""The config that users write."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, TypeAlias

from torch import Tensor

from ..algorithms import Algorithm, Score
from ..checks import check_seed
from ..masks.budgets.shares import Distribution
from ..masks.structure.patterns import Pattern
from ..one_shot.solvers import CALIBRATED_DEFAULT, Solver, as_solver
from ..unit_plan import Units
from .checks import check_whole_run
from .parsed import InitMethod, ParsedConfig, parse

Schedule: TypeAlias = float | Sequence[float] | Mapping[str, Any] | Callable[[Tensor], Any]
Filter: TypeAlias = str | Sequence[str] | Callable[[str, Tensor], bool]

_HOW_TO_RANK_UNITS = (
    "Units must be ranked by data, since their magnitude can ruin a trained model: give prune some batches of inputs "
    "as calibration. To rank them otherwise all the same, set 'score' or 'init_method', or set 'method' to 'magnitude'."
)


@dataclass(frozen=True, repr=False)
class SparsityConfig:
    """How sparse a model becomes, which of its weights, and how the masks change. It is checked when it is made.

    :func:`~regrow.stateful.sparsify`, :func:`~regrow.stateful.prune`, :func:`~regrow.stateful.to_sparse_layers` and
    :class:`~regrow.pure.Recipe` take it. They also take a dict of the same settings, or a number for the sparsity.
    :doc:`/reference/sparsity` says more of them. Vary a config with ``dataclasses.replace``.

    Attributes:
        sparsity: The share of the weights to prune: a number or a :doc:`schedule </reference/schedules>`. An N:M
            pattern, sparsities by glob, and masks that are given need none.
        algorithm: How the masks change: ``"static"`` (never, the default), ``"gmp"``, ``"set"``, ``"rigl"``,
            ``"granet"``, ``"ste"``, ``"movement"``, ``"acdc"``, or an :class:`~regrow.pure.Algorithm`.
        update: At which steps the masks change, such as ``{"freq": 100, "stop": 7500}``. An algorithm that regrows
            needs it. The others update at every step by default.
        drop_fraction: The share of the kept weights that an algorithm which regrows replaces in an update: a number
            or a schedule. By default 0.3.
        distribution: How the layers share the sparsity: ``"uniform"``, ``"erk"``, ``"global"``, ``"lamp"``, a dict of
            sparsities by glob, or a function of the weights and the sparsity that returns sparsities by name.
        max_sparsity: The highest sparsity that any one layer may have.
        pattern: Which weights go together: ``"2:4"``, blocks such as ``"4x4"``, ``"channels"``, ``"units"``, or a
            :class:`~regrow.pure.Pattern`. By default each weight is by itself.
        init_method: The first masks: ``"topk"``, ``"random"``, ``"checkerboard"``, ``"from_zeros"``, masks by name,
            or a function of a weight and its sparsity. By default each layer keeps its largest weights.
        score: A function from a :class:`~regrow.pure.ScoreInput` to each weight's score, to prune by in place of the
            magnitude.
        method: For ``prune`` alone: ``"magnitude"``, ``"wanda"``, ``"sparsegpt"``, ``"admm"``, ``"guided"``, or a
            :class:`~regrow.pure.Solver`. By default ``"guided"`` with calibration, and magnitude without.
        param_filter: The parameters to make sparse: a glob, a list of globs, or a function of a name and a tensor. By
            default the weights that a layer multiplies its input by.
        exclude: Those of them that stay dense, in the same form.
        keep_zeros: Whether a layer that comes pruned stays at least that sparse.
        rescale: Whether the first pruning scales the kept weights up, so that each layer keeps its mean square.
        scale_lr: Whether each layer's learning rate is divided by the square root of its density. A number gives
            another power than 0.5.
        packed: Whether the optimizer keeps its state for the kept weights alone.
        decay: For ``"ste"`` and ``"movement"``: ``decay * weight`` is added to the gradient of each pruned weight.
        total_steps: For ``"acdc"``: the length of the run.
        example: For the pattern ``"units"``: an input of the model, a tuple of them, or a dict of keywords. With
            calibration, ``prune`` takes it from the first batch.
        multiple_of: For the pattern ``"units"``: each layer keeps a multiple of this many.
        seed: The seed of every random choice. By default ``sparsify`` draws one, and the others use 0.
        process_group: The ranks that train this one model: all by default, or ``False`` for this rank alone.

    Example:
        >>> from regrow.pure import SparsityConfig
        >>> SparsityConfig(0.9, algorithm="rigl", update={"freq": 100}, distribution="erk")
        SparsityConfig(sparsity=0.9, algorithm='rigl', update={'freq': 100}, distribution='erk')
        >>> SparsityConfig(0.9, pattern="2:4")  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        ValueError: sparsity comes to 0.9, but the pattern NOfM(n=2, m=4) means a sparsity of 0.5. ...
    """

    sparsity: Schedule | None = None
    _: KW_ONLY
    algorithm: str | Algorithm | None = None
    update: Mapping[str, Any] | Callable[[Tensor], Any] | None = None
    drop_fraction: Schedule | None = None
    distribution: Distribution = "uniform"
    max_sparsity: float | None = None
    pattern: str | Pattern | Units | Mapping[str, Any] | None = None
    init_method: InitMethod | None = None
    score: Score | None = None
    method: str | Solver | None = None
    param_filter: Filter | None = None
    exclude: Filter | None = None
    keep_zeros: bool = True
    rescale: bool = False
    scale_lr: bool | float = False
    packed: bool = False
    decay: float = 0.0
    total_steps: int | None = None
    example: Any = None
    multiple_of: int | None = None
    seed: int | None = None
    process_group: Any = None

    def __post_init__(self) -> None:
        parsed = parse(vars(self))
        for key in ("update", "drop_fraction"):
            if getattr(self, key) is not None and key not in own_keys(parsed.algorithm):
                name = self.algorithm or "static"
                owner = f"the algorithm {name!r}" if isinstance(name, str) else "this algorithm"
                raise ValueError(f"{key} is set, but {owner} has no use for it: leave it out, or name one that has.")
        check_whole_run(parsed)
        if self.seed is not None:
            check_seed(self.seed)
        if self.method is not None:
            _check_solver_decides(as_solver(self.method), self.method, parsed)
        object.__setattr__(self, "_parsed", parsed)

    def to_dict(self) -> dict[str, Any]:
        """Give the settings that differ from their defaults, as a dict that serves wherever the config does."""
        settings = {}
        for field in fields(self):
            value = getattr(self, field.name)
            if type(value) is not type(field.default) or value != field.default:
                settings[field.name] = value
        return settings

    def __repr__(self) -> str:
        return f"SparsityConfig({', '.join(f'{key}={value!r}' for key, value in self.to_dict().items())})"

    def __getstate__(self) -> dict[str, Any]:
        return self.to_dict()

    def __setstate__(self, settings: dict[str, Any]) -> None:
        SparsityConfig.__init__(self, **settings)


KEYS = tuple(field.name for field in fields(SparsityConfig))


def parsed_of(config: SparsityConfig) -> ParsedConfig:
    return vars(config)["_parsed"]


def own_keys(algorithm: Algorithm | None) -> list[str]:
    """Of the settings that only some algorithms take, those that ``algorithm`` does."""
    if algorithm is None:
        return []
    keys = ["update" if algorithm.is_dense_step is None else "total_steps"]
    if algorithm.grow is not None:
        keys.append("drop_fraction")
    if algorithm.latent:
        keys.append("decay")
    return keys


def solver_for(config: SparsityConfig, is_calibrated: bool) -> Solver | None:
    """The solver with which ``prune`` follows ``config``, or ``None`` to prune by its first masks."""
    parsed, method = parsed_of(config), config.method
    has_ranking = is_calibrated or method is not None or parsed.init_method is not None or parsed.score is not None
    if parsed.units is not None and not has_ranking:
        raise ValueError(_HOW_TO_RANK_UNITS)
    if method is None:
        method = CALIBRATED_DEFAULT if is_calibrated else "magnitude"
    solver = as_solver(method)
    _check_solver_decides(solver, method, parsed)
    if solver is not None and not is_calibrated:
        raise ValueError(f"method is {method!r}, which needs calibration: give prune some batches of inputs.")
    return solver


def config_that_keeps(config: SparsityConfig, masks: Mapping[str, Tensor]) -> dict[str, Any]:
    """The config with which ``sparsify`` goes on from ``masks``: with their pattern, and any algorithm."""
    left_out = ["method", "exclude", "rescale"]
    if parsed_of(config).algorithm is None:
        left_out += ["sparsity", "distribution", "max_sparsity", "score"]
    settings = {key: value for key, value in config.to_dict().items() if key not in left_out}
    return {**settings, "init_method": masks, "param_filter": list(masks)}


def _check_solver_decides(solver: Solver | None, method: Any, config: ParsedConfig) -> None:
    """A solver chooses the masks and the kept weights, so refuse the settings that would do so too."""
    if solver is None:
        return
    if config.units is not None and method != CALIBRATED_DEFAULT:
        raise ValueError(
            f"The method {method!r} does not prune the pattern 'units'. Leave it out: {CALIBRATED_DEFAULT!r}, the "
            "default with calibration, does."
        )
    for key, allowed in {"init_method": (None, "topk"), "score": (None,), "rescale": (False,)}.items():
        if getattr(config, key) not in allowed:
            raise ValueError(
                f"{key} is set, but the method {method!r} chooses the masks and the kept weights itself. Leave {key} "
                "out, or use method='magnitude'."
            )
