"""At the first step after construction or a load, check that the weights belong to the masks."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...pure import Unstructured
from ...pure.config import ParsedConfig
from ...pure.masks.budgets.pruned_layers import why_refills
from ...pure.masks.selection.kernel import count_true
from ...pure.torch_private import version_of
from ..host import registry
from ..host.hooks import add_load_hook
from ..host.replicas import Replicas
from ..inplace.tensors import local, placed_like
from ..inplace.writes import Write
from .group import Group
from .other_optimizers import watch
from .weights import SparseWeight, has_weights_outside

_MISMATCH = (
    "{!r} has weights that are not zero where its mask prunes. Load the optimizer's state that belongs to these "
    "weights too, or call sparsify after loading the weights, or call apply_masks() to prune them."
)


class ResumeCheck:
    """Catches weights that are not zero where the masks prune, and weights that were pruned before their masks came.

    The second happens in Lightning's order: it loads the weights, calls ``sparsify``, then loads the optimizer. If the
    checkpoint is denser than step 0, the first masks have by then removed weights that the loaded masks keep.
    """

    def __init__(self, replicas: Replicas) -> None:
        self.pending = False  # whether all ranks check at the next step, as after new groups or a load of the masks
        self.model_was_loaded = False  # on this rank, since the last step
        self._replicas = replicas
        self._weights: Sequence[SparseWeight] = ()
        self._mismatched_weights: list[str] | None = None
        self._forget_first_masks()

    def _forget_first_masks(self) -> None:
        self._first_counts: dict[str, int] = {}  # of the first masks that removed a weight, in this rank's shard
        self._summaries: dict[SparseWeight, tuple[int, float]] = {}  # like the versions, as pruning left the weights
        self._versions: dict[SparseWeight, int] = {}
        self._denser_weights: list[str] = []
        self._guarded: Sequence[SparseWeight] = ()  # whose first masks must not fill in the zeros of a pruned layer
        self._refills: list[str | None] = []

    def require(self, weights: Sequence[SparseWeight]) -> None:
        """Have the next step check ``weights``."""
        self.pending = True
        self._weights = weights
        self._mismatched_weights = None
        for weight in weights:
            watch("resume check", weight.param, self)
            if (module := weight.info.module) is not None:
                add_load_hook(module, _note_load)

    def before_pruning(self, groups: list[Group], masks: Mapping[SparseWeight, Tensor]) -> Write:
        """Refuse first masks that keep the zeros of a pruned layer. Return the write to make once they have pruned."""
        counts = {}
        for weight, mask in masks.items():
            mask = placed_like(mask, weight.param)
            if weight.param.requires_grad and has_weights_outside(weight.param, mask):
                counts[weight.name] = count_true(local(mask))
        guarded = [weight for group in groups if _must_not_refill(group.config) for weight in group.weights]
        guarded = [weight for weight in guarded if weight in masks]
        # A mask that removes nothing may be about to be replaced by a checkpoint's, so the first step judges it.
        removing = {name for names in self._replicas.gather(list(counts)) for name in names}
        judged = [weight for weight in guarded if weight.name in removing]
        refills = [why_refills(weight.name, local(weight.param), local(masks[weight])) for weight in judged]
        if message := self._replicas.first_on_any_rank(refills):
            raise ValueError(message)
        return partial(self._note_pruning, list(masks), counts, guarded)

    def _note_pruning(
        self, weights: Sequence[SparseWeight], first_counts: dict[str, int], guarded: Sequence[SparseWeight]
    ) -> None:
        self._forget_first_masks()
        self._first_counts = first_counts
        self._guarded = guarded
        if first_counts:
            self._summaries = {weight: _summary(weight.param) for weight in weights}
            self._versions = {weight: version_of(weight.param) for weight in weights}

    def after_loading_masks(self) -> None:
        self._guarded = ()
        self._refills = []
        kept = {weight.name: count_true(local(weight.mask)) for weight in self._summaries}
        self._denser_weights = [name for name, first in self._first_counts.items() if kept.get(name, 0) > first]

    def after_applying_masks(self) -> None:
        """The user has accepted whatever the masks remove."""
        self._mismatched_weights = None
        self._forget_first_masks()

    def before_other_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Without a wrapper the user's optimizer steps first, and fills the pruned weights, so look before it does."""
        if (self.pending or self.model_was_loaded) and self._mismatched_weights is None:
            self._look_at_weights()

    def run(self, optimizer_has_stepped: bool) -> None:
        """Raise on every rank if one finds a fault. Otherwise there is nothing to check until the next load."""
        if self._mismatched_weights is None or not optimizer_has_stepped:
            self._look_at_weights()
        mismatched = self._mismatched_weights or []
        self._mismatched_weights = None
        if not self.pending:  # one rank may have loaded weights by itself, so it must not wait for the others
            if mismatched:
                raise RuntimeError(_MISMATCH.format(mismatched[0]))
            self.model_was_loaded = False
            return
        if name := self._replicas.first_on_any_rank(mismatched):
            raise RuntimeError(_MISMATCH.format(name))
        lost = [] if self._weights_were_loaded() else self._denser_weights
        if name := self._replicas.first_on_any_rank(lost):
            raise RuntimeError(
                f"sparsify pruned weights of {name!r} that the loaded masks keep: the checkpoint is denser than "
                "step 0 of this config. Load the weights again after sparsify, or call apply_masks() to go on without "
                "the lost weights."
            )
        if message := self._replicas.first_on_any_rank(self._refills):
            raise RuntimeError(message)
        self._forget_first_masks()
        for weight in self._weights:
            weight.expected = None
        self.pending = self.model_was_loaded = False

    def _look_at_weights(self) -> None:
        self._mismatched_weights = [weight.name for weight in self._weights if not weight.fits()]
        self._refills = [why_refills(weight.name, local(weight.param), local(weight.mask)) for weight in self._guarded]

    def _weights_were_loaded(self) -> bool:
        """Whether the weights have been written to since the first masks pruned them."""
        if any(_summary(weight.param) != summary for weight, summary in self._summaries.items()):
            return True
        # A write of the same values is a load too, as of a run that has not yet left the zeros of sparsity 1. Among
        # several ranks it is more likely DDP's broadcast, unless those zeros are all that there is.
        if self._replicas.several and any(summary != (0, 0) for summary in self._summaries.values()):
            return False
        return any(version_of(weight.param) != version for weight, version in self._versions.items())

    def for_pickle(self) -> dict[str, Any]:
        loaded = self._weights_were_loaded()
        return {
            "pending": self.pending,
            "mismatched": self._mismatched_weights,
            "first_counts": {} if loaded else self._first_counts,
            "denser": [] if loaded else self._denser_weights,
        }

    def from_pickle(self, weights: Sequence[SparseWeight], state: Mapping[str, Any]) -> None:
        self.require(weights)
        self.pending = state["pending"]
        if self.pending:
            self._note_pruning(weights, state["first_counts"], ())
            self._mismatched_weights = state["mismatched"]
            self._denser_weights = state["denser"]


def _note_load(module: nn.Module, *_: Any) -> None:
    """Have the next step check that the weights which ``module`` is about to load fit their masks."""
    for check in registry.owners_of("resume check", module.parameters()):
        check.model_was_loaded = True


def _must_not_refill(config: ParsedConfig) -> bool:
    """Whether the first masks must not keep zeros. Masks that the user gives without a pattern may."""
    has_pattern = config.units is not None or config.pattern != Unstructured()
    is_given = isinstance(config.init_method, Mapping) or callable(config.init_method)
    return config.keep_zeros and (has_pattern or not is_given)


def _summary(param: Tensor) -> tuple[int, float]:
    """Enough of a weight to notice a later write to it: its count of nonzeros, and their sum."""
    values = local(param).detach()
    return int(values.count_nonzero()), float(values.sum().real)
