"""A sparse run: its counter, seed and groups, and the order of a step."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...pure import Algorithm, plan
from ...pure.validation import warn_of_empty_layers
from ..capture import refuse_graph_capture
from ..replicas import Replicas
from ..tensors import is_sharded, local, local_mask_for
from ..visit import cloned
from ..weights import Change, Gradient, SparseWeight
from ..weights.emptied import emptied_by
from ..writes import Write, commit
from .group import Group
from .inner import Inner
from .resume import ResumeCheck


class Gradients(NamedTuple):
    """The gradients of the groups that are about to update, and whether what they see of them is finite."""

    by_weight: dict[SparseWeight, Gradient]
    finite: bool


class Run:
    """What a ``SparsityOptimizer`` holds.

    Attributes:
        count: the steps taken.
        inners: the optimizers whose moments follow the masks.
        ranks_agree: whether all ranks are known to have the same masks, seed and count.
    """

    def __init__(self, replicas: Replicas, seed: int, count: int = 0) -> None:
        self.replicas, self.seed, self.count = replicas, seed, count
        self.groups: list[Group] = []
        self.weights: list[SparseWeight] = []
        self.inners: list[Inner] = []
        self.check = ResumeCheck(replicas)
        self.ranks_agree = False
        self._upcoming: tuple[int, list[Group], set[SparseWeight]] | None = None

    @torch.compiler.disable(recursive=False)
    def step(
        self,
        inner: Inner,
        step_inner: Callable[..., Any],
        closure: Callable[[], Any] | None,
        advance: Callable[[Gradients], None],
    ) -> Any:
        """One whole step around an optimizer's. ``advance`` is :meth:`advance`, within the user's step hooks."""
        self._begin(inner)
        gradients: list[Gradients] = []  # read once, at the weights that the step starts from

        def evaluate() -> Any:
            loss = None if closure is None else closure()
            if not gradients:
                gradients.append(self._read_gradients(inner))
            inner.mask_gradients(updating=bool(gradients[0].by_weight))
            return loss

        try:
            if closure is None:
                evaluate()
            loss = step_inner() if closure is None else step_inner(closure=evaluate)
            self._after_inner_step(inner)
        except BaseException:
            commit([self.enforce])
            raise
        advance(gradients[0] if gradients else self._read_gradients(inner))
        self._end(inner)
        return loss

    @torch.compiler.disable
    def step_alone(self) -> None:
        """The step of a sparsity optimizer that the user calls by hand, after that of the optimizer that trains."""
        self._check(optimizer_has_stepped=True)
        gradients = self._read_gradients(None)
        commit([self.enforce])
        self.advance(gradients)

    @torch.compiler.disable
    def _begin(self, inner: Inner) -> None:
        """Refuse to step where the weights do not fit the masks. Later, clean up after writes from outside."""
        self._check(optimizer_has_stepped=False)
        for weight in self.weights:
            param_written, mask_written = weight.written_since()
            if mask_written:
                commit(self.writes_for({weight: weight.prepare_load(weight.mask)}))
            if mask_written or param_written:
                weight.enforce([weight.param])
        inner.before_step()

    def _check(self, optimizer_has_stepped: bool) -> None:
        refuse_graph_capture("A sparse step")
        self.agree(again=self.check.pending)
        if self.check.pending:
            self.check.run(optimizer_has_stepped)

    @torch.compiler.disable
    def _read_gradients(self, inner: Inner | None) -> Gradients:
        if inner is not None:
            self._check_weights_are_in_the_model()
        due = self.due()
        if not due:
            return Gradients({}, True)
        seen = (
            _seen_gradient(group.spec.algorithm, weight)
            for group in due
            for weight in group.weights
            if weight.param.grad is not None and group.spec.algorithm is not None
        )
        finite = all(self.replicas.gather(bool(plan.all_finite(seen))))

        def read(weight: SparseWeight) -> Gradient:
            if not self.wants_dense_grad(weight):
                return Gradient(weight.param.grad)
            return weight.dense_grad(self.replicas, copy=inner is not None and inner.overwrites_gradient(weight))

        return Gradients({weight: read(weight) for group in due for weight in group.weights}, finite)

    def _check_weights_are_in_the_model(self) -> None:
        for weight in self.weights:
            if weight.param.grad is None and not is_sharded(weight.param) and weight.info.has_left_its_module():
                raise RuntimeError(
                    f"The model no longer holds {weight.name!r}, so this optimizer would train nothing. Make the "
                    "optimizer and call sparsify after whatever replaces parameters, such as fully_shard."
                )

    @torch.compiler.disable
    def _after_inner_step(self, inner: Inner) -> None:
        inner.after_step()
        for other in self.inners:
            for weight in self.weights if other is not inner else ():
                weight.enforce(other.moments(weight))

    @torch.compiler.disable
    def _end(self, inner: Inner) -> None:
        inner.note_versions()
        for weight in self.weights:
            weight.note_versions()

    def advance(self, gradients: Gradients) -> None:
        """Count the step, and make the update that is due, whole or not at all. One that is not finite is skipped."""
        due = self.due()
        self.count += 1
        try:
            if due and gradients.finite:
                self._update(due, gradients)
        finally:
            for group in due:
                for weight in group.weights:
                    weight.forget_backward()

    def _update(self, due: list[Group], gradients: Gradients) -> None:
        schedules = [schedule for group in due for schedule in group.spec.schedules().values()]
        rollback = [partial(schedule.load_state_dict, cloned(schedule.state_dict())) for schedule in schedules]
        try:
            # What is made here lasts, so it must not be an inference tensor.
            with torch.inference_mode(False), torch.no_grad():
                for schedule in schedules:
                    schedule.update(True)
                changes, writes = self._prepare_update(due, gradients)
                emptied = emptied_by(changes, self.replicas)
            commit([rollback.clear, *writes])  # once the first write is made, all are
        except BaseException:
            commit(rollback)
            raise
        warn_of_empty_layers({weight.name: 0 for weight in emptied if weight.target < 1})

    def _prepare_update(self, due: list[Group], gradients: Gradients) -> tuple[dict[SparseWeight, Change], list[Write]]:
        kept: dict[str, Tensor] = {}
        writes: list[Write] = [inner.after_update for inner in self.inners]
        for group in due:
            masks, targets = group.next_masks(gradients.by_weight, self.seed, self.count)
            kept.update(masks)
            writes += [partial(setattr, one, "target", targets.get(one.name, one.target)) for one in group.weights]
            writes.append(partial(setattr, group, "updates", group.updates + 1))
        if differing := self.replicas.differing(kept):
            raise RuntimeError(
                f"The ranks disagree on the new mask of {differing[0]!r}, so their weights or gradients differ. "
                "Wrap the model in DistributedDataParallel, or pass process_group=False for independent runs."
            )
        changes = {weight: weight.prepare_update(kept[weight.name]) for weight in self.weights if weight.name in kept}
        return changes, [*self.writes_for(changes), *writes]

    def writes_for(self, changes: Mapping[SparseWeight, Change]) -> list[Write]:
        """All writes of ``changes``: to the weights, and to the state of each optimizer."""
        writes = []
        for weight, change in changes.items():
            writes += change.writes
            for inner in self.inners:
                writes += inner.remap(weight, change)
        return writes

    def manage(self, inner: Inner) -> Inner:
        """Have the moments of an optimizer follow the masks. For one that does already, take the new names of them."""
        for known in self.inners:
            if known.optimizer is inner.optimizer:
                known.names = inner.names
                return known
        self.inners.append(inner)
        return inner

    def inner_for(self, optimizer: torch.optim.Optimizer) -> Inner:
        """What :meth:`manage` returned for ``optimizer``."""
        return next(inner for inner in self.inners if inner.optimizer is optimizer)

    def stop_managing(self, optimizer: torch.optim.Optimizer) -> None:
        """Undo :meth:`manage`, and give the optimizer whole moments again."""
        inner = self.inner_for(optimizer)
        inner.track((), ())
        self.inners.remove(inner)

    def enforce(self) -> None:
        """Zero every pruned weight, and its moments."""
        for weight in self.weights:
            weight.enforce([weight.param, *(moment for inner in self.inners for moment in inner.moments(weight))])

    def due(self) -> list[Group]:
        """The groups whose masks change at the end of the coming step."""
        return [group for group in self._look_ahead()[1] if group.spec.algorithm is not None]

    def wants_dense_grad(self, weight: SparseWeight) -> bool:
        """Whether the coming step reads the gradient of the pruned entries of ``weight``."""
        return weight in self._look_ahead()[2]

    def _look_ahead(self) -> tuple[int, list[Group], set[SparseWeight]]:
        """Decided once a step, since its backward passes depend on it."""
        if self._upcoming is None or self._upcoming[0] != self.count:
            due = [group for group in self.groups if group.is_due(self.count + 1)]
            reading = [group for group in due if group.spec.algorithm and group.spec.algorithm.reads_grad]
            self._upcoming = self.count, due, {weight for group in reading for weight in group.weights}
        return self._upcoming

    def keep_masks(self) -> None:
        """After a load of an optimizer's state that came without masks: mask it by those in force."""
        masks = {weight: mask for weight in self.weights if (mask := weight.param_mask()) is not None}
        commit(
            [*self.writes_for({weight: weight.prepare_load(mask) for weight, mask in masks.items()}), self.start_afresh]
        )

    def start_afresh(self) -> None:
        """After new groups or a load: decide anew what is due, and check the weights at the next step."""
        self._upcoming = None
        self.check.require(self.weights)

    def agree(self, again: bool = False) -> None:
        """Take the first rank's masks, seed and count, in case the process group came after construction."""
        if (self.ranks_agree and not again) or not self.replicas.several:
            return
        differing = set(self.replicas.differing({weight.name: weight.kept() for weight in self.weights}))
        changes = {one: one.prepare_agreement(self.replicas) for one in self.weights if one.name in differing}
        seed, count = self.replicas.gather((self.seed, self.count))[0]
        commit([*self.writes_for(changes), partial(vars(self).update, seed=seed, count=count, ranks_agree=True)])


def _seen_gradient(algorithm: Algorithm, weight: SparseWeight) -> Tensor:
    """This rank's part of what an update sees of the gradient."""
    grad, mask = weight.param.grad, weight.param_mask()
    return plan.seen_gradient(algorithm, local(grad), None if mask is None else local_mask_for(grad, mask))
