"""Weights that are ranked together. A mask update uses three methods of whatever holds them.

``count`` says how many are kept, and ``has_gradient``, in the same shape, whether the dense gradient is not all zero.
``select`` keeps the best ``count`` of ``"all"`` or of the ``"kept"`` weights, or adds the best of the ``"pruned"``.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, NamedTuple, Self, TypeAlias

import torch
from torch import Tensor

from ..algorithms import Algorithm, Score, ScoreInput
from ..algorithms.scores import evaluate
from ..lookup import Lookup
from ..scalars import Step, is_readable
from .budgets.limits import Limits
from .selection.best import comparable, keep_best
from .selection.streaming import split_count
from .selection.tiled import can_select_in_tiles, select_in_tiles
from .structure.patterns import Pattern, Unstructured, arranged_shape

Among: TypeAlias = Literal["all", "kept", "pruned"]


class Shards(NamedTuple):
    """For a weight that is spread over ranks: how to get a whole tensor, and this rank's part of a whole mask."""

    gather: Callable[[Tensor], Tensor]
    cut: Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class MaskedLayer:
    """A dense weight whose mask is ``kept``. It counts units, for each competition of its pattern.

    With ``shards`` its tensors are sharded, and only its :meth:`gathered` form can be ranked. ``span`` is what ERK
    goes by, where that is not the sum of the shape. Scores may read the algorithm's ``state`` and the ``moments``.
    A layer that came pruned has ``most_kept``, the count of weights that no budget may raise it above.
    """

    name: str
    weight: Tensor
    grad: Tensor | None
    kept: Tensor
    pattern: Pattern
    seed: Step = 0
    step: Step = 0
    shards: Shards | None = None
    span: int | None = None
    grows_within: Tensor | None = None  # a mask outside which a joint selection adds nothing
    state: Mapping[str, Tensor] | None = None
    moments: Mapping[str, Tensor] | None = None
    most_kept: Step | None = None
    resizable: ClassVar[bool] = True

    @property
    def shape(self) -> torch.Size:
        return self.weight.shape

    def whole(self, tensor: Tensor) -> Tensor:
        """All of a tensor that is sharded like the weight."""
        return tensor if self.shards is None else self.shards.gather(tensor)

    def stored(self, kept: Tensor) -> Tensor:
        """What this rank holds of a whole mask."""
        return kept if self.shards is None else self.shards.cut(kept)

    def gathered(self) -> Self:
        if self.shards is None:
            return self
        grad = None if self.grad is None else self.whole(self.grad)
        within = None if self.grows_within is None else self.whole(self.grows_within)
        weight, kept = self.whole(self.weight), self.whole(self.kept)
        state, moments = Lookup(self.state or {}, self.whole), Lookup(self.moments or {}, self.whole)
        whole = replace(self, weight=weight, grad=grad, kept=kept, grows_within=within, shards=None)
        return replace(whole, state=state, moments=moments)

    def candidates_for(self, algorithm: Algorithm) -> Self:
        """The layer in the form that ``algorithm`` ranks."""
        return self.gathered()

    def dense_weight(self) -> Tensor:
        return self.whole(self.weight)

    def single_weights(self) -> "MaskedLayer":
        """The weights that the layer stores, each as a unit of its own."""
        return replace(self, pattern=Unstructured(), grad=None)

    def kept_weights(self) -> Tensor:
        """How many weights are kept, whatever the pattern."""
        return count_kept(self.whole(self.kept).reshape(-1))

    def count(self) -> Tensor:
        return count_kept(self.pattern.unit_mask(self.kept)[0])

    def has_gradient(self) -> Tensor:
        assert self.grad is not None
        grad = self.pattern.arrange(self.whole(self.grad))[0].flatten(1)
        if grad.is_cpu and is_readable(grad) and (found := grad[:, :1024].any(1)).all():  # the first few usually tell
            return found
        return count_kept(grad.bool()) > 0 if grad.is_cpu else grad.bool().any(-1)  # the CPU counts faster than any()

    def select(self, score: Score, count: Tensor, among: Among) -> Self:
        if can_select_in_tiles([self], score, count):
            return replace(self, kept=select_in_tiles([self], score, count, among)[0])
        units, to_mask = self.pattern.unit_mask(self.kept)
        scores = self.pattern.unit_scores(self.scores(score))
        chosen = keep_best(scores, count, _eligible(units, among)).to(units.device)
        return replace(self, kept=to_mask(units | chosen if among == "pruned" else chosen))

    def flat_scores(self, score: Score, among: Among) -> tuple[Tensor, Tensor | None]:
        """To be ranked with other layers: each weight's score, which is its unit's, and whether it is eligible."""
        kept = self.pattern.arrange(self.kept)[0]
        scores = self.pattern.unit_scores(self.scores(score))[..., None].expand(kept.shape)
        eligible = _eligible(kept.reshape(-1), among)
        if eligible is not None and self.grows_within is not None:
            eligible = eligible & self.pattern.arrange(self.grows_within)[0].reshape(-1)
        return scores.reshape(-1), eligible

    def with_flat_choice(self, chosen: Tensor, among: Among) -> Self:
        """Take a selection over :meth:`flat_scores`. A unit that it cuts in two stays if half of it is chosen."""
        units, to_mask = self.pattern.unit_mask(self.kept)
        size = arranged_shape(self.shape, self.pattern)[2]
        chosen = chosen.to(units.device, copy=True).reshape(*units.shape, size)
        chosen = chosen[..., 0] if size == 1 else 2 * chosen.sum(-1) >= size
        return replace(self, kept=to_mask(units | chosen if among == "pruned" else chosen))

    def scores(self, score: Score) -> Tensor:
        inputs = self.weight, self.grad, self.seed, self.step, self.name
        layer = ScoreInput(*inputs, mask=self.kept, state=self.state, moments=self.moments)
        return comparable(evaluate(score, layer))


@dataclass(frozen=True)
class JointLayers:
    """The weights of several layers, ranked together. It counts weights."""

    layers: tuple[MaskedLayer, ...]

    def count(self) -> Tensor:
        return stacked([layer.kept_weights() for layer in self.layers]).sum(0)

    def has_gradient(self) -> Tensor:
        return stacked([layer.has_gradient().reshape(()) for layer in self.layers]).any(0)

    def select(self, score: Score, count: Tensor, among: Among) -> Self:
        if any([layer.shards is not None for layer in self.layers]):  # noqa: C419  the compiler takes no generator
            return self._select_layer_by_layer(score, count, among)
        if can_select_in_tiles(self.layers, score, count):
            masks = zip(self.layers, select_in_tiles(self.layers, score, count, among), strict=True)
            return replace(self, layers=tuple(replace(layer, kept=mask) for layer, mask in masks))
        flat = [layer.flat_scores(score, among) for layer in self.layers]
        device = _common_device([scores for scores, _ in flat])
        scores = torch.cat([scores.to(device) for scores, _ in flat])
        eligible = None if among == "all" else torch.cat([flags.to(device) for _, flags in flat if flags is not None])
        parts = keep_best(scores, count, eligible).split([layer.kept.numel() for layer in self.layers])
        pairs = zip(self.layers, parts, strict=True)
        return replace(self, layers=tuple(layer.with_flat_choice(part, among) for layer, part in pairs))

    def select_within(self, limits: Sequence[Limits], score: Score, count: Tensor, among: Among) -> Self:
        """As :meth:`select`, but each layer ends within its ``limits``."""
        if is_readable(count) and is_readable(self.layers[0].weight):
            unlimited = self.select(score, count, among)
            if unlimited._is_within(limits):  # the usual case, which needs no selection in each layer
                return unlimited
            del unlimited

        def own_best(layer: MaskedLayer, units: Tensor) -> Tensor:
            whole = layer.gathered()
            wanted = units - whole.count() if among == "pruned" else units
            return layer.stored(whole.select(score, wanted, among).kept)

        # Each layer starts with its own best `fewest`, and the rest of its own best `most` compete.
        starts = []
        for layer, (fewest, most) in zip(self.layers, limits, strict=True):
            competing = layer.kept if among == "kept" else None
            if most is not None:
                competing = own_best(layer, most)
            starts.append(replace(layer, kept=own_best(layer, fewest), grows_within=competing))
        start = replace(self, layers=tuple(starts))
        left = count - start.count() + (self.count() if among == "pruned" else 0)
        layers = start.select(score, left, "pruned").layers
        return replace(self, layers=tuple(replace(layer, grows_within=None) for layer in layers))

    def _is_within(self, limits: Sequence[Limits]) -> bool:
        kept = stacked([layer.kept_weights() for layer in self.layers]).cpu()
        for layer, own, weights in zip(self.layers, limits, kept, strict=True):
            units = weights // arranged_shape(layer.shape, layer.pattern)[2]
            is_within = own.clamp(units) == units
            if not is_readable(is_within) or not is_within:
                return False
        return True

    def _select_layer_by_layer(self, score: Score, count: Tensor, among: Among) -> Self:
        """The same result, with one layer whole at a time. Every rank gathers the same layers in the same order."""

        def choose(layer: MaskedLayer, share: int) -> MaskedLayer:
            whole = layer.gathered()
            scores, eligible = whole.flat_scores(score, among)
            chosen = whole.with_flat_choice(keep_best(scores, share, eligible), among)
            return replace(layer, kept=layer.stored(chosen.kept))

        def read(index: int) -> tuple[Tensor, Tensor | None]:
            return self.layers[index].gathered().flat_scores(score, among)

        shares = split_count(len(self.layers), read, int(count))
        return replace(self, layers=tuple(map(choose, self.layers, shares)))


def stacked(tensors: Sequence[Tensor]) -> Tensor:
    """Stack tensors that may lie on several devices."""
    device = _common_device(tensors)
    return torch.stack([tensor.to(device) for tensor in tensors])


def _common_device(tensors: Sequence[Tensor]) -> torch.device:
    """The CPU if a tensor lies there, since that one may be float64, which some devices lack. Else the first's."""
    on_cpu = [tensor for tensor in tensors if tensor.is_cpu]
    return (on_cpu or tensors)[0].device


def _eligible(kept: Tensor, among: Among) -> Tensor | None:
    if among == "all":
        return None
    return kept if among == "kept" else ~kept


def count_kept(flags: Tensor) -> Tensor:
    """Count along the last dimension. The CPU sums long rows in bytes first, which needs no int64 copy of them."""
    runs = flags.shape[-1] // 128
    if runs < 128 or not flags.is_cpu or torch.compiler.is_compiling():
        return flags.sum(-1)
    head = flags[..., : runs * 128].view(torch.uint8).reshape(*flags.shape[:-1], 128, runs).sum(-2, dtype=torch.uint8)
    return head.sum(-1) + flags[..., runs * 128 :].sum(-1)
