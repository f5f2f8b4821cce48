"""The one adapter from a pure rule to ``torch.optim``."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from ...pure.optimizers.rule import Rule, State
from ...pure.scalars import as_float, is_zero
from ..tensors import follow
from .base import Optimizer
from .joining import Joiner
from .loading import check_state_fits
from .packing import Kept, make_kept, pack, repack, unpack
from .runners import Job, run_in_place, run_whole

_PROBE = torch.zeros(1, device="cpu")


class RuleOptimizer(Optimizer):
    """Run any pure :class:`~regrow.pure.Rule`. ``defaults`` are its hyperparameters, which groups may override."""

    def __init__(self, params: Any, rule: Rule, **defaults: Any) -> None:
        self.rule = rule
        self._keys = tuple(defaults)
        self._kept: dict[Tensor, Kept] = {}  # filled by a sparsity wrapper, whose masks then ride along in each tile
        self._joiner = Joiner()
        self.check_group(defaults)
        super().__init__(params, defaults)

    def check_group(self, group: Mapping[str, Any]) -> None:
        """Refuse hyperparameters that make no sense. The base accepts all, since it does not know the rule."""

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group, and create its state."""
        if isinstance(param_group, dict):
            self.check_group({**self.defaults, **param_group})
        super().add_param_group(param_group)

    def _initial(self, param: Tensor, group: Mapping[str, Any]) -> State:
        return self.rule.init(param, **self.rule.for_init(group))

    def preinitialize(self) -> None:
        for group in self.param_groups:
            names = set(self._initial(_PROBE, group))
            for param in group["params"]:
                if not names <= self.state[param].keys():
                    like = pack(param.detach(), self._kept.get(param))
                    self.state[param].update({**self._initial(like, group), **self.state[param]})

    def state_names_to_sparsify(self) -> list[str]:
        held = {name for state in self.state.values() for name in state}
        return [name for name in self.rule.sparsified if name in held]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a gradient, and return the closure's loss."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        compiling = torch.compiler.is_compiling()
        work = self._prepare(compiling)
        with torch.no_grad():
            for jobs, hyperparameters in work:
                if self.rule.elementwise and not compiling:
                    run_in_place(self.rule, jobs, hyperparameters, self._joiner)
                else:
                    run_whole(self.rule, jobs, hyperparameters)
        return loss

    @torch._disable_dynamo
    def _prepare(self, compiling: bool) -> list[tuple[list[Job], dict[str, Any]]]:
        """Return a job for each parameter with a gradient, by group with its hyperparameters, after every check."""
        self._joiner.next_step()
        work = []
        for group in self.param_groups:
            initial = self._initial(_PROBE, group)
            names, moment = initial.keys(), next((key for key in self.rule.sparsified if key in initial), None)
            jobs = []
            for param in group["params"]:
                if (grad := param.grad) is not None:
                    if grad.layout != torch.strided:
                        raise RuntimeError(f"{type(self).__name__} does not take sparse gradients.")
                    state = self.state[param]
                    if not names <= state.keys():  # a scheduler has turned momentum on
                        self.preinitialize()
                    if moment and ((held := state[moment]).dtype != param.dtype or held.device != param.device):
                        follow(param, state)
                    jobs.append((param, grad, state, self._kept.get(param)))
            chosen = self.rule.for_update({key: group[key] for key in self._keys})
            work.append((jobs, {key: _coefficient(value, compiling) for key, value in chosen.items()}))
        return work

    def _keep(self, param: Tensor, mask: Tensor | None, packed: bool = False) -> None:
        """From now on step only the entries of ``param`` that ``mask`` keeps; with ``None``, all of them."""
        state, old = self.state[param], self._kept.pop(param, None)
        new = None if mask is None else make_kept(mask, packed)
        move = repack(param, old, new)
        for name in state.keys() & self.rule.sparsified:
            moved = move(state[name])
            if moved is not state[name]:
                state[name].set_(moved)
        if new is not None:
            self._kept[param] = new

    def _unpacked_state(self) -> defaultdict[Tensor, Any]:
        whole: defaultdict[Tensor, Any] = defaultdict(dict)
        for param, state in self.state.items():
            kept = self._kept.get(param)
            whole[param] = {k: unpack(v, param, kept) if k in self.rule.sparsified else v for k, v in state.items()}
        return whole

    def state_dict(self) -> dict[str, Any]:
        """Return the state as ``torch.optim`` lays it out. Packed moments are written out in full."""
        live, self.state = self.state, self._unpacked_state()
        try:
            return super().state_dict()
        finally:
            self.state = live

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load this optimizer's dict or its namesake's in ``torch.optim``; what the dict lacks is filled in."""
        check_state_fits(self, state_dict, self.rule.sparsified)
        states, counts_steps = {}, "step" in self._initial(_PROBE, self.defaults)
        for key, saved in state_dict["state"].items():
            states[key] = {name: value for name, value in saved.items() if value is not None}
            if states[key] and counts_steps:
                # torch's SGD counts no steps, but has a buffer only after its first.
                states[key]["step"] = torch.as_tensor(saved.get("step", 1), dtype=torch.float32, device="cpu")
        pairs = zip(self.param_groups, state_dict["param_groups"], strict=True)
        groups = [{**{key: group[key] for key in self._keys}, **saved} for group, saved in pairs]
        for group in groups:
            self.check_group(group)
        kept, self._kept = self._kept, {}
        try:
            super().load_state_dict({**state_dict, "state": states, "param_groups": groups})
        except BaseException:
            self._kept = kept
            raise
        for param, (mask, _, packed) in kept.items():
            self._keep(param, mask, packed)

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the optimizer alone is dense: masks belong to the wrapper, which gives its own copy new ones."""
        return {**super().__getstate__(), "state": self._unpacked_state(), "_kept": {}, "_joiner": Joiner()}


def _coefficient(value: Any, compiling: bool) -> Any:
    """Python numbers make the fastest eager step, and tensors a compiled one that a scheduler does not recompile."""
    if isinstance(value, tuple | list):
        return tuple(_coefficient(entry, compiling) for entry in value)
    if isinstance(value, bool) or not isinstance(value, Real | Tensor):
        return value
    if not compiling:
        return value if isinstance(value, int) else float(value)
    return value if is_zero(value) else as_float(value).reshape(())  # type: ignore[arg-type]
