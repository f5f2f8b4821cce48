"""``prune``: prune a trained model in one call."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn

from ...pure import OnAxes, apply_mask, plan, prune_wanda
from ...pure.checks import check_flag, check_is_module, listed
from ...pure.masks.budgets.shares import matches
from ...pure.masks.selection.kernel import count_true
from ..host.random_state import as_seed
from ..host.replicas import Replicas
from ..host.warning import warn
from ..inplace.tensors import is_sharded, whole
from ..inplace.writes import commit
from ..model.info import ParameterInfo
from ..model.transformers.language_models import catalog_for_pruning
from ..schedules import Constant
from ..sparsity.config import select_by_configs
from ..sparsity.group import Group
from ..sparsity.run import Run
from ..sparsity.spec import GroupSpec
from ..sparsity.start import first_masks, make_groups, start_groups
from ..sparsity.weights import SparseWeight, has_weights_outside, make_weight
from .backup import Backup
from .calibration import Calibration, InputStatistics
from .methods import Solver, config_that_keeps, parse_methods


def prune(model: nn.Module, config: Any, calibration: Any = None, *, progress: bool = True) -> Any:
    """Prune a trained model in place, in one call.

    Without ``calibration``, each layer keeps its weights of largest magnitude. With it, the model's blocks are pruned
    in order, and by default the kept weights ``W'`` of each layer are adjusted so that its outputs change least on the
    inputs ``X`` that reach it::

        minimize ‖X Wᵀ - X W'ᵀ‖²  over the W' that have the required number of zeros

    Biases, norms, embeddings and a language model's head stay dense by default, and so do layers that are all zero or
    that no calibration batch reaches. Weights that are zero stay zero. If the call fails or is interrupted, the model
    is as it was: the original weights wait in a temporary file meanwhile. Start with
    :doc:`/tutorials/prune-a-trained-model`; :doc:`/guides/pruning` compares the methods.

    Args:
        model: The model to prune. It runs in evaluation mode, and is left in the mode that it had.
        config: A sparsity such as ``0.5``, or any other config of :func:`~regrow.stateful.sparsify`. A dict may also
            have a ``"method"``: ``"magnitude"`` (the default without calibration), ``"wanda"``, ``"sparsegpt"`` or
            ``"admm"`` (the default with calibration). The pattern ``"units"`` has no default ranking, and needs a
            ``"score"``, an ``"init_method"`` or ``"method": "magnitude"``; see :doc:`/guides/shrinking`.
        calibration: A list or a loader of input batches, without labels. Each batch is a tensor, a tuple of the
            model's arguments, or a dict of its keyword arguments. A single tensor or dict counts as one batch.
            Positions that an ``attention_mask`` or a ``key_padding_mask`` marks as padding are left out.
        progress: Whether calibration shows a progress bar, if tqdm is installed.

    Returns:
        A config that holds the masks, or a list of configs if several were given. Pass it to
        :func:`~regrow.stateful.sparsify` to fine-tune while the pruned weights stay zero.

    Raises:
        ValueError: If the config is invalid or does not fit the model, if its method needs calibration and there is
            none or too little, or if a weight to calibrate or its inputs are not finite.
        TypeError: If ``calibration`` is not made of batches.

    Example:
        >>> from torch import nn
        >>> from regrow.stateful import prune, sparsify
        >>> model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))
        >>> config = prune(model, 0.75, [torch.randn(32, 8)], progress=False)
        >>> int(model[0].weight.count_nonzero()), model[0].weight.numel()
        (32, 128)
        >>> optimizer = sparsify(model, torch.optim.AdamW(model.parameters()), config)  # for fine-tuning

    References:
        Magnitude: Han et al., `Learning both Weights and Connections for Efficient Neural Networks
        <https://arxiv.org/abs/1506.02626>`__, NeurIPS 2015.

        Wanda: Sun et al., `A Simple and Effective Pruning Approach for Large Language Models
        <https://arxiv.org/abs/2306.11695>`__, 2023.

        SparseGPT: Frantar and Alistarh, `SparseGPT: Massive Language Models Can Be Accurately Pruned in One-Shot
        <https://arxiv.org/abs/2301.00774>`__, ICML 2023.

        ADMM: Boža, `Fast and Effective Weight Update for Pruned Large Language Models
        <https://arxiv.org/abs/2401.02938>`__, TMLR 2024.
    """
    progress = check_flag("progress", progress)
    pruning, backup = Pruning(model, config, calibration), Backup()
    try:
        return pruning.run(progress, backup.add)
    except BaseException as error:
        backup.restore()
        error.add_note("prune has left the model as it was.")
        raise


class Pruning:
    """One call of :func:`prune`. Making it checks the config and the batches against the model, and changes nothing."""

    def __init__(self, model: nn.Module, config: Any, calibration: Any) -> None:
        check_is_module(model)
        self._configs, solvers, self._shared = parse_methods(config, calibration is not None)
        catalog = catalog_for_pruning(model)
        selection = select_by_configs(catalog, list(catalog.infos.values()), self._configs)
        chosen = [(spec, infos, solver) for (spec, infos), solver in zip(selection.groups, solvers, strict=True)]
        for spec, infos, solver in chosen:
            for info in infos:
                _check_can_prune(info, spec, solver)
        self._calibration = _calibration_for(model, calibration, chosen)
        left_dense = _new_layers(selection.groups) | set(self._calibration.unreached if self._calibration else [])
        remaining = [_without(left_dense, spec, infos) for spec, infos in selection.groups]
        self._has_weights = [bool(infos) for _, infos in remaining]
        if not any(self._has_weights):
            raise ValueError("There is nothing to prune: each selected weight is all zero, or no batch reaches it.")

        seed = as_seed(self._shared.get("seed", 0))
        self._run = Run(Replicas(self._shared.get("process_group", False if any(solvers) else None)), seed)
        self._groups = make_groups(self._run, selection._replace(groups=[one for one in remaining if one[1]]))
        pairs = list(zip(self._groups, compress(solvers, self._has_weights), strict=True))
        self._by_magnitude = [group for group, solver in pairs if solver is None]
        self._to_solve: dict[ParameterInfo, tuple[SparseWeight, Group, Solver]] = {
            weight.info: (weight, group, solver) for group, solver in pairs if solver for weight in group.weights
        }
        with torch.no_grad():  # the magnitude masks say how many weights each layer keeps, under any budget
            self._magnitude_masks = first_masks(self._run, [group for group, solver in pairs if solver])[0]
        specs = [group.spec for group in self._groups]  # which refuses a pattern that does not fit
        self._is_scheduled = any(one.algorithm or not isinstance(one.sparsity, Constant | None) for one in specs)
        self._masks: dict[str, Tensor] = {}

    def run(self, progress: bool, before_change: Callable[[ParameterInfo], object] = lambda info: None) -> Any:
        """Prune, and return the config that keeps the masks."""
        if weights := [weight for group in self._by_magnitude for weight in group.weights]:
            for weight in weights:
                before_change(weight.info)
            start_groups(self._run, self._by_magnitude, [])
            self._masks.update({weight.name: weight.mask for weight in weights})
        if self._to_solve:
            self._solve_all(progress, before_change)
        if self._is_scheduled and all(mask.all() for mask in self._masks.values()):
            raise ValueError(
                "prune would remove nothing: it uses the sparsity at step 0, where this config is dense. Give prune a "
                "constant sparsity, or give this config to sparsify to prune gradually during training."
            )
        masks = [{weight.name: self._masks[weight.name] for weight in group.weights} for group in self._groups]
        kept = config_that_keeps(list(compress(self._configs, self._has_weights)), self._shared, masks)
        return kept[0] if len(self._configs) == 1 else kept

    @torch.no_grad()
    def _solve_all(self, progress: bool, before_change: Callable[[ParameterInfo], object]) -> None:
        assert self._calibration is not None
        diagonal_only, uncalibrated = {}, []
        for info, (weight, _, solver) in self._to_solve.items():
            if has_weights_outside(info.param, self._magnitude_masks[weight]):
                diagonal_only[info] = solver is prune_wanda
            else:
                self._masks[weight.name] = self._magnitude_masks.pop(weight)

        def solve(info: ParameterInfo, inputs: InputStatistics | None) -> None:
            weight, group, solver = self._to_solve[info]
            mask = self._magnitude_masks.pop(weight)
            if inputs is None:
                uncalibrated.append(info.name)
                values = apply_mask(info.param, mask)
            else:
                sparsity, pattern = 1 - count_true(mask) / info.shape.numel(), OnAxes(group.spec.pattern, info.axes)
                values, mask = solver(info.param, inputs.statistics, sparsity, pattern)
            before_change(info)
            commit([partial(info.param.copy_, values), info.make_safe_to_prune])
            self._masks[info.name] = mask
            count_one(info.name)

        with _progress_bar(len(diagonal_only), progress) as count_one:
            for info in list(diagonal_only):  # first those that cannot be calibrated, so that the others adapt to them
                if info not in self._calibration.samples:
                    del diagonal_only[info]
                    solve(info, None)
            self._calibration.run(diagonal_only, solve)
        if uncalibrated:
            warn(
                f"{listed(uncalibrated)} cannot be calibrated, and got magnitude pruning: only linear layers, "
                "attention and convolutions with a plain weight can. Exclude them to leave them dense, or give them "
                "their own config with method='magnitude'."
            )


def _calibration_for(
    model: nn.Module, batches: Any, chosen: list[tuple[GroupSpec, list[ParameterInfo], Solver | None]]
) -> Calibration | None:
    """Try the batches on the model, unless no weight depends on them, and name the weights that they do not reach."""
    calibrated, watched = [], []
    for spec, infos, solver in chosen:
        if solver is not None:
            calibrated += infos
        elif batches is not None and spec.param_filter is None and spec.units is None:
            watched += [info for info in infos if info.layer is None and not is_sharded(info.param)]
    if not calibrated and not watched:
        return None
    calibration = Calibration(model, batches, calibrated, watched)
    names = [info.name for info in calibration.unreached]
    advice = "Give batches that reach them, or prune them without calibration."
    if len(names) == sum(len(infos) for _, infos, _ in chosen):
        raise ValueError(f"No calibration batch reaches any of the selected weights, {listed(names)}. {advice}")
    if names:
        warn(f"No calibration batch reaches {listed(names)}, which stay dense. {advice}")
    return calibration


def _new_layers(groups: list[tuple[GroupSpec, list[ParameterInfo]]]) -> set[ParameterInfo]:
    """The weights that are to be ranked but are all zero, such as a new head's. They have learned nothing yet."""
    ranked = [info for spec, infos in groups for info in infos if spec.init_method == "topk" and spec.units is None]
    return {info for info in ranked if info.layer is None and not whole(info.param.detach()).any()}


def _without(
    left_dense: set[ParameterInfo], spec: GroupSpec, infos: list[ParameterInfo]
) -> tuple[GroupSpec, list[ParameterInfo]]:
    """A group without the weights that stay dense, and without the sparsities that it gives to those alone."""
    staying = [info for info in infos if info not in left_dense]

    def is_void(glob: str) -> bool:
        named = {info for info in infos if matches(info.name, glob)}
        return bool(named) and named <= left_dense

    if by_glob := {glob: sparsity for glob, sparsity in spec.by_glob().items() if not is_void(glob)}:
        spec = replace(spec, distribution=by_glob)
    return spec, staying


def _check_can_prune(info: ParameterInfo, spec: GroupSpec, solver: Solver | None) -> None:
    make_weight(info).check(False, None)
    if info.layer is not None and (solver is not None or spec.init_method not in ("topk", "from_zeros")):
        raise ValueError(
            f"{info.name!r} is a sparse layer, which cannot be pruned further in place. Call to_dense_layers(model) "
            "first, or exclude it."
        )
    if solver is None:
        return
    if is_sharded(info.param):
        raise ValueError(f"{info.name!r} is sharded: prune before fully_shard, or use method='magnitude'.")
    if info.param.is_complex() or not info.param.is_floating_point():
        raise ValueError(
            f"{info.name!r} is {info.param.dtype}, which cannot be calibrated: exclude it, or use method='magnitude'."
        )
    if not plan.all_finite([info.param.detach()]):
        raise ValueError(f"{info.name!r} has weights that are NaN or infinite, so it cannot be calibrated.")


@contextlib.contextmanager
def _progress_bar(total: int, is_wanted: bool) -> Iterator[Callable[[str], object]]:
    """Gives the function to call with the name of each finished weight."""
    if not is_wanted or find_spec("tqdm") is None:
        yield lambda name: None
        return
    from tqdm import tqdm

    with tqdm(total=total, desc="Pruning", unit="layer", smoothing=0, dynamic_ncols=True) as bar:

        def count_one(name: str) -> None:
            bar.set_postfix_str(name, refresh=False)
            bar.update()

        yield count_one
