"""The values and positions of a sparse layer."""

import weakref
from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from ....pure import Pattern, plan
from ....pure.masks.compressed import CompressedLayer, carry_over
from ....pure.masks.positions import as_dense_mask, as_positions, is_kept
from ...host import registry
from ...host.replicas import Replicas
from ...inplace.tensors import whole
from ...inplace.writes import Write
from ...layers.base import SparseLayer, layer_of, prepare_move, stop_recording
from ...layers.gradient_record import GradientRecord
from ...model.catalog import ParameterInfo
from .base import Change, Gradient, SparseWeight, States


class CompressedWeight(SparseWeight):
    """The ``values`` of a sparse layer. The model stores the positions, so loaded ones are only ``expected``."""

    def __init__(self, info: ParameterInfo, states: States, layer: SparseLayer) -> None:
        super().__init__(info, states)
        self._layer = layer

    @property
    def saves_positions(self) -> bool:  # type: ignore[override]
        return not self._layer.was_dense

    @property
    def mask(self) -> Tensor:
        return as_dense_mask(self._latest_positions(), self.shape)

    def _latest_positions(self) -> Tensor:
        return self.kept() if self.expected is None else self.expected.clone()

    def for_checkpoint(self) -> Tensor:
        return self._latest_positions() if self.saves_positions else self.mask

    def in_own_form(self, kept: Tensor) -> Tensor:
        return as_positions(whole(kept)).cpu()

    def expect(self, kept: Tensor | None) -> None:
        super().expect(kept)
        if self.expected is not None:
            registry.claim("loaded positions", self.param, self.expected)  # for as long as this weight holds them

    def param_mask(self) -> None:
        return None

    def kept(self) -> Tensor:
        return self._layer.positions()

    def count(self) -> int:
        return self.param.numel()

    def stored_tensors(self) -> list[Tensor]:
        return list(self._layer.buffers(recurse=False))

    def check(self, packed: bool, why_not_compressed: str | None) -> None:
        if why_not_compressed:
            raise ValueError(
                f"{self.name!r} is a sparse layer, but {why_not_compressed}. Train it masked, after "
                "to_dense_layers(model), and convert afterwards."
            )

    def candidates(
        self, pattern: Pattern, grad: Gradient, seed: int, step: int, moments: Mapping[str, Tensor] | None = None
    ) -> plan.Layer:
        values, was_dense = self.param.detach(), self._layer.was_dense
        return CompressedLayer(
            self.name, self.shape, values, *grad, self.kept(), pattern, seed, step, was_dense, moments
        )

    def dense_grad(self, replicas: Replicas, copy: bool) -> Gradient:
        if self.param.grad is None:
            return Gradient(None)
        if (record := self._layer.gradient_record) is None:
            raise RuntimeError(f"{self.name!r} is a sparse layer, for which RigL needs the wrapper: use sparsify.")
        rows = record.dense_rows(self.shape[1:].numel(), replicas)
        if rows is None:
            return Gradient(None)
        return Gradient(self.param.grad.clone() if copy else self.param.grad, rows)

    def prepare_update(self, kept: Tensor) -> Change:
        layout_writes = prepare_move(self._layer, kept)  # first, since it takes the most memory while it is worked out
        move = carry_over(self.kept(), kept)

        def carry(moments: list[Tensor], others: list[Tensor]) -> list[Write]:
            # Other state is, for example, Rprop's step size, with which at zero a grown weight would never move.
            fills = [*((tensor, 0) for tensor in moments), *((tensor, tensor.median()) for tensor in others)]
            return [partial(tensor.detach().copy_, move(tensor.detach(), fill)) for tensor, fill in fills]

        own = [tensor for tensor in (self.param, self.param.grad) if tensor is not None]
        return Change([*carry(own, []), *layout_writes], None, carry, moves_entries=True)

    def prepare_load(self, kept: Tensor) -> Change:
        if len(kept) != self.count():
            raise ValueError(
                f"The saved mask of {self.name!r} keeps {len(kept)} weights, but its sparse layer {self.count()}."
            )
        writes: list[Write] = [partial(self.expect, kept.clone())]
        # A layer that has loaded a dense weight had to guess where its kept zeros lie. Moving those changes nothing.
        now = self.kept()
        if not torch.equal(now, kept) and is_kept(now[self.param.detach() != 0], kept).all():
            writes += self.prepare_update(kept).writes
        return Change(writes, None, lambda *_: [])

    def prepare_agreement(self, replicas: Replicas) -> Change:
        raise RuntimeError(
            f"{self.name!r} is a sparse layer whose positions differ between the ranks. Let "
            "DistributedDataParallel broadcast buffers, or pass process_group=False for independent runs."
        )

    def fits(self) -> bool:
        return self.expected is None or torch.equal(self.expected, self.kept())

    def add_hook(self, after_backward: Callable[[Tensor], None]) -> Callable[[], None]:
        layer = weakref.ref(self._layer)  # its gradient needs no mask, and it is recorded only before an update
        return lambda: stop_recording(layer())

    def expect_backward(self, wants_dense_grad: Callable[[SparseWeight], bool]) -> None:
        if not wants_dense_grad(self) or layer_of(self.param) is None:
            self.forget_backward()
        elif self._layer.gradient_record is None:
            self._layer.gradient_record = GradientRecord(self.param)
        else:
            self._layer.gradient_record.follow_edits()

    def forget_backward(self) -> None:
        stop_recording(self._layer)
