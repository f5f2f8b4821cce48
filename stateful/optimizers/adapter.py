"""The one adapter from a pure rule to ``torch.optim``."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from ...pure.optimizers.rule import Rule, State, initial_state
from ...pure.scalars import as_float, is_zero
from ..files.migrations import upgrade_rule, without_caches
from ..host.graph_capture import refuse_graph_capture
from ..inplace.tensors import placed_like
from .backends import make_backends
from .backends.direct import step_directly
from .backends.jobs import Jobs, follow_parameter, make_buckets
from .base import Optimizer
from .kept import KeptEntries, pack, unpack
from .loading import check_is_mapping, check_state_fits, check_state_is_like, saved_states, scalars_like

_NOT_STORED = ("_kept", "_backends", "_state_keys", "_placements")


class RuleOptimizer(Optimizer):
    """Run a pure :class:`~regrow.pure.Rule` as a ``torch.optim`` optimizer.

    It updates parameters and state in place, and has the compiled step and the packed state that
    :doc:`/reference/optimizers` describes. All of regrow's optimizer classes are built on it.

    Args:
        params: The parameters, or dicts that define parameter groups, as in ``torch.optim``.
        rule: The optimizer's two functions.
        **defaults: The rule's hyperparameters. A parameter group may override each of them.

    Example:
        >>> from regrow.pure import LION
        >>> from regrow.stateful import RuleOptimizer
        >>> param = torch.nn.Parameter(torch.ones(2))
        >>> optimizer = RuleOptimizer([param], LION, lr=0.1)
        >>> param.grad = torch.tensor([3.0, -4.0])
        >>> optimizer.step()
        >>> param.detach()
        tensor([0.9000, 1.1000])
    """

    def __init__(self, params: Any, rule: Rule, **defaults: Any) -> None:
        self.rule = rule
        self._keys = tuple(defaults)
        self._start_dense()
        self.check_group(defaults)
        super().__init__(params, defaults)

    def _start_dense(self) -> None:
        self._kept = KeptEntries()
        self._backends = make_backends()
        # By the id of each parameter: the options that the rule's init was last given, and the keys that it returned.
        self._state_keys: dict[int, tuple[list[Any], frozenset[str]]] = {}
        self._placements: dict[int, tuple[torch.dtype, torch.device]] = {}

    def check_group(self, group: Mapping[str, Any]) -> None:
        """Raise a ``ValueError`` if the hyperparameters in ``group`` make no sense.

        It is called for the defaults and for each group that is added or loaded. This class accepts everything;
        override the method to check your rule's hyperparameters.
        """

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            self.check_group({**self.defaults, **param_group})
        super().add_param_group(param_group)

    def preinitialize(self) -> None:
        for group in self.param_groups:
            self._complete_states(group["params"], group)

    def _state_options(self, group: Mapping[str, Any]) -> list[Any]:
        """The options that decide which keys the state has. Of a float, such as a momentum, only "is it zero" does."""
        options = []
        for value in self.rule.for_init(group).values():
            if isinstance(value, float):
                value = value != 0
            options.append(isinstance(value, Tensor) or value)
        return options

    def _complete_states(self, params: list[Tensor], group: Mapping[str, Any]) -> list[State]:
        """Return each parameter's state, after adding what it lacks, as when a scheduler has turned momentum on."""
        options = self._state_options(group)
        states = list(map(self.state.__getitem__, params))
        for param, state, known in zip(params, states, map(self._state_keys.get, map(id, params)), strict=True):
            if known is None or known[0] != options or not state.keys() >= known[1]:
                initial = initial_state(self.rule, param.detach(), group)
                packed_at = self._kept.packed_at.get(id(param))
                for key, value in initial.items():
                    if key not in state:
                        state[key] = pack(value, packed_at) if key in self.rule.sparsified else value
                self._state_keys[id(param)] = options, frozenset(initial)
        if not self.rule.elementwise:
            self._follow_moves(params, states)
        return states

    def _follow_moves(self, params: list[Tensor], states: list[State]) -> None:
        """Move the state after ``model.to``. The back ends check only moments, which a factored state does not have."""
        for param, state in zip(params, states, strict=True):
            placement = (param.dtype, param.device)
            if self._placements.setdefault(id(param), placement) != placement:
                follow_parameter(self.rule, param, state)
                self._placements[id(param)] = placement

    def state_names_to_sparsify(self) -> list[str]:
        held = {name for state in self.state.values() for name in state}
        return [name for name in self.rule.sparsified if name in held]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        compiling = torch.compiler.is_compiling()
        work = self._prepare(compiling)
        with torch.no_grad():
            if compiling:
                for hyperparameters, jobs in work:
                    for job in jobs.each():
                        step_directly(self.rule, hyperparameters, job)
                return loss
            calls = []  # all are checked before the first is made
            for hyperparameters, jobs in work:
                for bucket in make_buckets(self.rule, hyperparameters, jobs):
                    backend = next(backend for backend in self._backends if backend.supports(bucket))
                    calls += backend.prepare(bucket)
            for call in calls:
                call()
        return loss

    @torch.compiler.disable
    def _prepare(self, compiling: bool) -> list[tuple[dict[str, Any], Jobs]]:
        """Return each group's hyperparameters, and a job for each parameter with a gradient."""
        refuse_graph_capture(f"{type(self).__name__}.step")
        for backend in self._backends:
            backend.begin_step()
        work = []
        masks = self._kept.masks
        packed_at = self._kept.packed_at
        for group in self.param_groups:
            params, grads = [], []
            for param in group["params"]:
                grad = param.grad
                if grad is None:
                    continue
                if grad.layout is not torch.strided:
                    raise RuntimeError(
                        f"{type(self).__name__} does not take sparse gradients, but a parameter's has the layout "
                        f"{grad.layout}. If it is an embedding's, make the embedding with sparse=False."
                    )
                if type(grad) is not Tensor or grad.dtype is not param.dtype:  # such as the ranks' partial sums
                    grad = placed_like(grad, param).to(param.dtype)
                params.append(param)
                grads.append(grad)
            states = self._complete_states(params, group)
            keys = list(map(id, params))
            jobs = Jobs(params, grads, states, list(map(masks.get, keys)), list(map(packed_at.get, keys)))
            if compiling:
                jobs.fit_moments(self.rule)
            chosen = self.rule.for_update({key: group[key] for key in self._keys})
            work.append(({key: _coefficient(value, compiling) for key, value in chosen.items()}, jobs))
        return work

    def _unpacked_state(self) -> defaultdict[Tensor, Any]:
        whole: defaultdict[Tensor, Any] = defaultdict(dict)
        for param, state in self.state.items():
            positions = self._kept.packed_at.get(id(param))
            whole[param] = {
                key: unpack(value, positions, param.shape) if key in self.rule.sparsified else value
                for key, value in state.items()
            }
        return whole

    def state_dict(self) -> dict[str, Any]:
        """Return the state as ``torch.optim`` lays it out, with packed moments spread to their parameter's shape."""
        live = self.state
        self.state = self._unpacked_state()
        try:
            return super().state_dict()
        finally:
            self.state = live

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a copy of a ``state_dict`` of this class or its namesake in ``torch.optim``, and fill in what it lacks.

        One for other groups, other shapes or another kind of optimizer raises a ``ValueError``, and nothing changes.
        """
        check_is_mapping(state_dict)
        scalars: dict[Tensor, State] = {}

        def adapt(_: torch.optim.Optimizer, given: dict[str, Any]) -> dict[str, Any]:
            adapted = self._adapted(given)
            for param, saved in saved_states(self, adapted):
                check_state_is_like(saved, self.state[param], self.rule.sparsified, type(self).__name__)
                scalars[param] = scalars_like(saved, self.state[param], self.rule.sparsified)
            return adapted

        def restore_scalars(_: torch.optim.Optimizer) -> None:
            for param, state in scalars.items():
                self.state[param].update(state)

        with (  # the user's own hooks run before the first, and after the second
            self.register_load_state_dict_pre_hook(adapt),
            self.register_load_state_dict_post_hook(restore_scalars, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _adapted(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        check_state_fits(self, state_dict, self.rule.sparsified)
        self.preinitialize()
        states = {}
        counts_steps = any("step" in keys for _, keys in self._state_keys.values())
        for key, saved in state_dict["state"].items():
            states[key] = {name: value for name, value in saved.items() if value is not None}
            if states[key] and counts_steps:
                # torch's SGD counts no steps, but has a buffer only after its first.
                states[key]["step"] = torch.as_tensor(saved.get("step", 1), dtype=torch.float32, device="cpu")
        pairs = zip(self.param_groups, state_dict["param_groups"], strict=True)
        groups = [{**{key: group[key] for key in self._keys}, **saved} for group, saved in pairs]
        for group in groups:
            self.check_group(group)
        return {**state_dict, "state": states, "param_groups": groups}

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the optimizer alone is dense: masks belong to the wrapper, which gives its own copy new ones."""
        stored = {key: value for key, value in super().__getstate__().items() if key not in _NOT_STORED}
        return {**stored, "state": self._unpacked_state()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Unpickling and ``load_state_dict`` both call this. The moments that they bring are never packed."""
        if "_kept" not in vars(self):
            self._start_dense()
        self._kept.packed_at.clear()
        super().__setstate__(upgrade_rule(without_caches(state)))


def kept_entries_of(optimizer: RuleOptimizer) -> KeptEntries:
    """Where a sparsity wrapper tells ``optimizer`` which entries to step."""
    return optimizer._kept


def indices_of(optimizer: RuleOptimizer) -> list[Tensor]:
    """The positions that ``optimizer`` holds besides its state: those of packed moments, and cached ones."""
    cached = [indices for backend in optimizer._backends for indices in backend.cached_indices()]
    return [*optimizer._kept.packed_at.values(), *cached]


def hyperparameter_names(optimizer: RuleOptimizer) -> tuple[str, ...]:
    """The keys of a group that go to the rule. Schedulers and ``torch.optim`` add others."""
    return optimizer._keys


def _coefficient(value: Any, compiling: bool) -> Any:
    """A hyperparameter as the rule gets it: a float, which is fastest, or under ``torch.compile`` a tensor.

    With a tensor, a scheduler causes no recompilation. An ``int`` stays one, since it may count the rounds of a loop.
    """
    if isinstance(value, tuple | list):
        return tuple(_coefficient(entry, compiling) for entry in value)
    if isinstance(value, int) or not isinstance(value, Real | Tensor):
        return value
    if not compiling:
        return float(value)
    return value if is_zero(value) else as_float(value).reshape(())  # type: ignore[arg-type]
