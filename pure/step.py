"""The functional driver: a whole model's sparse step, over dicts of tensors as ``torch.func`` has them."""

from __future__ import annotations  # the compiler cannot evaluate those of nested functions

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import torch
from torch import Tensor

from . import plan
from .algorithms import Algorithm, ScoreInput
from .algorithms.algorithm import LATENT
from .algorithms.state import initial_algorithm_state, latent_weights, tracked_state, with_decay
from .config import arguments
from .config.checks import (
    check_has_not_run_out,
    check_has_sparsity,
    check_has_update,
    check_schedules,
    check_something_is_dropped,
)
from .config.parsed import ParsedConfig, Updates
from .config.recipe import Recipe
from .config.timing import is_update_step
from .lookup import Lookup
from .masks.budgets.pruned_layers import limits_after, limits_before, why_refills
from .masks.budgets.shares import share_out
from .masks.candidates import MaskedLayer
from .masks.make import apply_mask, check_mask
from .masks.one_layer import rescale_kept
from .masks.structure.patterns import Unstructured
from .optimizers.learning_rate import with_scaled_lr
from .optimizers.rule import State, apply_rule, initial_state
from .scalars import Step, as_float, as_int, in_any_member, is_readable
from .schedules.values import Scheduled, fraction_at
from .transforms import batched_alike, masks_if, unaliased

Tensors: TypeAlias = dict[str, Tensor]
SparseState: TypeAlias = dict[str, Any]

STATE_DIMS = {"step": None, "updates": 0, "seed": 0, "masks": 0, "optimizer": 0}
"""The ``in_dims`` and ``out_dims`` to give ``torch.func.vmap`` for the state of :func:`~regrow.pure.sparse_update`.

They batch all of the state but the step counter. With one counter for all networks, the work of a mask update is done
only at update steps; with a batched counter it is done at every step. See :doc:`/guides/functional`.

Example:
    >>> from regrow.pure import SGD, STATE_DIMS, Recipe, sparse_init
    >>> def init(sparsity):
    ...     return sparse_init({"w": torch.ones(2, 5)}, Recipe(SGD), sparsity=sparsity)
    >>> sparsities = torch.tensor([0.5, 0.9], dtype=torch.float64)
    >>> params, state = torch.func.vmap(init, out_dims=(0, STATE_DIMS))(sparsities)
    >>> state["masks"]["w"].sum((1, 2)), state["step"]
    (tensor([5, 1]), tensor(0))
"""
ALGORITHM_STATE = "algorithm"
"""Where a weight's entry in ``state["optimizer"]`` holds what the algorithm keeps, if it keeps anything."""
MASK_STATE = "mask_updates"
"""Where a sparse weight's entry holds ``"most_kept"``, its limit, and ``"overdue"``: whether an update was skipped."""


def mask_state(most: Tensor, overdue: bool = False) -> State:
    return {"most_kept": most, "overdue": torch.full((), overdue, dtype=torch.bool)}


def sparse_init(
    params: Mapping[str, Tensor],
    recipe: Recipe,
    *,
    sparsity: Scheduled | None = None,
    seed: Step | None = None,
    masks: Mapping[str, Tensor] | None = None,
    grads: Mapping[str, Tensor] | None = None,
    **hyperparameters: Any,
) -> tuple[Tensors, SparseState]:
    """Choose the first masks, prune the parameters, and make the state for :func:`~regrow.pure.sparse_update`.

    By default each layer keeps its largest weights. No argument is changed. See :doc:`/guides/functional`.

    Args:
        params: All parameters to train, sparse or not, by name.
        recipe: The optimizer and the config.
        sparsity: The share of the weights to prune, or a function of the step, which is called with 0. By default
            the config's. ``masks``, ``init_method="from_zeros"``, an N:M pattern and sparsities by glob need none.
        seed: The seed of all random masks of the run. By default the config's, or else 0.
        masks: Masks by name, to use as they are. Exactly these parameters are then sparse.
        grads: The gradients of all parameters, for a first mask whose score reads them, as SNIP's does.
        **hyperparameters: The optimizer's hyperparameters. Only those that decide what state it keeps are needed
            here, such as ``amsgrad``.

    Returns:
        The pruned parameters, and the state: a dict of ``"step"``, ``"updates"`` (the number of mask updates),
        ``"seed"``, ``"masks"`` and ``"optimizer"``. The last two are dicts by parameter name.

    Example:
        >>> from regrow.pure import ADAM, Recipe, sparse_init
        >>> params = {"weight": torch.tensor([[1.0, -4.0], [3.0, 2.0]]), "bias": torch.ones(2)}
        >>> params, state = sparse_init(params, Recipe(ADAM), sparsity=0.5)
        >>> params["weight"].tolist(), list(state["masks"])
        ([[0.0, -4.0], [3.0, 0.0]], ['weight'])
    """
    params = dict(params)
    step = as_int(0)
    seed = as_int(recipe.seed if seed is None else seed)
    config = arguments.with_arguments(recipe, sparsity)
    if masks is not None:
        config = replace(config, init_method=masks)
    weights = {name: params[name] for name in arguments.sparse_names(params, recipe, masks)}
    if grads is not None:
        arguments.check_grads(grads, params)
    arguments.check_settings(weights, recipe, config)
    if [name for name in weights if recipe.pattern_of(name).sparsity is None]:
        check_has_sparsity(config)
    if not torch.compiler.is_compiling():
        arguments.check_no_schedule_has_state(config)
        arguments.check_seeds_matter(params, seed, config)
        check_schedules(config)

    dense = {name: torch.ones_like(weight, dtype=torch.bool) for name, weight in weights.items()}
    layers = _layers(params, grads or {}, dense, recipe, seed, step)
    if config.keep_zeros:
        limits = limits_before(layers)
        layers = [replace(layer, most_kept=limits.get(layer.name)) for layer in layers]
    first = plan.first_masks(layers, config.init_method, config.algorithm, config.budget_at(step), config.score)
    if config.keep_zeros and not torch.compiler.is_compiling():
        _check_no_pattern_refills(layers, first)

    states = {name: initial_state(recipe.rule, param, hyperparameters) for name, param in params.items()}
    own = {name: initial_algorithm_state(config.algorithm, weight.detach()) for name, weight in weights.items()}
    if config.rescale:
        params.update({name: rescale_kept(weight, first[name]) for name, weight in weights.items()})
    params, states = _prune(params, states, first, recipe)
    states = _with_entries(states, ALGORITHM_STATE, own)
    if config.algorithm is not None:
        mask_states = {name: mask_state(most) for name, most in limits_after(layers, first).items()}
        states = _with_entries(states, MASK_STATE, mask_states)
    # vmap returns unbatched outputs as expanded views. A step returns ordinary tensors, and would compile again.
    params, state = batched_alike((params, {"updates": as_int(0), "seed": seed, "masks": first, "optimizer": states}))
    return params, {"step": step, **state}


def _check_no_pattern_refills(layers: list[MaskedLayer], first: Tensors) -> None:
    for layer in layers:
        if layer.pattern != Unstructured() and (why := why_refills(layer.name, layer.weight, first[layer.name])):
            raise ValueError(why)


def sparse_update(
    params: Mapping[str, Tensor],
    grads: Mapping[str, Tensor],
    state: SparseState,
    recipe: Recipe,
    *,
    sparsity: Scheduled | None = None,
    update: Updates | None = None,
    drop_fraction: Scheduled | None = None,
    **hyperparameters: Any,
) -> tuple[Tensors, SparseState]:
    """Take one optimizer step under the masks, count it, and then update the masks if that is due.

    No argument is changed, so the call works under ``torch.compile``, ``vmap`` and ``grad``. ``sparsity``, ``update``
    and ``drop_fraction`` take the place of the config's settings. Each may be a function of the step count, which
    is 1 in the first call. A mask update that sees a gradient that is not finite is made at the next step instead.
    See :doc:`/guides/functional`.

    Args:
        params: The parameters, as :func:`~regrow.pure.sparse_init` or the last call returned them.
        grads: The dense gradient of every parameter, by name.
        state: The state that was returned with ``params``.
        recipe: The recipe that ``sparse_init`` was given.
        sparsity: The sparsity that a mask update prunes or grows to. Without any, each layer keeps its count.
        update: Whether to update the masks after this step. SET, RigL and GraNet need it, and AC/DC takes none. The
            other algorithms update at every step by default.
        drop_fraction: The share of the kept weights that an algorithm with regrowth drops in an update. Without
            any, 0.3.
        **hyperparameters: The optimizer's hyperparameters, such as ``lr``.

    Returns:
        The new parameters, whose pruned weights are exactly zero, and the new state.

    Example:
        >>> from regrow.pure import ADAGRAD, RIGL, Recipe, sparse_init, sparse_update
        >>> recipe, grads = Recipe(ADAGRAD, RIGL), {"w": torch.ones(2, 5)}
        >>> params, state = sparse_init({"w": torch.ones(2, 5)}, recipe, sparsity=0.8)
        >>> for _ in range(5):
        ...     params, state = sparse_update(params, grads, state, recipe, update=lambda t: t % 2 == 0, lr=0.1)
        >>> int(state["step"]), int(state["updates"]), int(state["masks"]["w"].sum())
        (5, 2, 2)
    """
    params = dict(params)
    config = arguments.with_arguments(recipe, sparsity, update, drop_fraction)
    _check_update(params, grads, state, recipe, config)

    stepped, states, own = {}, {}, {}
    for name, param in params.items():
        stepped[name], states[name], own[name] = _step_one(name, param, grads[name], state, recipe, hyperparameters)
    states = _with_entries(states, ALGORITHM_STATE, own)
    new_state = {**state, "step": state["step"] + 1, "optimizer": states}
    if config.algorithm is not None:
        new_state = _with_masks_updated(stepped, grads, new_state, _mask_states(state), recipe, config)

    staying = dict(new_state["masks"])
    for name, old in state["masks"].items():
        if staying[name] is not old and not config.is_latent:  # a grown weight starts at zero, unless it is latent
            staying[name] = staying[name] & old
    stepped, states = _prune(stepped, new_state["optimizer"], staying, recipe)
    return stepped, {**new_state, "optimizer": states}


def check_state_keys(state: SparseState) -> None:
    for key in STATE_DIMS:
        if key not in state:
            raise ValueError(f"state lacks {key!r}: pass what sparse_init or sparse_update returned.")


def _check_update(
    params: Tensors, grads: Mapping[str, Tensor], state: SparseState, recipe: Recipe, config: ParsedConfig
) -> None:
    check_state_keys(state)
    arguments.check_same_names("state['optimizer']", state["optimizer"], params)
    arguments.check_known("state['masks']", state["masks"], params)
    state_keys = () if config.algorithm is None else config.algorithm.state_keys
    for name, mask in state["masks"].items():
        check_mask(mask, params[name], f"params[{name!r}]")
        for key in state_keys:
            if key not in state["optimizer"][name].get(ALGORITHM_STATE, {}):
                raise ValueError(f"state has no {key!r} for {name!r}: give sparse_init a recipe with this algorithm.")
    arguments.check_grads(grads, params)
    arguments.check_settings(state["masks"], recipe, config)
    check_has_update(config)
    if is_readable(state["step"]) and state["step"].is_cpu and state["step"] == 0:
        arguments.check_no_schedule_has_state(config)
        arguments.check_prunes_something(config, state["masks"])
        check_schedules(config)
        for name in state["masks"]:
            check_something_is_dropped(config, recipe.pattern_of(name))


def _step_one(
    name: str, param: Tensor, grad: Tensor, state: SparseState, recipe: Recipe, hyperparameters: Mapping[str, Any]
) -> tuple[Tensor, State, State]:
    """Step one parameter. Return it, not yet masked, with the rule's state and the algorithm's."""
    config, mask = recipe.config, state["masks"].get(name)
    moments = {key: value for key, value in state["optimizer"][name].items() if key != MASK_STATE}
    before, own = {}, {}
    if isinstance(moments.get(ALGORITHM_STATE), dict):
        before = moments.pop(ALGORITHM_STATE)
    if mask is not None:
        if config.is_latent:
            param = latent_weights(param, mask, before[LATENT])
        if config.algorithm is not None and config.algorithm.state:
            seen = plan.seen_gradient(config.algorithm, grad.detach(), mask)
            tracked = {key: before[key] for key in config.algorithm.state}
            layer = ScoreInput(param.detach(), seen, state["seed"], state["step"] + 1, name, mask=mask, state=tracked)
            own = tracked_state(config.algorithm.state, layer)
        grad = with_decay(grad, param, mask, config.decay) if config.is_latent else apply_mask(grad, mask)
    hyperparameters = recipe.rule.for_update(with_scaled_lr(hyperparameters, mask, config.scale_lr))
    try:
        param, moments = apply_rule(recipe.rule, param, grad, moments, hyperparameters)
    except ValueError as error:
        raise ValueError(f"state['optimizer'][{name!r}] does not fit the recipe's optimizer. {error}") from None
    if mask is not None and config.is_latent:
        own = {LATENT: param, **own}
    return param, moments, own


def _with_masks_updated(
    params: Tensors,
    grads: Mapping[str, Tensor],
    state: SparseState,
    mask_states: Mapping[str, State],
    recipe: Recipe,
    config: ParsedConfig,
) -> SparseState:
    """``state`` after the mask update, if one is due. ``params`` and ``state`` are those after the optimizer's step."""
    algorithm = config.algorithm
    assert algorithm is not None
    step, seed, states = state["step"], state["seed"], state["optimizer"]
    # torch.cond refuses inputs that share memory. Adding zero, like unaliased, makes a tensor of its own.
    fractions = {"drop_fraction": as_float(fraction_at(config.drop_fraction, step, state["updates"] + 1)) + 0}
    if config.sparsity is not None:
        fractions["sparsity"] = as_float(fraction_at(config.sparsity, step, state["updates"] + 1)) + 0
    masks = unaliased(state["masks"])
    weights = {name: params[name].detach() for name in masks}
    dense_grads = unaliased({name: grads[name].detach() for name in masks})
    limits = unaliased({name: mask_states[name]["most_kept"] for name in masks})
    tracked = {
        name: unaliased({key: states[name][ALGORITHM_STATE][key] for key in algorithm.state or ()}) for name in masks
    }
    scheduled = is_update_step(config, step)
    overdue = torch.stack([one["overdue"] for one in mask_states.values()]).any()
    due = overdue | scheduled

    def as_scored(name: str, tensor: Tensor) -> Tensor:
        return tensor if algorithm.latent else apply_mask(tensor, masks[name])

    def with_state(layer: MaskedLayer) -> MaskedLayer:
        moments = {key: value for key, value in states[layer.name].items() if key in recipe.rule.sparsified}
        scored = Lookup(moments, lambda moment: as_scored(layer.name, moment.detach()))
        return replace(layer, state=tracked[layer.name], moments=scored, most_kept=limits[layer.name])

    def compute() -> tuple[Tensor, Tensors]:
        if is_readable(due):
            check_has_not_run_out(config, step)
        scored = {name: as_scored(name, weight) for name, weight in weights.items()}
        seen = {name: plan.seen_gradient(algorithm, dense_grads[name], mask) for name, mask in masks.items()}
        layers = [with_state(layer) for layer in _layers(scored, seen, masks, recipe, seed, step)]
        shares = share_out(layers, recipe.budget_at(step, fractions.get("sparsity")))
        kept = plan.next_masks(layers, algorithm, shares, fractions["drop_fraction"])
        return plan.all_finite(seen.values()) & due, kept

    reads = [seed, step, due, *fractions.values(), *limits.values(), *weights.values(), *dense_grads.values()]
    reads += [tensor for own in tracked.values() for tensor in own.values()]
    is_tried = _can_make_up(overdue, algorithm, dense_grads, masks) | scheduled
    updated, new_masks = masks_if(is_tried, compute, state["masks"], reads)
    mask_states = {name: {**one, "overdue": due ^ updated} for name, one in mask_states.items()}
    states = _with_entries(states, MASK_STATE, mask_states)
    return {**state, "updates": state["updates"] + updated, "masks": new_masks, "optimizer": states}


def _can_make_up(overdue: Tensor, algorithm: Algorithm, grads: Tensors, masks: Tensors) -> Tensor:
    """Whether to try an overdue update. The members of a sweep get one answer, so that most steps rank nothing.

    A member that has diverged stays overdue for good. A look at its smallest gradient keeps it from slowing the rest.
    """
    if is_readable(overdue):
        return overdue
    in_any = in_any_member(overdue)
    if is_readable(in_any) and not in_any:
        return in_any
    smallest = sorted([(mask.numel(), name) for name, mask in masks.items()])[0][1]
    return in_any_member(overdue & plan.all_finite([plan.seen_gradient(algorithm, grads[smallest], masks[smallest])]))


def _prune(
    params: Tensors, states: Mapping[str, State], masks: Tensors, recipe: Recipe
) -> tuple[Tensors, dict[str, State]]:
    """Mask the parameters and their moments. Latent weights go on learning, so they keep their moments."""
    moments = () if recipe.config.is_latent else recipe.rule.sparsified
    pruned, pruned_states = dict(params), dict(states)
    for name, mask in masks.items():
        pruned[name] = apply_mask(params[name], mask)
        masked = {key: apply_mask(value, mask) for key, value in states[name].items() if key in moments}
        pruned_states[name] = {**states[name], **masked}
    return pruned, pruned_states


def _with_entries(states: Mapping[str, State], key: str, entries: Mapping[str, State]) -> dict[str, Any]:
    """``states``, with ``entries[name]`` under ``key`` for each parameter that has any."""
    return {name: {**state, key: entries[name]} if entries.get(name) else state for name, state in states.items()}


def _mask_states(state: SparseState) -> dict[str, State]:
    """The :data:`MASK_STATE` of each sparse weight. One that was stored without it has no limit, and is not overdue."""
    found = {}
    for name, mask in state["masks"].items():
        found[name] = state["optimizer"][name].get(MASK_STATE) or mask_state(as_int(mask.numel()))
    return found


def _layers(
    params: Tensors, grads: Mapping[str, Tensor], masks: Tensors, recipe: Recipe, seed: Tensor, step: Tensor
) -> list[MaskedLayer]:
    return [
        MaskedLayer(name, params[name], grads.get(name), mask, recipe.pattern_of(name), seed, step)
        for name, mask in masks.items()
    ]
