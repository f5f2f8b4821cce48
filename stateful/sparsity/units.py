"""Turn the weights that a config with the pattern ``"units"`` selects into whole groups of units."""

from collections.abc import Mapping
from dataclasses import replace

from ...pure.masks.structure.units import UnitGroup
from ..model.catalog import Catalog, ParameterInfo
from ..model.filters import select
from ..model.unit_report import NOT_SELECTED, staying_lines
from ..model.units.finding import find_units
from .spec import GroupSpec


def with_whole_units(
    catalog: Catalog, spec: GroupSpec, chosen: list[ParameterInfo], may_be_empty: bool
) -> tuple[GroupSpec, list[ParameterInfo]]:
    """The settings with their groups, and every parameter that those have entries in. Other patterns stay as they are.

    A group is taken if all weights that put out its units are ``chosen``. An embedding, which no config selects by
    default, need only not be excluded.
    """
    if spec.units is None:
        return spec, chosen
    if catalog.model is None:
        raise ValueError(
            "The pattern 'units' follows an example through the model: pass the model, not its parameters."
        )
    if spec.example is None:
        raise ValueError(
            "The pattern 'units' needs example: an input of the model, a tuple of them, or a dict of keywords."
        )
    unusual = [info for info in catalog.infos.values() if not info.by_default and spec.param_filter is None]
    names = {info.name for info in chosen}
    allowed = names | {info.name for info in select(unusual, {"param_filter": "*", "exclude": spec.exclude})}

    def why_not(group: UnitGroup) -> str | None:
        left_out = [name for name in group.producers() if name not in allowed]
        if names.isdisjoint(group.producers()):
            return NOT_SELECTED
        return f"they go with those of {left_out[0]!r}, which the config does not select" if left_out else None

    # A config with masks, as prune returns it, also leaves out the groups that have failed their trial before.
    groups, staying = find_units(catalog.model, spec.example, why_not, tries_all=isinstance(spec.init_method, Mapping))
    if not groups and not may_be_empty:
        reasons = staying_lines({name: why for name, why in staying.items() if name in names} or staying)
        raise ValueError("\n".join(["No layer that the config selects has units that can be removed.", *reasons]))
    members = {one.name for group in groups for one in group.slices}
    units = replace(spec.units, groups=tuple(groups), staying=tuple(staying.items()))
    return replace(spec, units=units, example=None), [one for one in catalog.infos.values() if one.name in members]
