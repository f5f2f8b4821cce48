"""What a driver asks of a sparse weight, whichever way it is stored."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from ....pure import Pattern, plan
from ....pure.masks.compressed import GradientRows
from ....pure.masks.positions import as_dense_mask
from ...host.replicas import Replicas
from ...inplace.tensors import mask_, placed_like
from ...inplace.writes import Write
from ...model.catalog import ParameterInfo

States: TypeAlias = dict[Tensor, dict[str, Any]]


class Gradient(NamedTuple):
    """A parameter's gradient, and the dense weight's where that is another one and is wanted."""

    of_param: Tensor | None
    rows: GradientRows | None = None


class Change(NamedTuple):
    """A change of one weight that has been worked out, but not made."""

    writes: list[Write]  # to the weight itself
    param_mask: Tensor | None  # afterwards
    # From an optimizer's moments, and its other state of the parameter's shape, to the writes that they need.
    carry: Callable[[list[Tensor], list[Tensor]], list[Write]]
    moves_entries: bool = False  # whether entries of the parameter change places


class SparseWeight(ABC):
    """Owns which entries of a weight are kept. ``states`` is the sparsity optimizer's ``state``."""

    saves_positions = False  # whether a checkpoint gets the positions of the kept weights, in place of a mask

    def __init__(self, info: ParameterInfo, states: States) -> None:
        self.info, self.states = info, states
        self.param, self.name, self.shape = info.param, info.name, info.shape
        self.target = 0.0  # the sparsity that was meant at the last update
        self.most_kept: int | None = None  # if the weight came pruned, the count that no budget may raise it above
        self.state: dict[str, Tensor] = {}  # what the algorithm keeps, in the parameter's shape and sharded like it
        self.expected: Tensor | None = None  # what a checkpoint keeps, where the model stores that too and must agree

    @property
    @abstractmethod
    def mask(self) -> Tensor:
        """The mask, in the shape of the dense weight. It may be the live one."""

    @abstractmethod
    def param_mask(self) -> Tensor | None:
        """Which entries of ``param`` are kept; ``None`` stands for all of them."""

    @abstractmethod
    def kept(self) -> Tensor:
        """What is stored of the kept entries, in the form of the candidates' ``kept``."""

    @abstractmethod
    def count(self) -> int:
        """How many weights are kept, over all ranks."""

    @abstractmethod
    def stored_tensors(self) -> list[Tensor]:
        """The mask or the indices, for the report."""

    @abstractmethod
    def check(self, packed: bool, why_not_compressed: str | None) -> None:
        """Refuse settings that cannot train this weight."""

    @abstractmethod
    def candidates(
        self, pattern: Pattern, grad: Gradient, seed: int, step: int, moments: Mapping[str, Tensor] | None = None
    ) -> plan.Layer:
        """The weight as the functions of ``plan`` take it."""

    @abstractmethod
    def dense_grad(self, replicas: Replicas, copy: bool) -> Gradient:
        """The gradient of every weight, pruned or not. With ``copy``, it outlasts a change of ``param.grad``."""

    @abstractmethod
    def prepare_update(self, kept: Tensor) -> Change:
        """Work out the change to a result of ``plan``: dropped weights go, and grown ones start at zero."""

    @abstractmethod
    def prepare_load(self, kept: Tensor) -> Change:
        """Work out the change to what a checkpoint keeps, in the form of :meth:`kept`. The weight stays as it is."""

    @abstractmethod
    def fits(self) -> bool:
        """Whether this rank's part of the model agrees with the mask."""

    @abstractmethod
    def add_hook(self, after_backward: Callable[[Tensor], None]) -> Callable[[], None]:
        """Start following backward passes. Return the function that ends it, which holds the model only weakly."""

    def prepare_agreement(self, replicas: Replicas) -> Change:
        """Work out the change to the first rank's mask."""
        return self.prepare_load(replicas.from_rank0(self.kept()))

    def step_mask(self) -> Tensor | None:
        """Which entries of ``param`` the optimizer steps; ``None`` stands for all of them."""
        return self.param_mask()

    def stepped_values(self) -> Tensor:
        """The values that the optimizer's next step starts from."""
        return self.param.detach()

    def before_step(self, decay: float) -> None:  # noqa: B027
        """Put :meth:`stepped_values` into the parameter, and add ``decay`` times the pruned ones to the gradient."""

    def set_first_target(self, target: float | None) -> None:
        """Where no budget has set a target, the weight's own sparsity is it."""
        self.target = 1 - self.count() / max(self.shape.numel(), 1) if target is None else target

    def placed_state(self) -> dict[str, Tensor]:
        """``state``, on the device to which ``model.to`` may have moved the parameter."""
        for key, value in self.state.items():
            if value.device != self.param.device:
                self.state[key] = placed_like(value, self.param)
        return self.state

    def prepare_state(self, state: Mapping[str, Tensor]) -> Write:
        """The write that takes a copy of ``state``, which may be whole or lie elsewhere."""
        own = self.placed_state()
        copies = {key: torch.empty_like(own[key]).copy_(placed_like(state[key], self.param)) for key in own}
        return partial(self.state.update, copies)

    def for_checkpoint(self) -> Tensor:
        """A copy of the mask or the positions."""
        return self.mask.clone()

    def in_own_form(self, kept: Tensor) -> Tensor:
        """A mask or positions, in the form of :meth:`kept`."""
        return as_dense_mask(kept, self.shape)

    def expect(self, kept: Tensor | None) -> None:
        self.expected = None if kept is None else self.in_own_form(kept)

    def enforce(self, tensors: Sequence[Tensor]) -> None:
        """Zero the pruned entries of tensors that have the parameter's shape."""
        if tensors and (mask := self.param_mask()) is not None:
            mask_(tensors, mask)

    def mask_gradient(self) -> None:  # noqa: B027
        """Zero the pruned entries of ``param.grad``, which must be there."""

    def has_masked_gradient(self) -> bool:
        """Whether :meth:`mask_gradient` may be left out, since no write to the gradient has been seen after it."""
        return False

    def expect_backward(self, wants_dense_grad: Callable[["SparseWeight"], bool]) -> None:  # noqa: B027
        """Get ready for backward passes, so that :meth:`dense_grad` has an answer if it will be wanted."""

    def forget_backward(self) -> None:  # noqa: B027
        """Let go of whatever was kept for :meth:`dense_grad`."""

    def note_versions(self) -> None:  # noqa: B027
        """Note that the pruned entries are zero now, so that a later write to them is noticed."""

    def written_since(self) -> tuple[bool, bool]:
        """Whether the parameter, and whether the mask, is seen to have been written to since :meth:`note_versions`."""
        return False, False

    def join(self, states: States) -> None:
        """Keep this weight's state in ``states`` from now on."""
        states[self.param] = self.states[self.param]
        self.states = states
