"""Turn the weights that a config with the pattern ``"units"`` selects into whole groups of units."""

from collections.abc import Mapping
from dataclasses import replace

from ...pure.config import ParsedConfig
from ...pure.masks.structure.units import UnitGroup
from ...pure.parameters.selection import filtered
from ..model.catalog import Catalog, ParameterInfo
from ..model.report import NOT_SELECTED, staying_lines
from ..model.units.finding import find_units


def with_whole_units(
    catalog: Catalog, config: ParsedConfig, chosen: list[ParameterInfo], may_be_empty: bool
) -> tuple[ParsedConfig, list[ParameterInfo]]:
    """The config with its groups of units, and every parameter that those have entries in.

    A group is taken if all weights that put out its units are ``chosen``. An embedding, which no config selects by
    default, need only not be excluded.
    """
    assert config.units is not None
    if catalog.model is None:
        raise ValueError(
            "The pattern 'units' follows an example through the model: pass the model, not its parameters."
        )
    if config.example is None:
        raise ValueError(
            "The pattern 'units' needs example: an input of the model, a tuple of them, or a dict of keywords."
        )
    unusual = [info for info in catalog.infos.values() if not info.by_default and config.param_filter is None]
    names = {info.name for info in chosen}
    allowed = names | {info.name for info in filtered(unusual, replace(config, param_filter="*"))}

    def why_not(group: UnitGroup) -> str | None:
        left_out = [name for name in group.producers() if name not in allowed]
        if names.isdisjoint(group.producers()):
            return NOT_SELECTED
        return f"they go with those of {left_out[0]!r}, which the config does not select" if left_out else None

    # A config with masks, as prune returns it, also leaves out the groups that have failed their trial before.
    groups, staying = find_units(
        catalog.model, config.example, why_not, tries_all=isinstance(config.init_method, Mapping)
    )
    if not groups and not may_be_empty:
        reasons = staying_lines({name: why for name, why in staying.items() if name in names} or staying)
        raise ValueError("\n".join(["No layer that the config selects has units that can be removed.", *reasons]))
    members = {one.name for group in groups for one in group.slices}
    units = replace(config.units, groups=tuple(groups), staying=tuple(staying.items()))
    return replace(config, units=units, example=None), [one for one in catalog.infos.values() if one.name in members]
