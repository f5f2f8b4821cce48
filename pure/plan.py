"""Every decision about masks, made once for both drivers: ``sparse_update`` and the classes.

Each function takes the layers of one group, which share a budget, and changes nothing. A result holds each layer's new
``kept``: a mask, or the positions of a layer that stores only its kept weights.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .algorithms import SET, Algorithm, Score, magnitude_score
from .algorithms.initial_scores import WithRandomTies, checkerboard_zeros_first, random_zeros_first
from .algorithms.scores import may_read_grad
from .masks.budgets.limits import Limits, global_limits_of
from .masks.budgets.shares import Budget, Shares, global_budget, reads_weights, share_out
from .masks.candidates import JointLayers, stacked
from .masks.compressed import Layer, resizable
from .masks.given import check_sparse_enough, given_masks
from .masks.make import after_drop, apply_mask
from .masks.selection.best import kept_at
from .masks.structure.patterns import arranged_shape
from .scalars import Scalar, is_readable

Kept: TypeAlias = dict[str, Tensor]


def adopts(init_method: Any) -> bool:
    """Whether the first masks are taken as they are, whatever the sparsity."""
    return isinstance(init_method, Mapping) or init_method == "from_zeros"


def first_masks(
    layers: Sequence[Layer], init_method: Any, algorithm: Algorithm | None, budget: Budget, score: Score | None = None
) -> Kept:
    """Return the masks that a run starts with. ``layers`` keep everything, unless their count is fixed already.

    ``init_method`` is a name, ``None`` for the default, masks by name, or a function of a weight and its sparsity.
    """
    if budget.sparsity is not None and (algorithm is not None or not adopts(init_method)):
        _check_fixed_counts(layers, budget)
    if adopts(init_method) or callable(init_method):
        return _given_masks(layers, init_method, algorithm, budget)
    if budget.keeps_all:  # only the zeros of pruned layers go, and a score that reads a gradient may have none yet
        return _first_by_score(layers, magnitude_score, budget)
    if init_method == "random":
        return _first_by_score(_new_layers_as_ones(layers), random_zeros_first, budget)
    if init_method == "checkerboard":
        return _first_by_score(_new_layers_as_ones(layers), checkerboard_zeros_first, budget)
    if score is not None:
        return _first_by_score(layers, score, budget)
    own_score: Score = magnitude_score
    if algorithm is not None and not algorithm.state:  # a state has learned nothing yet, so it cannot rank
        own_score = algorithm.drop
    if init_method == "topk":
        return _first_by_score(layers, own_score, budget)
    if algorithm is not None and algorithm.prunes:
        return _first_by_score(layers, WithRandomTies(own_score), budget)
    if budget.is_global:
        return _largest_at_random_counts(layers, budget)
    return _first_by_score(layers, WithRandomTies(magnitude_score), budget)


def _first_by_score(layers: Sequence[Layer], score: Score, budget: Budget) -> Kept:
    masked = resizable(layers)
    if budget.sparsity is not None:
        return _select(layers, masked, Algorithm(score), share_out(layers, budget))
    counts = {}
    for layer in masked:  # each has an N:M pattern of its own
        counts.update(share_out([layer], Budget(layer.pattern.sparsity)).counts)
    return _select_each(masked, Algorithm(score), counts)


def _largest_at_random_counts(layers: Sequence[Layer], budget: Budget) -> Kept:
    """Each layer's largest weights, as many as a random mask over all layers would leave it.

    Fresh layers differ in scale by their sizes alone, so their magnitudes say nothing of how many each one needs.
    """
    at_random = _first_by_score(_new_layers_as_ones(layers), random_zeros_first, budget)
    masked = resizable(layers)
    counts = {layer.name: replace(layer, kept=at_random.pop(layer.name)).gathered().count() for layer in masked}
    return _select_each(masked, Algorithm(WithRandomTies(magnitude_score)), counts)


def _new_layers_as_ones(layers: Sequence[Layer]) -> list[Layer]:
    """Fill each layer that is all zero with ones. It is new, so a score that prunes zeros first must not see them."""
    filled: dict[str, Layer] = {}
    for layer in resizable(layers):
        is_new = ~layer.dense_weight().any()
        if not is_readable(is_new) or is_new:
            filled[layer.name] = replace(layer, weight=torch.where(is_new, torch.ones_like(layer.weight), layer.weight))
    return [filled.get(layer.name, layer) for layer in layers]


def wants_dense_grad(algorithm: Algorithm | None, is_due: bool) -> bool:
    """Whether a step has to leave the gradient of pruned weights in place for a score or the state to read."""
    return algorithm is not None and algorithm.reads_grad and (is_due or bool(algorithm.state))


def seen_gradient(algorithm: Algorithm, grad: Tensor, mask: Tensor | None) -> Tensor:
    """The gradient as an algorithm sees it: dense if it reads or steps pruned weights, and otherwise masked."""
    if algorithm.reads_grad or algorithm.latent or mask is None:
        return grad
    return apply_mask(grad, mask)


def all_finite(tensors: Iterable[Tensor]) -> Tensor:
    """Whether no tensor holds NaN or infinity. An update that sees such a gradient waits for the next step."""
    extremes = []
    for tensor in tensors:
        if tensor.numel():
            real = tensor.abs() if tensor.is_complex() else tensor
            extremes += [real.amin(), real.amax()]
    if not extremes:
        return torch.ones((), dtype=torch.bool)
    return stacked(extremes).isfinite().all(0).cpu()


def next_masks(
    layers: Sequence[Layer], algorithm: Algorithm, shares: Shares, drop_fraction: Scalar, frozen: Collection[str] = ()
) -> Kept:
    """Work out one update. Without a sparsity, each layer keeps its count.

    A layer that is ``frozen`` or unused cannot learn a new connection, so it is idle: it is not rewired, and only
    follows a changing sparsity. Under a global budget it follows only a rising one.
    """
    idle_names = _idle_names(layers, algorithm, frozen)
    idle = [layer for layer in layers if layer.name in idle_names]
    active = [layer for layer in layers if layer.name not in idle_names]
    if shares.budget.is_global:
        idle_masks = _pruned_jointly(layers, idle, shares.budget)
        layers = [replace(layer, kept=idle_masks.get(layer.name, layer.kept)) for layer in layers]
    else:
        idle_masks = _select_each(idle, SET, shares.counts)  # it drops nothing, but prunes or grows to the count
    if algorithm.prunes_first and shares.budget.sparsity is not None:
        pruned = _select(layers, active, Algorithm(algorithm.drop), shares)
        active = [replace(layer, kept=pruned[layer.name]) for layer in active]
        active_masks = _select_each(active, algorithm, {}, drop_fraction)
    else:
        active_masks = _select(layers, active, algorithm, shares, drop_fraction)
    return {**active_masks, **idle_masks}


def target_sparsities(layers: Sequence[Layer], shares: Shares) -> dict[str, float]:
    """Each layer's sparsity as the budget states it, or that of its count where a limit, ERK or LAMP has set that."""
    if shares.budget.sparsity is None:
        return {}
    targets = {}
    for layer in layers:
        count = int(shares.counts[layer.name])
        units = arranged_shape(layer.shape, layer.pattern)[1]
        targets[layer.name] = 1 - count / max(units, 1)
        if shares.sparsities and count == kept_at(shares.sparsities[layer.name], units):
            targets[layer.name] = float(shares.sparsities[layer.name])
    return targets


def _idle_names(layers: Sequence[Layer], algorithm: Algorithm, frozen: Collection[str]) -> set[str]:
    """The layers that are frozen or have no gradient, if the algorithm depends on their learning."""
    if algorithm.grow is None and not algorithm.reads_grad:
        return set()
    unused = [layer.name for layer in layers if layer.grad is None]
    if len(unused) == len(layers) and not algorithm.reads_grad:  # the caller has passed no gradients at all
        unused = []
    return {*frozen, *unused}


def _pruned_jointly(layers: Sequence[Layer], idle: Sequence[Layer], budget: Budget) -> Kept:
    """The masks of the ``idle`` ones of ``layers``, if the smallest weights of all go until the budget is met."""
    if not idle:
        return {}
    joint = JointLayers(tuple(resizable(layers)))
    joint = joint.select_within(_global_limits(joint, budget), magnitude_score, global_budget(layers, budget), "kept")
    masks = {layer.name: layer.kept for layer in joint.layers}
    return {layer.name: masks[layer.name] for layer in idle}


def _global_limits(joint: JointLayers, budget: Budget) -> list[Limits]:
    return [global_limits_of(layer, budget.capped(), budget.max_sparsity) for layer in joint.layers]


def _select_each(
    layers: Sequence[Layer], algorithm: Algorithm, counts: Mapping[str, Tensor], drop_fraction: Scalar = 0
) -> Kept:
    """Run ``algorithm`` on each layer by itself. One that is not in ``counts`` keeps the count that it has."""
    kept = {}
    for layer in layers:
        target = counts.get(layer.name) if layer.resizable else None
        rewired = _rewire(layer.candidates_for(algorithm), algorithm, target, drop_fraction)
        kept[layer.name] = layer.stored(rewired.kept)
    return kept


def _select(
    layers: Sequence[Layer], chosen: Sequence[Layer], algorithm: Algorithm, shares: Shares, drop_fraction: Scalar = 0
) -> Kept:
    """Run ``algorithm`` on the ``chosen`` ones of ``layers``, under the budget of them all."""
    if not shares.budget.is_global:
        return _select_each(chosen, algorithm, shares.counts, drop_fraction)
    ranked = {layer.name: layer for layer in resizable(chosen)}
    if not ranked:
        return {}
    joint = JointLayers(tuple(ranked.values()))
    total = global_budget(layers, shares.budget)
    unchanged = [layer.kept_weights() for layer in layers if layer.name not in ranked]
    if unchanged:
        total = total - stacked(unchanged).sum(0)
    joint = _rewire_jointly(joint, algorithm, total, drop_fraction, _global_limits(joint, shares.budget))
    return {layer.name: layer.kept for layer in joint.layers}


def _rewire(candidates: Layer, algorithm: Algorithm, target: Tensor | None, drop_fraction: Scalar) -> Layer:
    """Bring ``candidates`` to ``target``, or keep their count: drop a share, more if the target needs it, then grow."""
    if algorithm.grow is None:
        return candidates.select(algorithm.drop, candidates.count() if target is None else target, "all")
    kept = candidates.count()
    target = kept if target is None else target
    staying = torch.minimum(_staying(candidates, algorithm, kept, drop_fraction), target)
    dropped = candidates.select(algorithm.drop, staying, "kept")
    return dropped.select(algorithm.grow, target - dropped.count(), "pruned")


def _rewire_jointly(
    joint: JointLayers, algorithm: Algorithm, target: Tensor, drop_fraction: Scalar, limits: Sequence[Limits]
) -> JointLayers:
    """As :func:`_rewire`, where each layer ends within its ``limits``. One that is at a limit is still rewired."""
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
    del pruned  # its masks would add to the peak of the growth
    return dropped.select_within(limits, algorithm.grow, target - dropped.count(), "pruned")


def _staying(candidates: Layer | JointLayers, algorithm: Algorithm, kept: Tensor, drop_fraction: Scalar) -> Tensor:
    """A competition whose gradient is all zero has nothing to grow by, so it drops nothing."""
    staying = after_drop(kept, drop_fraction)
    if algorithm.reads_grad and algorithm.grow is not None and may_read_grad(algorithm.grow):
        return torch.where(candidates.has_gradient(), staying, kept)
    return staying


def _check_fixed_counts(layers: Sequence[Layer], budget: Budget) -> None:
    """Refuse a sparse layer that has another count than the budget gives it.

    A budget that reads the weights may give other counts once they are pruned, so it is taken on trust.
    """
    fixed = [layer for layer in layers if not layer.resizable]
    if not fixed or reads_weights(budget.distribution):
        return
    counts = share_out(layers, budget).counts
    for layer in fixed:
        competitions, _, unit_size = arranged_shape(layer.shape, layer.pattern)
        wanted = int(counts[layer.name]) * competitions * unit_size
        kept = int(layer.kept_weights())
        if kept != wanted:
            raise ValueError(
                f"{layer.name!r} is a sparse layer of {kept} weights, but the sparsity asks for {wanted}. Give "
                "to_sparse_layers the same config, or use init_method='from_zeros' with no sparsity."
            )


def _given_masks(layers: Sequence[Layer], method: Any, algorithm: Algorithm | None, budget: Budget) -> Kept:
    masked = resizable(layers)
    if callable(method):
        return given_masks(masked, method, algorithm, target_sparsities(layers, share_out(layers, budget)))
    masks = given_masks(masked, method, algorithm, {})
    if algorithm is not None or budget.sparsity is None:
        return masks
    if all(map(is_readable, [budget.sparsity, *masks.values(), *(layer.weight for layer in masked)])):
        without_limits = {layer.name: replace(layer, most_kept=None) for layer in masked}
        layers = [without_limits.get(layer.name, layer) for layer in layers]
        check_sparse_enough(masked, masks, target_sparsities(layers, share_out(layers, budget)))
    return masks
