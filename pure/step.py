"""A whole model's sparse step, over dicts of tensors as ``torch.func`` has them."""

from __future__ import annotations  # the compiler cannot evaluate those of nested functions

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from torch import Tensor

from .algorithms import Algorithm, magnitude_score
from .masks.budgets import DISTRIBUTIONS
from .masks.contest import Layer, check_fit
from .masks.make import apply_mask, check_mask
from .masks.patterns import Pattern, Unstructured
from .masks.selection import share_of
from .optimizers.rule import Rule, State
from .scalars import Scalar, Step, as_float, as_int
from .transforms import batched_alike, masks_if, unaliased
from .updates import INIT_METHODS, all_finite, default_init_method, first_mask_algorithm, update_masks

Tensors: TypeAlias = dict[str, Tensor]
SparseState: TypeAlias = dict[str, Any]
Scheduled: TypeAlias = Scalar | Callable[[Tensor], Scalar]

STATE_DIMS = {"step": None, "updates": 0, "seed": 0, "masks": 0, "optimizer": 0}
"""The state's ``in_dims`` and ``out_dims`` for ``vmap``: members share the counter, so other steps skip selection."""


@dataclass(frozen=True)
class Recipe:
    """All that is not a number in a sparse run. :func:`sparse_init` and :func:`sparse_update` take the same one.

    Attributes:
        rule: the optimizer, such as ``ADAGRAD``.
        algorithm: ``GMP``, ``SET``, ``RIGL`` or your own; with ``None`` the masks never change.
        distribution: ``"uniform"``, ``"erk"`` or ``"global"``.
        pattern: one pattern, or patterns by name; a layer without one is unstructured.
        init_method: ``"random"``, ``"topk"``, ``"checkerboard"`` or ``"from_zeros"``.
        names: the parameters to make sparse; by default those of two or more dimensions.
    """

    rule: Rule
    algorithm: Algorithm | None = None
    distribution: str = "uniform"
    pattern: Pattern | Mapping[str, Pattern] | None = None
    init_method: str | None = None
    names: Collection[str] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.rule, Rule):
            raise ValueError(f"rule is {self.rule!r}, but must be a Rule, such as regrow.pure.ADAGRAD.")
        if self.algorithm is not None and not isinstance(self.algorithm, Algorithm):
            raise ValueError(f"algorithm is {self.algorithm!r}, but must be an Algorithm, such as regrow.pure.RIGL.")
        if self.distribution not in DISTRIBUTIONS:
            raise ValueError(f"distribution is {self.distribution!r}, but must be one of {DISTRIBUTIONS}.")
        if self.init_method is not None and self.init_method not in INIT_METHODS:
            raise ValueError(f"init_method is {self.init_method!r}, but must be one of {INIT_METHODS}.")

    def pattern_of(self, name: str) -> Pattern:
        """The pattern of the parameter ``name``."""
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


def _check_masks(what: str, masks: Mapping[str, Tensor], params: Mapping[str, Tensor], recipe: Recipe) -> None:
    _check_names(what, masks, params)
    for name, mask in masks.items():
        check_mask(mask, params[name], f"params[{name!r}]")
        check_fit(name, mask.shape, recipe.pattern_of(name), recipe.distribution)


def _check_sparsity(sparsity: Scheduled | None, names: Collection[str], recipe: Recipe) -> None:
    """A Python sparsity is checked at every call, so that a wrong one does not wait for the first update."""
    if not isinstance(sparsity, int | float):
        return
    share_of(sparsity, 1, "sparsity")
    for name in names:
        own = recipe.pattern_of(name).sparsity
        if own is not None and abs(own - sparsity) > 1e-6:
            raise ValueError(f"sparsity is {sparsity}, but the pattern of {name!r} means a sparsity of {own}.")


def _at(value: Any, step: Tensor) -> Any:
    return value(step) if callable(value) else value


def _prune(
    params: Tensors, states: Mapping[str, State], masks: Tensors, rule: Rule
) -> tuple[Tensors, dict[str, State]]:
    def pruned(name: str, tensor: Tensor) -> Tensor:
        return apply_mask(tensor, masks[name]) if name in masks else tensor

    return {name: pruned(name, param) for name, param in params.items()}, {
        name: {key: pruned(name, value) if key in rule.sparsified else value for key, value in state.items()}
        for name, state in states.items()
    }


def _layers(
    params: Tensors, grads: Mapping[str, Tensor], masks: Tensors, recipe: Recipe, seed: Tensor, step: Tensor
) -> dict[str, Layer]:
    return {
        name: Layer(name, params[name], grads.get(name), mask, recipe.pattern_of(name), seed, step)
        for name, mask in masks.items()
    }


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
    """Return the pruned parameters and the state ``{"step", "updates", "seed", "masks", "optimizer"}``.

    ``masks`` are adopted as they are. ``grads`` serves a first mask whose score reads the gradient. Of the
    ``hyperparameters``, those that shape the rule's state count, such as ``amsgrad``.
    """
    params = dict(params)
    step, seed = as_int(0), as_int(seed)
    method = recipe.init_method or default_init_method(recipe.algorithm)
    names = [name for name in params if params[name].dim() > 1] if recipe.names is None else recipe.names
    _check_names("recipe.names", names, params)
    if recipe.pattern is not None and not isinstance(recipe.pattern, Pattern):
        _check_names("recipe.pattern", recipe.pattern, params)
    if grads is not None:
        _check_shapes("grads", grads, params)
    first = dict(masks) if masks is not None else {name: params[name] != 0 for name in params if name in names}
    if not first:
        raise ValueError(f"No parameter is to be sparse. params has: {', '.join(params)}.")
    _check_masks("masks", first, params, recipe)
    _check_sparsity(sparsity, first, recipe)
    if masks is None and method != "from_zeros":
        if sparsity is None:
            raise ValueError("sparsity is None, which needs masks or the init_method 'from_zeros'.")
        algorithm = first_mask_algorithm(method, recipe.algorithm.drop if recipe.algorithm else magnitude_score)
        layers = _layers(params, grads or {}, first, recipe, seed, step)
        first = update_masks(layers, algorithm, _at(sparsity, step), recipe.distribution, 0)
    states = {name: recipe.rule.init(param, **recipe.rule.for_init(hyperparameters)) for name, param in params.items()}
    params, states = _prune(params, states, first, recipe.rule)
    # vmap would return what members share as views of one tensor. A step returns none, and would compile again.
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
    """Step the rule on the kept weights, count the step, and change the masks if ``update`` says so.

    ``sparsity``, ``update`` and ``drop_fraction`` are values, or functions of the new count. With no ``sparsity``, an
    update keeps each layer's count. ``grads`` are dense, and ``hyperparameters`` go to the rule.

    >>> from regrow.pure import ADAGRAD, RIGL
    >>> recipe = Recipe(ADAGRAD, RIGL)
    >>> params, state = sparse_init({"w": torch.ones(2, 5)}, recipe, sparsity=0.8)
    >>> params, state = sparse_update(params, {"w": torch.ones(2, 5)}, state, recipe, update=True, lr=0.1)
    >>> int(state["masks"]["w"].sum()), int(state["step"])
    (2, 1)
    """
    check_state_keys(state)
    masks, rule, algorithm = state["masks"], recipe.rule, recipe.algorithm
    _check_shapes("grads", grads, params)
    _check_names("state['optimizer']", state["optimizer"], params, whole=True)
    _check_masks("state['masks']", masks, params, recipe)
    _check_sparsity(sparsity, masks, recipe)
    if algorithm is not None:
        _check_update(algorithm, recipe.distribution, sparsity, update, drop_fraction)

    kept_grads = {name: apply_mask(grads[name], masks[name]) if name in masks else grads[name] for name in params}
    stepped, states = {}, {}
    for name, param in params.items():
        try:
            stepped[name], states[name] = rule.update(
                param, kept_grads[name], state["optimizer"][name], **rule.for_update(hyperparameters)
            )
        except ValueError as error:
            raise ValueError(f"state['optimizer'][{name!r}] does not fit. {error}") from None
    step, updates, changed = state["step"] + 1, state["updates"], masks

    if algorithm is not None:
        weights = {name: stepped[name].detach() for name in masks}
        seen = {name: (grads if algorithm.reads_grad else kept_grads)[name].detach() for name in masks}

        # Adding zero makes tensors of their own, like those of unaliased.
        level = None if sparsity is None else as_float(_at(sparsity, step)) + 0
        share = as_float(_at(drop_fraction, step)) + 0

        held, seen = unaliased(masks), unaliased(seen)

        def compute() -> tuple[Tensor, Tensors]:
            pruned = {name: apply_mask(weights[name], mask) for name, mask in held.items()}
            layers = _layers(pruned, seen, held, recipe, state["seed"], step)
            new = update_masks(layers, algorithm, level, recipe.distribution, share)
            return all_finite(seen.values()), new

        reads = [*weights.values(), *seen.values(), state["seed"], step, share, share if level is None else level]
        taken, changed = masks_if(True if update is None else _at(update, step), compute, masks, reads)
        updates = updates + taken

    # A grown weight starts at zero, so what stays is what both masks keep.
    staying = {name: mask if changed[name] is mask else mask & changed[name] for name, mask in masks.items()}
    stepped, states = _prune(stepped, states, staying, rule)
    return stepped, {"step": step, "updates": updates, "seed": state["seed"], "masks": changed, "optimizer": states}


def _check_update(
    algorithm: Algorithm, distribution: str, sparsity: Scheduled | None, update: Any, drop_fraction: Scheduled
) -> None:
    if update is None and algorithm.grow is not None:
        raise ValueError("update is None, but an algorithm that grows needs one, such as lambda t: t % 100 == 0.")
    if sparsity is None and (algorithm.grow is None or distribution == "global"):
        raise ValueError("sparsity is None, but gradual pruning and a global budget need it at every step.")
    if isinstance(drop_fraction, int | float):
        share_of(drop_fraction, 1, "drop_fraction")
