"""``sparsify``: both optimizers from one config."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ... import pure
from ..checks import check_integer, check_keys, choose
from ..tensors import is_sharded
from .algorithms import GMP, KEYWORDS, SET, RigL, Static
from .bystanders import params_of
from .catalog import Entry, catalog
from .filters import check_names, nothing_selected, select
from .link import check_owns_its_state, check_packable, link_of
from .optimizer import SparsityOptimizer
from .settings import check_settings
from .wrapper import SparsityWrapperOptimizer, inner_of

_CLASSES: dict[str, type[SparsityOptimizer]] = {"static": Static, "gmp": GMP, "set": SET, "rigl": RigL}
_OWN_KEYS = {Static: (), GMP: ("update",)}
_SPELLINGS = {"type": "algorithm", "schedule": "sparsity"}
_BALANCES = {"balance_in_groups": pure.InputGroups, "balance_out_groups": pure.OutputGroups}
_SHARED = ("seed", "process_group")
RETIRED = "_replaced_by_regrow"


def _class_of(rule: Mapping[str, Any]) -> type[SparsityOptimizer]:
    algorithm = rule.get("algorithm")
    if isinstance(algorithm, pure.Algorithm):
        return SparsityOptimizer
    return choose("algorithm", "static" if algorithm is None else algorithm, _CLASSES)


def _rule(config: Any) -> dict[str, Any]:
    """One entry of a config, in our spellings."""
    if not isinstance(config, Mapping):
        raise ValueError(f"The sparsity config has {config!r}, but must be a number, a dict, or a list of dicts.")
    rule = dict(config)
    spelled = {ours: (theirs, rule.pop(theirs)) for theirs, ours in _SPELLINGS.items() if theirs in rule}
    for theirs, pattern in _BALANCES.items():
        if (groups := rule.pop(theirs, None)) is not None:
            if "pattern" in spelled:
                raise ValueError("The sparsity config has both balance_in_groups and balance_out_groups: keep one.")
            spelled["pattern"] = theirs, pattern(check_integer(theirs, groups, 1))
    for ours, (theirs, value) in spelled.items():
        if rule.get(ours) is not None:
            raise ValueError(f"The sparsity config has both {ours!r} and {theirs!r}, which set the same: keep one.")
        rule[ours] = value
    cls = _class_of(rule)
    own = _OWN_KEYS.get(cls, ("update", "drop_fraction"))
    check_keys(f"The {cls.__name__} config", rule, ["algorithm", "sparsity", *own, *KEYWORDS, *_SPELLINGS, *_BALANCES])
    return rule


def parse(config: Any) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """Return a config's entries, and the settings that hold for all of them."""
    if isinstance(config, Mapping) and "groups" in config:
        check_keys("A sparsity config with groups", config, ["groups"])
        config = config["groups"]
    if isinstance(config, int | float) and not isinstance(config, bool):
        config = {"sparsity": config}
    rules = [_rule(entry) for entry in (config if isinstance(config, list | tuple) and config else [config])]
    shared: dict[str, Any] = {}
    for rule in rules:
        for key in _SHARED:
            if (value := rule.pop(key, None)) is not None and shared.setdefault(key, value) != value:
                raise ValueError(f"The sparsity config sets {key} to {shared[key]!r} and to {value!r}, but it has one.")
        check_settings(rule)
    return rules, shared


def _assign(rules: list[dict[str, Any]], entries: list[Entry], offered: list[Entry]) -> list[list[Entry]]:
    """Give each offered parameter to the first rule that selects it."""
    shares = []
    for rule in rules:
        check_names(rule, entries)
        shares.append(select(offered, rule))
        if not shares[-1]:
            raise nothing_selected(rule, offered)
        offered = [entry for entry in offered if entry not in shares[-1]]
    return shares


def make_sparsity_optimizer(
    model: nn.Module, rules: list[dict[str, Any]], shared: Mapping[str, Any], entries: list[Entry], offered: list[Entry]
) -> SparsityOptimizer:
    """Build the sparsity optimizer over the ``offered`` ones of the model's ``entries``. This prunes."""
    shares = _assign(rules, entries, offered)
    groups = [{**rule, "params": share} for rule, share in zip(rules, shares, strict=True)]
    # A group that selects nothing makes the other parameters known, for the report and for checks of names.
    groups.append({"params": entries, "sparsity": 0.0, "algorithm": None, "exclude": lambda name, param: True})
    classes = set(map(_class_of, rules))
    cls = classes.pop() if len(classes) == 1 else SparsityOptimizer
    sparsity = cls(groups, None, **shared)
    sparsity._remember_model(model)
    if len(rules) == 1:
        sparsity.defaults.update(rules[0])
    return sparsity


def _check_holds_the_model(held: set[torch.Tensor], entries: list[Entry]) -> None:
    strangers = held - {entry.param for entry in entries}
    if any(getattr(param, RETIRED, False) for param in strangers):
        raise ValueError("The optimizer holds weights that a conversion has replaced: make it after converting.")
    sharded_later = any(is_sharded(entry.param) for entry in entries) and not any(map(is_sharded, held))
    if strangers == held or (strangers and sharded_later):
        raise ValueError(
            "The optimizer does not hold this model's parameters. Make it from model.parameters(), after whatever "
            "replaces them: fully_shard first, then the optimizer, then sparsify."
        )


def sparsify(model: nn.Module, optimizer: torch.optim.Optimizer, config: Any) -> SparsityWrapperOptimizer:
    """Prune ``model``, and return the optimizer to use in place of ``optimizer``.

    ``config`` is a sparsity, a dict of ``algorithm`` and that class's arguments, or a list of such dicts, where the
    first whose ``param_filter`` matches wins. Only parameters that ``optimizer`` holds become sparse.

    >>> model = torch.nn.Linear(10, 4)
    >>> optimizer = sparsify(model, torch.optim.Adam(model.parameters()), {"algorithm": "rigl", "sparsity": 0.9,
    ...                                                                    "update": {"freq": 100}})
    >>> int(model.weight.count_nonzero())
    4
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, but must be a torch.nn.Module.")
    inner = inner_of(optimizer)
    check_owns_its_state(inner)
    rules, shared = parse(config)
    if any(rule.get("packed") for rule in rules):
        check_packable(inner)
    entries, held = catalog(model), set(params_of(inner))
    _check_holds_the_model(held, entries)
    offered = [entry for entry in entries if entry.param in held]
    if (earlier := link_of(inner)) is not None:
        covered = {entry.param for share in _assign(rules, entries, offered) for entry in share}
        for slot in earlier.engine.slots():
            if slot.param not in covered:
                raise ValueError(
                    f"This optimizer already keeps {slot.name!r} sparse, and the new config would let it train dense. "
                    "Give one list of configs for all weights, or call remove() first."
                )
    wrapper = SparsityWrapperOptimizer(inner, make_sparsity_optimizer(model, rules, shared, entries, offered))
    wrapper._link.rules += rules
    return wrapper
