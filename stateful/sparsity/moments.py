"""Keep an optimizer's state zero where weights are pruned."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ..optimizers import RuleOptimizer
from ..tensors import mask_

# State that may have its weight's shape but is no moment: Rprop's step sizes, and Adafactor's factors.
NOT_MOMENTS = ("step", "step_size", "row_var", "col_var")


class Moments:
    """The sparsified state of ``optimizer``: ``names``, or with ``None`` whatever has its parameter's shape."""

    def __init__(self, optimizer: torch.optim.Optimizer, names: Iterable[str] | None) -> None:
        self.optimizer = optimizer
        self.names = None if names is None else {names} if isinstance(names, str) else set(names)
        if self.names is not None and isinstance(optimizer, RuleOptimizer):
            self.names.update(optimizer.rule.sparsified)  # some appear only once a scheduler turns them on

    def _shaped_like(self, param: Tensor) -> dict[str, Tensor]:
        state: dict[str, Any] = self.optimizer.state.get(param, {})
        return {key: value for key, value in state.items() if isinstance(value, Tensor) and value.shape == param.shape}

    def _is_moment(self, key: str) -> bool:
        return key not in NOT_MOMENTS if self.names is None else key in self.names

    def of(self, param: Tensor) -> list[Tensor]:
        """The tensors to mask. Packed moments have no pruned entries, so they are not among them."""
        kept = self.optimizer._kept.get(param) if isinstance(self.optimizer, RuleOptimizer) else None
        if kept is not None and kept.packed:
            return []
        return [value for key, value in self._shaped_like(param).items() if self._is_moment(key)]

    def take_mask(self, param: Tensor, mask: Tensor) -> None:
        """Zero the state outside ``mask``, which is new."""
        if moments := self.of(param):
            mask_(moments, mask)
        if isinstance(self.optimizer, RuleOptimizer) and (kept := self.optimizer._kept.get(param)) is not None:
            self.optimizer._keep(param, mask, kept.packed)

    def take_positions(self, param: Tensor, move: Callable[..., Tensor]) -> None:
        """Move the state of a ``SparseLinear`` with its weights."""
        for key, value in self._shaped_like(param).items():
            value.copy_(move(value, 0 if self._is_moment(key) else value.median()))  # a step size of 0 would not grow

    def forget_directions(self) -> None:
        """LBFGS remembers flat directions over all weights, which point into pruned ones once the masks change."""
        if isinstance(self.optimizer, torch.optim.LBFGS):
            self.optimizer.state.clear()
