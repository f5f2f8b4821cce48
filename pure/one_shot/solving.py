"""From a solver's public arguments to its :class:`Problem`, and back.

Each solver is one operator, since a compiler would unroll its loops over columns and rounds.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ..masks.make import apply_mask
from ..masks.selection.best import batch_first, kept_at
from ..masks.structure.axes import Axes
from ..masks.structure.patterns import NOfM, OnAxes, Pattern, Transposed, Unstructured
from ..scalars import Scalar, is_readable
from .guidance import GuidedStatistics
from .precision import without_autocast
from .problem import Problem, diagonal_of

Solution: TypeAlias = tuple[Tensor, Tensor]
"""The corrected weights, and the mask."""

_LIBRARY = torch.library.Library("regrow", "FRAGMENT")
_SCHEMA = (
    "(Tensor matrices, Tensor statistics, Tensor kept, Tensor? positions, int kernel, int run, Tensor[] guidance)"
    " -> (Tensor, Tensor)"
)


def as_operator(name: str, solver: Callable[[Problem], Solution]) -> Callable[..., Solution]:
    """Register ``solver``, and return the operator, which takes the fields of a :class:`Problem`."""
    _LIBRARY.define(name + _SCHEMA, tags=[torch.Tag.cudagraph_unsafe])
    operator = getattr(torch.ops.regrow, name).default

    def run(matrices: Tensor, statistics: Tensor, *rest: Any) -> Solution:
        with without_autocast(matrices.device):
            divisor = _mean_of_diagonal(statistics)
            scaled = (statistics / divisor).to(matrices.dtype)
            solved, mask = solver(Problem(matrices, scaled, divisor.to(matrices.dtype), *rest))
        return solved.clone(memory_format=torch.contiguous_format), mask.contiguous()

    def fake(matrices: Tensor, *_: Any) -> Solution:
        return matrices.new_empty(matrices.shape), matrices.new_empty(matrices.shape, dtype=torch.bool)

    def batched(info: Any, dims: Any, *fields: Any) -> tuple[Solution, tuple[int, int]]:
        guidance = fields[-1]
        guidance_dims = dims[-1] or [None] * len(guidance)
        tensors = batch_first(info.batch_size, [*dims[:3], *guidance_dims], [*fields[:3], *guidance])
        solutions = [operator(*member[:3], *fields[3:-1], member[3:]) for member in zip(*tensors, strict=True)]
        solved, masks = zip(*solutions, strict=True)
        return (torch.stack(solved), torch.stack(masks)), (0, 0)

    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"regrow::{name}", fake, lib=_LIBRARY)
    torch.library.register_vmap(f"regrow::{name}", batched, lib=_LIBRARY)
    return operator


def solve(
    operator: Callable[..., Solution],
    weight: Tensor,
    statistics: Tensor,
    sparsity: Scalar | None,
    pattern: Pattern | None,
    needs_all: bool = True,
    guidance: GuidedStatistics | None = None,
) -> Solution:
    """Return the pruned weight and its mask. Unless the solver ``needs_all`` of ``H``, the diagonal is enough."""
    pattern, axes = _pattern_and_axes(pattern)
    if not weight.is_floating_point() or weight.dim() < 2 or not weight.numel():
        raise ValueError(
            f"weight is {weight.dtype} of shape {tuple(weight.shape)}, but must be a floating-point matrix or "
            "convolution kernel that is not empty."
        )
    weight = weight.detach()
    parts, restore = axes.split(weight)
    rows, inputs, groups = parts.shape[:3].numel(), parts.shape[3:].numel(), statistics.shape[:-2].numel()
    shapes = [(inputs, inputs)] if needs_all else [(inputs, inputs), (1, inputs)]
    if tuple(statistics.shape[-2:]) not in shapes or not groups or rows % groups:
        raise ValueError(
            f"statistics has shape {tuple(statistics.shape)}, but a weight of shape {tuple(weight.shape)} needs "
            f"{' or '.join([str(shape) for shape in shapes])}, or one such for each group of its {rows} outputs."
        )
    statistics = statistics.detach().reshape(groups, -1, inputs)
    positions = None
    if pattern != Unstructured():
        positions = pattern.arrange_layers(torch.arange(weight.numel(), device=weight.device).reshape(parts.shape))[0]
    matrices = parts.reshape(groups, rows // groups, inputs).to(torch.promote_types(weight.dtype, torch.float32))
    solution = operator(
        matrices,
        statistics if needs_all else diagonal_of(statistics),
        kept_at(_sparsity(sparsity, pattern), weight.numel() if positions is None else positions.shape[1]),
        positions,
        parts.shape[4:].numel(),
        pattern.m if isinstance(pattern, NOfM) else 0,
        [] if guidance is None else _stacked(guidance, matrices),
    )
    solved, mask = (restore(tensor.reshape(parts.shape)).contiguous() for tensor in solution)
    fits = solved.abs() <= torch.finfo(weight.dtype).max  # a correction that the dtype cannot hold is left out
    return apply_mask(torch.where(fits & (weight != 0), solved.to(weight.dtype), weight), mask), mask


def _pattern_and_axes(pattern: Pattern | None) -> tuple[Pattern, Axes]:
    """Take a pattern apart from what it says of how the weight is stored."""
    if isinstance(pattern, OnAxes):
        return pattern.pattern, pattern.axes
    if isinstance(pattern, Transposed):
        return pattern.pattern, Axes(1, 0)
    return Unstructured() if pattern is None else pattern, Axes()


def _stacked(guidance: GuidedStatistics, matrices: Tensor) -> list[Tensor]:
    """The fields after ``inputs``, each as one matrix for each group."""
    groups, outputs, inputs = matrices.shape
    shapes = {
        "errors": (outputs, inputs),
        "held_out_inputs": (inputs, inputs),
        "held_out_errors": (outputs, inputs),
        "gradients": (outputs,),
    }
    stacks = []
    for name, shape in shapes.items():
        field, expected = getattr(guidance, name), (*guidance.inputs.shape[:-2], *shape)
        if field.shape != expected:
            raise ValueError(f"statistics.{name} has shape {tuple(field.shape)}, but this weight needs {expected}.")
        stacks.append(field.detach().reshape(groups, shape[0], -1).to(matrices.dtype))
    return stacks


def _mean_of_diagonal(statistics: Tensor) -> Tensor:
    """That of each group, or 1 where it is 0."""
    if not torch.stack(statistics.aminmax()).isfinite().all():
        raise ValueError("statistics has NaN or infinity, so the layer's inputs were not finite, or far too large.")
    mean = (diagonal_of(statistics) / statistics.shape[-1]).sum(-1, keepdim=True)
    return torch.where(mean > 0, mean, 1)


def _sparsity(sparsity: Scalar | None, pattern: Pattern) -> Scalar:
    if pattern.sparsity is None:
        if sparsity is None:
            raise ValueError("sparsity is None, but must be a number in [0, 1], unless the pattern is N:M.")
        return sparsity
    if sparsity is not None and is_readable(sparsity) and abs(float(sparsity) - pattern.sparsity) > 1e-6:
        raise ValueError(
            f"sparsity is {sparsity}, but the pattern {pattern} means {pattern.sparsity:.6g}: leave sparsity out."
        )
    return pattern.sparsity
