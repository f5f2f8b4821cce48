"""The ways in which the adapter lays a rule over parameters: tile by tile, on the kept entries, or whole."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from ...pure import apply_mask
from ...pure.optimizers.rule import Rule, State
from ..tensors import bits, local, tile_size, tiles
from .packing import Kept
from .program import GRAD, PARAM, Program

Job: TypeAlias = tuple[Tensor, Tensor, State, Kept | None]
"""A parameter, its gradient, its live state, and which of its weights are kept."""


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


def _run_dense(program: Program, rows: list[list[Tensor]]) -> None:
    """Step each ``[param, grad, *moments]``."""
    for operands in _batches(rows, tile_size(rows[0][0])):
        program.run(operands)


def _run_masked(program: Program, rows: list[list[Tensor]]) -> None:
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


def _run_packed(program: Program, rows: list[list[Tensor]]) -> None:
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


def run_in_place(rule: Rule, jobs: list[Job], hyperparameters: Mapping[str, Any]) -> None:
    """Step an elementwise rule. Parameters that are alike in dtype, device and step count share one program."""
    alike: dict[tuple[Any, ...], list[Job]] = defaultdict(list)
    for job in jobs:
        param, _, state, _ = job
        scalars = [value for key, value in state.items() if key not in rule.sparsified]
        if param.is_complex() or any(value.dim() for value in scalars):
            run_whole(rule, [job], hyperparameters)
        else:
            alike[param.dtype, param.device, *state, *[value.item() for value in scalars]].append(job)
    for members in alike.values():
        first, _, first_state, _ = members[0]
        names = [key for key in first_state if key in rule.sparsified]
        before = {key: local(value).cpu() for key, value in first_state.items() if key not in names}
        program = Program(rule, hyperparameters, names, before, first.dtype)
        rows: dict[Callable[..., None], list[list[Tensor]]] = defaultdict(list)
        for param, grad, state, kept in members:
            row = [param, grad, *[state[name] for name in names]]
            runner = _run_dense if kept is None else _run_masked if kept.positions is None else _run_packed
            if kept is not None:
                row.append(kept.mask if kept.positions is None else kept.positions)
            rows[runner].append(row if type(param) is nn.Parameter else list(map(local, row)))
        for runner, operands in rows.items():
            runner(program, operands)
        for key, value in program.scalars.items():
            torch._foreach_copy_([state[key] for _, _, state, _ in members], [value] * len(members))


def run_whole(rule: Rule, jobs: list[Job], hyperparameters: Mapping[str, Any]) -> None:
    """Call the rule as it is written: for a rule that mixes entries, and inside ``torch.compile``."""
    for param, grad, state, kept in jobs:
        weight = param.detach()
        mask, positions = (None, None) if kept is None else kept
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
