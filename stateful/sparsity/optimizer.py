"""The optimizer that holds masks."""

import copy
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from ... import pure
from ...pure.checks import check_keys
from ...pure.config import ParsedConfig
from ...pure.parameters.selection import assign
from ..files.migrations import upgrade_parameter, upgrade_sparsity
from ..host.random_state import as_seed
from ..host.replicas import Replicas
from ..inplace.tensors import local
from ..inplace.visit import visit_values
from ..inplace.writes import commit
from ..model.catalog import Catalog, ParameterInfo, describe
from ..model.copies import prune_copy
from ..model.maskable import check_not_quantized
from ..model.measure import measure
from ..model.report import Report, count_units
from . import saved
from .adapters import prepare_adapters
from .inner import make_inner
from .loading import read_state
from .other_optimizers import HoldsMasks
from .run import Run
from .selection import SETTINGS, Selection, make_groups, select_by_param_groups
from .update import Gradients


class SparsityOptimizer(torch.optim.Optimizer, HoldsMasks):
    """Hold the masks of a model, and update them by any algorithm.

    Making one prunes the weights. It does not train them: pair it with the optimizer that does, in a
    :class:`~regrow.stateful.SparsityWrapperOptimizer`. :func:`~regrow.stateful.sparsify` builds both from one config,
    and is all that most programs need. See :class:`~regrow.pure.SparsityConfig` for ``sparsity``, the arguments after
    it and the other ``settings``. A wrong one raises a ``ValueError``, and leaves the weights unchanged.

    Args:
        params: A module, named parameters, parameters, or a list of groups with settings of their own.
            Pass the module where you can, since only it shows what each parameter is for.

    Example:
        Without the wrapper, step both optimizers yourself:

        >>> from regrow.stateful import SparsityOptimizer
        >>> model = torch.nn.Linear(10, 10)
        >>> optimizer = torch.optim.Adam(model.parameters())
        >>> sparsity = SparsityOptimizer(model, 0.8, "set", {"freq": 100})
        >>> sparsity.manage_optimizer_state_sparsity(optimizer, ["exp_avg", "exp_avg_sq"])
        >>> model(torch.randn(8, 10)).square().mean().backward()
        >>> optimizer.step()
        >>> sparsity.step()
        >>> int(model.weight.count_nonzero())
        20
    """

    def __init__(
        self,
        params: Any,
        sparsity: Any,
        algorithm: pure.Algorithm | str | None = None,
        update: Any = None,
        drop_fraction: Any = 0.3,
        *,
        seed: int | None = None,
        process_group: Any = None,
        **settings: Any,
    ) -> None:
        check_keys(type(self).__name__, settings, [*SETTINGS, "seed", "process_group"])
        if isinstance(params, Tensor):
            raise TypeError("params is a tensor, but must be a module, or a list of tensors or of groups.")
        settings.update(sparsity=sparsity, algorithm=algorithm, update=update, drop_fraction=drop_fraction)
        defaults = {key: getattr(pure.SparsityConfig, key) for key in SETTINGS}
        self._set_up({"defaults": {**defaults, **settings}, "state": {}, "param_groups": []})
        replicas = Replicas(process_group)
        catalog = Catalog(model=params if isinstance(params, nn.Module) else None)
        self._run = Run(catalog, replicas, replicas.gather(as_seed(seed))[0])
        if not isinstance(params, Selection):
            params = select_by_param_groups(catalog, _as_param_groups(params), self.defaults)
        self._add(params)

    def _set_up(self, state: dict[str, Any]) -> None:
        """In place of ``Optimizer.__init__``, which takes no modules."""
        super().__setstate__(state)
        del self.defaults["differentiable"]

    def _add(self, selection: Selection) -> None:
        writes = prepare_adapters(selection)
        groups = make_groups(selection, self._run.replicas, self._run.weights)
        writes += [partial(weight.join, self.state) for group in groups for weight in group.weights]
        settings = [*self.param_groups, *(group.settings for group in groups)]
        writes.append(partial(self.param_groups.__setitem__, slice(None), settings))
        self._run.add_groups(groups, selection.catalog, writes)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Make more parameters sparse, at the sparsity that the schedule has at the present step.

        ``param_group`` is a dict of ``"params"``, and any settings that differ from the constructor's.
        """
        self._add(select_by_param_groups(self._run.catalog, [param_group], self.defaults))

    @property
    def updates(self) -> int:
        """How many mask updates there have been, over all groups."""
        return sum(group.updates for group in self._run.groups)

    def manage_optimizer_state_sparsity(self, optimizer: torch.optim.Optimizer, names: Iterable[str] | None) -> None:
        """Keep the state of ``optimizer`` zero where the weights are pruned. The wrapper does this by itself.

        ``names`` are the keys to mask, such as ``["exp_avg", "exp_avg_sq"]``, or ``None`` for all its moments.
        """
        inner = self._run.manage(make_inner(optimizer, names))
        for weight in self._run.weights:
            weight.enforce(inner.moments(weight))

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Zero the pruned weights, count the step, and update the masks if it is time.

        Without a wrapper, call it after the optimizer that trains. ``closure`` is as in ``torch.optim``.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._run.step_alone()
        return loss

    def masks(self) -> dict[str, Tensor]:
        """Return copies of the masks, by name: true where a weight is kept, and sharded if the weight is."""
        return {weight.name: weight.mask.clone() for weight in self._run.weights}

    @torch.no_grad()
    def apply_masks(self, model: nn.Module | Mapping[str, Any] | None = None) -> None:
        """Zero the pruned weights again, as after loading other weights or averaging them.

        Given ``model``, a copy of the model, an ``AveragedModel`` or a ``state_dict``, it prunes that in place instead.
        """
        if model is None:
            commit([self._run.enforce, self._run.check.after_applying_masks])
        else:
            prune_copy(model, {weight.name: (weight.shape, weight.kept()) for weight in self._run.weights})

    def report(self, example: Any = None) -> Report:
        """Measure the sparsity, bytes and multiply-adds of each layer, as a :class:`~regrow.stateful.Report`.

        ``example`` is an input of the model, a tuple of its arguments or a dict of its keywords, and shows how often
        each weight is used. Without it a matrix counts as used once, and a convolution's multiply-adds are unknown.
        """
        run = self._run
        stored = [tensor for weight in run.weights for tensor in weight.stored_tensors()]
        stored += [tensor for inner in run.inners for tensor in inner.stored_tensors()]
        report = measure(run.catalog, run.weights, example, sum(local(tensor).nbytes for tensor in stored))
        if units := [group.config.units for group in run.groups if group.config.units is not None]:
            report.units, report.staying = count_units(units, {weight.name: weight.kept() for weight in run.weights})
        return report

    def visit_state(self, fn: Callable[[Any], Any]) -> None:
        """Call ``fn`` on each mask, and on each value in the state of the algorithm and the schedules.

        Unless it returns ``None``, its result replaces the value.
        """
        visit_values(self.state, fn)
        for weight in self._run.weights:
            visit_values(weight.state, fn)
        for group in self._run.groups:
            for schedule in group.config.schedules().values():
                schedule.visit_state(fn)

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of all that a resumed run needs of this optimizer; see :doc:`/reference/formats`."""
        return saved.save(self._run)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load masks and the rest of a saved state. No weight changes, so load the model's weights too.

        A ``state_dict`` that is damaged or does not fit the weights raises a ``ValueError``, and nothing is loaded.
        """
        read_state(self._run, state_dict).put_in_force(self.state)

    def __getstate__(self) -> dict[str, Any]:
        parameters = [info.plain() for info in self._run.catalog.infos.values()]
        return {**super().__getstate__(), "parameters": parameters, "run": saved.for_pickle(self._run)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(upgrade_sparsity(state))
        catalog = Catalog(ParameterInfo(**upgrade_parameter(fields)) for fields in state.pop("parameters"))
        run = state.pop("run")
        self._set_up(state)
        self._run = saved.from_pickle(run, self, catalog)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Unlike a pickle, a copy stays in the same process group."""
        twin = memo[id(self)] = type(self).__new__(type(self))
        state = copy.deepcopy(self.__getstate__(), memo)
        state["run"]["process_group"] = self._run.replicas.group
        twin.__setstate__(state)
        return twin

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self.state)} sparse tensors, step {self._run.count})"


def _as_param_groups(params: Any) -> list[Any]:
    if isinstance(params, nn.Module | dict | set):
        return [{"params": params}]
    items = list(params)
    if items and isinstance(items[0], dict):
        return items
    return [{"params": items}]


def run_of(sparsity: SparsityOptimizer) -> Run:
    return sparsity._run


def add_matching(sparsity: SparsityOptimizer, params: list[Tensor], configs: Sequence[ParsedConfig]) -> None:
    """Make those of ``params`` sparse that one of ``configs`` selects. The model may have gained them since."""
    known = sparsity._run.catalog
    in_model = [] if known.model is None else describe(known.model)
    catalog = Catalog([*in_model, *known.infos.values()], known.model)
    catalog.add([param for param in params if param not in catalog.infos])
    shares = assign(configs, [catalog.infos[param] for param in params if param not in sparsity.state], strict=False)
    check_not_quantized([info for share in shares for info in share])
    groups = [(config, infos) for config, infos in zip(configs, shares, strict=True) if infos]
    if groups:
        sparsity._add(Selection(catalog, groups))
    sparsity._run.catalog = catalog


@torch.compiler.disable
def advance_as_step(sparsity: SparsityOptimizer, gradients: Gradients) -> None:
    """End a wrapper's step as a step of ``sparsity``: within its step hooks, or through a subclass's own ``step``."""
    if inspect.unwrap(sparsity.step) is inspect.unwrap(SparsityOptimizer.step):
        torch.optim.Optimizer.profile_hook_step(lambda _: sparsity._run.advance(gradients))(sparsity)
        return
    for weight, gradient in gradients.by_weight.items():  # such a step reads them from the parameters, unmasked
        if weight.param.grad is not None and gradient.of_param is not None:
            weight.param.grad = gradient.of_param
    sparsity.step()
