"""Keep an optimizer's weights and moments zero where they are pruned, with as few passes over memory as it allows."""

import inspect
import operator
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from ...pure.lookup import Lookup
from ...pure.torch_private import version_of
from ..inplace.tensors import SMALL, follow, mask_each_
from ..inplace.writes import Write, commit
from ..optimizers.adapter import RuleOptimizer, indices_of, kept_entries_of
from ..optimizers.base import params_of
from ..optimizers.kept import unpack
from ..optimizers.loading import NOT_MOMENTS
from .weights import Change, SparseWeight

# Their moments are averages of the gradient: with no decay coupled to it, a zero gradient keeps a zero moment.
_AVERAGING = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW, torch.optim.Adagrad)


class Inner:
    """Any optimizer. Its moments are the state ``names``, or with ``None`` whatever has its parameter's shape.

    Weights are masked after its step. So are moments, unless a masked gradient is known to keep them zero.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, names: Iterable[str] | None) -> None:
        self.optimizer = optimizer
        if isinstance(names, str):
            names = [names]
        self.names = None if names is None else set(names)
        if self.names is not None and isinstance(optimizer, RuleOptimizer):
            self.names.update(optimizer.rule.sparsified)  # some appear only once a scheduler turns them on
        self._masked_around: list[SparseWeight] = []  # the gradient before the step, and the rest after it
        self._masked_after: list[SparseWeight] = []
        self._placements: dict[int, tuple[torch.dtype, torch.device]] = {}
        self._noted_state: list[Tensor] = []  # as the last step left it, with each tensor's version then
        self._noted_versions: list[int] = []
        self._masked_tensors: list[list[Tensor]] = []  # a cache, which holds while the next list has the same objects
        self._masked_tensors_key: list[Any] = []

    def _state_shaped_like(self, weight: SparseWeight) -> dict[str, Tensor]:
        state = self.optimizer.state.get(weight.param, {})
        shape = weight.param.shape
        return {key: value for key, value in state.items() if isinstance(value, Tensor) and value.shape == shape}

    def _moments_by_name(self, weight: SparseWeight) -> dict[str, Tensor]:
        state = self._state_shaped_like(weight)
        if self.names is not None:
            return {key: value for key, value in state.items() if key in self.names}
        kinds = (Tensor, torch.nn.Parameter, type(weight.param))
        return {key: value for key, value in state.items() if key not in NOT_MOMENTS and _is_plain(value, kinds)}

    def moments(self, weight: SparseWeight) -> list[Tensor]:
        """The tensors that must be zero where ``weight`` is pruned."""
        return list(self._moments_by_name(weight).values())

    def named_moments(self, weight: SparseWeight) -> Mapping[str, Tensor]:
        """The moments by name and in the weight's shape, for a score to read."""
        return self._moments_by_name(weight)

    def remap(self, weight: SparseWeight, change: Change) -> list[Write]:
        """The writes that make the optimizer's state follow a change of ``weight``."""
        moments = self._moments_by_name(weight)
        others = [value for key, value in self._state_shaped_like(weight).items() if key not in moments]
        if change.moves_entries and not all(_is_plain(value, (Tensor,)) for value in others):
            return [self.optimizer.state[weight.param].clear]  # quantized state cannot move, so it starts afresh
        return change.carry(list(moments.values()), others)

    def after_update(self) -> None:
        """Clear the history of LBFGS, whose search directions would point into weights that are now pruned."""
        if isinstance(self.optimizer, torch.optim.LBFGS):
            self.optimizer.state.clear()

    def stored_tensors(self) -> list[Tensor]:
        """All that the optimizer holds, for the report."""
        states = self.optimizer.state.values()
        return [value for state in states for value in state.values() if isinstance(value, Tensor)]

    def check_can_pack(self) -> None:
        """Refuse packed state, unless the optimizer can keep it."""
        cls = type(self.optimizer)
        raise ValueError(
            f"packed is True, but {cls.__module__}.{cls.__name__} cannot keep packed state. Leave packed out, or use "
            "an optimizer class of regrow.stateful."
        )

    def track(self, weights: Sequence[SparseWeight], packed: Collection[SparseWeight]) -> None:
        """From now on, steps go through :meth:`before_step` and :meth:`after_step`, for these weights."""
        self._masked_around, self._masked_after = list(weights), []
        self._follow_moves()
        self._choose_masking()

    def _choose_masking(self) -> None:
        """Choose the weights that are masked only after the step: small ones on the CPU, under an elementwise rule.

        Where entries do not mix, masking the moments serves as well as masking the gradient. For a small tensor it is
        cheaper, because it needs no check for writes from outside.
        """
        weights = [*self._masked_around, *self._masked_after]
        self._masked_around, self._masked_after = [], []
        for weight in weights:
            if type(self.optimizer) in _AVERAGING and weight.param.is_cpu and weight.param.numel() <= SMALL:
                self._masked_after.append(weight)
            else:
                self._masked_around.append(weight)

    def overwrites_gradient(self, weight: SparseWeight) -> bool:
        """Whether ``weight.param.grad`` may be another after a step than before it."""
        return True

    def before_step(self) -> None:
        """Clean up after whatever has moved the parameters, or has written to the state, since the last step."""
        self._follow_moves()
        state = self._watched_state()
        if not _same_objects(state, self._noted_state) or self._noted_versions != list(map(version_of, state)):
            for weight in self._masked_around:
                weight.enforce(self.moments(weight))
        self._noted_state, self._noted_versions = state, []

    @torch.compiler.disable
    def mask_gradients(self, updating: bool) -> None:
        """Let the optimizer see only the kept weights' gradients. Before an update, backward leaves them dense."""
        elementwise = type(self.optimizer) in _AVERAGING  # so that a write that goes unseen reaches no kept weight
        for weights, needs_mask in ((self._masked_around, True), (self._masked_after, updating)):
            for weight in weights:
                grad = weight.param.grad
                if grad is None:
                    continue
                if grad.layout != torch.strided:
                    raise RuntimeError(f"{weight.name!r} has a sparse gradient, but a masked weight needs a dense one.")
                if needs_mask and not (elementwise and weight.has_masked_gradient()):
                    weight.mask_gradient()

    def after_step(self) -> None:
        """Zero what the step has written to pruned entries."""
        alone, with_moments = self._masked_around, self._masked_after
        if alone and not self._keeps_zero_moments():
            alone, with_moments = [], alone + with_moments
        tensors = [[weight.param] for weight in alone] + self._with_moments(with_moments)
        mask_each_(tensors, [weight.step_mask() for weight in alone + with_moments])

    def _with_moments(self, weights: list[SparseWeight]) -> list[list[Tensor]]:
        """Each parameter and its moments. Finding them is slow, so they are cached until the state changes."""
        states = [self.optimizer.state.get(weight.param, {}).values() for weight in weights]
        key = [self.names, *weights, *chain.from_iterable(states)]
        if not _same_objects(key, self._masked_tensors_key):
            self._masked_tensors = [[weight.param, *self.moments(weight)] for weight in weights]
            self._masked_tensors_key = key
        return self._masked_tensors

    def note_versions(self) -> None:
        """Note that the pruned moments are zero now, so that a later write to them is noticed."""
        state = self._watched_state()
        self._noted_state, self._noted_versions = state, list(map(version_of, state))

    def _watched_state(self) -> list[Tensor]:
        states = [self.optimizer.state.get(weight.param, {}) for weight in self._masked_around]
        return [value for state in states for value in state.values() if isinstance(value, Tensor)]

    def _keeps_zero_moments(self) -> bool:
        groups = self.optimizer.param_groups
        return (
            type(self.optimizer) in _AVERAGING
            and all(not group["weight_decay"] or group.get("decoupled_weight_decay") for group in groups)
            and not any(group.get("amsgrad") for group in groups)
            and _same_objects(self._watched_state(), self._noted_state)
        )

    def _follow_moves(self) -> None:
        """Move the state after parameters that ``model.to`` has given another dtype or device."""
        params = params_of(self.optimizer)
        placements = {id(param): (param.dtype, param.device) for param in params}
        if placements == self._placements:
            return
        for param in params:
            if self._placements.get(id(param), placements[id(param)]) != placements[id(param)]:
                follow(param, self.optimizer.state.get(param, {}))
        self._placements = placements
        self._choose_masking()


class RuleInner(Inner):
    """One of our optimizers. It masks the weights that it steps by itself, and can keep their moments packed."""

    optimizer: RuleOptimizer

    def __init__(self, optimizer: RuleOptimizer, names: Iterable[str] | None) -> None:
        super().__init__(optimizer, names)
        self._own_params: set[Tensor] = set()
        self._masked_inside: dict[SparseWeight, None] = {}
        self._packed: dict[SparseWeight, None] = {}

    def named_moments(self, weight: SparseWeight) -> Mapping[str, Tensor]:
        if (positions := kept_entries_of(self.optimizer).packed_at.get(id(weight.param))) is None:
            return super().named_moments(weight)
        state = self.optimizer.state[weight.param]
        packed = {key: state[key] for key in self.optimizer.rule.sparsified if key in state}
        return Lookup(packed, partial(unpack, positions=positions, shape=weight.shape))

    def remap(self, weight: SparseWeight, change: Change) -> list[Write]:
        if weight in self._packed:
            writes = self._prepare_packing(weight, change.param_mask)
        else:
            writes = super().remap(weight, change)
        if weight in self._masked_inside:
            writes.append(partial(kept_entries_of(self.optimizer).masks.update, {id(weight.param): change.param_mask}))
        return writes

    def stored_tensors(self) -> list[Tensor]:
        return [*super().stored_tensors(), *indices_of(self.optimizer)]

    def check_can_pack(self) -> None:
        if not self.optimizer.rule.packable:
            raise ValueError(
                f"packed is True, but {type(self.optimizer).__name__} cannot keep packed state, because its step "
                "needs each weight in its own shape. Leave packed out."
            )

    def track(self, weights: Sequence[SparseWeight], packed: Collection[SparseWeight]) -> None:
        self._own_params = set(params_of(self.optimizer))
        inside = [weight for weight in weights if weight.param in self._own_params and weight.step_mask() is not None]
        super().track([weight for weight in weights if weight.param not in self._own_params], ())
        for weight in [weight for weight in self._packed if weight not in packed]:
            commit(self._prepare_packing(weight, None))
        self._masked_inside = dict.fromkeys(inside)
        self._packed = dict.fromkeys(weight for weight in inside if weight in packed)
        kept_entries_of(self.optimizer).masks = {id(weight.param): weight.param_mask() for weight in inside}
        self._pack_whole_moments()

    def overwrites_gradient(self, weight: SparseWeight) -> bool:
        return weight.param not in self._own_params

    def before_step(self) -> None:
        if self._masked_around:  # for its own parameters, the optimizer follows moves by itself
            super().before_step()
        self._pack_whole_moments()

    def after_step(self) -> None:
        super().after_step()
        for weight in self._masked_inside:
            if weight.param.grad is None:  # the step has passed it over
                weight.enforce([weight.param, *self.moments(weight)])

    def _pack_whole_moments(self) -> None:
        """Pack the moments that are whole, as they are after a load."""
        packed_at = kept_entries_of(self.optimizer).packed_at
        if len(packed_at) >= len(self._packed):
            return
        for weight in self._packed:
            if id(weight.param) not in packed_at:
                commit(self._prepare_packing(weight, weight.param_mask()))

    def _prepare_packing(self, weight: SparseWeight, mask: Tensor | None) -> list[Write]:
        state, moments = self.optimizer.state[weight.param], self.optimizer.rule.sparsified
        return kept_entries_of(self.optimizer).prepare_packing(weight.param, state, moments, mask)


def make_inner(optimizer: Any, names: Iterable[str] | None = None) -> Inner:
    """The ``Inner`` for an optimizer. A subclass of ours with its own ``step`` is masked like any other."""
    has_our_step = inspect.unwrap(type(optimizer).step) is inspect.unwrap(RuleOptimizer.step)
    return RuleInner(optimizer, names) if has_our_step else Inner(optimizer, names)


def writes_for(changes: Mapping[SparseWeight, Change], inners: Sequence[Inner]) -> list[Write]:
    """All writes of ``changes``: to the weights, and to the state of each optimizer."""
    writes = []
    for weight, change in changes.items():
        writes += change.writes
        for inner in inners:
            writes += inner.remap(weight, change)
    return writes


def _is_plain(value: Tensor, kinds: tuple[type, ...]) -> bool:
    """Whether ``value`` is a float tensor of one of the ``kinds``. In quantized state, 0 need not stand for zero."""
    return type(value) in kinds and (value.is_floating_point() or value.is_complex())


def _same_objects(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))
