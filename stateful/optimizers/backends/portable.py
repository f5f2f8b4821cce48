"""Replay a recorded rule with torch's own operations, in pieces that stay in the CPU's cache.

A row holds one parameter's operands: ``[param, grad, *moments]``, and its mask or kept positions if it has any.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import TypeAlias

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ....pure.masks.selection.kernel import count_true
from ....pure.torch_private import version_of
from ...inplace.tensors import SMALL, bits, local, tile_size, tiles
from ...inplace.writes import commit
from ..kept import kept_positions
from .direct import step_directly
from .jobs import Bucket, Job, TorchBackend
from .joining import Joiner
from .recording import PARAM, Program

Operands: TypeAlias = list[Tensor]

_GATHER_BELOW_DENSITY = 0.21  # from here down, gathering and scattering beats a pass over every weight


class PortableBackend(TorchBackend):
    """Small tensors are stepped together, large ones tile by tile, and above 79% sparsity only their kept entries."""

    def __init__(self) -> None:
        self._joiner = Joiner()
        self._positions = WeakIdKeyDictionary()  # mask -> its version, and its kept positions if it is sparse enough

    def begin_step(self) -> None:
        self._joiner.begin_step()

    def cached_indices(self) -> list[Tensor]:
        gathered = [positions for _, positions in self._positions.values() if positions is not None]
        return [*gathered, *self._joiner.cached_indices()]

    def supports(self, bucket: Bucket) -> bool:
        return bucket.jobs.params[0].is_cpu and bucket.program is not None

    def run(self, bucket: Bucket) -> None:
        program, moments = bucket.program, bucket.moments
        assert program is not None
        dense, masked, packed = [], [], []
        for param, grad, state, mask, packed_at in zip(*bucket.jobs, strict=True):
            row = [param, grad, *[state[name] for name in moments]]
            if mask is not None:
                row.append(mask if packed_at is None else packed_at)
            if type(param) is not nn.Parameter:
                row = list(map(local, row))
            size = row[PARAM].numel()
            if size == 0:
                continue
            if any(map(Tensor.is_neg, row)):  # torch's operations on lists do not write to a lazily negated tensor
                step_directly(bucket.rule, bucket.hyperparameters, Job(param, grad, state, mask, packed_at))
            elif mask is None:
                dense.append(row)
            elif packed_at is not None:
                packed.append(row)
            elif size > SMALL and (positions := self._positions_to_gather(mask, row)) is not None:
                _step_gathered(program, [*row[:-1], positions], packed=False)
            else:
                masked.append(row)
        _step_dense(program, dense)
        self._step_joining_small(partial(_step_masked, program), masked, packed=False)
        self._step_joining_small(partial(_step_packed, program), packed, packed=True)
        bucket.store_scalars()

    def _positions_to_gather(self, mask: Tensor, row: Operands) -> Tensor | None:
        if type(mask) is not Tensor or not all(tensor.is_contiguous() for tensor in row):
            return None
        version, positions = self._positions.get(mask, (None, None))
        if version != version_of(mask):
            positions = kept_positions(mask) if count_true(mask) <= _GATHER_BELOW_DENSITY * mask.numel() else None
            self._positions[mask] = version_of(mask), positions
        return positions

    def _step_joining_small(self, step: Callable[[Operands], None], rows: list[Operands], packed: bool) -> None:
        small, large = _split_by_size(rows)
        for row in large:
            step(row)
        for together in small:
            if len(together) == 1:
                step(together[0])
            else:
                self._joiner.run(step, together, packed)


def _split_by_size(rows: list[Operands]) -> tuple[list[list[Operands]], list[Operands]]:
    """Return the rows of small parameters, in lists that fit the cache together, and the other rows."""
    size = tile_size() // 8
    small: list[list[Operands]] = []
    large = []
    entries = size
    for row in rows:
        if (count := row[PARAM].numel()) > size // 4:
            large.append(row)
            continue
        if entries >= size:
            small.append([])
            entries = 0
        small[-1].append(row)
        entries += count
    return small, large


def _step_dense(program: Program, rows: list[Operands]) -> None:
    small, large = _split_by_size(rows)
    for together in small:
        program.run(list(map(list, zip(*together, strict=True))))
    for row in large:
        for tile in tiles(row, tile_size()):
            program.run([[part] for part in tile])


def _step_masked(program: Program, row: Operands) -> None:
    """Step every entry, then zero the pruned ones. Entries do not mix, so the gradient needs no mask."""
    for param, grad, *moments, mask in tiles(row, tile_size()):
        program.run([[tensor] for tensor in (param, grad, *moments)])
        factor = mask.view(torch.uint8).to(bits(param).dtype)
        for tensor in (param, *moments):
            bits(tensor).mul_(factor)


def _step_packed(program: Program, row: Operands) -> None:
    param = row[PARAM]
    contiguous = param.contiguous()
    _step_gathered(program, [contiguous, row[1].contiguous(), *row[2:]], packed=True)
    if contiguous is not param:
        param.copy_(contiguous)


def _step_gathered(program: Program, row: Operands, packed: bool) -> None:
    """Gather the kept entries of contiguous tensors, step them, and scatter them back. Packed moments step in place."""
    param, grad, *moments, positions = row
    dense = [tensor.view(-1) for tensor in ([param] if packed else [param, *moments])]
    parts = tiles([positions, *moments] if packed else [positions], tile_size() // 8)
    edges = [0, *(int(part[0]) for part, *_ in parts[1:]), param.numel()]
    for (part, *packed_moments), (start, stop) in zip(parts, pairwise(edges), strict=True):
        kept_grad = grad.view(-1).index_select(0, part)  # first, so that what is written to is the newest in the cache
        kept = [tensor.index_select(0, part) for tensor in dense]
        program.run([[tensor] for tensor in (kept[0], kept_grad, *kept[1:], *packed_moments)])
        commit([partial(_overwrite, dense, slice(start, stop), part.long(), kept)])


def _overwrite(tensors: Sequence[Tensor], span: slice, positions: Tensor, values: Sequence[Tensor]) -> None:
    """Scatter ``values`` onto zeros, which clears whatever was written to pruned entries, even through ``.data``."""
    for tensor, kept in zip(tensors, values, strict=True):
        tensor[span].zero_()
        tensor.scatter_(0, positions, kept)
