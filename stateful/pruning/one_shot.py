"""``prune``: prune a trained model in one call."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from ...pure import OnAxes, Solver, apply_mask, plan
from ...pure.checks import check_flag, check_is_module, listed
from ...pure.config import ConfigLike, ParsedConfig, SparsityConfig, as_configs, parsed_of, shared_setting
from ...pure.config.sparsity_config import config_that_keeps, solver_for
from ...pure.masks.budgets.shares import matches
from ...pure.masks.checks import as_mask, check_mask_shape
from ...pure.masks.selection.kernel import count_true
from ...pure.schedules.values import is_constant
from ...pure.unit_plan import Units
from ..host.progress import progress_bar
from ..host.random_state import as_seed
from ..host.replicas import CheckedReplicas, Replicas
from ..host.warning import warn
from ..inplace.tensors import is_sharded, whole
from ..inplace.writes import commit
from ..model.catalog import Catalog
from ..model.info import ParameterInfo
from ..model.inputs import Inputs
from ..model.maskable import refuse_sparse_layers
from ..model.names import unwrapped
from ..model.report import staying_lines
from ..model.transformers.language_models import catalog_for_pruning
from ..sparsity.first_masks import first_masks, pruning_writes
from ..sparsity.group import Group
from ..sparsity.selection import Selection, make_groups, select_by_configs
from ..sparsity.weights import has_weights_outside, make_weight
from .away_masks import AwayWeight, MaskFile
from .batches import NO_BATCHES, read_batches, small_example
from .calibration import Calibration
from .units import UnitCalibration
from .weight_store import TensorsOnDisk, WeightStore


def prune(
    model: nn.Module, config: ConfigLike, calibration: Any = None, *, device: Any = None, progress: bool = True
) -> Any:
    """Prune a trained model in place, in one call.

    Without ``calibration``, each layer keeps its weights of largest magnitude. With it, the model's blocks are pruned
    in order, and by default the kept weights ``W'`` of each layer are adjusted so that, on the inputs ``X`` that now
    reach it, it gives the outputs that it had on its inputs ``X₀`` in the dense model::

        minimize ‖X₀ Wᵀ - X W'ᵀ‖²  over the W' that have the required number of zeros

    Biases, norms, embeddings and a language model's head stay dense by default, and so do layers that are all zero or
    that no calibration batch reaches. Weights that are zero stay zero. If the call fails or is interrupted, the model
    is as it was: the original weights wait in a temporary file meanwhile. Start with
    :doc:`/tutorials/prune-a-trained-model`; :doc:`/guides/pruning` compares the methods.

    Args:
        model: The model to prune. It runs in evaluation mode, and is left in the mode that it had.
        config: A sparsity such as ``0.5``, a :class:`~regrow.pure.SparsityConfig`, a dict of its settings, or a list
            of configs. Its ``method`` is ``"magnitude"`` (the default without calibration), ``"wanda"``,
            ``"sparsegpt"``, ``"admm"`` or ``"guided"`` (the default with calibration). For the pattern ``"units"``,
            calibration ranks whole units and refits the layers that read them; see :doc:`/guides/shrinking`.
        calibration: A list or a loader of input batches, without labels. Each batch is a tensor, a tuple of the
            model's arguments, or a dict of its keyword arguments. A single tensor or dict counts as one batch.
            Positions that an ``attention_mask`` or a ``key_padding_mask`` marks as padding are left out.
            Where several ranks run, each gives its own batches, and all end with the same weights; the config's
            ``process_group`` says which ranks those are.
        device: Where to compute, one block at a time, while the model stays where it is. The default is the model's
            own device. For this, and for models that Accelerate has offloaded, see :doc:`/guides/large-models`.
        progress: Whether calibration shows a progress bar, if tqdm is installed.

    Returns:
        A config that holds the masks, or a list of configs if several were given. Pass it to
        :func:`~regrow.stateful.sparsify` to fine-tune while the pruned weights stay zero.

    Raises:
        ValueError: If calibration is needed and there is none or too little, or a weight or its inputs are not finite.

    Example:
        >>> from torch import nn
        >>> from regrow.stateful import prune, sparsify
        >>> model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))
        >>> config = prune(model, 0.75, [torch.randn(32, 8)], progress=False)
        >>> int(model[0].weight.count_nonzero()), model[0].weight.numel()
        (32, 128)
        >>> optimizer = sparsify(model, torch.optim.AdamW(model.parameters()), config)  # for fine-tuning

    References:
        Han et al., `Learning both Weights and Connections for Efficient Neural Networks
        <https://arxiv.org/abs/1506.02626>`__, NeurIPS 2015, prune by magnitude. :func:`~regrow.pure.prune_wanda`,
        :func:`~regrow.pure.prune_sparsegpt`, :func:`~regrow.pure.prune_admm` and :func:`~regrow.pure.prune_guided` cite
        the other methods.
    """
    progress = check_flag("progress", progress)
    check_is_module(model)
    configs = as_configs(config)
    ranks = CheckedReplicas(shared_setting(configs, "process_group", None))
    store = None
    try:
        with ranks.failing_together():
            store = WeightStore(model, device)
            store.open()
            result = Pruning(model, configs, calibration, store, ranks).run(progress)
        store.close()
        return result
    except BaseException as error:
        if store is not None:
            store.undo()
        error.add_note("prune has left the model as it was.")
        raise


class Solutions(Protocol):
    """The pruned values and the mask of each weight that has been solved, kept so that a later run can go on."""

    def names(self) -> set[str]: ...

    def load(self, name: str) -> tuple[Tensor, Tensor]: ...

    def save(self, name: str, values: Tensor, mask: Tensor) -> None: ...


class _Entry(NamedTuple):
    """One config of a call: as it was given and as it is followed, with its solver and the weights that it selects."""

    given: SparsityConfig
    config: ParsedConfig
    solver: Solver | None
    infos: list[ParameterInfo]

    @property
    def solves_layers(self) -> bool:
        """Whether its solver takes one weight at a time. Units span several."""
        return self.solver is not None and self.config.units is None


class Pruning:
    """One call of :func:`prune`. Making it checks the config and the batches against the model, and changes nothing."""

    def __init__(
        self, model: nn.Module, config: ConfigLike, calibration: Any, store: WeightStore, replicas: Replicas
    ) -> None:
        batches = None if calibration is None else read_batches(model, calibration)
        self._configs = [_with_example(one, model, batches, store) for one in as_configs(config)]
        self._store, self._replicas = store, replicas
        self._seed = as_seed(shared_setting(self._configs, "seed", 0))
        solvers = [solver_for(one, calibration is not None) for one in self._configs]
        parsed = [replace(parsed_of(one), init_method=parsed_of(one).init_method or "topk") for one in self._configs]
        catalog = _catalog_of(model, store)
        shares = [infos for _, infos in select_by_configs(catalog, parsed).groups]
        entries = list(map(_Entry, self._configs, parsed, solvers, shares))
        for entry in entries:
            _check_can_prune(entry, store)
        self._calibration = _calibration_for(model, batches, entries, store, replicas)
        entries = _without_dense_layers(entries, self._calibration, store)

        groups = make_groups(Selection(catalog, [(entry.config, entry.infos) for entry in entries]), replicas)
        self._mask_file = MaskFile()
        for group in groups:
            for index, weight in enumerate(group.weights):
                if weight.param in store.away:
                    group.weights[index] = AwayWeight(weight.info, store, self._mask_file)
        self._entries = dict(zip(groups, entries, strict=True))
        self._solvers: dict[ParameterInfo, Solver] = {}
        self._patterns: dict[ParameterInfo, OnAxes] = {}
        self._units: dict[Group, UnitCalibration] = {}
        for group, entry in self._entries.items():
            if entry.solver is not None and group.config.units is not None:
                self._units[group] = _calibrated_units(model, group.config.units, batches or [], store, replicas)
            elif entry.solver is not None:
                self._solvers.update(dict.fromkeys(entry.infos, entry.solver))
                self._patterns.update({info: OnAxes(entry.config.pattern, info.axes) for info in entry.infos})
        # Until a solver replaces them, the magnitude masks say how many weights each layer keeps, under any budget.
        masks, _ = first_masks(groups, replicas, self._seed)
        self._masks = {weight.info: mask for weight, mask in masks.items()}  # or their placeholders in the mask file

    @torch.no_grad()
    def run(self, progress: bool, solutions: Solutions | None = None) -> Any:
        """Prune, and return the config that keeps the masks. Only the first rank may have ``solutions``."""
        for group, units in self._units.items():
            masks = units.prune(group.config.budget_at(0), self._store.write, progress)
            for weight in group.weights:
                self._masks[weight.info] = masks.get(weight.name, torch.ones_like(self._masks[weight.info]))
        for group, entry in self._entries.items():
            if not entry.solves_layers:
                for weight in group.weights:
                    self._prune_by_first_mask(weight.info, group.config)
        if self._solvers:
            self._solve_all(progress, solutions)
        is_gradual = any(group.config.algorithm or not is_constant(group.config.sparsity) for group in self._entries)
        if is_gradual and all(self._mask_of(info).all() for info in self._masks):
            raise ValueError(
                "prune would remove nothing: it uses the sparsity at step 0, where this config is dense. Give prune a "
                "constant sparsity, or give this config to sparsify to prune gradually during training."
            )
        configs = [config_that_keeps(entry.given, self._masks_of(group)) for group, entry in self._entries.items()]
        return configs[0] if len(self._configs) == 1 else configs

    def _mask_of(self, info: ParameterInfo) -> Tensor:
        return self._mask_file.get(self._masks[info])

    def _set_mask(self, info: ParameterInfo, mask: Tensor) -> None:
        self._masks[info] = self._mask_file.put(mask) if info.param in self._store.away else mask

    def _masks_of(self, group: Group) -> Mapping[str, Tensor]:
        """A group's masks, each on the device of its weight. Those of an offloaded model stay on disk."""
        if self._store.is_offloaded:
            return TensorsOnDisk({one.name: self._masks[one.info] for one in group.weights}, self._mask_file.get)
        return {one.name: self._mask_of(one.info).to(self._store.original(one.param).device) for one in group.weights}

    def _prune_by_first_mask(self, info: ParameterInfo, config: ParsedConfig) -> None:
        weight = make_weight(info)
        if info in self._masks:  # a sparse layer keeps the weights that it has
            with self._store.changing([info.param] if info.gain is None else [info.param, info.gain]):
                commit(pruning_writes([Group(config, [weight])], {weight: self._mask_of(info)}))
        self._set_mask(info, weight.mask)

    def _solve_all(self, progress: bool, solutions: Solutions | None) -> None:
        assert self._calibration is not None
        losing = self._replicas.gather([info.name for info in self._solvers if self._loses_weights(info)])[0]
        known = self._replicas.gather(set() if solutions is None else solutions.names())[0]
        uncalibrated = []

        def solve(info: ParameterInfo, statistics: Any) -> None:
            with self._store.loaded([info.param]):
                if solutions is not None and info.name in known:
                    values, mask = solutions.load(info.name)
                elif statistics is None:
                    mask = self._mask_of(info)
                    values = apply_mask(info.param, mask)
                else:
                    values, mask = self._solution(info, statistics)
                if self._replicas.several:
                    values, mask = self._replicas.from_rank0(values), self._replicas.from_rank0(mask)
                self._store.write(info.param, values)
                info.make_safe_to_prune()
            self._set_mask(info, mask.to(info.param.device))
            if statistics is None and info.name not in known:
                uncalibrated.append(info.name)
            if statistics is not None and solutions is not None:
                solutions.save(info.name, values, mask)
            count_one(info.name)

        with progress_bar("Pruning", len(losing), "layer", progress) as count_one:
            solvers: dict[ParameterInfo, Any] = {}
            for info, solver in self._solvers.items():
                if info.name not in losing:
                    continue
                if info in self._calibration.samples:
                    solvers[info] = None if info.name in known else solver
                else:  # pruned first, so that the calibrated layers adapt to it
                    solve(info, None)
            self._calibration.run(solvers, solve, self._store.write)
        if uncalibrated:
            warn(
                f"{listed(uncalibrated)} cannot be calibrated, and got magnitude pruning: only linear layers, "
                "attention and convolutions with a plain weight can. Exclude them to leave them dense, or give them "
                "their own config with method='magnitude'."
            )

    def _loses_weights(self, info: ParameterInfo) -> bool:
        with self._store.loaded([info.param]):
            return has_weights_outside(info.param, self._mask_of(info))

    def _solution(self, info: ParameterInfo, statistics: Any) -> tuple[Tensor, Tensor]:
        """The solver's weight and mask. They are checked, since the solver may be the user's own."""
        sparsity = 1 - count_true(self._mask_of(info)) / info.shape.numel()
        values, mask = self._solvers[info].prune_layer(info.param.detach(), statistics, sparsity, self._patterns[info])
        check_mask_shape(mask, info.name, info.shape, "the solver's result")
        mask = as_mask(mask, info.name, "the solver's result")
        return apply_mask(values, mask), mask


def _with_example(
    config: SparsityConfig, model: nn.Module, batches: list[Inputs] | None, store: WeightStore
) -> SparsityConfig:
    """The pattern "units" needs an example, for which the first calibration batch will do."""
    if batches is None or parsed_of(config).units is None:
        return config
    if not batches:
        raise ValueError(NO_BATCHES)
    if config.example is not None:
        return config
    example = small_example(unwrapped(model), batches[0].to(store.device))
    return replace(config, example=example.kwargs or example.args)


def _calibrated_units(
    model: nn.Module, units: Units, batches: list[Inputs], store: WeightStore, replicas: Replicas
) -> UnitCalibration:
    calibration = UnitCalibration(model, units, batches, store, replicas)
    reasons = list(staying_lines(calibration.left_out))
    if not calibration.units.groups:
        raise ValueError("\n".join(["No units can be ranked on these calibration batches.", *reasons]))
    if reasons:
        warn(" ".join(["Some units cannot be ranked on these calibration batches.", *reasons]))
    return calibration


def _catalog_of(model: nn.Module, store: WeightStore) -> Catalog:
    catalog = catalog_for_pruning(model)
    for info in catalog.infos.values():
        if info.frozen and info.param in store.away:
            with store.loaded([info.param]):
                _ = info.is_constant  # this reads the values, and the answer is remembered
    return catalog


def _check_can_prune(entry: _Entry, store: WeightStore) -> None:
    if entry.config.units is not None and store.away:
        raise ValueError("The pattern 'units' needs the whole model on one device: load it there, and give no device.")
    if entry.solves_layers or entry.config.init_method not in ("topk", "from_zeros"):
        refuse_sparse_layers(entry.infos)
    for info in entry.infos:
        make_weight(info).check(False, None)
        if entry.solver is None:
            continue
        if is_sharded(info.param):
            raise ValueError(f"{info.name!r} is sharded: prune before fully_shard, or use method='magnitude'.")
        if not info.param.is_floating_point():
            raise ValueError(
                f"{info.name!r} is {info.param.dtype}, which cannot be calibrated: exclude it, or use "
                "method='magnitude'."
            )
        with store.loaded([info.param]):
            if not plan.all_finite([info.param.detach()]):
                raise ValueError(f"{info.name!r} has weights that are NaN or infinite, so it cannot be calibrated.")


def _calibration_for(
    model: nn.Module, batches: Any, entries: list[_Entry], store: WeightStore, replicas: Replicas
) -> Calibration | None:
    """Try the batches on the model, unless no weight depends on them, and name the weights that they do not reach."""
    calibrated, watched = [], []
    for entry in entries:
        if entry.solves_layers:
            calibrated += entry.infos
        elif batches is not None and entry.config.param_filter is None and entry.config.units is None:
            watched += [info for info in entry.infos if info.layer is None and not is_sharded(info.param)]
    if not calibrated and not watched:
        return None
    calibration = Calibration(model, batches, calibrated, watched, store, replicas)
    calibration.check_has_enough()
    names = [info.name for info in calibration.unreached]
    advice = "Give batches that reach them, or prune them without calibration."
    if len(names) == sum(len(entry.infos) for entry in entries):
        raise ValueError(f"No calibration batch reaches any of the selected weights, {listed(names)}. {advice}")
    if names:
        warn(f"No calibration batch reaches {listed(names)}, which stay dense. {advice}")
    return calibration


def _without_dense_layers(entries: list[_Entry], calibration: Calibration | None, store: WeightStore) -> list[_Entry]:
    """Leave out the weights that no batch reaches, and those that are all zero, which have nothing to be ranked by."""
    remaining = []
    for entry in entries:
        dense = set() if calibration is None else set(calibration.unreached)
        if entry.config.init_method == "topk" and entry.config.units is None:
            dense.update(info for info in entry.infos if info.layer is None and _is_all_zero(info, store))
        infos = [info for info in entry.infos if info not in dense]
        if infos:
            remaining.append(entry._replace(infos=infos))
    if not remaining:
        raise ValueError("There is nothing to prune: each selected weight is all zero, or no batch reaches it.")
    before = [info.name for entry in entries for info in entry.infos]
    after = [info.name for entry in remaining for info in entry.infos]
    return [entry._replace(config=_without_void_globs(entry.config, before, after)) for entry in remaining]


def _is_all_zero(info: ParameterInfo, store: WeightStore) -> bool:
    with store.loaded([info.param]):
        return not whole(info.param).any()


def _without_void_globs(config: ParsedConfig, before: list[str], after: list[str]) -> ParsedConfig:
    """Drop the sparsities that ``config`` gives only to weights which were selected ``before``, but not ``after``."""

    def is_void(glob: str) -> bool:
        return any(matches(name, glob) for name in before) and not any(matches(name, glob) for name in after)

    by_glob = {glob: sparsity for glob, sparsity in config.by_glob.items() if not is_void(glob)}
    return replace(config, distribution=by_glob) if by_glob else config
