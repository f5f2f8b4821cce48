"""The functional driver: a whole model's sparse step, over dicts of tensors as ``torch.func`` has them."""

from __future__ import annotations  # the compiler cannot evaluate those of nested functions

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import torch
from torch import Tensor

from . import plan
from .algorithms import Algorithm, ScoreInput
from .algorithms.algorithm import LATENT
from .algorithms.state import initial_algorithm_state, latent_weights, tracked_state, with_decay
from .config.checks import (
    check_algorithm_settings,
    check_globs_match,
    check_has_update,
    check_pattern_sparsity,
    check_patterns_fit,
    check_phases_have_sparsity,
)
from .lookup import Lookup
from .masks.budgets.pruned_layers import most_kept, most_kept_after, why_refills
from .masks.budgets.shares import DISTRIBUTIONS, Budget, Distribution
from .masks.candidates import MaskedLayer
from .masks.make import apply_mask, check_mask
from .masks.selection.best import check_at_most_one, share_of
from .masks.structure.patterns import Pattern, Unstructured
from .optimizers.learning_rate import power_of, with_scaled_lr
from .optimizers.rule import Rule, State, apply_rule, initial_state
from .scalars import Scalar, Step, as_float, as_int, in_any_member, is_readable
from .schedules.checks import check_is_constant, check_is_reached
from .torch_private import is_batched
from .transforms import batched_alike, masks_if, unaliased

Tensors: TypeAlias = dict[str, Tensor]
SparseState: TypeAlias = dict[str, Any]
Scheduled: TypeAlias = Scalar | Callable[[Tensor], Scalar]

STATE_DIMS = {"step": None, "updates": 0, "seed": 0, "masks": 0, "optimizer": 0}
"""The ``in_dims`` and ``out_dims`` to give ``torch.func.vmap`` for the state of :func:`~regrow.pure.sparse_update`.

They batch all of the state but the step counter. With one counter for all networks, the work of a mask update is done
only at update steps; with a batched counter it is done at every step. See :doc:`/guides/sweeps`.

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


@dataclass(frozen=True)
class Recipe:
    """The fixed choices of a functional sparse run: its optimizer, algorithm, pattern and budget.

    Give the same recipe to :func:`~regrow.pure.sparse_init` and :func:`~regrow.pure.sparse_update`. The numbers that
    may vary between steps or between the networks of a sweep, such as the sparsity and the learning rate, are
    arguments of those functions. :doc:`/reference/sparsity` describes the budgets and first masks in full.

    Attributes:
        rule: The optimizer, as a :class:`~regrow.pure.Rule` such as :data:`~regrow.pure.ADAM`.
        algorithm: How the masks change, such as :data:`~regrow.pure.RIGL`. With ``None`` they never do.
        distribution: How the layers share the sparsity: ``"uniform"``, ``"erk"``, ``"global"``, ``"lamp"``, a dict
            of sparsities by glob, or a function of the weights and the sparsity that returns sparsities by name.
        pattern: One :class:`~regrow.pure.Pattern` for all sparse parameters, or patterns by name. A parameter without
            one is unstructured.
        init_method: How the first masks are chosen: ``"random"``, ``"topk"``, ``"checkerboard"`` or
            ``"from_zeros"``. By default each layer keeps its largest weights.
        names: The parameters to make sparse. By default all of two or more dimensions, embeddings included.
        max_sparsity: The highest sparsity that any single layer may have.
        decay: For an algorithm with latent weights, such as :data:`~regrow.pure.STE`: ``decay * weight`` is added to
            the gradient of each pruned weight.
        total_steps: The length of the run, which :data:`~regrow.pure.ACDC` needs.
        scale_lr: If true, divide each sparse parameter's ``lr`` by the square root of its density. A number gives
            another power than 0.5. See :doc:`/guides/learning-rate`.
        keep_zeros: Whether a parameter that comes pruned stays at least that sparse, whatever the budget.

    Raises:
        ValueError: If a field is out of range, or does not go with the algorithm.

    Example:
        >>> from regrow.pure import ADAM, RIGL, Recipe, sparse_init
        >>> recipe = Recipe(ADAM, RIGL, distribution="erk")
        >>> _, state = sparse_init({"large": torch.ones(30, 30), "small": torch.ones(10, 10)}, recipe, sparsity=0.9)
        >>> {name: int(mask.sum()) for name, mask in state["masks"].items()}
        {'large': 75, 'small': 25}

    References:
        Evci et al., `Rigging the Lottery: Making All Tickets Winners <https://arxiv.org/abs/1911.11134>`__, ICML 2020.

        Lee et al., `Layer-adaptive Sparsity for the Magnitude-based Pruning <https://arxiv.org/abs/2010.07611>`__, ICLR
        2021.
    """

    rule: Rule
    algorithm: Algorithm | None = None
    distribution: Distribution = "uniform"
    pattern: Pattern | Mapping[str, Pattern] | None = None
    init_method: str | None = None
    names: Collection[str] | None = None
    max_sparsity: float | None = None
    decay: float = 0.0
    total_steps: int | None = None
    scale_lr: bool | float = False
    keep_zeros: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.rule, Rule):
            raise ValueError(f"rule is {self.rule!r}, but must be a Rule, such as regrow.pure.ADAGRAD.")
        if self.algorithm is not None and not isinstance(self.algorithm, Algorithm):
            raise ValueError(f"algorithm is {self.algorithm!r}, but must be an Algorithm, such as regrow.pure.RIGL.")
        if isinstance(self.distribution, Mapping):
            for glob, value in self.distribution.items():
                if not callable(value):
                    share_of(value, 1, f"distribution[{glob!r}]")
                    plan.check_below_cap(value, self.max_sparsity)
        elif not callable(self.distribution) and self.distribution not in DISTRIBUTIONS:
            raise ValueError(
                f"distribution is {self.distribution!r}, but must be one of {DISTRIBUTIONS}, a dict or a function."
            )
        patterns = self.pattern.values() if isinstance(self.pattern, Mapping) else [self.pattern]
        if not all([one is None or isinstance(one, Pattern) for one in patterns]):  # noqa: C419
            raise ValueError(
                f"pattern is {self.pattern!r}, but must be a Pattern, such as regrow.pure.NOfM(2, 4), or a dict of "
                "them by name. Only sparsify and prune take strings such as '2:4', and Units."
            )
        if isinstance(self.names, str) and len(self.names) > 1:  # a single letter is a collection of its own name
            raise ValueError(f"names is the string {self.names!r}, but must be a list of names: [{self.names!r}].")
        if self.init_method is not None and self.init_method not in plan.INIT_METHODS:
            raise ValueError(f"init_method is {self.init_method!r}, but must be one of {plan.INIT_METHODS}.")
        if self.max_sparsity is not None:
            share_of(self.max_sparsity, 1, "max_sparsity")
        if not self.decay >= 0:
            raise ValueError(f"decay is {self.decay!r}, but must be a number of at least 0.")
        if self.total_steps is not None and self.total_steps < 1:
            raise ValueError(f"total_steps is {self.total_steps!r}, but must be at least 1.")
        check_algorithm_settings(self.algorithm, self.decay, self.total_steps)
        power_of(self.scale_lr)

    def budget_at(self, step: Tensor, sparsity: Scalar | None) -> Budget:
        """Work out how sparse the layers must be at one step.

        Args:
            step: The number of steps taken.
            sparsity: The overall sparsity at that step, or ``None`` if each layer keeps its count.

        Returns:
            A named tuple of the ``sparsity``, the ``distribution`` with its schedules evaluated, ``max_sparsity``,
            and ``dense``, which says whether the step lies in a dense phase.
        """
        return plan.budget_at(step, sparsity, self.distribution, self.max_sparsity, self.algorithm, self.total_steps)

    def pattern_of(self, name: str) -> Pattern:
        """Look up one parameter's pattern.

        Args:
            name: The parameter's name.

        Returns:
            Its pattern, or :class:`~regrow.pure.Unstructured` if the recipe gives it none.
        """
        pattern = self.pattern if self.pattern is None or isinstance(self.pattern, Pattern) else self.pattern.get(name)
        return Unstructured() if pattern is None else pattern


def check_state_keys(state: SparseState) -> None:
    """Refuse a dict that lacks a part of the functional state."""
    for key in STATE_DIMS:
        if key not in state:
            raise ValueError(f"state lacks {key!r}: pass what sparse_init or sparse_update returned.")


def _check_names(what: str, names: Collection[str], params: Mapping[str, Tensor], whole: bool = False) -> None:
    for name in params if whole else ():
        if name not in names:
            raise ValueError(f"{what} lacks {name!r}, which params has.")
    for name in names:
        if name not in params:
            raise ValueError(f"{what} has {name!r}, which params lacks. params has: {', '.join(params)}.")


def _check_shapes(what: str, tensors: Mapping[str, Tensor], params: Mapping[str, Tensor]) -> None:
    _check_names(what, tensors, params, whole=True)
    for name, param in params.items():
        if tensors[name].shape != param.shape:
            raise ValueError(
                f"{what}[{name!r}] has shape {tuple(tensors[name].shape)}, "
                f"but params[{name!r}] has shape {tuple(param.shape)}."
            )


def _check_settings(params: Tensors, names: Collection[str], recipe: Recipe, sparsity: Scheduled | None) -> None:
    """A Python sparsity is checked at every call, so that a wrong one does not wait for the first update."""
    check_patterns_fit([(name, params[name].shape, recipe.pattern_of(name)) for name in names], recipe.distribution)
    check_globs_match(recipe.distribution, list(names))
    check_phases_have_sparsity(recipe.algorithm, sparsity is not None or isinstance(recipe.distribution, Mapping))
    if isinstance(sparsity, int | float):
        share_of(sparsity, 1, "sparsity")
        plan.check_below_cap(sparsity, recipe.max_sparsity)
        for name in names:
            check_pattern_sparsity(recipe.pattern_of(name), recipe.algorithm, sparsity, sparsity)
    elif isinstance(sparsity, Tensor) and sparsity.is_cpu and sparsity.numel() == 1:
        check_at_most_one(sparsity, "sparsity")


def _check_schedules(recipe: Recipe, sparsity: Scheduled | None) -> None:
    """Refuse a schedule that the recipe cannot follow. Where an ``update`` function stops cannot be known."""
    schedules = {"sparsity": sparsity}
    if isinstance(recipe.distribution, Mapping):
        schedules |= {f"distribution[{glob!r}]": value for glob, value in recipe.distribution.items()}
    for key, schedule in schedules.items():
        if not callable(schedule):
            continue
        check_at_most_one(as_float(schedule(as_int(0))), f"{key} at step 0")
        if recipe.algorithm is None:
            check_is_constant(key, schedule)
        elif recipe.algorithm.is_dense_step is not None and recipe.total_steps is not None:
            last_update = plan.last_phase_change(recipe.algorithm.is_dense_step, recipe.total_steps)
            check_is_reached(key, schedule, last_update, recipe.max_sparsity)
        else:
            check_is_reached(key, schedule, None, recipe.max_sparsity)


def _check_seeds_matter(params: Tensors, seed: Tensor, recipe: Recipe) -> None:
    """In a sweep from one set of weights, a default first mask would make the seeds repeat one run."""
    algorithm = recipe.algorithm
    depends_on_first_masks = algorithm is None or (algorithm.reads_grad and not algorithm.prunes)
    shares_weights = is_batched(seed) and not any(map(is_batched, params.values()))
    if recipe.init_method is None and depends_on_first_masks and shares_weights:
        raise ValueError(
            "The members of this sweep have seeds of their own, but start from the same weights, of which each would "
            "keep the largest. Give the recipe init_method='random' for masks that follow the seeds, or 'topk' for "
            "trained weights, or give each member its own weights."
        )


def _check_state(params: Tensors, state: SparseState, algorithm: Algorithm | None) -> None:
    check_state_keys(state)
    _check_names("state['optimizer']", state["optimizer"], params, whole=True)
    _check_names("state['masks']", state["masks"], params)
    for name, mask in state["masks"].items():
        check_mask(mask, params[name], f"params[{name!r}]")
        for key in () if algorithm is None else algorithm.state_keys:
            if key not in state["optimizer"][name].get(ALGORITHM_STATE, {}):
                raise ValueError(f"state has no {key!r} for {name!r}: give sparse_init a recipe with this algorithm.")


def _prune(
    params: Tensors, states: Mapping[str, State], masks: Tensors, recipe: Recipe
) -> tuple[Tensors, dict[str, State]]:
    """Latent weights go on learning, so they keep their moments."""
    moments = () if recipe.algorithm is not None and recipe.algorithm.latent else recipe.rule.sparsified

    def pruned(name: str, tensor: Tensor) -> Tensor:
        return apply_mask(tensor, masks[name]) if name in masks else tensor

    return {name: pruned(name, param) for name, param in params.items()}, {
        name: {key: pruned(name, value) if key in moments else value for key, value in state.items()}
        for name, state in states.items()
    }


def _with_entries(states: Mapping[str, State], key: str, entries: Mapping[str, State]) -> dict[str, Any]:
    """``states``, with ``entries[name]`` under ``key`` for each parameter that has any."""
    return {name: {**state, key: entries[name]} if entries.get(name) else state for name, state in states.items()}


def _mask_states(state: SparseState) -> dict[str, State]:
    """The :data:`MASK_STATE` of each sparse weight. One that was stored without it has no limit, and is not overdue."""
    found = {}
    for name, mask in state["masks"].items():
        found[name] = state["optimizer"][name].get(MASK_STATE) or mask_state(as_int(mask.numel()))
    return found


def mask_state(most: Tensor, overdue: bool = False) -> State:
    """What a sparse weight holds under :data:`MASK_STATE`."""
    return {"most_kept": most, "overdue": torch.full((), overdue, dtype=torch.bool)}


def _layers(
    params: Tensors, grads: Mapping[str, Tensor], masks: Tensors, recipe: Recipe, seed: Tensor, step: Tensor
) -> list[MaskedLayer]:
    return [
        MaskedLayer(name, params[name], grads.get(name), mask, recipe.pattern_of(name), seed, step)
        for name, mask in masks.items()
    ]


def _check_first_masks(layers: list[MaskedLayer], first: Tensors, recipe: Recipe) -> None:
    for layer in layers:
        is_guarded = recipe.keep_zeros and layer.pattern != Unstructured()
        if is_guarded and (why := why_refills(layer.name, layer.weight, first[layer.name])):
            raise ValueError(why)


def sparse_init(
    params: Mapping[str, Tensor],
    recipe: Recipe,
    *,
    sparsity: Scheduled | None = None,
    seed: Step = 0,
    masks: Mapping[str, Tensor] | None = None,
    grads: Mapping[str, Tensor] | None = None,
    **hyperparameters: Any,
) -> tuple[Tensors, SparseState]:
    """Choose the first masks, prune the parameters, and make the state for :func:`~regrow.pure.sparse_update`.

    By default each layer keeps its largest weights. No argument is changed. See :doc:`/guides/functional`.

    Args:
        params: All parameters to train, sparse or not, by name.
        recipe: The optimizer, algorithm, pattern and budget.
        sparsity: The share of the weights to prune, or a function of the step, which is called with 0. It may be
            left out with ``masks``, ``init_method="from_zeros"``, an N:M pattern, or sparsities by glob.
        seed: The seed of all random masks of the run.
        masks: Masks by name, to use as they are. Exactly these parameters are then sparse.
        grads: The gradients of all parameters, for a first mask whose score reads them, as SNIP's does.
        **hyperparameters: The optimizer's hyperparameters. Only those that decide what state it keeps are needed
            here, such as ``amsgrad``.

    Returns:
        The pruned parameters, and the state: a dict of ``"step"``, ``"updates"`` (the number of mask updates),
        ``"seed"``, ``"masks"`` and ``"optimizer"``. The last two are dicts by parameter name.

    Raises:
        ValueError: If names or shapes disagree, no parameter would be sparse, a pattern does not fit its
            weight, or the recipe cannot follow the schedule of the sparsity.

    Example:
        >>> from regrow.pure import ADAM, Recipe, sparse_init
        >>> params = {"weight": torch.tensor([[1.0, -4.0], [3.0, 2.0]]), "bias": torch.ones(2)}
        >>> params, state = sparse_init(params, Recipe(ADAM), sparsity=0.5)
        >>> params["weight"].tolist(), list(state["masks"])
        ([[0.0, -4.0], [3.0, 0.0]], ['weight'])
    """
    params = dict(params)
    step, seed = as_int(0), as_int(seed)
    names = [name for name in params if params[name].dim() > 1] if recipe.names is None else recipe.names
    _check_names("recipe.names", names, params)
    _check_names("masks", masks or (), params)
    if recipe.pattern is not None and not isinstance(recipe.pattern, Pattern):
        _check_names("recipe.pattern", recipe.pattern, params)
    if grads is not None:
        _check_shapes("grads", grads, params)
    named = dict.fromkeys(names)
    sparse = list(masks) if masks is not None else [name for name in params if name in named]
    if not sparse:
        raise ValueError(f"No parameter is to be sparse. params has: {', '.join(params)}.")
    _check_settings(params, sparse, recipe, sparsity)
    if not torch.compiler.is_compiling():
        _check_schedules(recipe, sparsity)
        if masks is None:
            _check_seeds_matter(params, seed, recipe)

    dense = {name: torch.ones_like(params[name], dtype=torch.bool) for name in sparse}
    layers = _layers(params, grads or {}, dense, recipe, seed, step)
    if recipe.keep_zeros:
        layers = [replace(layer, most_kept=most_kept(layer)) for layer in layers]
    method = recipe.init_method if masks is None else masks
    budget = recipe.budget_at(step, plan.fraction_at(sparsity, step))
    first = plan.first_masks(layers, method, recipe.algorithm, budget)
    if not torch.compiler.is_compiling():
        _check_first_masks(layers, first, recipe)
    states = {name: initial_state(recipe.rule, param, hyperparameters) for name, param in params.items()}
    own = {name: initial_algorithm_state(recipe.algorithm, params[name].detach()) for name in sparse}
    params, states = _prune(params, states, first, recipe)
    states = _with_entries(states, ALGORITHM_STATE, own)
    if recipe.algorithm is not None:
        mask_states = {layer.name: mask_state(most_kept_after(layer, first[layer.name])) for layer in layers}
        states = _with_entries(states, MASK_STATE, mask_states)
    # vmap returns unbatched outputs as expanded views. A step returns ordinary tensors, and would compile again.
    params, state = batched_alike((params, {"updates": as_int(0), "seed": seed, "masks": first, "optimizer": states}))
    return params, {"step": step, **state}


def sparse_update(
    params: Mapping[str, Tensor],
    grads: Mapping[str, Tensor],
    state: SparseState,
    recipe: Recipe,
    *,
    sparsity: Scheduled | None = None,
    update: Tensor | bool | Callable[[Tensor], Tensor | bool] | None = None,
    drop_fraction: Scheduled = 0.3,
    **hyperparameters: Any,
) -> tuple[Tensors, SparseState]:
    """Take one optimizer step under the masks, count it, and then update the masks if that is due.

    No argument is changed, so the call works under ``torch.compile``, ``vmap`` and ``grad``. ``sparsity``, ``update``
    and ``drop_fraction`` may each be a function of the step count, which is 1 in the first call. A mask update
    that sees a gradient that is not finite is made at the next step instead. See :doc:`/guides/functional`.

    Args:
        params: The parameters, as :func:`~regrow.pure.sparse_init` or the last call returned them.
        grads: The dense gradient of every parameter, by name.
        state: The state that was returned with ``params``.
        recipe: The recipe that ``sparse_init`` was given.
        sparsity: The sparsity that a mask update prunes or grows to. With ``None``, each layer keeps its count.
        update: Whether to update the masks after this step. SET, RigL and GraNet need it, and AC/DC takes none. The
            other algorithms update at every step by default.
        drop_fraction: The share of the kept weights that an algorithm with regrowth drops in an update.
        **hyperparameters: The optimizer's hyperparameters, such as ``lr``.

    Returns:
        The new parameters, whose pruned weights are exactly zero, and the new state.

    Raises:
        ValueError: If the names or shapes of ``params``, ``grads`` and ``state`` disagree, or an argument is out of
            range or does not go with the recipe.

    Example:
        >>> from regrow.pure import ADAGRAD, RIGL, Recipe, sparse_init, sparse_update
        >>> recipe, grads = Recipe(ADAGRAD, RIGL), {"w": torch.ones(2, 5)}
        >>> params, state = sparse_init({"w": torch.ones(2, 5)}, recipe, sparsity=0.8)
        >>> for _ in range(5):
        ...     params, state = sparse_update(params, grads, state, recipe, update=lambda t: t % 2 == 0, lr=0.1)
        >>> int(state["step"]), int(state["updates"]), int(state["masks"]["w"].sum())
        (5, 2, 2)
    """
    params, algorithm = dict(params), recipe.algorithm
    _check_state(params, state, algorithm)
    _check_shapes("grads", grads, params)
    masks = state["masks"]
    _check_settings(params, masks, recipe, sparsity)
    check_has_update(algorithm, update)
    if is_readable(state["step"]) and state["step"].is_cpu and state["step"] == 0:
        _check_schedules(recipe, sparsity)
    if algorithm is not None and isinstance(drop_fraction, int | float):
        share_of(drop_fraction, 1, "drop_fraction")

    step, updates, new_masks = state["step"] + 1, state["updates"], masks
    stepped, states, own, mask_states = {}, {}, {}, {}
    for name, param in params.items():
        stepped[name], states[name], own[name] = _step_one(name, param, grads[name], state, recipe, hyperparameters)

    if algorithm is not None:
        # torch.cond refuses inputs that share memory. Adding zero, like unaliased, makes a tensor of its own.
        target = None if sparsity is None else as_float(plan.fraction_at(sparsity, step)) + 0
        fraction = as_float(plan.fraction_at(drop_fraction, step)) + 0
        weights = {name: stepped[name].detach() for name in masks}
        old_masks, dense_grads = unaliased(masks), unaliased({name: grads[name].detach() for name in masks})
        tracked = {name: unaliased({key: own[name][key] for key in algorithm.state or ()}) for name in masks}
        mask_states = _mask_states(state)
        limits = unaliased({name: mask_states[name]["most_kept"] for name in masks})
        scheduled, overdue = (
            _is_due(recipe, update, step),
            torch.stack([one["overdue"] for one in mask_states.values()]).any(),
        )
        due = overdue | scheduled

        def as_scored(name: str, tensor: Tensor) -> Tensor:
            return tensor if algorithm.latent else apply_mask(tensor, old_masks[name])

        def with_state(layer: MaskedLayer) -> MaskedLayer:
            moments = {key: value for key, value in states[layer.name].items() if key in recipe.rule.sparsified}
            scored = Lookup(moments, lambda moment: as_scored(layer.name, moment.detach()))
            return replace(layer, state=tracked[layer.name], moments=scored, most_kept=limits[layer.name])

        def compute() -> tuple[Tensor, Tensors]:
            scored = {name: as_scored(name, weight) for name, weight in weights.items()}
            seen = {name: plan.seen_gradient(algorithm, dense_grads[name], mask) for name, mask in old_masks.items()}
            layers = [with_state(layer) for layer in _layers(scored, seen, old_masks, recipe, state["seed"], step)]
            kept = plan.next_masks(layers, algorithm, recipe.budget_at(step, target), fraction)
            return plan.all_finite(seen.values()) & due, kept

        reads = [state["seed"], step, fraction, due, *limits.values(), *([] if target is None else [target])]
        reads += [*weights.values(), *dense_grads.values(), *(one for name in masks for one in tracked[name].values())]
        is_tried = _can_make_up(overdue, algorithm, dense_grads, old_masks) | scheduled
        updated, new_masks = masks_if(is_tried, compute, masks, reads)
        updates = updates + updated
        mask_states = {name: {**one, "overdue": due ^ updated} for name, one in mask_states.items()}

    # A grown weight starts at zero, so what stays is what both masks keep. A latent one comes back as it is.
    staying = {name: mask if new_masks[name] is mask else mask & new_masks[name] for name, mask in masks.items()}
    stepped, states = _prune(stepped, states, new_masks if algorithm and algorithm.latent else staying, recipe)
    states = _with_entries(_with_entries(states, ALGORITHM_STATE, own), MASK_STATE, mask_states)
    return stepped, {"step": step, "updates": updates, "seed": state["seed"], "masks": new_masks, "optimizer": states}


def _step_one(
    name: str, param: Tensor, grad: Tensor, state: SparseState, recipe: Recipe, hyperparameters: Mapping[str, Any]
) -> tuple[Tensor, State, State]:
    """Step one parameter. Return it, not yet masked, with the rule's state and the algorithm's."""
    rule, algorithm, mask = recipe.rule, recipe.algorithm, state["masks"].get(name)
    moments, own = dict(state["optimizer"][name]), {}
    moments.pop(MASK_STATE, None)
    before = moments.pop(ALGORITHM_STATE) if isinstance(moments.get(ALGORITHM_STATE), dict) else {}
    latent = mask is not None and algorithm is not None and algorithm.latent
    if latent:
        param = latent_weights(param, mask, before[LATENT])
    if mask is not None and algorithm is not None and algorithm.state:
        seen, tracked = (
            plan.seen_gradient(algorithm, grad.detach(), mask),
            {key: before[key] for key in algorithm.state},
        )
        layer = ScoreInput(param.detach(), seen, state["seed"], state["step"] + 1, name, mask=mask, state=tracked)
        own = tracked_state(algorithm.state, layer)
    if mask is not None:
        grad = with_decay(grad, param, mask, recipe.decay) if latent else apply_mask(grad, mask)
    hyperparameters = with_scaled_lr(hyperparameters, mask, power_of(recipe.scale_lr))
    try:
        param, moments = apply_rule(rule, param, grad, moments, rule.for_update(hyperparameters))
    except ValueError as error:
        raise ValueError(f"state['optimizer'][{name!r}] does not fit the recipe's optimizer. {error}") from None
    return param, moments, {LATENT: param, **own} if latent else own


def _can_make_up(overdue: Tensor, algorithm: Algorithm, grads: Tensors, masks: Tensors) -> Tensor:
    """Whether to try an overdue update. The members of a sweep get one answer, so that most steps rank nothing.

    A member that has diverged stays overdue for good. A look at its smallest gradient keeps it from slowing the rest.
    """
    if is_readable(overdue):
        return overdue
    smallest = sorted([(mask.numel(), name) for name, mask in masks.items()])[0][1]
    return in_any_member(overdue & plan.all_finite([plan.seen_gradient(algorithm, grads[smallest], masks[smallest])]))


def _is_due(recipe: Recipe, update: Any, step: Tensor) -> Tensor | bool:
    if recipe.algorithm is not None and recipe.algorithm.is_dense_step is not None and recipe.total_steps is not None:
        return plan.is_phase_change(recipe.algorithm.is_dense_step, step, recipe.total_steps)
    return True if update is None else plan.value_at(update, step)
