"""Which parameters a config makes sparse. Every driver and tool selects here."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..checks import listed, suggestion
from ..config.parsed import ParsedConfig
from ..masks.budgets.shares import matches
from ..masks.structure.axes import Axes
from ..masks.structure.patterns import OnAxes, Pattern, Unstructured
from .roles import output_names, role_by_name
from .unprunable import removes_outputs


@dataclass(eq=False)
class Parameter:
    """What the selection knows of one parameter."""

    param: Tensor
    names: list[str]  # a tied weight has several
    by_default: bool = True  # whether it is sparse where no filter chooses
    axes: Axes = field(default_factory=Axes)  # how the layer that multiplies its input by it stores it
    is_output: bool = False  # whether that layer seems to give the model's outputs
    aliases: tuple[str, ...] = ()  # its names before the model was given adapters
    only_by_name: bool = False  # whether nothing but its full name selects it, as for a factor of LoRA

    @property
    def all_names(self) -> list[str]:
        """The names that a config may use."""
        return [*self.names, *self.aliases]

    @property
    def name(self) -> str:
        """The first name, under which a tied weight has its one mask."""
        return self.names[0]

    @property
    def shape(self) -> torch.Size:
        return self.param.shape

    @property
    def may_be_constant(self) -> bool:
        """Whether it may hold fixed constants, and not learned weights."""
        return False

    @property
    def is_constant(self) -> bool:
        """Whether it surely does."""
        return False

    def oriented(self, pattern: Pattern) -> Pattern:
        """``pattern``, for the way in which this weight is stored."""
        if self.axes == Axes() or pattern == Unstructured():
            return pattern
        return OnAxes(pattern, self.axes)

    def loses_classes(self, pattern: Pattern) -> bool:
        """Whether this is an output layer, from which ``pattern`` would take whole outputs."""
        return self.is_output and removes_outputs(pattern, self.axes.sizes(self.shape)[2:])


P = TypeVar("P", bound=Parameter)


def described_by_name(params: Mapping[str, Tensor]) -> list[Parameter]:
    """What names and shapes alone tell of ``params``."""
    weights = tuple([name for name, param in params.items() if role_by_name(name, param.shape).axes is not None])
    outputs = output_names(weights) if len(weights) > 1 else ()  # one weight alone may be any part of a model
    return [Parameter(param, [name], name in weights, Axes(), name in outputs) for name, param in params.items()]


def select(parameters: Iterable[P], config: ParsedConfig) -> list[P]:
    """The parameters that ``config`` makes sparse. Refuse those that pruning might ruin, unless they are asked for."""
    chosen = filtered(parameters, config)
    outputs = [one.name for one in chosen if _loses_classes(one, config)]
    if outputs:
        raise ValueError(
            f"param_filter selects the output layer {listed(outputs)}, from which the pattern would remove whole "
            f"classes or targets. Leave it dense with exclude={outputs}, or give its full name in param_filter."
        )
    if config.param_filter is None:
        frozen = [one.name for one in chosen if _may_prune(one, config) and one.may_be_constant]
        if frozen:
            raise ValueError(
                f"The frozen {listed(frozen)} may hold learned weights, or constants that pruning would ruin. Name "
                "constants in exclude, and select learned weights with param_filter."
            )
    return chosen


def filtered(parameters: Iterable[P], config: ParsedConfig) -> list[P]:
    """Apply ``exclude``, and then ``param_filter`` or the default selection. A given mask adds to the default."""
    left = [one for one in parameters if not _passes(one, config.exclude)]
    left = [one for one in left if not one.only_by_name or is_named(one, config)]
    if config.param_filter is not None:
        return [one for one in left if _passes(one, config.param_filter)]
    return [one for one in left if is_named(one, config) or (one.by_default and not _is_spared(one, config))]


def assign(configs: Sequence[ParsedConfig], parameters: list[P], strict: bool = True) -> list[list[P]]:
    """Give each parameter to the first config that selects it. If ``strict``, each config must get one."""
    shares = []
    for config in configs:
        share = select(parameters, config)
        if strict and not share:
            raise nothing_selected(config, parameters)
        shares.append(share)
        taken = {one.name for one in share}
        parameters = [one for one in parameters if one.name not in taken]
    return shares


def with_aliases_resolved(config: ParsedConfig, parameters: Sequence[Parameter]) -> ParsedConfig:
    """``config``, with a ``distribution`` that also has the name of each parameter that a glob matches by an alias."""
    resolved: dict[str, Any] = {}
    for glob, sparsity in config.by_glob.items():
        by_name = [one.name for one in parameters if matches(one.name, glob)]
        by_alias = [one.name for one in parameters if one.aliases and one.name not in by_name and _passes(one, glob)]
        keys = by_name + by_alias if by_alias else [glob]
        for key in keys:
            resolved.setdefault(key, sparsity)
    return config if resolved.keys() == config.by_glob.keys() else replace(config, distribution=resolved)


def is_named(parameter: Parameter, config: ParsedConfig) -> bool:
    """Whether ``param_filter`` has the parameter's full name, or ``init_method`` a mask for it."""
    named = _globs(config.param_filter)
    if isinstance(config.init_method, Mapping):
        named = [*named, *config.init_method]
    return bool([name for name in parameter.all_names if name in named])


def check_names(config: ParsedConfig, known: Sequence[Parameter]) -> None:
    """Refuse an ``exclude``, or a given mask, that names nothing: a typo there would prune the wrong weights."""
    if _globs(config.exclude) and not [one for one in known if _passes(one, config.exclude)]:
        raise _no_match("exclude", config.exclude, known)
    if isinstance(config.init_method, Mapping):
        names = {name for one in known for name in one.all_names}
        for name in config.init_method:
            if name not in names:
                raise _no_match("A name in init_method", name, known)


def nothing_selected(config: ParsedConfig, parameters: Sequence[Parameter]) -> ValueError:
    if config.exclude and filtered(parameters, replace(config, exclude=None)):
        return ValueError(f"exclude is {config.exclude!r}, which leaves no parameter of: {_all_names(parameters)}.")
    if config.param_filter is not None:
        return _no_match("param_filter", config.param_filter, parameters)
    spared = [one.name for one in parameters if one.by_default and _is_spared(one, config)]
    if spared:
        return ValueError(
            f"No parameter is left but {listed(spared)}. A frozen constant stays dense, and so does an output layer "
            "from which the pattern would remove whole classes, unless param_filter gives its full name."
        )
    return ValueError(
        "No parameter is left that is sparse by default: only weights such as those of linear and convolutional layers "
        f"are. Choose with param_filter among: {_all_names(parameters)}."
    )


def _globs(setting: Any) -> list[str]:
    """The globs of a filter. A function has none."""
    if setting is None or callable(setting):
        return []
    return [setting] if isinstance(setting, str) else list(setting)


def _passes(parameter: Parameter, setting: Any) -> bool:
    if callable(setting):
        return bool(setting(parameter.name, parameter.param))
    return bool([name for name in parameter.all_names for glob in _globs(setting) if matches(name, glob)])


def _may_prune(parameter: Parameter, config: ParsedConfig) -> bool:
    """Whether the parameter may lose weights, although the config does not name it."""
    only_keeps_zeros = config.init_method == "from_zeros" and config.algorithm is None
    return not only_keeps_zeros and not is_named(parameter, config)


def _loses_classes(parameter: Parameter, config: ParsedConfig) -> bool:
    return parameter.is_output and _may_prune(parameter, config) and parameter.loses_classes(config.pattern)


def _is_spared(parameter: Parameter, config: ParsedConfig) -> bool:
    """Whether the default leaves a weight dense because pruning would ruin it."""
    return _loses_classes(parameter, config) or (_may_prune(parameter, config) and parameter.is_constant)


def _all_names(parameters: Sequence[Parameter]) -> str:
    names = [one.name for one in parameters]
    if len(names) > 60:
        return f"{', '.join(names[:60])}, and {len(names) - 60} more"
    return ", ".join(names) or "none"


def _no_match(key: str, value: Any, parameters: Sequence[Parameter]) -> ValueError:
    names, hint = [one.name for one in parameters], ""
    for glob in _globs(value)[:1]:
        is_a_module = any(name.startswith(f"{glob}.") for name in names)
        hint = f" Did you mean '{glob}.*'?" if is_a_module else suggestion(glob, names)
    return ValueError(f"{key} is {value!r}, which matches no parameter. The names are: {_all_names(parameters)}.{hint}")
