"""Which query heads share which keys and values. A query head can go alone, so the two are not tied."""

from collections import defaultdict
from itertools import chain

import torch
from torch import Tensor

from .ties import Ties

Served = dict[int, tuple[int, ...]]
"""For each unit of keys or of values, the units of its query heads."""


class Sharing:
    """The products of attention in which several query heads meet the same keys, or the same values."""

    def __init__(self, ties: Ties) -> None:
        self._ties = ties
        self._products: list[tuple[Tensor, Tensor]] = []  # the labels of the queries, and of what each one meets

    def add(self, queries: Tensor, labels: Tensor, factor: Tensor) -> bool:
        """Note a product if ``queries`` share the matrices of ``factor``, which have these ``labels``, and say so."""
        units = self._ties.units(labels)
        if len(units.unique()) >= len(self._ties.units(queries).unique()):
            return False
        if factor.dim() > 2 and factor.shape[-3] > 1:  # heads that are tied, as by a norm, are not copies of one head
            units = units[..., 0, 0].expand(factor.shape[:-2])
            are_copies = (factor[..., 1:, :, :] == factor[..., :-1, :, :]).flatten(-2).all(-1).cpu()
            if not are_copies[units[..., 1:] == units[..., :-1]].all():
                return False
        if labels.dim() > 2 and queries.dim() > 2 and 1 < labels.shape[-3] < queries.shape[-3]:
            labels = labels.repeat_interleave(queries.shape[-3] // labels.shape[-3], -3)
        queries, labels = torch.broadcast_tensors(queries, labels)
        self._products.append((queries.flatten(), labels.flatten()))
        return True

    def units(self) -> set[int]:
        """All units that take part: queries, keys and values."""
        return {unit for labels in chain(*self._products) for unit in self._ties.units(labels).tolist()}

    def settle(self) -> list[Served]:
        """Who serves whom in each product. Queries that do not lie in equal runs are tied to their keys first."""
        while True:
            products = [self._served(*product) for product in self._products]
            runs_of: dict[int, set[tuple[int, ...]]] = defaultdict(set)
            for served in products:
                for key, run in served.items() if len(served) > 1 else ():
                    for unit in (key, *run):
                        runs_of[unit].add(run)
            irregular = [place for place, served in enumerate(products) if not _is_regular(served, runs_of)]
            if not irregular:
                return products
            for place in reversed(irregular):
                self._ties.tie(*self._products.pop(place))

    def _served(self, queries: Tensor, labels: Tensor) -> Served:
        served = defaultdict(list)
        pairs = zip(self._ties.units(queries).tolist(), self._ties.units(labels).tolist(), strict=True)
        for query, key in dict.fromkeys(pairs):
            served[key].append(query)
        return {key: tuple(run) for key, run in served.items()}


def _is_regular(served: Served, runs_of: dict[int, set[tuple[int, ...]]]) -> bool:
    """Whether the queries lie in equal runs, one after the other, and no other product divides them otherwise."""
    queries = list(chain(*served.values()))
    lengths = set(map(len, served.values()))
    if len(lengths) > 1 or lengths == {1} or not served.keys().isdisjoint(queries):
        return False
    is_consistent = all(len(runs_of[unit]) == 1 for unit in (*served, *queries))
    return len(served) == 1 or (is_consistent and queries == sorted(set(queries)))
