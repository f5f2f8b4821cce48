"""A dense parameter with a mask."""

import weakref
from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from ....pure import Pattern, plan
from ....pure.masks.candidates import MaskedLayer, Shards
from ....pure.masks.selection.kernel import count_true
from ....pure.torch_private import version_of
from ...host.replicas import Replicas
from ...inplace.tensors import is_offloaded, is_sharded, local, mask_, mask_one_, placed_like, whole
from ...inplace.writes import Write
from ...model.adoption import pruned_names
from .base import Change, Gradient, SparseWeight


class MaskedWeight(SparseWeight):
    """A parameter with real zeros. Its one mask is ``states[param]["mask"]``, sharded if the parameter is."""

    _param_version = 0
    _masked_gradient: "tuple[weakref.ref[Tensor], int] | None" = None  # on an accelerator, with its version then
    _committed: tuple[Tensor | None, int] = None, 0  # the mask that the optimizers have followed, and its version

    @property
    def mask(self) -> Tensor:
        return self.param_mask()

    def param_mask(self) -> Tensor:
        param = self.param
        mask = self.states[param].get("mask")
        if mask is None and is_sharded(param):
            return torch.ones_like(param, dtype=torch.bool)
        if mask is None:  # before the first mask, when all weights are asked at once, so it takes no memory
            return torch.ones((), dtype=torch.bool, device=param.device).expand(param.shape)
        if not (mask.is_cpu and param.is_cpu) and mask.device != param.device:
            mask = self.states[param]["mask"] = placed_like(mask, param)
        return mask

    step_mask = param_mask  # every step asks, so a call is saved

    def kept(self) -> Tensor:
        return self.mask

    def count(self) -> int:
        return count_true(whole(self.mask))

    def stored_tensors(self) -> list[Tensor]:
        return [self.mask, *self.state.values()]

    def check(self, packed: bool, why_not_compressed: str | None) -> None:
        name, key = self.name, self.name.rpartition(".")[2]
        if self.param.is_meta:
            raise ValueError(f"{name!r} is on the meta device: load or initialize the weights first.")
        if key.endswith("_orig") and key.removesuffix("_orig") in pruned_names(self.info.module):
            raise ValueError(f"{name!r} is pruned by torch.nn.utils.prune: use the config from adopt_pruned(model).")
        if packed and is_sharded(self.param):
            raise ValueError(f"packed is True, but {name!r} is sharded. Leave packed out: masked state shards.")

    def candidates(
        self, pattern: Pattern, grad: Gradient, seed: int, step: int, moments: Mapping[str, Tensor] | None = None
    ) -> plan.Layer:
        # A user's function may give each rank another first mask, and shards of several would have no exact count.
        cut = partial(placed_like, like=self.param, source_rank=None if "mask" in self.states[self.param] else 0)
        shards = Shards(whole, cut) if is_sharded(self.param) else None
        dense = None if grad.of_param is None else grad.of_param.detach()
        weight = self.info.effective_weight(self.stepped_values())
        return MaskedLayer(
            self.name,
            weight,
            dense,
            self.mask,
            pattern,
            seed,
            step,
            shards,
            self.info.span,
            state=self.placed_state(),
            moments=moments,
            most_kept=self.most_kept,
        )

    def dense_grad(self, replicas: Replicas, copy: bool) -> Gradient:
        grad = self.param.grad
        return Gradient(grad.detach().clone() if copy and grad is not None else grad)

    def prepare_update(self, kept: Tensor) -> Change:
        old = self.states[self.param].get("mask")
        new = self.placed_mask(kept)

        def prune(tensors: list[Tensor]) -> None:  # by both masks, so that a grown entry starts at zero
            mask_(tensors, new if old is None else placed_like(old, new) & new)

        writes: list[Write] = [partial(self.store_mask, new), partial(prune, [self.param])]
        return Change(writes, new, lambda moments, _: [partial(prune, moments)])

    def prepare_load(self, mask: Tensor) -> Change:
        if mask is not self.mask or mask.stride() != self.param.stride():
            mask = self.placed_mask(mask.clone())
        return Change([partial(self.store_mask, mask)], mask, lambda moments, _: [partial(mask_, moments, mask)])

    def store_mask(self, mask: Tensor) -> None:
        """Put ``mask`` in force. Nothing is pruned by it yet."""
        self.states[self.param]["mask"] = mask
        self._committed = mask, version_of(mask)
        self._masked_gradient = None

    def placed_mask(self, mask: Tensor) -> Tensor:
        """``mask`` where the parameter is, and in its memory layout."""
        mask = placed_like(mask, self.param)
        if is_sharded(mask) or mask.stride() == self.param.stride():
            return mask
        return torch.empty_like(self.param, dtype=torch.bool).copy_(mask)

    def fits(self) -> bool:
        return not has_weights_outside(self.param, self.mask)

    def add_hook(self, after_backward: Callable[[Tensor], None]) -> Callable[[], None]:
        param, trainable = self.param, self.param.requires_grad
        if not (param.is_floating_point() or param.is_complex()):
            return lambda: None
        handle = param.requires_grad_(True).register_post_accumulate_grad_hook(after_backward)
        param.requires_grad_(trainable)  # a frozen weight may be unfrozen later, but takes no hook while it is frozen
        return handle.remove

    def mask_gradient(self) -> None:
        grad = self.param.grad
        assert grad is not None
        # torch 2.11 runs hooks while an offloaded gradient is still being copied from the device.
        if type(grad) is not Tensor and is_offloaded(grad):
            torch.get_device_module(grad.device_mesh.device_type).current_stream().synchronize()  # type: ignore[attr-defined]
        mask_one_(grad, self.param_mask())
        if not grad.is_cpu:
            self._masked_gradient = weakref.ref(grad), version_of(grad)

    def has_masked_gradient(self) -> bool:
        if self._masked_gradient is None or (grad := self.param.grad) is None:
            return False
        reference, version = self._masked_gradient
        return reference() is grad and version >= 0 and version == version_of(grad)

    def note_versions(self) -> None:
        self._param_version = version_of(self.param)
        self._masked_gradient = None

    def written_since(self) -> tuple[bool, bool]:
        mask = self.param_mask()
        committed, version = self._committed
        return version_of(self.param) != self._param_version, mask is not committed or version_of(mask) != version


def has_weights_outside(param: Tensor, mask: Tensor) -> bool:
    """Whether ``mask`` prunes an entry that is not zero, in this rank's shard."""
    return count_true((local(param) != 0) & ~local(mask)) > 0
