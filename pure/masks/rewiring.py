"""The order of a mask update: drop, then grow."""

from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor

from ..algorithms import Algorithm
from ..algorithms.scores import may_read_grad
from ..scalars import Scalar
from .budgets.limits import Limits
from .candidates import Candidates, JointLayers, stacked
from .make import after_drop
from .structure.patterns import arranged_shape

C = TypeVar("C", bound=Candidates)


def rewire(candidates: C, algorithm: Algorithm, target: Tensor | None, drop_fraction: Scalar) -> C:
    """Bring ``candidates`` to ``target``, or keep their count: drop a share, more if the target needs it, then grow."""
    if algorithm.grow is None:
        return candidates.select(algorithm.drop, candidates.count() if target is None else target, "all")
    kept = candidates.count()
    target = kept if target is None else target
    staying = torch.minimum(_staying(candidates, algorithm, kept, drop_fraction), target)
    dropped = candidates.select(algorithm.drop, staying, "kept")
    return dropped.select(algorithm.grow, target - dropped.count(), "pruned")


def rewire_jointly(
    joint: JointLayers, algorithm: Algorithm, target: Tensor, drop_fraction: Scalar, limits: Sequence[Limits]
) -> JointLayers:
    """As :func:`rewire`, where each layer ends within its ``limits``. One that is at a limit is still rewired."""
    if algorithm.grow is None:
        return joint.select_within(limits, algorithm.drop, target, "all")
    staying = _staying(joint, algorithm, joint.count(), drop_fraction)
    # First prune to the target, with room for layers that have too few already. After that, whatever is dropped can
    # grow back, so any weight may go.
    lacking = [
        (own.fewest * arranged_shape(layer.shape, layer.pattern)[2] - layer.kept_weights()).clamp(min=0)
        for layer, own in zip(joint.layers, limits, strict=True)
    ]
    pruned = joint.select_within(limits, algorithm.drop, target - stacked(lacking).sum(0), "kept")
    dropped = pruned.select(algorithm.drop, staying, "kept")
    return dropped.select_within(limits, algorithm.grow, target - dropped.count(), "pruned")


def _staying(candidates: Candidates, algorithm: Algorithm, kept: Tensor, drop_fraction: Scalar) -> Tensor:
    """A competition whose gradient is all zero has nothing to grow by, so it drops nothing."""
    staying = after_drop(kept, drop_fraction)
    if algorithm.reads_grad and algorithm.grow is not None and may_read_grad(algorithm.grow):
        return torch.where(candidates.has_gradient(), staying, kept)
    return staying
