"""Add groups to a run: choose their weights, work out their first masks, and prune."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...pure import Unstructured, plan, rescale_kept
from ...pure.algorithms.state import initial_algorithm_state
from ...pure.config.checks import check_globs_match, why_channels_do_not_regrow, why_updates_are_too_rare
from ...pure.masks.budgets.pruned_layers import most_kept, most_kept_after, why_refills
from ...pure.masks.candidates import MaskedLayer
from ..host.warning import warn
from ..inplace.tensors import local, placed_like, whole
from ..inplace.writes import Write, commit
from ..layers.loading import accept_sparse_entries
from ..model.catalog import Catalog, ParameterInfo
from ..model.filters import check_names, nothing_selected, select
from ..model.maskable import check_maskable
from ..schedules import FreqSchedule
from .group import Group
from .inner import writes_for
from .resume import counts_that_remove
from .run import Run
from .spec import GroupSpec, check_settings
from .units import with_whole_units
from .weights import Gradient, SparseWeight, make_weight


class Selection(NamedTuple):
    """The settings and the parameters of new groups, and a catalog that has those parameters."""

    catalog: Catalog
    groups: list[tuple[GroupSpec, list[ParameterInfo]]]


def select_groups(catalog: Catalog, groups: Sequence[Any], defaults: Mapping[str, Any]) -> Selection:
    """Apply the filters of parameter groups, as the classes take them. ``catalog`` stays as it is."""
    catalog, selected = catalog.copy(), []
    for group in groups:
        if not isinstance(group, dict) or "params" not in group:
            raise ValueError("Each group must be a dict with the key 'params'.")
        spec = check_settings({**defaults, **{key: value for key, value in group.items() if key != "params"}})
        offered = catalog.add(group["params"])
        selected.append((spec, select(offered, vars(spec))))
        if not selected[-1][1] and (len(groups) == 1 or group.get("param_filter") is not None):
            raise nothing_selected(vars(spec), offered)
    known = list(catalog.infos.values())
    if not any(infos for _, infos in selected):
        raise nothing_selected(defaults, known)
    for spec, _ in selected:
        check_names(vars(spec), known)
    return Selection(catalog, [(spec, infos) for spec, infos in selected if infos])


def make_groups(run: Run, selection: Selection) -> list[Group]:
    """Make the groups, which are not yet part of ``run``, and refuse those that cannot be trained."""
    names, groups = {weight.name for weight in run.weights}, []
    for chosen in selection.groups:
        spec, infos = with_whole_units(selection.catalog, *chosen, may_be_empty=bool(run.groups))
        weights = [make_weight(info, algorithm=spec.algorithm) for info in infos]
        for weight in weights:
            if weight.name in names:
                raise ValueError(f"{weight.name!r} is in more than one group, but a weight has one mask: list it once.")
            names.add(weight.name)
            weight.check(spec.packed, spec.why_not_compressed())
            run.replicas.check_holds_all_shards(weight.name, weight.param)
            weight.state = initial_algorithm_state(spec.algorithm, weight.param.detach())
        groups += [Group({"params": [info.param for info in infos], **vars(spec)}, weights)] if weights else []
    for group in groups if not run.groups else ():  # weights that join later are only some of the config's
        check_globs_match(group.spec.distribution, [weight.name for one in groups for weight in one.weights])
    return groups


@torch.no_grad()
def start_groups(run: Run, groups: list[Group], more_writes: list[Write], will_train: bool = False) -> None:
    """Prune ``groups`` and add them to ``run``. Nothing changes until all first masks are known to be good."""
    masks, targets = first_masks(run, groups)
    weights = [weight for group in groups for weight in group.weights]
    changes = {weight: weight.prepare_update(mask) for weight, mask in masks.items()}
    cut = counts_that_remove(changes)
    guarded = _must_not_be_refilled(groups, masks) if will_train else []
    # A mask that removes nothing may be about to be replaced by a checkpoint's, so the first step judges it.
    cut_on_any_rank = {name for names in run.replicas.gather(list(cut)) for name in names}
    judged = [weight for weight in guarded if weight.name in cut_on_any_rank]
    faults = [why_refills(weight.name, local(weight.param), local(masks[weight])) for weight in judged]
    if found := [why for of_rank in run.replicas.gather(faults) for why in of_rank if why]:
        raise ValueError(found[0])
    rescaled = [weight for group in groups if group.spec.rescale for weight in group.weights if weight in masks]
    ranks_agree = run.replicas.several and (run.ranks_agree or not run.groups)
    grown_run = {"groups": run.groups + groups, "weights": run.weights + weights, "ranks_agree": ranks_agree}
    commit(
        [
            *(partial(weight.param.copy_, _rescaled(weight.param, masks[weight])) for weight in rescaled),
            *writes_for(changes, run.inners),
            *(weight.info.make_safe_to_prune for weight in weights),
            *(partial(accept_sparse_entries, weight.info.module, weight.param) for weight in weights),
            *(partial(_note_target, weight, targets.get(weight.name)) for weight in weights),
            partial(vars(run).update, grown_run),
            partial(run.check.after_pruning, list(masks), cut, guarded),
            run.start_afresh,
            *more_writes,
        ]
    )


def first_masks(run: Run, groups: list[Group]) -> tuple[dict[SparseWeight, Tensor], dict[str, float]]:
    """Work out the first masks, and the sparsity that each is meant to have. Nothing is pruned."""
    masks: dict[str, Tensor] = {}
    targets: dict[str, float] = {}
    for group in groups:
        spec = group.spec
        if spec.keep_zeros and spec.units is None:
            _limit_counts(run, group, {layer.name: most_kept(layer) for layer in _masked_layers(group)})
        reads_grad = spec.score is not None or (spec.algorithm is not None and spec.algorithm.reads_grad)
        gradients = {weight: Gradient(weight.param.grad) for weight in group.weights if reads_grad}
        layers = group.layers(gradients, run.seed, run.count)
        masks.update(group.first_masks(layers, run.count))
        targets.update({} if plan.adopts(spec.init_method) else group.targets(layers, run.count))
        _limit_counts(run, group, {one.name: most_kept_after(one, masks[one.name]) for one in _masked_layers(group)})
    weights = {weight.name: weight for group in groups for weight in group.weights}
    for name in run.replicas.differing(masks):
        masks[name] = placed_like(run.replicas.from_rank0(masks[name]), weights[name].param)
    check_maskable([(w.info, one.spec.pattern, one.spec.algorithm) for one in groups for w in one.weights])
    for group in groups:
        if why := why_channels_do_not_regrow(group.spec.pattern, group.spec.algorithm):
            warn(why)
        update = group.spec.update
        if isinstance(update, FreqSchedule) and (why := why_updates_are_too_rare(group.spec.algorithm, update.freq)):
            warn(why)
    return {weights[name]: mask for name, mask in masks.items()}, targets


def _masked_layers(group: Group) -> list[MaskedLayer]:
    return [layer for layer in group.layers({}, 0, 0) if isinstance(layer, MaskedLayer)]


def _limit_counts(run: Run, group: Group, limits: Mapping[str, Tensor]) -> None:
    """Give the group's new weights the first rank's ``limits``, where those are below the weights' sizes."""
    agreed = run.replicas.gather({name: int(most) for name, most in limits.items()})[0]
    for weight in group.weights:
        most = agreed.get(weight.name, weight.shape.numel())
        weight.most_kept = most if most < weight.shape.numel() else None


def _must_not_be_refilled(groups: list[Group], masks: Mapping[SparseWeight, Tensor]) -> list[SparseWeight]:
    """The weights whose first masks must not keep zeros. Masks that the user gives without a pattern may."""
    guarded = []
    for group in groups:
        spec = group.spec
        has_pattern = spec.units is not None or spec.pattern != Unstructured()
        is_given = isinstance(spec.init_method, Mapping) or callable(spec.init_method)
        if spec.keep_zeros and (has_pattern or not is_given):
            guarded += [weight for weight in group.weights if weight in masks]
    return guarded


def _rescaled(param: Tensor, mask: Tensor) -> Tensor:
    return placed_like(rescale_kept(whole(param), whole(mask)), param)


def _note_target(weight: SparseWeight, target: float | None) -> None:
    weight.target = 1 - weight.count() / max(weight.shape.numel(), 1) if target is None else target
