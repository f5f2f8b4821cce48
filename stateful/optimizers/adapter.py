"""The one adapter from a pure rule to ``torch.optim``."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from ...pure.optimizers.rule import Rule, State
from ...pure.scalars import as_float, is_zero
from ..tensors import follow, local
from .base import Optimizer
from .loading import check_state_fits
from .packing import Kept, kept_index, pack, unpack
from .program import Program
from .runners import operands_of, run_dense, run_masked, run_packed, run_whole

_PROBE = torch.zeros(1, device="cpu")


class RuleOptimizer(Optimizer):
    """Run any pure :class:`~regrow.pure.Rule`. ``defaults`` are its hyperparameters, which groups may override."""

    def __init__(self, params: Any, rule: Rule, **defaults: Any) -> None:
        self.rule = rule
        self._keys = tuple(defaults)
        self._kept: dict[Tensor, Kept] = {}  # filled by a sparsity wrapper, whose masks then ride along in each tile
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
        work = self._prepare(torch.compiler.is_compiling())
        with torch.no_grad():
            for params, hyperparameters in work:
                if self.rule.elementwise and not torch.compiler.is_compiling():
                    self._step_in_place(params, hyperparameters)
                else:
                    for param in params:
                        run_whole(self.rule, param, self.state[param], self._kept.get(param), hyperparameters)
        return loss

    @torch._disable_dynamo
    def _prepare(self, compiling: bool) -> list[tuple[list[Tensor], dict[str, Any]]]:
        """Return each group's parameters with a gradient, and its hyperparameters, after every check."""
        work = []
        for group in self.param_groups:
            params = [param for param in group["params"] if param.grad is not None]
            if any(param.grad.layout != torch.strided for param in params):
                raise RuntimeError(f"{type(self).__name__} does not take sparse gradients.")
            chosen = self.rule.for_update({key: group[key] for key in self._keys})
            work.append((params, {key: _coefficient(value, compiling) for key, value in chosen.items()}))
        for group, (params, _) in zip(self.param_groups, work, strict=True):
            # A scheduler may turn momentum on, and then its buffer has to appear.
            if params and self.rule.init_options:
                names = self._initial(_PROBE, group).keys()
                if any(not names <= self.state[param].keys() for param in params):
                    self.preinitialize()
            for param in params:
                follow(param, self.state[param])
        return work

    def _step_in_place(self, params: list[Tensor], hyperparameters: dict[str, Any]) -> None:
        alike: dict[tuple[Any, ...], list[Tensor]] = defaultdict(list)
        sparsified = self.rule.sparsified
        for param in params:
            state = self.state[param]
            scalars = [value for key, value in state.items() if key not in sparsified]
            if param.is_complex() or any(value.dim() for value in scalars):
                run_whole(self.rule, param, state, self._kept.get(param), hyperparameters)
            else:
                alike[param.dtype, param.device, tuple(state), *map(float, scalars)].append(param)
        for members in alike.values():
            first = self.state[members[0]]
            names = [key for key in first if key in sparsified]
            scalars_before = {key: local(value).cpu() for key, value in first.items() if key not in sparsified}
            program = Program(self.rule, hyperparameters, names, scalars_before, members[0].dtype)
            rows: dict[Callable[..., None], list[list[Tensor]]] = defaultdict(list)
            for param in members:
                kept = self._kept.get(param)
                runner = run_dense if kept is None else run_masked if kept.positions is None else run_packed
                rows[runner].append(operands_of(param, self.state[param], names, kept))
            for runner, operands in rows.items():
                runner(program, operands)
            for key, value in program.scalars.items():
                torch._foreach_copy_([self.state[param][key] for param in members], [value] * len(members))

    def _keep(self, param: Tensor, mask: Tensor | None, packed: bool = False) -> None:
        """From now on step only the entries of ``param`` that ``mask`` keeps; with ``None``, all of them."""
        state, old = self.state[param], self._kept.pop(param, None)
        new = None if mask is None else Kept(mask, kept_index(mask) if packed else None)
        for name in state.keys() & self.rule.sparsified:
            moved = pack(unpack(state[name], param, old), new)
            if moved is not state[name]:
                state[name].set_(moved)
        if new is not None:
            self._kept[param] = new

    def _unpacked(self, param: Tensor) -> State:
        kept = self._kept.get(param)
        return {k: unpack(v, param, kept) if k in self.rule.sparsified else v for k, v in self.state[param].items()}

    def state_dict(self) -> dict[str, Any]:
        """Return the state as ``torch.optim`` lays it out. Packed moments are written out in full."""
        live = self.state
        self.state = defaultdict(dict, {param: self._unpacked(param) for param in live})
        try:
            return super().state_dict()
        finally:
            self.state = live

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load this optimizer's dict or its namesake's in ``torch.optim``; what the dict lacks is filled in."""
        check_state_fits(self, state_dict, self.rule.sparsified)
        states = {}
        for key, saved in state_dict["state"].items():
            states[key] = {name: value for name, value in saved.items() if value is not None}
            if states[key] and "step" in self._initial(_PROBE, self.defaults):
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
        for param, (mask, index) in kept.items():
            self._keep(param, mask, index is not None)

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the optimizer alone is dense: masks belong to the wrapper, which gives its own copy new ones."""
        state = defaultdict(dict, {param: self._unpacked(param) for param in self.state})
        return {**super().__getstate__(), "state": state, "_kept": {}}


def _coefficient(value: Any, compiling: bool) -> Any:
    """Python numbers make the fastest eager step, and tensors a compiled one that a scheduler does not recompile."""
    if isinstance(value, tuple | list):
        return tuple(_coefficient(entry, compiling) for entry in value)
    if isinstance(value, bool) or not isinstance(value, Real | Tensor):
        return value
    if not compiling:
        return value if isinstance(value, int) else float(value)
    return value if is_zero(value) else as_float(value).reshape(())  # type: ignore[arg-type]
