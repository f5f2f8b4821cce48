"""Work out the first masks of groups, and the writes that prune by them. This needs no optimizer."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from ...pure import plan, rescale_kept
from ...pure.config.checks import known_weaknesses
from ...pure.lookup import Lookup
from ...pure.masks.budgets.pruned_layers import limits_after, limits_before
from ...pure.masks.budgets.shares import share_out
from ...pure.masks.compressed import resizable
from ..host.replicas import Replicas
from ..host.warning import warn
from ..inplace.tensors import placed_like, whole
from ..inplace.writes import Write
from ..layers.saving import accept_sparse_entries
from .group import Group
from .inner import Inner, writes_for
from .weights import Gradient, SparseWeight


@torch.no_grad()
def first_masks(
    groups: Sequence[Group], replicas: Replicas, seed: int, step: int = 0
) -> tuple[dict[SparseWeight, Tensor], dict[str, float]]:
    """The first masks, alike on all ranks, and the budgets' sparsities. Weights learn their limits; none is pruned."""
    masks: dict[str, Tensor] = {}
    targets: dict[str, float] = {}
    for group in groups:
        config = group.config
        if config.keep_zeros and config.units is None:
            _set_limits(group, limits_before(group.layers({}, seed, step)), replicas)
        gradients = {}
        if config.score is not None or (config.algorithm is not None and config.algorithm.reads_grad):
            gradients = {weight: Gradient(weight.param.grad) for weight in group.weights}
        layers = group.layers(gradients, seed, step)
        own = group.first_masks(layers, step)
        if config.units is None and not plan.adopts(config.init_method):  # a budget of units gives no weight a sparsity
            targets.update(plan.target_sparsities(layers, share_out(layers, config.budget_at(step))))
        _set_limits(group, limits_after(layers, own), replicas)
        masks.update(_of_first_rank(own, layers, replicas))
        for message in known_weaknesses(config):
            warn(message)
    weights = {weight.name: weight for group in groups for weight in group.weights}
    return {weights[name]: mask for name, mask in masks.items()}, targets


def _of_first_rank(masks: dict[str, Tensor], layers: Sequence[plan.Layer], replicas: Replicas) -> dict[str, Tensor]:
    by_name = {layer.name: layer for layer in resizable(layers) if layer.name in masks}
    whole_masks = Lookup(by_name, lambda layer: layer.whole(masks[layer.name]))
    agreed = dict(masks)
    for name in replicas.differing(whole_masks):
        agreed[name] = by_name[name].stored(replicas.from_rank0(whole_masks[name]).to(masks[name].device))
    return agreed


def _set_limits(group: Group, limits: Mapping[str, Tensor], replicas: Replicas) -> None:
    """Give the group's weights the first rank's ``limits``, where those are below the weights' sizes."""
    agreed = replicas.gather({name: int(most) for name, most in limits.items()})[0]
    for weight in group.weights:
        most = agreed.get(weight.name, weight.shape.numel())
        weight.most_kept = most if most < weight.shape.numel() else None


@torch.no_grad()
def pruning_writes(
    groups: Sequence[Group], masks: Mapping[SparseWeight, Tensor], inners: Sequence[Inner] = ()
) -> list[Write]:
    """The writes that prune the groups' weights by their first ``masks``, and the moments of ``inners`` with them."""
    weights = [weight for group in groups for weight in group.weights]
    writes: list[Write] = [weight.info.restore_empty_rows for weight in weights]
    for group in groups:
        if group.config.rescale:
            writes += [_prepare_rescaling(weight.param, masks[weight]) for weight in group.weights if weight in masks]
    writes += writes_for({weight: weight.prepare_update(mask) for weight, mask in masks.items()}, inners)
    for weight in weights:
        writes += [weight.info.make_safe_to_prune, partial(accept_sparse_entries, weight.info.module, weight.param)]
    return writes


def _prepare_rescaling(param: Tensor, mask: Tensor) -> Write:
    return partial(param.detach().copy_, placed_like(rescale_kept(whole(param), whole(mask)), param))
