"""Tie an optimizer to a sparsity optimizer, so that every step of the first is a sparse step."""

import functools
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...pure.checks import a_type
from ...pure.config import ParsedConfig
from ...pure.torch_private import HANDLES_GRAD_SCALING, takes_hooks
from ..host import registry
from ..inplace.tensors import is_sharded, local
from ..model.membership import MembershipCheck
from ..optimizers.base import params_of
from .inner import make_inner
from .learning_rate import ScaledRates, check_can_scale, nested_optimizers
from .optimizer import SparsityOptimizer, add_matching, advance_as_step, run_of
from .other_optimizers import watch
from .weights import SparseWeight

_PROXIES = {
    "AcceleratedOptimizer": "call sparsify first, then prepare",
    "LightningOptimizer": "call sparsify in configure_optimizers",
    "_FabricOptimizer": "call sparsify first, then setup",
    "ZeroRedundancyOptimizer": "shard with fully_shard, and give sparsify a plain optimizer",
}


def check_can_attach(optimizer: torch.optim.Optimizer, configs: Sequence[ParsedConfig]) -> None:
    """Refuse another library's proxy, which skips steps, or keeps moments and checkpoints out of our reach."""
    for cls in type(optimizer).__mro__:
        if way := _PROXIES.get(cls.__name__):
            raise ValueError(f"optimizer is a {cls.__name__}, which steps another optimizer in its own way: {way}.")
    if missing := [name for name in ("param_groups", "state", "defaults") if not hasattr(optimizer, name)]:
        raise ValueError(
            f"optimizer is {a_type(optimizer)}, which has no {missing[0]!r}, so its moments cannot be masked. "
            "Give sparsify the torch.optim optimizer inside it."
        )
    if any(config.packed for config in configs):
        make_inner(optimizer).check_can_pack()
    if any(config.scale_lr for config in configs):
        check_can_scale(optimizer)


class Attachment:
    """Owns every hook, and redirects the optimizer's ``step``, as a learning-rate scheduler does.

    The hooks hold it weakly, and go when it does. ``configs`` say which parameters that join the optimizer later become
    sparse too.
    """

    def __init__(
        self, optimizer: torch.optim.Optimizer, sparsity: SparsityOptimizer, configs: list[ParsedConfig]
    ) -> None:
        self.optimizer = optimizer
        self.sparsity = sparsity
        self.configs = configs
        self.run = run_of(sparsity)
        self.attached = False
        self._stepping = False
        # An optimizer that is built around another, as SAM is, may step the inner one outside its own step.
        self._optimizers = [optimizer, *nested_optimizers(optimizer)]
        self._rates = ScaledRates(optimizer)
        self._undo: list[Callable[[], None]] = []
        self._weights: dict[int, SparseWeight] = {}  # like the next three, by the id of the parameter
        self._hook_removers: dict[int, Callable[[], None]] = {}
        self._trained_elsewhere: set[int] = set()
        self._reached_by_backward: set[int] = set()
        self._check_membership = MembershipCheck()
        self._taken_over: str | None = None  # the name of a weight that a later sparsify has taken
        self._tracked_groups = len(optimizer.param_groups)
        self._tracked_configs: list[ParsedConfig] = []
        weakref.finalize(self, _remove_hooks, self._hook_removers)

    def attach(self) -> None:
        """Take over the optimizer and the weights, from an earlier attachment if they have one."""
        optimizer = self.optimizer
        check_can_attach(optimizer, self._group_configs())
        with registry.LOCK:
            if (earlier := registry.claim("attachment", optimizer, self)) is not None:
                earlier.detach()
        for group in optimizer.param_groups:
            group.pop("sparsity", None)  # left by loading a wrapper's state_dict into the plain optimizer
        for each in self._optimizers:
            names = each.state_names_to_sparsify() if hasattr(each, "state_names_to_sparsify") else None
            self.sparsity.manage_optimizer_state_sparsity(each, names)
            self._redirect_step(each)
        self._track()
        self.attached = True

    def detach(self) -> None:
        """Undo everything but the zeros."""
        if not self.attached:
            return
        self.attached = False
        _remove_hooks(self._hook_removers)
        for key in (self.optimizer, *(weight.param for weight in self._weights.values())):
            registry.release("attachment", key, self)
        for optimizer in self._optimizers:
            self.run.stop_managing(optimizer)
        while self._undo:
            self._undo.pop()()

    def _redirect_step(self, optimizer: torch.optim.Optimizer) -> None:
        plain_step = optimizer.step

        @functools.wraps(plain_step)
        def step(_: Any, *args: Any, **kwargs: Any) -> Any:
            if self.attached and not self._stepping:
                return self._step(plain_step, *args, **kwargs)
            return plain_step(*args, **kwargs)

        step.__wrapped__ = getattr(plain_step, "__func__", plain_step)
        self._undo.append(_replace_attribute(optimizer, "step", types.MethodType(step, optimizer)))
        # Without this flag, GradScaler itself skips a step that has overflowed, so that the step does not count.
        self._undo.append(_replace_attribute(optimizer, HANDLES_GRAD_SCALING, False))
        if takes_hooks(optimizer, "step_pre"):
            self._undo.append(optimizer.register_step_pre_hook(self._refuse_bypass).remove)

    def _refuse_bypass(self, *_: Any) -> None:
        if not self._stepping:
            raise RuntimeError(
                "This step was saved before sparsify() and would bypass the masks. Call the wrapper's step, or its "
                "remove() to train dense."
            )

    @torch.compiler.disable(recursive=False)
    def _step(self, plain_step: Callable[..., Any], closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        self._stepping = True
        try:
            if closure is None and self._only_fills_state():
                return plain_step(**kwargs)
            self.take_new_groups()
            step_inner = functools.partial(self._rates.step, self.run.groups, plain_step, **kwargs)
            advance = functools.partial(advance_as_step, self.sparsity)
            loss = self.run.step(self.run.inner_for(self.optimizer), step_inner, closure, advance)
            self._end_step()
        finally:
            self._stepping = False
            self.expect_backward()
        return loss

    @torch.compiler.disable
    def _end_step(self) -> None:
        """Check that each weight which no backward pass has reached is still in the model, with its layer."""
        idle = [weight.info for key, weight in self._weights.items() if key not in self._reached_by_backward]
        self._reached_by_backward.clear()
        self._trained_elsewhere.clear()
        self._check_membership(self.run.catalog, idle)

    @torch.compiler.disable
    def _only_fills_state(self) -> bool:
        """Whether this is the step by which ``torch.distributed.checkpoint`` makes state: no gradient, no ``lr``."""
        if self.optimizer.state or any(group.get("lr", 1) != 0 for group in self.optimizer.param_groups):
            return False
        grads = [param.grad for param in params_of(self.optimizer) if param.grad is not None]
        moving = any(local(grad).any() for grad in grads)
        # One rank's shards may be empty or zero. A replicated model may be saved by one rank alone, so it asks none.
        if any(map(is_sharded, grads)):
            moving = any(self.run.replicas.gather(moving))
        return not moving

    @torch.compiler.disable
    def take_new_groups(self) -> None:
        """Catch up with the groups that either optimizer has gained, and with edited settings."""
        if self._taken_over is not None:
            raise RuntimeError(
                f"A later sparsify has taken over {self._taken_over!r}. Step the optimizer that the later call "
                "returned, or call remove() on this one."
            )
        groups = self.optimizer.param_groups
        new_params = [param for group in groups[self._tracked_groups :] for param in group["params"]]
        if self.configs and new_params:
            add_matching(self.sparsity, new_params, self.configs)
        has_grown = len(groups) != self._tracked_groups or len(self.run.weights) != len(self._weights)
        if has_grown or self._group_configs() != self._tracked_configs:
            self._track()

    def _group_configs(self) -> list[ParsedConfig]:
        return [group.config for group in self.run.groups]

    def _track(self) -> None:
        run = self.run
        inner = run.inner_for(self.optimizer)
        packed = {weight for group in run.groups if group.config.packed for weight in group.weights}
        if packed:
            inner.check_can_pack()
        for weight in run.weights:
            if id(weight.param) not in self._weights:
                self._hook(weight)
        inner.track(run.weights, packed)
        self._tracked_groups = len(self.optimizer.param_groups)
        self._tracked_configs = self._group_configs()
        self.expect_backward()

    def _hook(self, weight: SparseWeight) -> None:
        key = id(weight.param)
        with registry.LOCK:
            if (earlier := watch("attachment", weight.param, self)) is not None:
                earlier._taken_over = weight.name
                earlier._hook_removers.pop(key)()
            self._weights[key] = weight
            self._hook_removers[key] = weight.add_hook(functools.partial(_mask_gradient, weakref.ref(self), key))

    @torch.compiler.disable
    def expect_backward(self) -> None:
        wants_dense_grad = self.run.wants_dense_grad
        for key in self._hook_removers.keys() - self._trained_elsewhere:
            self._weights[key].expect_backward(wants_dense_grad)

    def before_other_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Weights that a plain optimizer takes over get dense gradients, until the wrapper steps again."""
        if optimizer not in self._optimizers:
            for key in self._hook_removers.keys() & map(id, params_of(optimizer)):
                self._trained_elsewhere.add(key)
                self._weights[key].forget_backward()


@torch.compiler.disable
def _mask_gradient(reference: "weakref.ref[Attachment]", key: int, param: Tensor) -> None:
    """Mask a gradient as backward makes it, so that clipping and logging see the kept weights alone."""
    attachment = reference()
    grad = param.grad
    if attachment is None or grad is None or grad.layout != torch.strided or grad.requires_grad:
        return
    attachment._reached_by_backward.add(key)
    run = attachment.run
    weight = attachment._weights[key]
    if key in attachment._trained_elsewhere or run.wants_dense_grad(weight):
        return
    if run.ranks_agree or not run.replicas.several:  # until then this rank's mask may be wrong; the step masks anyway
        weight.mask_gradient()


def _replace_attribute(target: object, name: str, value: object) -> Callable[[], None]:
    """Set an attribute, and return the function that undoes that, unless a scheduler has replaced it in turn."""
    attributes = vars(target)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value

    def undo() -> None:
        if attributes.get(name) is value:
            del attributes[name]
            attributes.update(before)

    return undo


def _remove_hooks(removers: dict[int, Callable[[], None]]) -> None:
    while removers:
        removers.popitem()[1]()
