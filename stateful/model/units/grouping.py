"""Sort the units of a trace into groups."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain

from torch import Tensor

from ....pure.masks.structure.units import Slices, UnitGroup, by_key_value_head, for_each_expert
from .labels import Labels

_WEIGHT_NAMES = ("weight", "weight.original", "weight.original1", "weight_v", "weight_orig")
_ALIGNMENT = 8  # the rows of the matrices of grouped_mm take a multiple of 16 bytes
_Key = tuple[str, int]  # a tensor's name, and one of its dimensions
_Producer = tuple[str, int]  # a weight's name, and how many of its output channels one unit has


class Grouping:
    """Units that the same weights produce, with as many channels each, are one group."""

    def __init__(self, trace: Labels, tensors: Mapping[str, Tensor]) -> None:
        self.groups: dict[str, UnitGroup] = {}  # by name, in the order of use
        self.fallbacks: dict[str, UnitGroup] = {}  # for some groups, one with larger units, which asks less of the code
        self.staying = {name: why for name, why in trace.fixed.items() if name.endswith(_WEIGHT_NAMES)}
        self._trace = trace
        self._tensors = tensors
        products = trace.sharing.settle()
        self._reasons = trace.ties.reasons()
        self._heads = {unit for labels in trace.heads for unit in trace.ties.unit_set(labels)}
        self._queries_of = {key: run for served in products for key, run in served.items()}
        self._keys_of: dict[int, set[int]] = defaultdict(set)  # the units of a query head's keys and values
        for served in products:
            for key, run in served.items() if len(served) > 1 else ():
                for query in run:
                    self._keys_of[query].add(key)
        convolutions = [trace.ties.units(labels).tolist() for labels in trace.balanced]
        self._balance = _Balance([*convolutions, *(list(served.values()) for served in products)])
        self._units_along = {key: trace.ties.units(axis.labels).tolist() for key, axis in trace.axes.items()}
        self._axes_of: dict[int, list[_Key]] = defaultdict(list)
        self._leftovers: dict[str, str] = {}  # reasons that are worth telling only of a weight that is in no group
        for producers, units in self._by_producers().items():
            self._add([name for name, _ in producers], units)
        produced = {name for group in self.groups.values() for name in group.producers()}
        self.staying = {name: why for name, why in self._leftovers.items() if name not in produced} | self.staying

    def _by_producers(self) -> dict[tuple[_Producer, ...], list[int]]:
        producers_of: dict[int, list[_Producer]] = defaultdict(list)
        for (name, dim), axis in self._trace.axes.items():
            for unit, channels in Counter(self._units_along[name, dim]).items():
                self._axes_of[unit].append((name, dim))
                if "outputs" not in axis.roles:
                    continue
                if unit in self._queries_of:
                    query = self._queries_of[unit][0]
                    self._leftovers.setdefault(name, self._reasons.get(query, "the query heads share them"))
                elif unit in self._reasons:
                    self.staying.setdefault(name, self._reasons[unit])
                else:
                    producers_of[unit].append((name, channels))
        by_producers = defaultdict(list)
        for unit, producers in producers_of.items():
            by_producers[tuple(producers)].append(unit)
        return by_producers

    def _add(self, weights: list[str], units: list[int]) -> None:
        parts = self._balance.parts(units)
        if why := _why_not(parts, all(map(self._is_read, units))):
            reasons = self._leftovers if len(units) == 1 else self.staying
            reasons |= {name: why for name in weights if name not in reasons}
            return
        numbers = {unit: number for number, unit in enumerate(chain(*parts))}
        slices = (*self._slices(numbers), *self._slices(self._key_numbers(parts), shared=True))
        name = weights[0].removesuffix(".weight")
        if name in self.groups:
            name += f" ({len(self.groups)})"
        kind = "channels" if self._tensors[weights[0]].dim() > 2 and weights[0] not in self._trace.stacks else "neurons"
        group = UnitGroup(name, "heads" if units[0] in self._heads else kind, len(units), slices, len(parts))
        names = {one.name for one in slices}
        if not names.isdisjoint(self._trace.aligned):
            group = group._replace(part_multiple=math.gcd(len(parts[0]), _ALIGNMENT))
            if group.part_multiple == len(parts[0]):
                self.staying |= dict.fromkeys(weights, f"grouped_mm needs a multiple of {_ALIGNMENT} of them")
                return
        experts = {len(self._tensors[one]) if one in self._trace.stacks else 0 for one in names}
        if group.has_grouped_queries():
            self.fallbacks[name] = by_key_value_head(group)
        elif len(experts) == len(parts) == 1 and max(experts) > 1 and group.kind == "neurons":
            self.fallbacks[name], group = group, for_each_expert(group, max(experts))
        self.groups[name] = group

    def _is_read(self, unit: int) -> bool:
        return any("inputs" in self._trace.axes[key].roles for key in self._axes_of[unit])

    def _key_numbers(self, parts: list[list[int]]) -> dict[int, int]:
        """For each unit of keys or values, the part that it serves. Empty unless all can go with their parts."""
        numbers = {key: number for number, part in enumerate(parts) for key in self._keys_of[part[0]]}
        for key, number in numbers.items():
            if key in self._reasons or self._is_read(key) or list(self._queries_of[key]) != parts[number]:
                return {}
        return numbers

    def _slices(self, numbers: Mapping[int, int], shared: bool = False) -> Iterable[Slices]:
        """Where the units lie that have ``numbers``."""
        for key in dict.fromkeys(key for unit in numbers for key in self._axes_of[unit]):
            axis = self._trace.axes[key]
            numbered = tuple(numbers.get(unit, -1) for unit in self._units_along[key])
            if not axis.roles:
                yield Slices(*key, "own", numbered, axis.groups, shared)
            else:
                yield Slices(*key, "outputs" if "outputs" in axis.roles else "inputs", numbered, axis.groups, shared)


class _Balance:
    """Rows of units that must stay equally long, such as the groups of a convolution. ``layers`` has those of each."""

    def __init__(self, layers: Sequence[Sequence[Sequence[int]]]) -> None:
        self._row_counts = [len(rows) for rows in layers]
        self._places: dict[int, list[tuple[int, int]]] = defaultdict(list)  # for each unit, its layers and its rows
        for layer, rows in enumerate(layers):
            for row, units in enumerate(rows):
                for unit in units:
                    self._places[unit].append((layer, row))

    def parts(self, units: list[int]) -> list[list[int]]:
        """Sort units by the rows that they lie in. Empty if those cannot stay equal."""
        counts = Counter(place for unit in units for place in self._places[unit])
        for layer in {layer for layer, _ in counts}:
            if len({counts[layer, row] for row in range(self._row_counts[layer])}) > 1:
                return []
        parts = defaultdict(list)
        for unit in units:
            parts[tuple(self._places[unit])].append(unit)
        return list(parts.values()) if len(set(map(len, parts.values()))) == 1 else []


def _why_not(parts: list[list[int]], is_read: bool) -> str | None:
    if not parts:
        return "the groups of a grouped convolution or attention would become unequal"
    if len(parts[0]) == 1:
        return "there is only one" + (" for each group of a convolution" if len(parts) > 1 else "")
    return None if is_read else "no layer reads them"
