"""A masked parameter whose pruned entries go on learning."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from ....pure.algorithms.algorithm import LATENT
from ....pure.algorithms.state import latent_weights, with_decay
from ...inplace.tensors import local, mask_, placed_like
from ...inplace.writes import Write, commit
from .base import Change
from .masked import MaskedWeight


class LatentWeight(MaskedWeight):
    """The dense copy is ``state["latent"]``. While the optimizer steps, and only then, the parameter holds it too."""

    _holds_latent = False

    def step_mask(self) -> None:  # type: ignore[override]
        return None

    def _latent(self) -> Tensor:
        """The dense copy as the last step left it. ``model.to`` may have moved the parameter since."""
        self.state[LATENT] = self.placed_state()[LATENT].to(self.param.dtype)
        return self.state[LATENT]

    def stepped_values(self) -> Tensor:
        return latent_weights(self.param.detach(), self.mask, self._latent())

    @torch.no_grad()
    def before_step(self, decay: float) -> None:
        if decay and (grad := self.param.grad) is not None:
            self.param.grad = with_decay(placed_like(grad, self.param), self._latent(), self.mask, decay).to(grad.dtype)
        if not self._holds_latent:
            local(self.param).copy_(local(self.stepped_values()))
            self._holds_latent = True

    def enforce(self, tensors: Sequence[Tensor]) -> None:
        """Of ``tensors``, only the parameter has zeros: the moments are those of the dense copy."""
        if any(tensor is self.param for tensor in tensors):
            if self._holds_latent:
                commit([partial(_copy, self._latent(), self.param), partial(setattr, self, "_holds_latent", False)])
            mask_([self.param], self.mask)

    def mask_gradient(self) -> None:
        """The optimizer steps by the dense gradient."""

    def prepare_update(self, kept: Tensor) -> Change:
        new = self.placed_mask(kept)

        def take_kept_weights() -> None:
            self.state[LATENT] = self.stepped_values()

        def show_kept_weights() -> None:
            _copy(self.param, self.state[LATENT])
            mask_([self.param], new)

        return Change([take_kept_weights, partial(self.store_mask, new), show_kept_weights], new, _no_writes)

    def prepare_load(self, mask: Tensor) -> Change:
        return super().prepare_load(mask)._replace(carry=_no_writes)


def _copy(target: Tensor, source: Tensor) -> None:
    local(target).detach().copy_(local(source).detach())


def _no_writes(moments: list[Tensor], others: list[Tensor]) -> list[Write]:
    return []
