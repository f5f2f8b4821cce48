"""``sparsify``: both optimizers from one config."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ... import pure
from ...pure.checks import check_integer, check_is_module, check_keys, choose
from ..host import registry
from ..inplace.tensors import is_sharded
from ..layers.replacing import was_replaced
from ..model.catalog import Catalog, ParameterInfo
from ..model.filters import assign, check_held, check_names
from ..optimizers.base import params_of
from .algorithms import GMP, KEYWORDS, SET, RigL, Static
from .attachment import check_can_attach
from .optimizer import SparsityOptimizer
from .spec import ALGORITHMS, check_settings
from .start import Selection
from .wrapper import SparsityWrapperOptimizer, attachment_of, inner_of

_CLASSES: dict[str, type[SparsityOptimizer]] = {cls.__name__: cls for cls in (Static, GMP, SET, RigL)}
_EVERY_OWN_KEY = tuple(dict.fromkeys(key for one in ALGORITHMS.values() for key in one.own_keys))
_SPELLINGS = {"type": "algorithm", "schedule": "sparsity"}
_BALANCES = {"balance_in_groups": pure.InputGroups, "balance_out_groups": pure.OutputGroups}
_SHARED = ("seed", "process_group")


def _name_of(settings: Mapping[str, Any]) -> str:
    """The name of a built-in algorithm, as messages spell it."""
    algorithm = settings.get("algorithm")
    if isinstance(algorithm, pure.Algorithm):
        return "SparsityOptimizer"
    return choose("algorithm", "static" if algorithm is None else algorithm, ALGORITHMS).name


def _check_not_model_zoo_2_0(settings: Mapping[str, Any]) -> None:
    """Later releases use ``schedule`` for the sparsity, and that is the spelling that is accepted."""
    schedule = settings.get("schedule")
    has_both = schedule is not None and settings.get("sparsity") is not None
    if has_both or (isinstance(schedule, Mapping) and "type" not in schedule) or "param_name_patterns" in settings:
        raise ValueError(
            ("The sparsity config has both 'sparsity' and 'schedule'. " if has_both else "")
            + "This looks like a config of Cerebras Model Zoo 2.0 or 2.1, where 'schedule' says when the masks are "
            "updated. Write that as 'update', such as {'freq': 100}, and 'param_name_patterns' as the globs of "
            "'param_filter'."
        )


def _group_config(config: Any) -> dict[str, Any]:
    """The config of one group, in our spellings."""
    if not isinstance(config, Mapping):
        raise ValueError(f"The sparsity config has {config!r}, but must be a number, a dict, or a list of dicts.")
    settings = dict(config)
    _check_not_model_zoo_2_0(settings)
    spelled = {ours: (theirs, settings.pop(theirs)) for theirs, ours in _SPELLINGS.items() if theirs in settings}
    for theirs, pattern in _BALANCES.items():
        if (groups := settings.pop(theirs, None)) is not None:
            if "pattern" in spelled:
                raise ValueError("The sparsity config has both balance_in_groups and balance_out_groups: keep one.")
            spelled["pattern"] = theirs, pattern(check_integer(theirs, groups, 1))
    for ours, (theirs, value) in spelled.items():
        if settings.get(ours) is not None:
            raise ValueError(f"The sparsity config has both {ours!r} and {theirs!r}, which set the same: keep one.")
        settings[ours] = value
    name = _name_of(settings)
    own = ALGORITHMS[name.lower()].own_keys if name.lower() in ALGORITHMS else _EVERY_OWN_KEY
    check_keys(f"The {name} config", settings, ["algorithm", "sparsity", *own, *KEYWORDS, *_SPELLINGS, *_BALANCES])
    return settings


def parse_config(config: Any) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """Return the config of each group, and the settings that hold for all of them."""
    if isinstance(config, Mapping) and "groups" in config:
        check_keys("A sparsity config with groups", config, ["groups"])
        config = config["groups"]
    if isinstance(config, int | float) and not isinstance(config, bool):
        config = {"sparsity": config}
    configs = [_group_config(entry) for entry in (config if isinstance(config, list | tuple) and config else [config])]
    shared: dict[str, Any] = {}
    for settings in configs:
        for key in _SHARED:
            if (value := settings.pop(key, None)) is not None and shared.setdefault(key, value) != value:
                raise ValueError(
                    f"The sparsity config sets {key} to {shared[key]!r} and to {value!r}, but all its entries share "
                    f"one {key}: keep one value."
                )
        check_settings(settings)
    return configs, shared


def select_by_configs(catalog: Catalog, offered: list[ParameterInfo], configs: list[dict[str, Any]]) -> Selection:
    """Give each of the ``offered`` parameters to the first config that selects it."""
    for config in configs:
        check_names(config, list(catalog.infos.values()))
    shares = assign(configs, offered, strict=True)
    return Selection(catalog, list(zip(map(check_settings, configs), shares, strict=True)))


def make_sparsity_optimizer(
    catalog: Catalog,
    offered: list[ParameterInfo],
    configs: list[dict[str, Any]],
    shared: Mapping[str, Any],
) -> SparsityOptimizer:
    """Build the sparsity optimizer over the ``offered`` ones of the catalog's parameters. This prunes."""
    classes = {_CLASSES.get(_name_of(config), SparsityOptimizer) for config in configs}
    cls = classes.pop() if len(classes) == 1 else SparsityOptimizer
    sparsity = cls(select_by_configs(catalog, offered, configs), None, **shared)
    if len(configs) == 1:
        sparsity.defaults.update(configs[0])
    return sparsity


def _check_holds_the_model(held: set[torch.Tensor], catalog: Catalog) -> None:
    not_in_model = held - catalog.infos.keys()
    if any(map(was_replaced, not_in_model)):
        raise ValueError(
            "The optimizer holds weights that to_sparse_layers or to_dense_layers has replaced: make it after "
            "converting."
        )
    sharded_later = any(map(is_sharded, catalog.infos)) and not any(map(is_sharded, held))
    if not_in_model == held or (not_in_model and sharded_later):
        raise ValueError(
            "The optimizer does not hold this model's parameters. Make it from model.parameters(), after whatever "
            "replaces them: fully_shard first, then the optimizer, then sparsify."
        )


def _check_stays_sparse(inner: torch.optim.Optimizer, offered: list[ParameterInfo], configs: list[Any]) -> None:
    if (earlier := registry.owner_of("attachment", inner)) is None:
        return
    covered = {info.param for share in assign(configs, offered, strict=True) for info in share}
    for weight in earlier.run.weights:
        if weight.param not in covered:
            raise ValueError(
                f"This optimizer already keeps {weight.name!r} sparse, and the new config would let it train dense. "
                "Give one list of configs for all weights, or call remove() first."
            )


def sparsify(model: nn.Module, optimizer: torch.optim.Optimizer, config: Any) -> SparsityWrapperOptimizer:
    """Prune ``model``, and return the optimizer that keeps it sparse while it trains.

    Each layer keeps its largest weights, and one that is pruned already never gets denser. With a few batches of
    data, :func:`~regrow.stateful.prune` loses less of a trained model: pass on the config that it returns.

    Use the result wherever you used ``optimizer``; the training loop does not change. Pruned weights are real zeros in
    ``model``, and the masks are saved in the result's ``state_dict``. Only parameters that ``optimizer`` holds become
    sparse: by default the weights of linear, convolutional, recurrent and attention layers.

    Args:
        model: The module to prune, in place.
        optimizer: Any ``torch.optim.Optimizer`` over the model's parameters, or the result of an earlier call, whose
            masks are then replaced.
        config: A number, which is the share of the weights to prune once and for all. Or a dict of settings, such as
            ``algorithm``, ``sparsity``, ``update`` and ``distribution``; :doc:`/reference/sparsity` lists them all.
            Or a list of such dicts, in which a parameter belongs to the first one that selects it.

    Returns:
        A :class:`~regrow.stateful.SparsityWrapperOptimizer` around ``optimizer``.

    Raises:
        ValueError: If the config is wrong or does not fit the model, or if its updates cannot follow the schedule of
            its sparsity. The model is then unchanged.
        TypeError: If ``model`` is not a module, or ``optimizer`` is not an optimizer.

    Example:
        >>> from regrow.stateful import sparsify
        >>> model = torch.nn.Linear(10, 4)
        >>> config = {"algorithm": "rigl", "sparsity": 0.9, "update": {"freq": 100}}
        >>> optimizer = sparsify(model, torch.optim.Adam(model.parameters()), config)
        >>> model(torch.randn(8, 10)).square().mean().backward()
        >>> optimizer.step()
        >>> int(model.weight.count_nonzero())
        4
    """
    check_is_module(model)
    inner = inner_of(optimizer)
    configs, shared = parse_config(config)
    check_can_attach(inner, any(one.get("packed") for one in configs), any(one.get("scale_lr") for one in configs))
    catalog, held = Catalog.of(model), set(params_of(inner))
    _check_holds_the_model(held, catalog)
    offered = [info for param, info in catalog.infos.items() if param in held]
    for one in configs:
        check_held(one, offered, list(catalog.infos.values()))
    _check_stays_sparse(inner, offered, configs)
    wrapper = SparsityWrapperOptimizer(inner, make_sparsity_optimizer(catalog, offered, configs, shared))
    attachment_of(wrapper).configs += configs
    return wrapper
