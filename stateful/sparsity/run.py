"""A sparse run: its counter, seed and groups, and the order of a step."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from ...pure import plan
from ..host.graph_capture import refuse_graph_capture
from ..host.replicas import Replicas
from ..inplace.writes import Write, commit
from ..model.catalog import Catalog
from ..model.membership import check_still_in_module
from .first_masks import first_masks, pruning_writes
from .group import Group
from .inner import Inner, writes_for
from .resume import ResumeCheck
from .update import Gradients, read_gradients, update_masks
from .weights import SparseWeight


class _Upcoming(NamedTuple):
    """What the step after ``steps_taken`` will do."""

    steps_taken: int
    groups: list[Group]  # that it updates
    dense: set[SparseWeight]  # whose dense gradients it reads
    latent: dict[SparseWeight, float]  # whose pruned entries it steps too, each with its decay


class Run:
    """What a ``SparsityOptimizer`` holds."""

    def __init__(self, catalog: Catalog, replicas: Replicas, seed: int, count: int = 0) -> None:
        self.catalog = catalog
        self.replicas = replicas
        self.seed = seed
        self.count = count  # of the steps taken
        self.groups: list[Group] = []
        self.weights: list[SparseWeight] = []
        self.inners: list[Inner] = []  # the optimizers whose moments follow the masks
        self.check = ResumeCheck(replicas)
        self.ranks_agree = False  # whether all ranks are known to have the same masks, seed and count
        self._upcoming: _Upcoming | None = None
        self._ending_a_step = False  # a subclass's own step calls step_alone from there

    @torch.no_grad()
    def add_groups(self, groups: list[Group], catalog: Catalog, more_writes: list[Write]) -> None:
        """Prune ``groups`` and add them. Nothing changes until all first masks are known to be good."""
        masks, targets = first_masks(groups, self.replicas, self.seed, self.count)
        note_pruning = self.check.before_pruning(groups, masks)
        weights = [weight for group in groups for weight in group.weights]
        writes = pruning_writes(groups, masks, self.inners)
        writes += [partial(weight.set_first_target, targets.get(weight.name)) for weight in weights]
        ranks_agree = self.replicas.several and (self.ranks_agree or not self.groups)
        writes.append(partial(vars(self).update, groups=self.groups + groups, weights=self.weights + weights))
        writes.append(partial(vars(self).update, catalog=catalog, ranks_agree=ranks_agree))
        commit([*writes, note_pruning, self.start_afresh, *more_writes])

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
            loss = None
            if closure is not None:
                self._mask_latent_weights()
                loss = closure()
            if not gradients:
                gradients.append(self._read_gradients(inner))
            inner.mask_gradients(updating=bool(gradients[0].by_weight))
            self._unmask_latent_weights(decay=True)
            return loss

        try:
            if closure is None:
                evaluate()
                loss = step_inner()
            else:
                self._unmask_latent_weights(decay=False)  # the optimizer may read the weights before the closure runs
                loss = step_inner(closure=evaluate)
            self._after_inner_step(inner)
        except BaseException:
            commit([self.enforce])
            raise
        if not gradients:  # the optimizer has not called the closure
            gradients.append(self._read_gradients(inner))
        self._end(inner, advance, gradients[0])
        return loss

    @torch.compiler.disable
    def step_alone(self) -> None:
        """The step of a sparsity optimizer that the user calls by hand, after that of the optimizer that trains."""
        if not self._ending_a_step:
            if names := [weight.name for weight in self._look_ahead().latent]:
                raise RuntimeError(f"{names[0]!r} has latent weights, which need the wrapper: use sparsify.")
            if any(group.config.scale_lr for group in self.groups):
                raise RuntimeError("scale_lr changes the optimizer's own step, which needs the wrapper: use sparsify.")
        self._check(optimizer_has_stepped=True)
        gradients = self._read_gradients(None)
        if self._ending_a_step:  # the wrapper's step has moved the algorithms' state on already
            gradients = gradients._replace(writes=())
        commit([self.enforce, *gradients.writes])
        self.advance(gradients)

    @torch.compiler.disable
    def _begin(self, inner: Inner) -> None:
        """Refuse to step where the weights do not fit the masks. Later, clean up after writes from outside."""
        self._check(optimizer_has_stepped=False)
        for weight in self.weights:
            param_written, mask_written = weight.written_since()
            if mask_written:
                commit(writes_for({weight: weight.prepare_load(weight.mask)}, self.inners))
            if mask_written or param_written:
                weight.enforce([weight.param])
        inner.before_step()

    def _check(self, optimizer_has_stepped: bool) -> None:
        refuse_graph_capture("A sparse step")
        self.agree(again=self.check.pending)
        if self.check.pending or self.check.model_was_loaded:
            self.check.run(optimizer_has_stepped)

    @torch.compiler.disable
    def _read_gradients(self, inner: Inner | None) -> Gradients:
        if inner is not None:
            check_still_in_module(weight.info for weight in self.weights if weight.param.grad is None)
        gradients = read_gradients(self.due(), self._look_ahead().dense, inner, self.replicas)
        with torch.inference_mode(False), torch.no_grad():
            writes = [write for group in self.groups for write in group.prepare_state(self.seed, self.count + 1)]
        return gradients._replace(writes=writes)

    @torch.compiler.disable
    def _unmask_latent_weights(self, decay: bool) -> None:
        for weight, share in self._look_ahead().latent.items():
            weight.before_step(share if decay else 0)

    @torch.compiler.disable
    def _mask_latent_weights(self) -> None:
        for weight in self._look_ahead().latent:
            weight.enforce([weight.param])

    @torch.compiler.disable
    def _after_inner_step(self, inner: Inner) -> None:
        inner.after_step()
        self._mask_latent_weights()
        for other in self.inners:
            if other is not inner:
                for weight in self.weights:
                    weight.enforce(other.moments(weight))

    @torch.compiler.disable
    def _end(self, inner: Inner, advance: Callable[[Gradients], None], gradients: Gradients) -> None:
        commit(gradients.writes)
        try:
            self._ending_a_step = True
            advance(gradients)
        finally:
            self._ending_a_step = False
        inner.note_versions()
        for weight in self.weights:
            weight.note_versions()

    def advance(self, gradients: Gradients) -> None:
        """Count the step, and make the update that is due. If its gradient is not finite, or it fails, it stays due."""
        due = self.due()
        for group in due:
            group.overdue = True
        self.count += 1
        try:
            if due and gradients.finite:
                update_masks(due, gradients, self.seed, self.count, self.inners, self.replicas)
        finally:
            for group in due:
                for weight in group.weights:
                    weight.forget_backward()

    def manage(self, inner: Inner) -> Inner:
        """Have an optimizer's moments follow the masks. If they do already, take only their new names."""
        for known in self.inners:
            if known.optimizer is inner.optimizer:
                known.names = inner.names
                return known
        self.inners.append(inner)
        return inner

    def inner_for(self, optimizer: torch.optim.Optimizer) -> Inner:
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
        return [group for group in self._look_ahead().groups if group.config.algorithm is not None]

    def wants_dense_grad(self, weight: SparseWeight) -> bool:
        """Whether the coming step reads the gradient of the pruned entries of ``weight``."""
        return weight in self._look_ahead().dense

    def _look_ahead(self) -> _Upcoming:
        """What the coming step will do. It is decided once, since the step's backward passes depend on it."""
        if self._upcoming is not None and self._upcoming.steps_taken == self.count:
            return self._upcoming
        upcoming = _Upcoming(self.count, [], set(), {})
        for group in self.groups:
            config = group.config
            is_due = group.is_due(self.count + 1)
            if is_due:
                upcoming.groups.append(group)
            if plan.wants_dense_grad(config.algorithm, is_due):
                upcoming.dense.update(group.weights)
            if config.is_latent:
                upcoming.latent.update(dict.fromkeys(group.weights, config.decay))
        self._upcoming = upcoming
        return upcoming

    def keep_masks(self) -> None:
        """After a load of an optimizer's state that came without masks: mask it by those in force."""
        masks = {weight: weight.param_mask() for weight in self.weights}
        changes = {weight: weight.prepare_load(mask) for weight, mask in masks.items() if mask is not None}
        commit([*writes_for(changes, self.inners), self.start_afresh])

    def start_afresh(self) -> None:
        """After new groups or a load: decide anew what is due, and check the weights at the next step."""
        self._upcoming = None
        self.check.require(self.weights)

    def agree(self, again: bool = False) -> None:
        """Take the first rank's masks, state, seed and count, in case the process group came after construction."""
        if (self.ranks_agree and not again) or not self.replicas.several:
            return
        differing = set(self.replicas.differing({weight.name: weight.kept() for weight in self.weights}))
        changes = {one: one.prepare_agreement(self.replicas) for one in self.weights if one.name in differing}
        seed, count, limits = self.replicas.gather((self.seed, self.count, [one.most_kept for one in self.weights]))[0]
        writes = writes_for(changes, self.inners)
        for weight, most in zip(self.weights, limits, strict=True):
            writes.append(partial(setattr, weight, "most_kept", most))
            state = weight.placed_state()
            if state and self.replicas.differing(state):
                writes.append(weight.prepare_state({key: self.replicas.from_rank0(state[key]) for key in state}))
        commit([*writes, partial(vars(self).update, seed=seed, count=count, ranks_agree=True)])
