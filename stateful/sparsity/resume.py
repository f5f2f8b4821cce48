"""At the first step after construction or a load, check that the weights belong to the masks."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...pure.masks.budgets.pruned_layers import why_refills
from ...pure.masks.selection.kernel import count_true
from ...pure.torch_private import version_of
from ..host import registry
from ..host.hooks import add_load_hook
from ..host.replicas import Replicas
from ..inplace.tensors import local, placed_like
from .other_optimizers import watch
from .weights import SparseWeight, has_weights_outside

_MISMATCH = (
    "{!r} has weights that are not zero where its mask prunes. Load the optimizer's state that belongs to these "
    "weights too, or call sparsify after loading the weights, or call apply_masks() to prune them."
)


class _Snapshot(NamedTuple):
    """Enough of a weight to notice a later write to it: its count of nonzeros and their sum, and its version."""

    summary: tuple[int, float]
    version: int


class ResumeCheck:
    """Catches weights that are not zero where the masks prune, and weights that were pruned before their masks came.

    The second happens in Lightning's order: it loads the weights, calls ``sparsify``, then loads the optimizer. If the
    checkpoint is denser than step 0, the first masks have by then removed weights that the loaded masks keep.

    Attributes:
        pending: whether all ranks check at the next step, as they do after new groups or a load of the masks.
        model_was_loaded: whether this rank's model has loaded weights since the last step.
    """

    def __init__(self, replicas: Replicas) -> None:
        self.pending = self.model_was_loaded = False
        self._replicas = replicas
        self._weights: Sequence[SparseWeight] = ()
        self._mismatched_weights: list[str] | None = None
        self._forget_first_masks()

    def _forget_first_masks(self) -> None:
        self._first_counts: dict[str, int] = {}  # of the first masks that removed a weight, in this rank's shard
        self._after_pruning: dict[SparseWeight, _Snapshot] = {}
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

    def after_pruning(
        self, weights: Sequence[SparseWeight], first_counts: dict[str, int], guarded: Sequence[SparseWeight]
    ) -> None:
        """Note the weights as the first masks have left them. ``first_counts`` is from :func:`counts_that_remove`."""
        self._forget_first_masks()
        self._first_counts, self._guarded = first_counts, guarded
        if first_counts:
            self._after_pruning = {one: _Snapshot(_summary(one.param), version_of(one.param)) for one in weights}

    def after_loading_masks(self) -> None:
        """The masks have been replaced by saved ones."""
        self._guarded = ()
        self._refills = []
        kept = {weight.name: count_true(local(weight.mask)) for weight in self._after_pruning}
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
            weight.expect(None)
        self.pending = self.model_was_loaded = False

    def _look_at_weights(self) -> None:
        self._mismatched_weights = [weight.name for weight in self._weights if not weight.fits()]
        self._refills = [why_refills(weight.name, local(weight.param), local(weight.mask)) for weight in self._guarded]

    def _weights_were_loaded(self) -> bool:
        """Whether the weights have been written to since the first masks pruned them."""
        noted = self._after_pruning
        if any(_summary(weight.param) != noted[weight].summary for weight in noted):
            return True
        # A write of the same values is a load too, as of a run that has not yet left the zeros of sparsity 1. Among
        # several ranks it is more likely DDP's broadcast, unless those zeros are all that there is.
        if self._replicas.several and any(snapshot.summary != (0, 0) for snapshot in noted.values()):
            return False
        return any(version_of(weight.param) != noted[weight].version for weight in noted)

    def plain_state(self) -> dict[str, Any]:
        """What a pickle holds."""
        loaded = self._weights_were_loaded()
        return {
            "pending": self.pending,
            "mismatched": self._mismatched_weights,
            "first_counts": {} if loaded else self._first_counts,
            "denser": [] if loaded else self._denser_weights,
        }

    def restore(self, weights: Sequence[SparseWeight], state: Mapping[str, Any]) -> None:
        """Undo :meth:`plain_state`."""
        self.require(weights)
        self.pending = state["pending"]
        if self.pending:
            self.after_pruning(weights, state["first_counts"], ())
            self._mismatched_weights, self._denser_weights = state["mismatched"], state["denser"]


def _note_load(module: nn.Module, *_: Any) -> None:
    """Have the next step check that the weights which ``module`` is about to load fit their masks."""
    for check in registry.owners_of("resume check", module.parameters()):
        check.model_was_loaded = True


def counts_that_remove(masks: Mapping[SparseWeight, Tensor]) -> dict[str, int]:
    """Before pruning: what each first mask keeps on this rank, if it removes a trainable weight that is not zero."""
    counts = {}
    for weight, mask in masks.items():
        mask = placed_like(mask, weight.param)
        if weight.param.requires_grad and has_weights_outside(weight.param, mask):
            counts[weight.name] = count_true(local(mask))
    return counts


def _summary(param: Tensor) -> tuple[int, float]:
    values = local(param).detach()
    return int(values.count_nonzero()), float(values.sum().real)
