"""One parameter group: weights that share settings and a sparsity budget."""

import operator
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from ...pure import Algorithm, ScoreInput, plan
from ...pure.algorithms.state import tracked_state
from ...pure.config.checks import check_patterns_fit
from ..inplace.tensors import placed_like
from ..inplace.writes import Write
from ..schedules import FreqSchedule
from .inner import Inner
from .spec import DEFAULTS, NEEDS_A_MODEL, GroupSpec
from .weights import Gradient, SparseWeight


class Group:
    """Hands its weights to ``plan``, and changes none of them. ``settings`` is the live dict in ``param_groups``.

    ``overdue`` says that an update was due and has not been made, so that the next step makes it.
    """

    _spec: GroupSpec

    def __init__(self, settings: dict[str, Any], weights: list[SparseWeight], updates: int = 0) -> None:
        self.settings, self.weights, self.updates = settings, weights, updates
        self.overdue = False
        self._parsed_from: list[Any] = []

    @property
    def spec(self) -> GroupSpec:
        """The settings, parsed again if the user has edited them."""
        values = list(map(self.settings.get, DEFAULTS))
        if not self._parsed_from or not all(map(operator.is_, values, self._parsed_from)):
            spec = GroupSpec.parse(self.settings)
            layers = [(weight.name, weight.shape, weight.info.oriented(spec.pattern)) for weight in self.weights]
            check_patterns_fit(layers, spec.distribution)
            if self._parsed_from and _state_keys(spec.algorithm) != _state_keys(self._spec.algorithm):
                raise ValueError(
                    "The group's algorithm was changed to one that keeps other state for each weight. Change it back, "
                    "and call sparsify again with the new one."
                )
            if spec.units is not None and not spec.units.groups:
                raise ValueError(NEEDS_A_MODEL)
            self.settings.update(vars(spec))
            self._spec, self._parsed_from = spec, list(map(self.settings.get, DEFAULTS))
        return self._spec

    def is_due(self, step: int) -> bool:
        """Whether the masks change when the counter reaches ``step``."""
        algorithm, update = self.spec.algorithm, self.spec.update
        if algorithm is None:
            return False
        if self.overdue:
            return True
        if algorithm.is_dense_step is not None and self.spec.total_steps is not None:
            return bool(plan.is_phase_change(algorithm.is_dense_step, step, self.spec.total_steps))
        if type(update) is FreqSchedule:
            return bool(plan.is_periodic_update(algorithm, step, update.freq, update.start, update.stop))
        return bool(update(step))

    def layers(
        self, gradients: Mapping[SparseWeight, Gradient], seed: int, step: int, inners: Sequence[Inner] = ()
    ) -> list[plan.Layer]:
        """The weights as ``plan`` takes them. Each has the moments of the first of ``inners`` that steps it."""
        pattern, layers = self.spec.pattern, []
        for weight in self.weights:
            moments = next((one.named_moments(weight) for one in inners if weight.param in one.optimizer.state), None)
            gradient = gradients.get(weight, Gradient(None))
            layers.append(weight.candidates(weight.info.oriented(pattern), gradient, seed, step, moments))
        return layers

    def prepare_state(self, seed: int, step: int) -> list[Write]:
        """Work out the algorithm's state after the coming step, for each weight that has a gradient."""
        algorithm = self.spec.algorithm
        if algorithm is None or not algorithm.state:
            return []
        writes: list[Write] = []
        for weight in self.weights:
            if weight.param.grad is not None:
                mask, values = weight.mask, weight.info.effective_weight(weight.stepped_values())
                grad = plan.seen_gradient(algorithm, placed_like(weight.param.grad, weight.param), mask)
                layer = ScoreInput(values, grad, seed, step, weight.name, mask=mask, state=weight.placed_state())
                new = tracked_state(algorithm.state, layer)
                placed = {key: placed_like(value, weight.param) for key, value in new.items()}
                writes.append(partial(weight.state.update, placed))
        return writes

    def first_masks(self, layers: list[plan.Layer], step: int) -> dict[str, Tensor]:
        """Work out the masks to start with."""
        spec, method = self.spec, self.spec.init_method
        if isinstance(method, Mapping):  # a tied weight's mask may be given under any of its names
            method = {w.name: method[name] for w in self.weights for name in reversed(w.info.names) if name in method}
        return spec.planner.first_masks(layers, method, spec.algorithm, spec.budget_at(step), spec.score)

    def next_masks(
        self, gradients: Mapping[SparseWeight, Gradient], seed: int, step: int, inners: Sequence[Inner]
    ) -> tuple[dict[str, Tensor], dict[str, float]]:
        """Work out one update: what each weight keeps, and its :meth:`targets`."""
        layers = self.layers(gradients, seed, step, inners)
        spec, frozen = self.spec, {weight.name for weight in self.weights if not weight.param.requires_grad}
        assert spec.algorithm is not None
        return spec.planner.next_masks_and_targets(
            layers, spec.algorithm, spec.budget_at(step), plan.fraction_at(spec.drop_fraction, step), frozen
        )

    def targets(self, layers: list[plan.Layer], step: int) -> dict[str, float]:
        """The sparsity that each weight is meant to have at ``step``; nothing if the group has no sparsity."""
        return self.spec.planner.target_sparsities(layers, self.spec.budget_at(step))


def _state_keys(algorithm: Algorithm | None) -> tuple[str, ...]:
    return () if algorithm is None else algorithm.state_keys
