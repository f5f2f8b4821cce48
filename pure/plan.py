"""Every decision about masks, made once for both drivers: ``sparse_update`` and the classes.

Each function takes the layers of one group, which share a budget, and changes nothing. A result holds each layer's new
``kept``: a mask, or the positions of a layer that stores only its kept weights.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol, TypeAlias, cast

import torch
from torch import Tensor

from .algorithms import RIGL, SET, Algorithm, Score, magnitude_score
from .algorithms.initial_scores import checkerboard_zeros_first, magnitude_then_noise, random_zeros_first
from .masks.budgets.limits import Limits, global_limits_of
from .masks.budgets.shares import Budget, Distribution, Shares, global_budget, reads_weights, share_out
from .masks.candidates import JointLayers, MaskedLayer, stacked
from .masks.compressed import CompressedLayer
from .masks.given import check_sparse_enough, given_masks
from .masks.make import apply_mask
from .masks.rewiring import rewire, rewire_jointly
from .masks.selection.best import kept_at
from .masks.structure.patterns import Pattern, Unstructured, arranged_shape
from .scalars import Scalar, Step, as_float, as_int, is_readable
from .schedules.predicates import is_freq_update_step, is_gmp_update_step

Layer: TypeAlias = MaskedLayer | CompressedLayer
Kept: TypeAlias = dict[str, Tensor]

INIT_METHODS = ("random", "topk", "checkerboard", "from_zeros")


class Planner(Protocol):
    """What decides the masks of a group: this module, or a pattern whose units span several layers."""

    def first_masks(
        self,
        layers: Sequence[Layer],
        init_method: Any,
        algorithm: Algorithm | None,
        budget: Budget,
        score: Score | None = None,
    ) -> Kept: ...

    def next_masks_and_targets(
        self,
        layers: Sequence[Layer],
        algorithm: Algorithm,
        budget: Budget,
        drop_fraction: Scalar,
        frozen: Collection[str],
    ) -> tuple[Kept, dict[str, float]]: ...

    def target_sparsities(self, layers: Sequence[Layer], budget: Budget) -> dict[str, float]: ...


def with_score(algorithm: Algorithm | None, score: Score | None) -> Algorithm | None:
    """``algorithm``, dropping by a user's score if there is one. That score may read the gradient."""
    return algorithm if algorithm is None or score is None else replace(algorithm, drop=score, reads_grad=True)


def adopts(init_method: Any) -> bool:
    """Whether the first masks are taken as they are, whatever the sparsity."""
    return isinstance(init_method, Mapping) or init_method == "from_zeros"


def value_at(value: Any, step: Step) -> Any:
    """A setting that is a value, or a function of the step."""
    return value(step) if callable(value) else value


def fraction_at(value: Any, step: Step) -> Any:
    """:func:`value_at` for a sparsity or a drop fraction. A formula that has run out of [0, 1] is held there."""
    return as_float(value(step)).clamp(0, 1) if callable(value) else value


def budget_at(
    step: Step,
    sparsity: Scalar | None,
    distribution: Distribution,
    max_sparsity: float | None,
    algorithm: Algorithm | None,
    total_steps: int | None,
) -> Budget:
    """The budget at ``step``. Under sparsities by glob, the other layers have ``sparsity``, or else stay dense."""
    if isinstance(distribution, Mapping):
        distribution = {glob: fraction_at(value, step) for glob, value in distribution.items()}
        sparsity = 0.0 if sparsity is None else sparsity
    if algorithm is None or algorithm.is_dense_step is None or total_steps is None:
        return Budget(sparsity, distribution, max_sparsity)
    return Budget(sparsity, distribution, max_sparsity, algorithm.is_dense_step(as_int(step), total_steps))


def implied_sparsity(pattern: Pattern) -> float:
    """The sparsity of a first mask that is not adopted, where none was given."""
    if pattern.sparsity is None:
        raise ValueError(
            "sparsity is None, but must be a number in [0, 1] or a schedule, unless masks are given or init_method "
            "is 'from_zeros'."
        )
    return pattern.sparsity


def check_below_cap(sparsity: float, max_sparsity: float | None) -> None:
    """Refuse a sparsity that layers cannot have together if none may pass ``max_sparsity``."""
    if max_sparsity is not None and sparsity > max_sparsity + 1e-9:
        raise ValueError(f"sparsity is {sparsity:.6g}, but max_sparsity lets no layer pass {max_sparsity:.6g}.")


def why_not_compressed(
    algorithm: Algorithm | None, sparsity: str | None, distribution: Distribution, pattern: Pattern
) -> str | None:
    """Why a layer that stores only its kept weights cannot be trained so, if it cannot.

    ``sparsity`` is ``"constant"``, ``"scheduled"`` or ``None``.
    """
    if algorithm is None:
        return None
    if algorithm not in (SET, RIGL):
        return "only Static, SET and RigL train a sparse layer"
    if sparsity == "scheduled":
        return "a scheduled sparsity changes the count of its weights"
    if sparsity is not None and reads_weights(distribution):
        budget = f"a {distribution} budget" if isinstance(distribution, str) else "a distribution function"
        return f"{budget} changes the count of its weights"
    return None if pattern == Unstructured() else "a sparse layer cannot follow a pattern when it regrows"


def first_masks(
    layers: Sequence[Layer],
    init_method: Any,
    algorithm: Algorithm | None,
    budget: Budget,
    score: Score | None = None,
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
    # An algorithm's state has learned nothing yet, so a score that reads it cannot rank.
    own_score = magnitude_score if algorithm is None or algorithm.state else algorithm.drop
    prunes = algorithm is not None and algorithm.prunes
    if init_method == "topk" or (prunes and own_score is not magnitude_score):
        return _first_by_score(layers, own_score, budget)
    if prunes or not budget.is_global:
        return _first_by_score(layers, magnitude_then_noise, budget)
    # Fresh layers differ in scale by their sizes alone, so their magnitudes say nothing of how many each one needs.
    at_random = _first_by_score(_new_layers_as_ones(layers), random_zeros_first, budget)
    masked = _resizable(layers)
    counts = {layer.name: replace(layer, kept=at_random.pop(layer.name)).gathered().count() for layer in masked}
    return _select_each(masked, Algorithm(magnitude_then_noise), counts)


def _first_by_score(layers: Sequence[Layer], score: Score, budget: Budget) -> Kept:
    masked = _resizable(layers)
    if budget.sparsity is not None:
        return _select(layers, masked, Algorithm(score), budget, share_out(layers, budget))
    counts = {one.name: share_out([one], Budget(implied_sparsity(one.pattern))).counts[one.name] for one in masked}
    return _select_each(masked, Algorithm(score), counts)


def _new_layers_as_ones(layers: Sequence[Layer]) -> list[Layer]:
    """For a score that prunes zeros first. A layer that is all zero is new, and none of its weights is pruned yet."""
    result = []
    for layer in layers:
        if isinstance(layer, MaskedLayer):
            is_new = ~layer.dense_weight().any()
            if not is_readable(is_new) or is_new:
                layer = replace(layer, weight=torch.where(is_new, torch.ones_like(layer.weight), layer.weight))
        result.append(layer)
    return result


def is_periodic_update(algorithm: Algorithm, step: Step, freq: int, start: int, stop: int | None) -> Tensor:
    """An algorithm that prunes makes one last update at ``stop``, so that it reaches its final sparsity."""
    return (is_gmp_update_step if algorithm.prunes else is_freq_update_step)(step, freq, start, stop)


def last_periodic_update(algorithm: Algorithm, freq: int, start: int, stop: int) -> int:
    """The last step of :func:`is_periodic_update`, or 0 if the first masks stay."""
    if algorithm.prunes:
        return stop
    return start + (stop - 1 - start) // freq * freq if start < stop else 0


def last_phase_change(is_dense_step: Callable[[Step, Step], Tensor], total_steps: int) -> int:
    """The last step of :func:`is_phase_change` in the run, or 0 if the first masks stay."""
    return next((step for step in range(total_steps, 0, -1) if is_phase_change(is_dense_step, step, total_steps)), 0)


def is_phase_change(is_dense_step: Callable[[Step, Step], Tensor], step: Step, total_steps: int) -> Tensor:
    """The update steps of an algorithm with dense phases: where one begins or ends."""
    return is_dense_step(as_int(step), total_steps) != is_dense_step(as_int(step) - 1, total_steps)


def wants_dense_grad(algorithm: Algorithm | None, is_due: bool) -> bool:
    """Whether a step has to leave the gradient of pruned weights in place for a score or the state to read."""
    return algorithm is not None and algorithm.reads_grad and (is_due or bool(algorithm.state))


def seen_gradient(algorithm: Algorithm, grad: Tensor, mask: Tensor | None) -> Tensor:
    """What an algorithm sees of a gradient: all of it if that is read or stepped by, else what ``mask`` keeps."""
    return grad if algorithm.reads_grad or algorithm.latent or mask is None else apply_mask(grad, mask)


def all_finite(tensors: Iterable[Tensor]) -> Tensor:
    """Whether no tensor holds NaN or infinity. An update that sees such a gradient waits for the next step."""
    extremes = []
    for tensor in tensors:
        if tensor.numel():
            real = tensor.abs() if tensor.is_complex() else tensor
            extremes += [real.amin(), real.amax()]
    return stacked(extremes).isfinite().all(0).cpu() if extremes else torch.ones((), dtype=torch.bool)


def next_masks(
    layers: Sequence[Layer],
    algorithm: Algorithm,
    budget: Budget,
    drop_fraction: Scalar,
    frozen: Collection[str] = (),
) -> Kept:
    """Work out one update. Without a sparsity, each layer keeps its count.

    A layer that is ``frozen`` or unused cannot learn a new connection, so it is idle: it is not rewired, and only
    follows a changing sparsity. Under a global budget it follows only a rising one.
    """
    return _update(layers, algorithm, budget, share_out(layers, budget), drop_fraction, frozen)


def next_masks_and_targets(
    layers: Sequence[Layer], algorithm: Algorithm, budget: Budget, drop_fraction: Scalar, frozen: Collection[str]
) -> tuple[Kept, dict[str, float]]:
    """:func:`next_masks`, and the :func:`target_sparsities` that go with them."""
    shares = share_out(layers, budget)
    return _update(layers, algorithm, budget, shares, drop_fraction, frozen), _targets(layers, budget, shares)


def target_sparsities(layers: Sequence[Layer], budget: Budget) -> dict[str, float]:
    """The sparsity that each layer is meant to have, if any. Under a global budget, only their total is held to it."""
    return _targets(layers, budget, share_out(layers, budget))


def _targets(layers: Sequence[Layer], budget: Budget, shares: Shares) -> dict[str, float]:
    """A layer's own sparsity, or that of its count where a limit or a budget of counts has decided."""
    if budget.sparsity is None:
        return {}
    targets = {}
    for layer in layers:
        count, units = int(shares.counts[layer.name]), arranged_shape(layer.shape, layer.pattern)[1]
        own = None if shares.sparsities is None else float(shares.sparsities[layer.name])
        if own is not None and count == kept_at(own, units):
            targets[layer.name] = own
        else:
            targets[layer.name] = 1 - count / max(units, 1)
    return targets


def _update(
    layers: Sequence[Layer],
    algorithm: Algorithm,
    budget: Budget,
    shares: Shares,
    drop_fraction: Scalar,
    frozen: Collection[str],
) -> Kept:
    needs_learning = algorithm.grow is not None or algorithm.reads_grad
    # Where no layer has a gradient, none counts as unused, unless a score reads it.
    needs_grad = algorithm.reads_grad or len([layer for layer in layers if layer.grad is not None]) > 0

    def is_idle(layer: Layer) -> bool:
        return needs_learning and (layer.name in frozen or (needs_grad and layer.grad is None))

    active, idle = [layer for layer in layers if not is_idle(layer)], [layer for layer in layers if is_idle(layer)]
    if not budget.is_global:
        of_idle = _select_each(idle, SET, shares.counts)
    else:
        of_idle = _pruned_jointly(layers, idle, budget)
        layers = [replace(layer, kept=of_idle.get(layer.name, layer.kept)) for layer in layers]
    if algorithm.prunes_first and budget.sparsity is not None:
        pruned = _select(layers, active, Algorithm(algorithm.drop), budget, shares)
        active = [replace(layer, kept=pruned[layer.name]) for layer in active]
        kept = _select_each(active, algorithm, {}, drop_fraction)
    else:
        kept = _select(layers, active, algorithm, budget, shares, drop_fraction)
    return {**kept, **of_idle}


def _pruned_jointly(layers: Sequence[Layer], idle: Sequence[Layer], budget: Budget) -> Kept:
    """The masks of the ``idle`` ones of ``layers``, if the smallest weights of all go until the budget is met."""
    if not idle:
        return {}
    joint = JointLayers(tuple(_resizable(layers)))
    joint = joint.select_within(_global_limits(joint, budget), magnitude_score, global_budget(layers, budget), "kept")
    masks = {layer.name: layer.kept for layer in joint.layers}
    return {layer.name: masks[layer.name] for layer in idle}


def _global_limits(joint: JointLayers, budget: Budget) -> list[Limits]:
    return [global_limits_of(layer, budget.capped(), budget.max_sparsity) for layer in joint.layers]


def _resizable(layers: Sequence[Layer]) -> list[MaskedLayer]:
    return cast("list[MaskedLayer]", [layer for layer in layers if layer.resizable])


def _select_each(
    layers: Sequence[Layer], algorithm: Algorithm, counts: Mapping[str, Tensor], drop_fraction: Scalar = 0
) -> Kept:
    """Run ``algorithm`` on each layer by itself. One that is not in ``counts`` keeps the count that it has."""
    kept = {}
    for layer in layers:
        target = counts.get(layer.name) if layer.resizable else None
        kept[layer.name] = layer.stored(rewire(layer.gathered(), algorithm, target, drop_fraction).kept)
    return kept


def _select(
    layers: Sequence[Layer],
    chosen: Sequence[Layer],
    algorithm: Algorithm,
    budget: Budget,
    shares: Shares,
    drop_fraction: Scalar = 0,
) -> Kept:
    """Run ``algorithm`` on the ``chosen`` ones of ``layers``, under the budget of them all."""
    if not budget.is_global:
        return _select_each(chosen, algorithm, shares.counts, drop_fraction)
    ranked = {layer.name: layer for layer in _resizable(chosen)}
    if not ranked:
        return {}
    joint, total = JointLayers(tuple(ranked.values())), global_budget(layers, budget)
    if unchanged := [layer.kept_weights() for layer in layers if layer.name not in ranked]:
        total = total - stacked(unchanged).sum(0)
    joint = rewire_jointly(joint, algorithm, total, drop_fraction, _global_limits(joint, budget))
    return {layer.name: layer.kept for layer in joint.layers}


def _check_fixed_counts(layers: Sequence[Layer], budget: Budget) -> None:
    """A budget that reads the weights may give other counts once they are pruned, so it is taken on trust."""
    fixed = [layer for layer in layers if not layer.resizable]
    if not fixed or reads_weights(budget.distribution):
        return
    counts = share_out(layers, budget).counts
    for layer in fixed:
        competitions, _, unit_size = arranged_shape(layer.shape, layer.pattern)
        if (wanted := int(counts[layer.name]) * competitions * unit_size) != (kept := int(layer.kept_weights())):
            raise ValueError(
                f"{layer.name!r} is a sparse layer of {kept} weights, but the sparsity asks for {wanted}. Give "
                "to_sparse_layers the same config, or use init_method='from_zeros' with no sparsity."
            )


def _given_masks(layers: Sequence[Layer], method: Any, algorithm: Algorithm | None, budget: Budget) -> Kept:
    masked = _resizable(layers)
    masks = given_masks(masked, method, algorithm, target_sparsities(layers, budget) if callable(method) else {})
    if algorithm is None and adopts(method) and budget.sparsity is not None:
        values = [budget.sparsity, *masks.values(), *(layer.weight for layer in masked)]
        if all(map(is_readable, values)):
            unlimited = [
                replace(layer, most_kept=None) if isinstance(layer, MaskedLayer) else layer for layer in layers
            ]
            check_sparse_enough(masked, masks, target_sparsities(unlimited, budget))
    return masks
