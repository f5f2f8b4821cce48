"""Which entries of each parameter one of our optimizers steps, and moments that hold those entries alone."""

from collections.abc import Collection, MutableMapping
from functools import partial

import torch
from torch import Tensor

from ...pure.masks.compressed import carry_over, scatter_flat
from ...pure.masks.positions import as_positions
from ..inplace.writes import Write


def kept_positions(mask: Tensor) -> Tensor:
    """The rising flat positions of what ``mask`` keeps, in int32 where that is enough."""
    positions = as_positions(mask)
    return positions.int() if mask.numel() <= torch.iinfo(torch.int32).max else positions


def pack(tensor: Tensor, positions: Tensor | None) -> Tensor:
    """The entries of ``tensor`` at ``positions``; with ``None``, the tensor itself."""
    return tensor if positions is None else tensor.reshape(-1).index_select(0, positions.to(tensor.device))


def unpack(values: Tensor, positions: Tensor | None, shape: torch.Size) -> Tensor:
    """Undo :func:`pack`, with zeros at the other positions."""
    return values if positions is None else scatter_flat(values, positions, shape)


class KeptEntries:
    """The entries that an optimizer steps, by the id of each parameter. A sparsity wrapper fills this in."""

    def __init__(self) -> None:
        self.masks: dict[int, Tensor | None] = {}  # for a masked parameter, its owner's mask
        self.packed_at: dict[int, Tensor] = {}  # for packed moments, the flat positions that they stand for

    def prepare_packing(
        self, param: Tensor, state: MutableMapping[str, Tensor], moments: Collection[str], mask: Tensor | None
    ) -> list[Write]:
        """Return the writes that pack the ``moments`` of ``param`` by ``mask``, or with ``None`` make them whole."""
        old = self.packed_at.get(id(param))
        new = None if mask is None else kept_positions(mask)
        if old is None and new is None:
            return []
        held = [state[name] for name in moments if name in state]
        if old is None or new is None:
            moved = [pack(unpack(values, old, param.shape), new) for values in held]
        else:  # from packed to packed, a moment is never whole
            move = carry_over(old.to(new.device), new)
            moved = [move(values.to(new.device)).to(values.device) for values in held]
        writes: list[Write] = []
        for values, after in zip(held, moved, strict=True):
            writes.append(partial(values.set_, -after if values.is_neg() else after))  # set_ keeps a lazy negation
        if new is None:
            return [*writes, partial(self.packed_at.pop, id(param), None)]
        return [*writes, partial(self.packed_at.update, {id(param): new})]
