"""From configs and a model's parameters to groups of sparse weights. Nothing is pruned here."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ...pure.algorithms.state import initial_algorithm_state
from ...pure.checks import check_keys
from ...pure.config import ParsedConfig, SparsityConfig, parsed_of
from ...pure.config.names import as_algorithm
from ...pure.config.parsed import GROUP_KEYS
from ...pure.config.sparsity_config import own_keys
from ...pure.masks.checks import check_globs_match
from ...pure.masks.structure.units import UnitGroup
from ...pure.parameters.selection import assign, check_names, filtered, nothing_selected, select, with_aliases_resolved
from ..host.replicas import Replicas
from ..model.catalog import Catalog, ParameterInfo
from ..model.maskable import check_maskable, check_not_quantized
from ..model.report import NOT_SELECTED, staying_lines
from ..model.units.finding import find_units
from .group import Group
from .weights import SparseWeight, make_weight

SETTINGS = [key for key in GROUP_KEYS if key != "units"]  # the keys that a parameter group may set


class Selection(NamedTuple):
    """The config and the parameters of each new group, and a catalog that has those parameters."""

    catalog: Catalog
    groups: list[tuple[ParsedConfig, list[ParameterInfo]]]


def select_by_configs(
    catalog: Catalog, configs: Sequence[ParsedConfig], offered: list[ParameterInfo] | None = None
) -> Selection:
    """Give each of the ``offered`` parameters, by default all, to the first config that selects it."""
    known = list(catalog.infos.values())
    for config in configs:
        check_names(config, known)
    shares = assign(configs, known if offered is None else offered)
    selected = [info for share in shares for info in share]
    check_not_quantized(selected)
    configs = [with_aliases_resolved(config, selected) for config in configs]
    return Selection(catalog, list(zip(configs, shares, strict=True)))


def select_by_param_groups(catalog: Catalog, groups: Sequence[Any], defaults: Mapping[str, Any]) -> Selection:
    """Apply the filters of parameter groups, as the classes take them. ``catalog`` stays as it is."""
    catalog = catalog.copy()
    selected = []
    for group in groups:
        config = _config_of(group, defaults)
        offered = catalog.add(group["params"])
        infos = select(offered, config)
        if not infos and (len(groups) == 1 or group.get("param_filter") is not None):
            raise nothing_selected(config, offered)
        check_not_quantized(infos)
        selected.append((config, infos))
    known = list(catalog.infos.values())
    if not any(infos for _, infos in selected):
        raise nothing_selected(selected[0][0], known)
    for config, _ in selected:
        check_names(config, known)
    return Selection(catalog, [(config, infos) for config, infos in selected if infos])


def _config_of(group: Any, defaults: Mapping[str, Any]) -> ParsedConfig:
    """A group's own settings over the ``defaults``, less the defaults that its algorithm has no use for."""
    if not isinstance(group, dict) or "params" not in group:
        raise ValueError("Each group must be a dict with the key 'params'.")
    own = {key: value for key, value in group.items() if key not in ("params", "units")}
    check_keys("The sparsity config", own, SETTINGS)
    settings = {**{key: defaults[key] for key in SETTINGS if key in defaults}, **own}
    used = own_keys(as_algorithm(settings.get("algorithm")))
    for key in ("update", "drop_fraction"):
        if key not in own and key not in used:
            settings.pop(key, None)
    return parsed_of(SparsityConfig(**settings))


def make_groups(selection: Selection, replicas: Replicas, earlier: Sequence[SparseWeight] = ()) -> list[Group]:
    """Make the groups, and refuse weights that they cannot keep sparse. ``earlier`` weights are sparse already."""
    names = {weight.name for weight in earlier}
    groups = []
    for config, infos in selection.groups:
        if config.units is not None:
            config, infos = with_whole_units(selection.catalog, config, infos, may_be_empty=bool(earlier))
        weights = [make_weight(info, algorithm=config.algorithm) for info in infos]
        for weight in weights:
            if weight.name in names:
                raise ValueError(f"{weight.name!r} is in more than one group, but a weight has one mask: list it once.")
            names.add(weight.name)
            weight.check(config.packed, config.why_not_compressed())
            replicas.check_holds_all_shards(weight.name, weight.param)
            weight.state = initial_algorithm_state(config.algorithm, weight.param.detach())
        if weights:
            groups.append(Group(config, weights))
            check_maskable(infos, config.pattern)
    if not earlier:  # weights that join later are only some of the config's
        for group in groups:
            check_globs_match(group.config.distribution, [weight.name for one in groups for weight in one.weights])
    return groups


def with_whole_units(
    catalog: Catalog, config: ParsedConfig, chosen: list[ParameterInfo], may_be_empty: bool
) -> tuple[ParsedConfig, list[ParameterInfo]]:
    """The config with its groups of units, and every parameter that those have entries in.

    A group is taken if all weights that put out its units are ``chosen``. An embedding, which no config selects by
    default, need only not be excluded.
    """
    assert config.units is not None
    if catalog.model is None:
        raise ValueError("The pattern 'units' needs to run the example: pass the model, not its parameters.")
    if config.example is None:
        raise ValueError("The pattern 'units' needs example: the model's input, a tuple of them or a dict of keywords.")
    unusual = [info for info in catalog.infos.values() if not info.by_default and config.param_filter is None]
    names = {info.name for info in chosen}
    allowed = names | {info.name for info in filtered(unusual, replace(config, param_filter="*"))}

    def why_not(group: UnitGroup) -> str | None:
        if names.isdisjoint(group.producers()):
            return NOT_SELECTED
        if left_out := [name for name in group.producers() if name not in allowed]:
            return f"they go with those of {left_out[0]!r}, which the config does not select"
        return None

    # A config with masks, as prune returns it, also leaves out the groups that have failed their trial before.
    has_masks = isinstance(config.init_method, Mapping)
    groups, staying = find_units(catalog.model, config.example, why_not, tries_all=has_masks)
    if not groups and not may_be_empty:
        reasons = staying_lines({name: why for name, why in staying.items() if name in names} or staying)
        raise ValueError("\n".join(["No layer that the config selects has units that can be removed.", *reasons]))
    members = {one.name for group in groups for one in group.slices}
    units = replace(config.units, groups=tuple(groups), staying=tuple(staying.items()))
    return replace(config, units=units, example=None), [one for one in catalog.infos.values() if one.name in members]
