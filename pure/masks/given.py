"""First masks that regrow does not choose: the weights' own zeros, masks by name, or those of a user's function."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from ..algorithms import Algorithm
from ..scalars import is_readable
from .budgets.limits import INCIDENTAL_ZEROS
from .candidates import MaskedLayer
from .checks import as_mask, check_mask_shape, has_pattern
from .selection.kernel import count_true


def given_masks(
    layers: Sequence[MaskedLayer], method: Any, algorithm: Algorithm | None, targets: Mapping[str, float]
) -> dict[str, Tensor]:
    """The checked masks of an ``init_method``. A function is given each layer's sparsity in ``targets``."""
    masks = {}
    for layer in layers:
        weight = layer.dense_weight()
        mask = _given_mask(layer, weight, method, targets.get(layer.name))
        if is_readable(mask) and is_readable(weight) and weight.any():
            _check_given_mask(layer, mask, algorithm, targets.get(layer.name))
        masks[layer.name] = layer.stored(mask)
    return masks


def check_sparse_enough(
    layers: Sequence[MaskedLayer], masks: Mapping[str, Tensor], targets: Mapping[str, float]
) -> None:
    """Refuse ``masks`` that together keep more than ``targets`` allow. Layers that are all zero do not count."""
    size, kept, allowed = 0, 0, 0.0
    for layer in layers:
        if layer.dense_weight().any():
            size += layer.shape.numel()
            kept += count_true(layer.whole(masks[layer.name]))
            allowed += (1 - targets[layer.name]) * layer.shape.numel()
    if kept > allowed + INCIDENTAL_ZEROS * size + len(layers):  # each layer's count is rounded
        raise ValueError(
            f"sparsity is {1 - allowed / size:.6g}, but the masks that init_method adopts have {1 - kept / size:.6g}, "
            "and without an algorithm they never change. Leave out sparsity to keep them, or init_method to prune more."
        )


def _given_mask(layer: MaskedLayer, weight: Tensor, method: Any, sparsity: float | None) -> Tensor:
    if isinstance(method, Mapping):
        if layer.name not in method:
            raise ValueError(f"init_method has no mask for {layer.name!r}: add one, or name the weight in exclude.")
        given = method[layer.name]
    elif callable(method):
        given = method(weight, sparsity)
    else:
        given = (weight != 0) | ~weight.any()  # a layer that is all zero is new, not pruned
    check_mask_shape(given, layer.name, layer.shape, "init_method")
    return as_mask(layer.whole(given), layer.name, "init_method").clone()


def _check_given_mask(layer: MaskedLayer, mask: Tensor, algorithm: Algorithm | None, sparsity: float | None) -> None:
    may_grow = algorithm is not None and (algorithm.grow is not None or algorithm.latent)
    if not mask.any() and not may_grow and sparsity != 1:
        raise ValueError(
            f"The first mask of {layer.name!r} keeps no weight, so no signal would pass there. In a mask, True keeps."
        )
    on_its_way = algorithm is not None and algorithm.prunes and has_pattern(mask, layer.pattern, still_pruning=True)
    if not on_its_way and not has_pattern(mask, layer.pattern):
        raise ValueError(
            f"The first mask of {layer.name!r} does not have the pattern {layer.pattern}. Leave the pattern out, or "
            "leave init_method out to prune to it."
        )
