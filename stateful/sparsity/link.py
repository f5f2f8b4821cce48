"""Tie an optimizer to a sparsity optimizer, so that every step of the first is a sparse step."""

import functools
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch

from ..optimizers import RuleOptimizer
from ..tensors import is_sharded, local
from .bystanders import params_of
from .catalog import catalog
from .filters import select
from .gradients import Gradients
from .masking import Masking, masks_itself
from .optimizer import SparsityOptimizer

_LINKS: "weakref.WeakSet[Link]" = weakref.WeakSet()
_STAND_INS = {
    "AcceleratedOptimizer": "call sparsify first, then prepare",
    "LightningOptimizer": "call sparsify in configure_optimizers",
    "_FabricOptimizer": "call sparsify first, then setup",
    "ZeroRedundancyOptimizer": "shard with fully_shard, and give sparsify a plain optimizer",
}


def link_of(inner: torch.optim.Optimizer) -> "Link | None":
    """The link that ``inner`` steps through, if it has one."""
    return next((link for link in _LINKS if link.inner is inner), None)


def check_owns_its_state(inner: torch.optim.Optimizer) -> None:
    """Refuse another library's stand-in, which skips steps, or keeps moments and checkpoints out of our reach."""
    for cls in type(inner).__mro__:
        if way := _STAND_INS.get(cls.__name__):
            raise ValueError(f"optimizer is a {cls.__name__}, which steps another optimizer in its own way: {way}.")


def check_packable(inner: torch.optim.Optimizer) -> None:
    """Refuse packed state for an optimizer that cannot keep it."""
    if not (isinstance(inner, RuleOptimizer) and masks_itself(inner) and inner.rule.packable):
        raise ValueError(
            f"packed is True, but {type(inner).__module__}.{type(inner).__name__} cannot keep packed state. Use an "
            "optimizer of regrow.stateful, or leave packed out."
        )


class Link:
    """All that a wrapper holds. It takes over the inner optimizer's ``step``, as a learning-rate scheduler does.

    ``rules`` are the settings by which parameters that join the inner optimizer later become sparse too.
    """

    def __init__(self, inner: torch.optim.Optimizer, sparsity: SparsityOptimizer, rules: list[dict[str, Any]]) -> None:
        check_owns_its_state(inner)
        if any(group["packed"] for group in sparsity.param_groups):
            check_packable(inner)
        self.inner, self.sparsity, self.rules = inner, sparsity, rules
        self.engine = sparsity._engine
        self.removed = self._stepping = False
        if (earlier := link_of(inner)) is not None:
            earlier.remove()
        for group in inner.param_groups:
            group.pop("sparsity", None)  # left by loading a wrapper's state_dict into the plain optimizer
        names = inner.state_names_to_sparsify() if hasattr(inner, "state_names_to_sparsify") else None
        sparsity.manage_optimizer_state_sparsity(inner, names)
        self.gradients, self.masking = Gradients(self.engine, inner), Masking(self.engine, inner)
        self._groups = len(inner.param_groups)
        self.track()
        self._take_over_step()
        _LINKS.add(self)

    def _take_over_step(self) -> None:
        self._patched_before = vars(self.inner).get("step")
        plain_step = self.inner.step

        @functools.wraps(plain_step)
        def step(_: Any, *args: Any, **kwargs: Any) -> Any:
            return plain_step(*args, **kwargs) if self.removed else self._step(plain_step, *args, **kwargs)

        step.__wrapped__ = getattr(plain_step, "__func__", plain_step)
        self._patch = self.inner.step = types.MethodType(step, self.inner)  # type: ignore[method-assign]
        self._guard = self.inner.register_step_pre_hook(self._refuse_bypass)

    def _refuse_bypass(self, *_: Any) -> None:
        if not self._stepping:
            raise RuntimeError(
                "This step would pass the masks by: it was taken from the optimizer before sparsify. Call the "
                "wrapper's step, or its remove() to train dense."
            )

    def remove(self) -> None:
        """Undo everything but the zeros."""
        if self.removed:
            return
        self.removed = True
        self.gradients.unhook()
        self.masking.release()
        self._guard.remove()
        self.engine.managed[:] = [moments for moments in self.engine.managed if moments.optimizer is not self.inner]
        if vars(self.inner).get("step") is self._patch:
            del self.inner.step
            if self._patched_before is not None:
                self.inner.step = self._patched_before  # type: ignore[method-assign]
        _LINKS.discard(self)

    def track(self) -> None:
        """Hook and mask the slots that are new."""
        for slot in self.engine.slots():
            if id(slot.param) not in self.gradients.slots:
                self.gradients.hook(slot)
        self._budgets = len(self.engine.budgets)
        self.masking.track()
        self.gradients.expect_step()

    def take_new_groups(self) -> None:
        """Apply the rules to the parameters of groups that the inner optimizer has gained."""
        params = [param for group in self.inner.param_groups[self._groups :] for param in group["params"]]
        if params and self.rules:
            model = self.sparsity._model and self.sparsity._model()
            known = {**{entry.param: entry for entry in (catalog(model) if model else ())}, **self.sparsity._entries}
            strangers = catalog([param for param in params if param not in known], len(known))
            known.update({entry.param: entry for entry in strangers})
            left = [known[param] for param in params if param not in self.sparsity.state]
            groups = []
            for rule in self.rules:
                if chosen := select(left, rule):
                    left = [entry for entry in left if entry not in chosen]
                    groups.append({**rule, "params": chosen})
            self.sparsity._entries.update(known)
            if groups:
                self.sparsity._add_groups(groups)
        self._groups = len(self.inner.param_groups)
        self.track()

    def _step(self, plain_step: Callable[..., Any], closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        self._stepping = True
        try:
            if closure is None and self._only_fills_state():
                return plain_step(**kwargs)
            self._begin()
            if closure is None:
                self._take_gradients()
                loss = plain_step(**kwargs)
            else:
                loss = plain_step(closure=functools.partial(self._evaluate, closure), **kwargs)
            self._finish()
        finally:
            self._stepping, self.sparsity._read = False, None
            self.masking.lower()
        return loss

    def _evaluate(self, closure: Callable[[], Any]) -> Any:
        loss = closure()
        self._take_gradients()
        return loss

    @torch._disable_dynamo
    def _begin(self) -> None:
        if self.gradients.lost is not None:
            raise RuntimeError(
                f"A later sparsify has taken over {self.gradients.lost!r}. Step that wrapper, or call remove() on this."
            )
        if (self._groups, self._budgets) != (len(self.inner.param_groups), len(self.engine.budgets)):
            self.take_new_groups()
        self.engine._verdict = None
        self.engine.begin()
        self.masking.before()

    @torch._disable_dynamo
    def _take_gradients(self) -> None:
        """Read the dense gradients once, at the weights that the step starts from; mask them after each closure."""
        if self.sparsity._read is None:
            self._check_still_in_model()
            self.sparsity._read = self.gradients.read(copied=self.masking.unfused)
        self.masking.mask_gradients()

    def _check_still_in_model(self) -> None:
        for slot in self.engine.slots():
            if slot.param.grad is None and not is_sharded(slot.param) and slot.entry.is_orphan():
                raise RuntimeError(
                    f"The model no longer holds {slot.name!r}, so this optimizer would train nothing. Make the "
                    "optimizer and call sparsify after whatever replaces parameters, such as fully_shard."
                )

    @torch._disable_dynamo
    def _only_fills_state(self) -> bool:
        """``torch.distributed.checkpoint`` steps an optimizer without state once, with zero gradients and no ``lr``."""
        if self.inner.state or any(group.get("lr", 1) != 0 for group in self.inner.param_groups):
            return False
        grads = [param.grad for param in params_of(self.inner) if param.grad is not None]
        moving = any(local(grad).any() for grad in grads)
        # One rank's shards may be empty or zero. A replicated model may be saved by one rank alone, so it asks none.
        return not (any(self.engine.replicas.gather(moving)) if any(map(is_sharded, grads)) else moving)

    @torch._disable_dynamo
    def _finish(self) -> None:
        if self.sparsity._read is None:  # the inner optimizer never called its closure
            self._take_gradients()
        self.masking.after()
        updating = bool(self.engine.due())
        self.sparsity.step()
        self.masking.remember(updating)
        self.gradients.expect_step()
