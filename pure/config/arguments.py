"""Check the arguments of ``sparse_init`` and ``sparse_update`` against each other and against the recipe."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from ..masks.checks import check_globs_match, check_patterns_fit
from ..parameters.selection import assign, check_names, described_by_name
from ..scalars import is_readable
from ..schedules.updates import make_update_schedule
from ..schedules.values import as_schedule
from ..torch_private import is_batched
from .checks import check_fraction, check_has_sparsity, check_pattern_sparsity
from .parsed import ParsedConfig
from .recipe import Recipe


def with_arguments(recipe: Recipe, sparsity: Any, update: Any = None, drop_fraction: Any = None) -> ParsedConfig:
    """The recipe's config, with each argument that is given in place of its setting.

    Numbers, tensors and functions stay as they are, so that they may be batched or change under a compiler.
    """
    given: dict[str, Any] = {}
    for key, value in (("sparsity", sparsity), ("drop_fraction", drop_fraction)):
        if value is not None:
            given[key] = as_schedule(value) if isinstance(value, Mapping | list | tuple) else value
    if update is not None:
        given["update"] = make_update_schedule(update) if isinstance(update, Mapping) else update
    return replace(recipe.config, **given)


def check_no_schedule_has_state(config: ParsedConfig) -> None:
    """The functional step changes no argument, so it could not move such a schedule on."""
    for key, schedule in config.schedules().items():
        if schedule.state_dict():
            raise ValueError(
                f"{key} is a schedule with state, which the functional step cannot advance. Give a list in place of "
                "a Cycling, or a function of the step."
            )


def sparse_names(params: Mapping[str, Tensor], recipe: Recipe, masks: Mapping[str, Tensor] | None) -> list[str]:
    """The parameters that become sparse, in the order of ``params`` or of the given ``masks``."""
    check_known("recipe.names", recipe.names or (), params)
    check_known("recipe.pattern", recipe.patterns, params)
    check_known("masks", masks or (), params)
    if masks is not None:
        names = list(masks)
    elif recipe.names is not None:
        names = [name for name in params if name in dict.fromkeys(recipe.names)]
    else:
        described = described_by_name(params)
        check_names(recipe.config, described)
        has_filter = recipe.config.param_filter is not None or recipe.config.exclude is not None
        chosen = [one.name for one in assign([recipe.config], described, strict=has_filter)[0]]
        names = [name for name in params if name in chosen or name in recipe.patterns]
    if not names:
        raise ValueError(f"No parameter is to be sparse. Give the Recipe names, from: {', '.join(params)}.")
    return names


def check_known(what: str, names: Collection[str], params: Mapping[str, Tensor]) -> None:
    for name in names:
        if name not in params:
            raise ValueError(f"{what} has {name!r}, which params lacks. params has: {', '.join(params)}.")


def check_same_names(what: str, names: Collection[str], params: Mapping[str, Tensor]) -> None:
    for name in params:
        if name not in names:
            raise ValueError(f"{what} lacks {name!r}, which params has.")
    check_known(what, names, params)


def check_grads(grads: Mapping[str, Tensor], params: Mapping[str, Tensor]) -> None:
    check_same_names("grads", grads, params)
    for name, param in params.items():
        if grads[name].shape != param.shape:
            raise ValueError(
                f"grads[{name!r}] has shape {tuple(grads[name].shape)}, "
                f"but params[{name!r}] has shape {tuple(param.shape)}."
            )


def check_settings(weights: Mapping[str, Tensor], recipe: Recipe, config: ParsedConfig) -> None:
    """The checks of every call, so that a wrong number does not wait for the first update."""
    layers = [(name, weight.shape, recipe.pattern_of(name)) for name, weight in weights.items()]
    check_patterns_fit(layers, config.distribution)
    check_globs_match(config.distribution, list(weights))
    check_fraction("sparsity", config.sparsity, config.max_sparsity)
    if config.total_steps is not None:
        check_has_sparsity(config)
    if config.algorithm is not None and isinstance(config.drop_fraction, int | float):
        check_fraction("drop_fraction", config.drop_fraction)
    if isinstance(config.sparsity, int | float):
        for _, _, pattern in layers:
            check_pattern_sparsity(config, pattern)


def check_seeds_matter(params: Mapping[str, Tensor], seed: Tensor, config: ParsedConfig) -> None:
    """In a sweep from one set of weights, a default first mask would make the seeds repeat one run."""
    algorithm = config.algorithm
    depends_on_first_masks = algorithm is None or (algorithm.reads_grad and not algorithm.prunes)
    shares_weights = is_batched(seed) and not any(map(is_batched, params.values()))
    if config.init_method is None and config.score is None and depends_on_first_masks and shares_weights:
        raise ValueError(
            "The members of this sweep have seeds of their own, but start from the same weights, of which each would "
            "keep the largest. Give the recipe init_method='random' for masks that follow the seeds, or 'topk' for "
            "trained weights, or give each member its own weights."
        )


def check_prunes_something(config: ParsedConfig, masks: Mapping[str, Tensor]) -> None:
    """Without a sparsity each layer keeps its count, so a run that starts dense would never be pruned."""
    if config.algorithm is None or config.sparsities() or not all(map(is_readable, masks.values())):
        return
    if all(mask.all() for mask in masks.values()):
        raise ValueError(
            "The masks keep every weight, and sparse_update has no sparsity to prune to. Give it the schedule that "
            "sparse_init had, or put that in a SparsityConfig in the recipe."
        )
