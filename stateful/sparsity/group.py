"""One parameter group: weights that share settings and a sparsity budget."""

import copy
import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from ...pure import ScoreInput, plan, unit_plan
from ...pure.algorithms.state import tracked_state
from ...pure.config.checks import check_has_not_run_out
from ...pure.config.parsed import GROUP_KEYS, ParsedConfig, parse
from ...pure.config.timing import is_update_step
from ...pure.masks.budgets.shares import share_out
from ...pure.masks.checks import check_patterns_fit
from ...pure.schedules.values import fraction_at
from ..inplace.tensors import placed_like
from ..inplace.writes import Write
from ..model.catalog import ParameterInfo
from ..schedules import make_hyperparam_schedule
from .inner import Inner
from .weights import Gradient, SparseWeight

NEEDS_A_MODEL = "The pattern 'units' needs a whole model: give it to sparsify or prune, with an example."


class Group:
    """Weights that share a config. It works out their masks by ``plan``, and changes none of them."""

    def __init__(
        self, config: ParsedConfig, weights: list[SparseWeight], settings: dict[str, Any] | None = None
    ) -> None:
        # The group's dict in param_groups, which the user may edit.
        self.settings = {"params": [weight.param for weight in weights]} if settings is None else settings
        self.weights = weights
        self.updates = 0  # of the masks, so far
        self.overdue = False  # an update was due and has not been made, so the next step makes it
        self._take(config)

    def _take(self, config: ParsedConfig) -> None:
        layers = [(weight.name, weight.shape, weight.info.oriented(config.pattern)) for weight in self.weights]
        check_patterns_fit(layers, config.distribution)
        if config.units is not None and not config.units.groups:
            raise ValueError(NEEDS_A_MODEL)
        self._config = with_own_schedules(config)
        self.settings.update(vars(self._config))
        self._values = list(map(self.settings.get, GROUP_KEYS))

    @property
    def config(self) -> ParsedConfig:
        """The group's config. If the user has edited ``settings``, it is parsed from them again."""
        if not all(map(operator.is_, map(self.settings.get, GROUP_KEYS), self._values)):
            edited = parse(self.settings)
            if _state_keys(edited) != _state_keys(self._config):
                raise ValueError(
                    "The group's algorithm was changed to one that keeps other state for each weight. Change it back, "
                    "and call sparsify again with the new one."
                )
            self._take(edited)
        return self._config

    def is_due(self, step: int) -> bool:
        """Whether the masks change when the count of steps reaches ``step``."""
        if self.overdue and self.config.algorithm is not None:
            return True
        return bool(is_update_step(self.config, step))

    def layers(
        self, gradients: Mapping[SparseWeight, Gradient], seed: int, step: int, inners: Sequence[Inner] = ()
    ) -> list[plan.Layer]:
        """The weights as ``plan`` takes them. Each has the moments of the first of ``inners`` that steps it."""
        pattern = self.config.pattern
        layers = []
        for weight in self.weights:
            holders = [inner for inner in inners if weight.param in inner.optimizer.state]
            moments = holders[0].named_moments(weight) if holders else None
            gradient = gradients.get(weight, Gradient(None))
            layers.append(weight.candidates(weight.info.oriented(pattern), gradient, seed, step, moments))
        return layers

    def prepare_state(self, seed: int, step: int) -> list[Write]:
        """Work out the algorithm's state after the coming step, for each weight that has a gradient."""
        algorithm = self.config.algorithm
        if algorithm is None or not algorithm.state:
            return []
        writes: list[Write] = []
        for weight in self.weights:
            if weight.param.grad is None:
                continue
            values = weight.info.effective_weight(weight.stepped_values())
            grad = plan.seen_gradient(algorithm, placed_like(weight.param.grad, weight.param), weight.mask)
            layer = ScoreInput(values, grad, seed, step, weight.name, mask=weight.mask, state=weight.placed_state())
            new = tracked_state(algorithm.state, layer)
            placed = {key: placed_like(value, weight.param) for key, value in new.items()}
            writes.append(partial(weight.state.update, placed))
        return writes

    def first_masks(self, layers: list[plan.Layer], step: int) -> dict[str, Tensor]:
        config = self.config
        method = config.init_method
        if isinstance(method, Mapping):
            given = {weight.name: given_mask(config, weight.info) for weight in self.weights}
            method = {name: mask for name, mask in given.items() if mask is not None}
        budget = config.budget_at(step)
        if config.units is not None:
            return unit_plan.first_masks(config.units, layers, method, config.algorithm, budget, config.score)
        return plan.first_masks(layers, method, config.algorithm, budget, config.score)

    def next_masks(
        self, gradients: Mapping[SparseWeight, Gradient], seed: int, step: int, inners: Sequence[Inner]
    ) -> tuple[dict[str, Tensor], dict[str, float]]:
        """Work out one update: what each weight keeps, and the sparsity that it is meant to have."""
        config = self.config
        assert config.algorithm is not None
        check_has_not_run_out(config, step)
        layers = self.layers(gradients, seed, step, inners)
        if config.units is not None:
            return unit_plan.next_masks_and_targets(config.units, layers, config.algorithm, config.budget_at(step))
        frozen = {weight.name for weight in self.weights if not weight.param.requires_grad}
        shares = share_out(layers, config.budget_at(step))
        masks = plan.next_masks(layers, config.algorithm, shares, fraction_at(config.drop_fraction, step), frozen)
        return masks, plan.target_sparsities(layers, shares)


def given_mask(config: ParsedConfig, info: ParameterInfo) -> Tensor | None:
    """The mask that ``config`` gives a weight, under any of its names if it is tied."""
    masks = config.init_method if isinstance(config.init_method, Mapping) else {}
    return next((masks[name] for name in info.all_names if name in masks), None)


def with_own_schedules(config: ParsedConfig) -> ParsedConfig:
    """``config``, with schedules that count the mask updates themselves, and share their state with no other's."""
    schedules: dict[str, Any] = {}
    for key, schedule in config.schedules().items():
        if schedule.state_dict():
            schedule = copy.deepcopy(schedule)
        schedules[key] = make_hyperparam_schedule(schedule)
    return replace(config, **schedules)


def _state_keys(config: ParsedConfig) -> tuple[str, ...]:
    return () if config.algorithm is None else config.algorithm.state_keys
