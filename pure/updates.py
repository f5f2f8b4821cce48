"""The first mask, and the order of a mask update."""

from collections.abc import Iterable, Mapping
from typing import TypeVar

import torch
from torch import Tensor

from .algorithms import GMP, RIGL, SET, Algorithm, Score, ScoreInput
from .masks.contest import Contest, Layer, Layers, global_target, layer_targets
from .masks.make import after_drop, apply_mask, check_mask
from .masks.patterns import Pattern, Unstructured
from .scalars import Scalar, Step

C = TypeVar("C", bound=Contest)


def rewire(contest: C, algorithm: Algorithm, target: Tensor | None, drop_fraction: Scalar) -> C:
    """Bring ``contest`` to ``target``, or keep its count: drop a share, more if the target needs it, then grow."""
    if algorithm.grow is None:
        return contest.select(algorithm.drop, contest.count() if target is None else target, "all")
    kept = contest.count()
    target = kept if target is None else target
    dropped = contest.select(algorithm.drop, torch.minimum(after_drop(kept, drop_fraction), target), "kept")
    return dropped.select(algorithm.grow, target - dropped.count(), "pruned")


def update_masks(
    layers: Mapping[str, Layer], algorithm: Algorithm, sparsity: Scalar | None, distribution: str, drop_fraction: Scalar
) -> dict[str, Tensor]:
    """Return the masks of ``layers`` after one update under one budget. Without a sparsity, each keeps its count."""
    shapes = {name: layer.mask.shape for name, layer in layers.items()}
    if sparsity is None:
        return {name: rewire(layer, algorithm, None, drop_fraction).mask for name, layer in layers.items()}
    if distribution == "global":
        together = rewire(Layers(tuple(layers.values())), algorithm, global_target(shapes, sparsity), drop_fraction)
        return {layer.name: layer.mask for layer in together.layers}
    targets = layer_targets(shapes, {name: layer.pattern for name, layer in layers.items()}, sparsity, distribution)
    return {name: rewire(layer, algorithm, targets[name], drop_fraction).mask for name, layer in layers.items()}


def all_finite(tensors: Iterable[Tensor]) -> Tensor:
    """Whether no tensor holds NaN or infinity. An update whose gradient does is skipped."""
    finite = torch.ones((), dtype=torch.bool)
    for tensor in tensors:
        if tensor.numel():
            real = tensor.abs() if tensor.is_complex() else tensor
            finite = (real.amin().isfinite() & real.amax().isfinite()).to(finite.device) & finite
    return finite


def _random_zeros_first(layer: ScoreInput) -> Tensor:
    return torch.where(layer.weight == 0, -1, layer.noise())


def _checkerboard_zeros_first(layer: ScoreInput) -> Tensor:
    """Rank whole wrapped diagonals by their reversed bits: every second one first, and so on, evenly spread."""
    weight = layer.weight
    rows = max(weight.shape[0], 1) if weight.dim() > 1 else 1
    columns = weight.numel() // rows
    diagonal = torch.arange(columns, dtype=torch.int32, device=weight.device)
    rank = torch.full_like(diagonal, 1 << 30)
    for bit in range(min(columns.bit_length(), 30)):
        rank = rank - (((diagonal >> bit) & 1) << (29 - bit))
    rolled = (torch.arange(rows, dtype=torch.int32, device=weight.device)[:, None] + diagonal) % max(columns, 1)
    return torch.where(weight == 0, -1, rank[rolled].reshape(weight.shape))


INIT_METHODS = ("random", "topk", "checkerboard", "from_zeros")


def default_init_method(algorithm: Algorithm | None) -> str:
    """An algorithm that only prunes starts from the best weights; the others start at random."""
    return "topk" if algorithm is not None and algorithm.grow is None else "random"


def first_mask_algorithm(init_method: str, score: Score) -> Algorithm:
    """The first mask is one pruning update: by ``score`` for ``"topk"``, else by a score that prunes zeros first."""
    scores = {"random": _random_zeros_first, "checkerboard": _checkerboard_zeros_first, "topk": score}
    return Algorithm(scores[init_method])


def rescale_kept(weight: Tensor, mask: Tensor) -> Tensor:
    """Prune ``weight``, and scale what is kept so that the layer has the mean square that it had before.

    >>> rescale_kept(torch.ones(4), torch.tensor([True, False, False, False]))
    tensor([2., 0., 0., 0.])
    """
    kept = apply_mask(weight, mask)
    before, after = (tensor.double().square().sum() for tensor in (weight, kept))
    ratio = torch.where(after > 0, before, 1) / torch.where(after > 0, after, 1)
    return (kept.double() * ratio.sqrt()).to(weight.dtype)


def _one_layer(
    algorithm: Algorithm,
    weight: Tensor,
    grad: Tensor | None,
    mask: Tensor,
    sparsity: Scalar | None,
    drop_fraction: Scalar,
    pattern: Pattern | None,
    seed: Step = 0,
    step: Step = 0,
    name: str = "",
) -> Tensor:
    check_mask(mask, weight, "weight")
    if grad is not None:
        check_mask(mask, grad, "grad")
    layer = Layer(name, weight, grad, mask, pattern or Unstructured(), seed, step)
    return update_masks({name: layer}, algorithm, sparsity, "uniform", drop_fraction)[name]


def make_mask_gmp(weight: Tensor, sparsity: Scalar, *, pattern: Pattern | None = None) -> Tensor:
    """One update of gradual magnitude pruning: keep the largest weights at ``sparsity``."""
    return _one_layer(GMP, weight, None, torch.ones_like(weight, dtype=torch.bool), sparsity, 0, pattern)


def make_mask_set(
    weight: Tensor,
    mask: Tensor,
    sparsity: Scalar | None,
    drop_fraction: Scalar,
    seed: Step,
    step: Step = 0,
    *,
    name: str = "",
    pattern: Pattern | None = None,
) -> Tensor:
    """One update of SET: drop the smallest ``drop_fraction`` of the kept weights, then grow at random."""
    return _one_layer(SET, weight, None, mask, sparsity, drop_fraction, pattern, seed, step, name)


def make_mask_rigl(
    weight: Tensor,
    grad: Tensor,
    mask: Tensor,
    sparsity: Scalar | None,
    drop_fraction: Scalar = 0.3,
    *,
    pattern: Pattern | None = None,
) -> Tensor:
    """One update of RigL: drop the smallest kept weights, then grow where the dense gradient is largest.

    >>> weight, grad = torch.tensor([3.0, 1.0, 0.0, 0.0]), torch.tensor([0.0, 0.0, 1.0, -2.0])
    >>> make_mask_rigl(weight, grad, weight != 0, sparsity=0.5, drop_fraction=0.5).tolist()
    [True, False, False, True]
    """
    updated = _one_layer(RIGL, weight, grad, mask, sparsity, drop_fraction, pattern)
    return torch.where(all_finite([grad]), updated, mask)
