"""Which parameters become sparse."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ...pure import Pattern
from ...pure.checks import listed, suggestion
from ...pure.config.patterns import pattern_or_units
from ...pure.masks.budgets.shares import matches
from ..inplace.tensors import whole
from .info import ParameterInfo
from .quantized import is_quantized


def names_of(infos: Sequence[ParameterInfo]) -> str:
    """List the names for a message."""
    names = [info.name for info in infos]
    return ", ".join(names[:60]) + (f", and {len(names) - 60} more" if len(names) > 60 else "") if names else "none"


def _matcher(key: str, value: Any) -> Callable[[ParameterInfo], bool]:
    if callable(value):
        return lambda info: bool(value(info.name, info.param))
    globs = list(value) if isinstance(value, list | tuple | set | frozenset) else [value]
    if not all(isinstance(glob, str) for glob in globs):
        raise ValueError(f"{key} is {value!r}, but must be a glob, a list of globs, or a function of name and tensor.")
    return lambda info: any(matches(name, glob) for name in info.names for glob in globs)


def no_match(key: str, value: Any, infos: Sequence[ParameterInfo]) -> ValueError:
    """The error for a filter that leaves nothing."""
    first = value[0] if isinstance(value, list | tuple) and value else value
    hint = suggestion(first, [info.name for info in infos]) if isinstance(first, str) else ""
    if any(info.name.startswith(f"{first}.") for info in infos):  # the name of a module
        hint = f" Did you mean '{first}.*'?"
    return ValueError(f"{key} is {value!r}, which matches no parameter. The names are: {names_of(infos)}.{hint}")


def check_names(settings: Mapping[str, Any], known: Sequence[ParameterInfo]) -> None:
    """Refuse an ``exclude``, or a given mask, that names nothing: a typo there would prune the wrong weights."""
    exclude, masks = settings.get("exclude"), settings.get("init_method")
    if exclude and not callable(exclude) and not any(map(_matcher("exclude", exclude), known)):
        raise no_match("exclude", exclude, known)
    names = {name for info in known for name in info.names}
    for name in masks if isinstance(masks, Mapping) else ():
        if name not in names:
            raise no_match("A name in init_method", name, known)


def select(infos: Iterable[ParameterInfo], settings: Mapping[str, Any]) -> list[ParameterInfo]:
    """The parameters that ``settings`` make sparse. Refuse those that pruning might ruin, unless they are asked for."""
    chosen = _selected(infos, settings)
    if names := [info.name for info in chosen if is_quantized(info.param)]:
        raise ValueError(
            f"The weights of {listed(names)} are quantized or are integers, so their stored values cannot be ranked "
            "or set to zero. Prune the model before it is quantized, or leave them as they are with exclude."
        )
    if names := [info.name for info in chosen if _loses_classes(info, settings)]:
        raise ValueError(
            f"param_filter selects the output layer {listed(names)}, from which the pattern would remove whole classes "
            f"or targets. Leave it dense with exclude={names}, or give its full name in param_filter."
        )
    if names := [info.name for info in chosen if _chosen_by_default(info, settings) and info.may_be_constant]:
        raise ValueError(
            f"The frozen {listed(names)} may hold learned weights, or constants that pruning would ruin. Name "
            "constants in exclude, and select learned weights with param_filter."
        )
    return chosen


def _selected(infos: Iterable[ParameterInfo], settings: Mapping[str, Any]) -> list[ParameterInfo]:
    """Apply ``exclude``, and then ``param_filter`` or the default selection. A given mask adds to the default."""
    param_filter, exclude = settings.get("param_filter"), settings.get("exclude")
    excluded = _matcher("exclude", () if exclude is None else exclude)
    infos = [info for info in infos if not excluded(info)]
    if param_filter is not None:
        return list(filter(_matcher("param_filter", param_filter), infos))
    return [info for info in infos if _is_named(info, settings) or (info.by_default and not _is_spared(info, settings))]


def _is_named(info: ParameterInfo, settings: Mapping[str, Any]) -> bool:
    """Whether ``param_filter`` has the parameter's full name, or ``init_method`` a mask for it."""
    globs, masks = settings.get("param_filter"), settings.get("init_method")
    named = globs if isinstance(globs, list | tuple | set | frozenset) else [globs]
    return any(name in named or (isinstance(masks, Mapping) and name in masks) for name in info.names)


def _may_prune(info: ParameterInfo, settings: Mapping[str, Any]) -> bool:
    """Whether the parameter may lose weights, although the settings do not name it."""
    only_keeps_zeros = settings.get("init_method") == "from_zeros" and settings.get("algorithm") in (None, "static")
    return not only_keeps_zeros and not _is_named(info, settings)


def _chosen_by_default(info: ParameterInfo, settings: Mapping[str, Any]) -> bool:
    return settings.get("param_filter") is None and _may_prune(info, settings)


def _loses_classes(info: ParameterInfo, settings: Mapping[str, Any]) -> bool:
    if not info.is_output or not _may_prune(info, settings):
        return False
    pattern = pattern_or_units(settings.get("pattern"))
    return isinstance(pattern, Pattern) and info.loses_classes(pattern)


def _is_spared(info: ParameterInfo, settings: Mapping[str, Any]) -> bool:
    """Whether the default leaves a weight dense because pruning would ruin it."""
    return _loses_classes(info, settings) or (_may_prune(info, settings) and info.is_constant)


def nothing_selected(settings: Mapping[str, Any], infos: Sequence[ParameterInfo]) -> ValueError:
    """The error for settings that select none of ``infos``."""
    if settings.get("exclude") and _selected(infos, {**settings, "exclude": None}):
        return ValueError(f"exclude is {settings['exclude']!r}, which leaves no parameter of: {names_of(infos)}.")
    if settings.get("param_filter") is not None:
        return no_match("param_filter", settings["param_filter"], infos)
    if names := [info.name for info in infos if info.by_default and _is_spared(info, settings)]:
        return ValueError(
            f"No parameter is left but {listed(names)}. A frozen constant stays dense, and so does an output layer "
            "from which the pattern would remove whole classes, unless param_filter gives its full name."
        )
    return ValueError(
        "No parameter is left that is sparse by default: only weights such as those of linear and convolutional layers "
        f"are. Choose with param_filter among: {names_of(infos)}."
    )


def check_held(config: Mapping[str, Any], held: Sequence[ParameterInfo], known: Sequence[ParameterInfo]) -> None:
    """Refuse a config that selects only parameters outside the optimizer, or names one that would stay dense there."""
    inside, globs = set(held), config.get("param_filter")
    outside = _selected([info for info in known if info not in inside], config)
    if outside and not _selected(held, config):
        what = "The sparsity config" if globs is None else f"param_filter is {globs!r}, which"
        raise ValueError(
            f"{what} selects only {listed([info.name for info in outside])}, outside the optimizer. Only parameters "
            "that the optimizer holds become sparse: give them to it."
        )
    if names := [info.name for info in outside if _is_named(info, config) and not _is_pruned_already(info, config)]:
        raise ValueError(
            f"The sparsity config names {listed(names)}, outside the optimizer. Only parameters that the optimizer "
            "holds become sparse: give them to it, or name them in exclude."
        )


def _is_pruned_already(info: ParameterInfo, config: Mapping[str, Any]) -> bool:
    """Whether the weight is zero wherever its given mask says so, as after ``prune``, or no mask is asked for."""
    masks = config.get("init_method")
    if info.layer is not None or masks == "from_zeros":
        return True
    given = [masks[name] for name in info.names if isinstance(masks, Mapping) and name in masks]
    if not given or getattr(given[0], "shape", None) != info.shape:
        return False
    return not ((whole(info.param) != 0).cpu() & (whole(given[0]) == 0).cpu()).any()


def assign(configs: Sequence[Mapping[str, Any]], infos: list[ParameterInfo], strict: bool) -> list[list[ParameterInfo]]:
    """Give each parameter to the first config that selects it. If ``strict``, each config must get one."""
    shares = []
    for config in configs:
        shares.append(select(infos, config))
        if strict and not shares[-1]:
            raise nothing_selected(config, infos)
        taken = set(shares[-1])
        infos = [info for info in infos if info not in taken]
    return shares


def formerly_selected(infos: Iterable[ParameterInfo], settings: Mapping[str, Any]) -> list[ParameterInfo]:
    """Those of ``infos`` that an earlier release selected with these settings, and that the default leaves dense."""
    if settings.get("param_filter") is not None:
        return []
    former = [info for info in infos if (_is_spared(info, settings) if info.by_default else info.formerly_default)]
    return _selected(former, {**settings, "param_filter": "*"})
