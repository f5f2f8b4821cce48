"""The optimizer and the config of a functional run."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from torch import Tensor

from ..algorithms import Algorithm
from ..checks import check_seed
from ..masks.budgets.shares import Budget, Distribution
from ..masks.structure.patterns import Pattern
from ..optimizers.rule import Rule
from ..scalars import Scalar
from .names import as_pattern
from .parsed import InitMethod, ParsedConfig, parse
from .sparsity_config import SparsityConfig, parsed_of
from .spellings import as_configs


@dataclass(frozen=True)
class Recipe:
    """The fixed choices of a functional sparse run: its optimizer, and a config or some of a config's settings.

    Give the same recipe to :func:`~regrow.pure.sparse_init` and :func:`~regrow.pure.sparse_update`. The numbers that
    vary between the networks of a sweep, such as the sparsity and the learning rate, can be arguments of those
    functions. See :class:`~regrow.pure.SparsityConfig` for the settings that are not listed here. Those that need a
    model are refused: ``packed``, ``method``, and the pattern ``"units"``.

    Attributes:
        rule: The optimizer, as a :class:`~regrow.pure.Rule` such as :data:`~regrow.pure.ADAM`.
        algorithm: A whole :class:`~regrow.pure.SparsityConfig` or its dict, which leaves no other setting to be given.
            Or the algorithm alone, such as ``"rigl"``. With ``None`` the masks never change.
        pattern: One pattern for all sparse parameters, such as ``"2:4"``, or a dict of patterns by name.
        names: The parameters to make sparse. By default those that ``sparsify`` would choose by names and shapes.
        config: Made from the arguments: the settings, parsed.
        patterns: Made from the arguments: the patterns that were given by name.
        seed: Made from the arguments: the config's seed, or else 0.

    Example:
        >>> from regrow.pure import ADAM, Recipe, SparsityConfig, sparse_init
        >>> recipe = Recipe(ADAM, SparsityConfig(0.9, algorithm="rigl", update={"freq": 100}, distribution="erk"))
        >>> _, state = sparse_init({"large": torch.ones(30, 30), "small": torch.ones(10, 10)}, recipe)
        >>> {name: int(mask.sum()) for name, mask in state["masks"].items()}
        {'large': 75, 'small': 25}
    """

    rule: Rule
    algorithm: SparsityConfig | Mapping[str, Any] | Algorithm | str | None = None
    distribution: Distribution = "uniform"
    pattern: Pattern | str | Mapping[str, Any] | None = None
    init_method: InitMethod | None = None
    names: Collection[str] | None = None
    max_sparsity: float | None = None
    decay: float = 0.0
    total_steps: int | None = None
    scale_lr: bool | float = False
    keep_zeros: bool = True
    config: ParsedConfig = field(init=False, repr=False, compare=False)
    patterns: Mapping[str, Pattern] = field(init=False, repr=False, compare=False)
    seed: int = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if not isinstance(self.rule, Rule):
            raise ValueError(f"rule is {self.rule!r}, but must be a Rule, such as regrow.pure.ADAGRAD.")
        if isinstance(self.names, str) and len(self.names) > 1:  # a single letter is a collection of its own name
            raise ValueError(f"names is the string {self.names!r}, but must be a list of names: [{self.names!r}].")
        settings = {key: getattr(self, key) for key in _SETTINGS}
        patterns, seed = {}, 0
        if isinstance(self.pattern, Mapping) and "type" not in self.pattern:
            patterns = {name: as_pattern(one) for name, one in settings.pop("pattern").items()}
        if self.algorithm is None or isinstance(self.algorithm, Algorithm | str):
            config = parse({**settings, "algorithm": self.algorithm})
        else:
            whole = self._whole_config()
            config, seed = parsed_of(whole), check_seed(whole.seed or 0)
        if config.units is not None or [one for one in patterns.values() if not isinstance(one, Pattern)]:
            raise ValueError("The pattern 'units' needs a whole model: give it to sparsify or prune, with an example.")
        object.__setattr__(self, "config", config)
        object.__setattr__(self, "patterns", patterns)
        object.__setattr__(self, "seed", seed)

    def __getstate__(self) -> dict[str, Any]:
        return {own.name: getattr(self, own.name) for own in fields(self) if own.init}

    def __setstate__(self, arguments: dict[str, Any]) -> None:
        Recipe.__init__(self, **arguments)

    def _whole_config(self) -> SparsityConfig:
        config, *others = as_configs(self.algorithm)
        if others:
            raise ValueError("A Recipe takes one config, but was given a list of several.")
        for own in fields(self):
            if own.name in (*_SETTINGS, "names") and getattr(self, own.name) != own.default:
                key = "param_filter" if own.name == "names" else own.name
                raise ValueError(f"The Recipe has both a config and {own.name}: set {key} in the config.")
        for key in ("packed", "method", "process_group"):
            if getattr(config, key):
                raise ValueError(f"{key} is set, but the functional step has no use for it: leave {key} out.")
        return config

    def budget_at(self, step: Tensor, sparsity: Scalar | None) -> Budget:
        """Work out the budget after ``step`` steps. With a ``sparsity`` of ``None``, each layer keeps its count.

        It is a named tuple of ``sparsity``, ``distribution`` with its schedules evaluated, ``max_sparsity``, and
        ``dense``, which says whether the step lies in a dense phase.
        """
        return replace(self.config, sparsity=sparsity).budget_at(step)

    def pattern_of(self, name: str) -> Pattern:
        """Look up the pattern of the parameter ``name``, which is :class:`~regrow.pure.Unstructured` by default."""
        return self.patterns.get(name, self.config.pattern)


_SETTINGS = ("distribution", "pattern", "init_method", "max_sparsity", "decay", "total_steps", "scale_lr", "keep_zeros")
