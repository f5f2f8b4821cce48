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
        self.names = None if names is None else {names} if isinstance(names, str) else set(names)
        if self.names is not None and isinstance(optimizer, RuleOptimizer):
            self.names.update(optimizer.rule.sparsified)  # some appear only once a scheduler turns them on
        self._masked_around: list[SparseWeight] = []  # the gradient before the step, and the rest after it
        self._masked_after: list[SparseWeight] = []
        self._placements: dict[int, tuple[torch.dtype, torch.device]] = {}
        self._noted: tuple[list[Tensor], list[int]] = [], []
        self._found: tuple[list[Any], list[list[Tensor]]] = [], []

    def _state_like(self, weight: SparseWeight, moments: bool) -> list[Tensor]:
        shape, names, kinds = weight.param.shape, self.names, (Tensor, torch.nn.Parameter, type(weight.param))
        return [
            value
            for key, value in self.optimizer.state.get(weight.param, {}).items()
            if isinstance(value, Tensor)
            and value.shape == shape
            and (key in names if names is not None else key not in NOT_MOMENTS and _is_plain(value, kinds)) == moments
        ]

    def moments(self, weight: SparseWeight) -> list[Tensor]:
        """The tensors that must be zero where ``weight`` is pruned."""
        return self._state_like(weight, moments=True)

    def named_moments(self, weight: SparseWeight) -> Mapping[str, Tensor]:
        """:meth:`moments` by name, for a score to read."""
        moments = set(self.moments(weight))
        state = self.optimizer.state.get(weight.param, {})
        return {key: value for key, value in state.items() if isinstance(value, Tensor) and value in moments}

    def remap(self, weight: SparseWeight, change: Change) -> list[Write]:
        """The writes that make the optimizer's state follow a change of ``weight``."""
        others = self._state_like(weight, moments=False)
        if change.moves_entries and not all(_is_plain(value, (Tensor,)) for value in others):
            return [self.optimizer.state[weight.param].clear]  # quantized state cannot move, so it starts afresh
        return change.carry(self.moments(weight), others)

    def after_update(self) -> None:
        """LBFGS remembers flat directions over all weights, which point into pruned ones once the masks change."""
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
        """Where entries do not mix, masking the moments serves as well as masking the gradient.

        For a small tensor on the CPU it is cheaper, because it needs no check for writes from outside.
        """
        weights, elementwise = [*self._masked_around, *self._masked_after], type(self.optimizer) in _AVERAGING
        after = dict.fromkeys(one for one in weights if elementwise and one.param.is_cpu and one.param.numel() <= SMALL)
        self._masked_after, self._masked_around = list(after), [weight for weight in weights if weight not in after]

    def overwrites_gradient(self, weight: SparseWeight) -> bool:
        """Whether ``weight.param.grad`` may be another after a step than before it."""
        return True

    def before_step(self) -> None:
        """Clean up after whatever has moved the parameters, or has written to the state, since the last step."""
        self._follow_moves()
        tensors, (noted, versions) = self._watched_state(), self._noted
        if not _same_objects(tensors, noted) or versions != list(map(version_of, tensors)):
            for weight in self._masked_around:
                weight.enforce(self.moments(weight))
        self._noted = tensors, []

    @torch.compiler.disable
    def mask_gradients(self, updating: bool) -> None:
        """Let the optimizer see only the kept weights' gradients. Before an update, backward leaves them dense."""
        elementwise = type(self.optimizer) in _AVERAGING  # so that a write that goes unseen reaches no kept weight
        for weights, mask in ((self._masked_around, True), (self._masked_after, updating)):
            for weight in weights:
                if (grad := weight.param.grad) is not None and grad.layout != torch.strided:
                    raise RuntimeError(f"{weight.name!r} has a sparse gradient, but a masked weight needs a dense one.")
                if grad is not None and mask and not (elementwise and weight.has_masked_gradient()):
                    weight.mask_gradient()

    def after_step(self) -> None:
        """Zero what the step has written to pruned entries."""
        around, after = self._masked_around, self._masked_after
        alone, with_moments = (around, after) if around and self._keeps_zero_moments() else ([], around + after)
        tensors = [[weight.param] for weight in alone] + self._with_moments(with_moments)
        mask_each_(tensors, [weight.step_mask() for weight in alone + with_moments])

    def _with_moments(self, weights: list[SparseWeight]) -> list[list[Tensor]]:
        """Each parameter and its moments. Finding them takes long, so it is done only once the state is another."""
        states = [self.optimizer.state.get(weight.param, {}).values() for weight in weights]
        held = [self.names, *weights, *chain.from_iterable(states)]
        if not _same_objects(held, self._found[0]):
            self._found = held, [[weight.param, *self.moments(weight)] for weight in weights]
        return self._found[1]

    def note_versions(self) -> None:
        """The invariant holds now."""
        tensors = self._watched_state()
        self._noted = tensors, list(map(version_of, tensors))

    def _watched_state(self) -> list[Tensor]:
        states = [self.optimizer.state.get(weight.param, {}) for weight in self._masked_around]
        return [value for state in states for value in state.values() if isinstance(value, Tensor)]

    def _keeps_zero_moments(self) -> bool:
        groups = self.optimizer.param_groups
        return (
            type(self.optimizer) in _AVERAGING
            and all(not group["weight_decay"] or group.get("decoupled_weight_decay") for group in groups)
            and not any(group.get("amsgrad") for group in groups)
            and _same_objects(self._watched_state(), self._noted[0])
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
        packed = weight in self._packed
        writes = self._prepare_packing(weight, change.param_mask) if packed else super().remap(weight, change)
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
        held = self._own_params = set(params_of(self.optimizer))
        inside = dict.fromkeys(weight for weight in weights if weight.param in held and weight.step_mask() is not None)
        super().track([weight for weight in weights if weight.param not in held], ())
        for weight in [weight for weight in self._packed if weight not in packed]:
            commit(self._prepare_packing(weight, None))
        self._masked_inside, self._packed = inside, dict.fromkeys(weight for weight in inside if weight in packed)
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
        """A load leaves whole moments."""
        packed_at = kept_entries_of(self.optimizer).packed_at
        for weight in self._packed if len(packed_at) < len(self._packed) else ():
            if id(weight.param) not in packed_at:
                commit(self._prepare_packing(weight, weight.param_mask()))

    def _prepare_packing(self, weight: SparseWeight, mask: Tensor | None) -> list[Write]:
        state, moments = self.optimizer.state[weight.param], self.optimizer.rule.sparsified
        return kept_entries_of(self.optimizer).prepare_packing(weight.param, state, moments, mask)


def make_inner(optimizer: Any, names: Iterable[str] | None = None) -> Inner:
    """A subclass of ours with a ``step`` of its own is masked from outside, like any other optimizer."""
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
    """Integers and other tensor classes than the weight's are quantized state, where 0 need not stand for zero."""
    return type(value) in kinds and (value.is_floating_point() or value.is_complex())


def _same_objects(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))
