"""The ways in which the adapter lays a rule over parameters: tile by tile, on the kept entries, or whole."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...pure import apply_mask
from ...pure.optimizers.rule import Rule, State
from ..tensors import bits, local, tile_size, tiles
from .packing import Kept
from .program import GRAD, PARAM, Program


def _batches(rows: Iterable[Sequence[Tensor]], size: int) -> Iterator[list[list[Tensor]]]:
    """Cut large tensors and gather small ones, into lists of about ``size`` entries for each operand."""
    batch: list[Sequence[Tensor]] = []
    entries = 0
    for row in rows:
        count = row[0].numel()
        if count > size:
            for tile in tiles(row, size):
                yield [[part] for part in tile]
            continue
        batch.append(row)
        entries += count
        if entries >= size:
            yield list(map(list, zip(*batch, strict=True)))
            batch, entries = [], 0
    if batch:
        yield list(map(list, zip(*batch, strict=True)))


def run_dense(program: Program, rows: list[list[Tensor]]) -> None:
    """Step each ``[param, grad, *moments]``."""
    for operands in _batches(rows, tile_size(rows[0][0])):
        program.run(operands)


def run_masked(program: Program, rows: list[list[Tensor]]) -> None:
    """Step each ``[param, grad, *moments, mask]``, masking each tile while it is in the cache. Gradients stay."""
    dtype = rows[0][0].dtype
    integer = bits(rows[0][0]).dtype
    rows = [[*row[:-1], row[-1].view(torch.uint8), row[PARAM].view(integer), row[GRAD].view(integer)] for row in rows]
    for *operands, masks, weights, grads in _batches(rows, tile_size(rows[0][0])):
        gates = [mask.to(integer) for mask in masks]
        torch._foreach_mul_(weights, gates)
        if program.keeps_zeros:
            torch._foreach_mul_(gates, grads)
            program.run([operands[PARAM], [gate.view(dtype) for gate in gates], *operands[2:]])
            continue
        operands[GRAD] = [grad.view(dtype) for grad in torch._foreach_mul(grads, gates)]
        program.run(operands)
        for tensors in (operands[PARAM], *operands[2:]):
            torch._foreach_mul_([tensor.view(integer) for tensor in tensors], gates)


def run_packed(program: Program, rows: list[list[Tensor]]) -> None:
    """Step each ``[param, grad, *packed moments, index]``, reading and writing the kept entries alone."""
    size = tile_size(rows[0][0]) // 2
    pending: list[tuple[Tensor, ...]] = []
    entries = 0
    for position, (param, grad, *packed) in enumerate(rows):
        pieces = tiles(packed, size)
        for number, (*moments, index) in enumerate(pieces):
            index = index.long()
            pending.append((param, index, param.take(index), grad.take(index), *moments))
            entries += index.numel()
            if entries >= size or (position, number) == (len(rows) - 1, len(pieces) - 1):
                program.run(list(map(list, zip(*pending, strict=True)))[2:])
                for weight, places, values, *_ in pending:
                    weight.put_(places, values)
                pending, entries = [], 0


def run_whole(rule: Rule, param: Tensor, state: State, kept: Kept | None, hyperparameters: Mapping[str, Any]) -> None:
    """Call the rule as it is written: for a rule that mixes entries, and inside ``torch.compile``."""
    assert param.grad is not None
    weight, grad, before = param.detach(), param.grad, dict(state)
    index = None if kept is None or kept.positions is None else kept.positions.long()
    mask = None if kept is None or index is not None else kept.mask
    if index is not None:
        weight, grad = weight.reshape(-1)[index], grad.reshape(-1)[index]
    elif mask is not None:
        weight, grad = apply_mask(weight, mask), apply_mask(grad, mask)
    weight, after = rule.update(real(weight), real(grad), {k: real(v) for k, v in before.items()}, **hyperparameters)

    def store(home: Tensor, value: Tensor, masked: bool) -> None:
        value = torch.view_as_complex(value) if home.is_complex() else value
        home.copy_(apply_mask(value, mask) if masked and mask is not None else value)

    for key, value in after.items():
        store(before[key], value, key in rule.sparsified)
    if index is None:
        store(param, weight, True)
    else:
        param.index_put_(torch.unravel_index(index, param.shape), weight)


def real(tensor: Tensor) -> Tensor:
    """A complex tensor as pairs of reals, which is how ``torch.optim`` steps it."""
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def operands_of(param: Tensor, state: State, names: Sequence[str], kept: Kept | None) -> list[Tensor]:
    """The row that the runners take for one parameter."""
    row = [param, param.grad, *[state[name] for name in names]]
    if kept is not None:
        row.append(kept.mask if kept.positions is None else kept.positions)
    return [local(tensor) for tensor in row]
