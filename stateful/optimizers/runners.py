"""The ways in which the adapter lays a rule over parameters: tile by tile, on the kept entries, or whole."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import partial
from itertools import pairwise
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from ...pure import apply_mask
from ...pure.optimizers.rule import Rule, State
from ..tensors import bits, local, tile_size, tiles
from .joining import Joiner
from .packing import Kept, packed_at
from .program import PARAM, Program

Row: TypeAlias = list[Tensor]
Job: TypeAlias = tuple[Tensor, Tensor, State, Kept | None]
"""A parameter, its gradient, its live state, and which of its weights are kept."""


def _split_by_size(rows: list[Row]) -> tuple[list[list[Row]], list[Row]]:
    """Return the rows of small parameters, in batches that stay in the cache, and the other rows."""
    size = tile_size(rows[0][PARAM]) // 8 if rows else 0
    batches: list[list[Row]] = []
    large, entries = [], size
    for row in rows:
        if (count := row[PARAM].numel()) > size // 4:
            large.append(row)
            continue
        if entries >= size:
            batches.append([])
            entries = 0
        batches[-1].append(row)
        entries += count
    return batches, large


def _run_dense(program: Program, rows: list[Row]) -> None:
    """Step each ``[param, grad, *moments]``."""
    batches, large = _split_by_size(rows)
    for batch in batches:
        program.run(list(map(list, zip(*batch, strict=True))))
    for row in large:
        for tile in tiles(row, tile_size(row[PARAM])):
            program.run([[part] for part in tile])


def _run_masked(program: Program, rows: list[Row], packed: bool, joiner: Joiner) -> None:
    step = partial(_step_packed if packed else _step_masked, program)
    batches, large = _split_by_size(rows)
    for row in large:
        step(row)
    for batch in batches:
        if len(batch) == 1:
            step(batch[0])
        else:
            joiner.run(step, batch, packed)


def _step_masked(program: Program, row: Row) -> None:
    """Step ``[param, grad, *moments, mask]``, masking each tile while it is in the cache. The gradient stays."""
    for param, grad, *moments, mask in tiles(row, tile_size(row[PARAM])):
        weights = bits(param)
        gate = mask.to(weights.dtype)
        weights.mul_(gate)
        program.run([[tensor] for tensor in (param, (bits(grad) * gate).view(grad.dtype), *moments)])
        for tensor in () if program.keeps_zeros else (param, *moments):
            bits(tensor).mul_(gate)


def _step_visiting(program: Program, row: Row) -> None:
    """Step a contiguous ``[param, grad, *moments, positions]`` by gathering and scattering what is kept."""
    *flat, positions = (tensor.view(-1) for tensor in row)
    size = tile_size(positions) // 8
    edges = [0, *positions[size::size].tolist(), len(flat[PARAM])]
    for part, (start, stop) in zip(positions.split(size), pairwise(edges), strict=True):
        operands, places = [[tensor.index_select(0, part)] for tensor in flat], part.long()
        program.run(operands)
        try:
            flat[PARAM][start:stop].zero_()  # whatever was written to pruned weights through .data
        finally:  # Ctrl-C must not lose the kept ones
            flat[PARAM].scatter_(0, places, operands[PARAM][0])
        for number in range(2, len(flat)):
            flat[number].scatter_(0, places, operands[number][0])


def _step_packed(program: Program, row: Row) -> None:
    """Step ``[param, grad, *packed moments, positions]``, reading and writing the kept entries alone."""
    param, grad, *packed = row
    weights, grad = param.reshape(-1), grad.reshape(-1)
    for *moments, positions in tiles(packed, tile_size(param) // 8):
        values = weights.index_select(0, positions)
        program.run([[tensor] for tensor in (values, grad.index_select(0, positions), *moments)])
        weights.scatter_(0, positions.long(), values)
    if not param.is_contiguous():
        param.copy_(weights.view(param.shape))


def _alike(rule: Rule, jobs: list[Job]) -> Iterable[list[Job]]:
    """Group the jobs that one program serves: alike in dtype, device, state keys and rankless state."""
    groups: dict[tuple[Any, ...], list[Job]] = defaultdict(list)
    sparsified = rule.sparsified
    for job in jobs:
        param, _, state, _ = job
        scalars = [key if key in sparsified or value.dim() else value.item() for key, value in state.items()]
        groups[param.dtype, param.device, *scalars].append(job)
    return groups.values()


def run_in_place(rule: Rule, jobs: list[Job], hyperparameters: Mapping[str, Any], joiner: Joiner) -> None:
    """Step an elementwise rule."""
    for members in _alike(rule, jobs):
        first, _, first_state, _ = members[0]
        names = [key for key in first_state if key in rule.sparsified]
        before = {key: local(value) for key, value in first_state.items() if key not in names}
        if first.is_complex() or any(value.dim() for value in before.values()):
            run_whole(rule, members, hyperparameters)
            continue
        program = Program(
            rule, hyperparameters, names, {key: value.cpu() for key, value in before.items()}, local(first)
        )
        dense, masked, packed = [], [], []
        for param, grad, state, kept in members:
            row = [param, grad, *[state[name] for name in names]]
            if kept is not None:
                row.append(kept.positions if kept.packed and kept.positions is not None else kept.mask)
            row = row if type(param) is nn.Parameter else list(map(local, row))
            if not row[PARAM].numel():
                continue
            if kept is None:
                dense.append(row)
            elif kept.packed:
                packed.append(row)
            elif kept.positions is not None and all(tensor.is_contiguous() for tensor in row):
                _step_visiting(program, [*row[:-1], kept.positions])
            else:
                masked.append(row)
        _run_dense(program, dense)
        _run_masked(program, masked, False, joiner)
        _run_masked(program, packed, True, joiner)
        for key, value in program.scalars.items():
            torch._foreach_copy_([state[key] for _, _, state, _ in members], [value] * len(members))


def run_whole(rule: Rule, jobs: list[Job], hyperparameters: Mapping[str, Any]) -> None:
    """Call the rule as it is written: for a rule that mixes entries, and inside ``torch.compile``."""
    for param, grad, state, kept in jobs:
        weight = param.detach()
        mask, positions = None if kept is None else kept.mask, packed_at(kept)
        if positions is not None:
            weight, grad, mask = weight.reshape(-1)[positions], grad.reshape(-1)[positions], None
        elif mask is not None:
            weight, grad = apply_mask(weight, mask), apply_mask(grad, mask)
        reals = {key: _real(value) for key, value in state.items()}
        weight, after = rule.update(_real(weight), _real(grad), reals, **hyperparameters)
        for key, value in after.items():
            state[key].copy_(_stored(value, state[key], mask if key in rule.sparsified else None))
        weight = _stored(weight, param, mask)
        if positions is not None:
            weight = param.reshape(-1).index_put((positions,), weight).reshape(param.shape)
        param.copy_(weight)


def _real(tensor: Tensor) -> Tensor:
    """A complex tensor as pairs of reals, which is how ``torch.optim`` steps it."""
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _stored(value: Tensor, home: Tensor, mask: Tensor | None) -> Tensor:
    value = torch.view_as_complex(value) if home.is_complex() else value
    return value if mask is None else apply_mask(value, mask)
