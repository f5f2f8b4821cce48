"""Turn a layer itself into its sparse or dense form, so that its hooks and every reference to it hold."""

import weakref
from collections.abc import Mapping
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ...pure.kernels.layout import SparseLayout
from ..inplace.writes import Write, commit
from ..optimizers.base import params_of
from .base import NOT_COPIED, SAVED_BUFFERS, SparseLayer, buffers_of, plain_weight, stop_recording
from .kept_entries import kept_entries

_REPLACED: "weakref.WeakValueDictionary[int, Tensor]" = weakref.WeakValueDictionary()  # by id
_TRANSPOSED_ATTRIBUTES = ("in_features", "out_features", "transposed", "dense_class")
_SPARSE_ATTRIBUTES = ("values", "was_dense", *SparseLayout._fields, "dense_shape", *NOT_COPIED)


def was_replaced(param: Tensor) -> bool:
    """Whether a conversion has taken ``param`` out of its layer."""
    return id(param) in _REPLACED


@cache  # it is never removed: torch iterates over its global hooks without a lock
def _check_every_step() -> None:
    register_optimizer_step_pre_hook(_refuse_replaced_weights)


@torch.compiler.disable
def _refuse_replaced_weights(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    """An optimizer from before a conversion would go on to train the biases alone."""
    if not _REPLACED:
        return
    if any(was_replaced(param) and param.requires_grad and param.grad is None for param in params_of(optimizer)):
        raise RuntimeError(
            "This optimizer holds weights that to_sparse_layers or to_dense_layers has replaced, and would not train "
            "their layers: make it after converting."
        )


def why_not_replaceable(module: Any) -> str | None:
    """What has been added to ``module`` that its sparse form could not hold, if anything."""
    for name in (*_SPARSE_ATTRIBUTES, "mask", "positions"):
        if hasattr(module, name):
            return f"its layer has an attribute {name!r}, which a sparse layer needs for itself"
    if module.bias is not None and not isinstance(module.bias, nn.Parameter):
        return "its layer's bias is not a parameter"
    return None


def prepare_sparse(module: Any, cls: type[SparseLayer], mask: Tensor) -> Write:
    """Return the write that makes ``module`` an instance of ``cls``. It keeps its attributes, such as ``stride``."""
    weight = module.weight
    positions, values = kept_entries(weight, mask)
    params = {"values": nn.Parameter(values, weight.requires_grad), "bias": module.bias}
    attributes = {}
    if type(module) is not cls.dense_class:  # a linear layer whose weight is (inputs, outputs)
        attributes = dict(zip(_TRANSPOSED_ATTRIBUTES, (*weight.shape, True, type(module)), strict=True))
    return partial(_become, module, cls, weight, ["weight"], params, buffers_of(positions, weight.shape), attributes)


def to_dense_layers(model: nn.Module) -> None:
    """Turn each sparse layer of ``model`` back into the ordinary layer, in place, with zeros for its pruned weights.

    Use it before you move the model to an accelerator or to half precision, or hand it to code without regrow. The
    weights are other parameters afterwards, so make a new optimizer to train on.

    Example:
        >>> from regrow.stateful import SparseLinear, to_dense_layers
        >>> model = torch.nn.Sequential(SparseLinear(torch.eye(3)))
        >>> to_dense_layers(model)
        >>> model[0]
        Linear(in_features=3, out_features=3, bias=False)
    """
    writes: list[Write] = []
    for layer in model.modules():
        if isinstance(layer, SparseLayer):
            writes += [partial(stop_recording, layer), _prepare_dense(layer)]
    commit(writes)


def _prepare_dense(layer: SparseLayer) -> Write:
    params = {"weight": nn.Parameter(plain_weight(layer), layer.values.requires_grad), "bias": layer.bias}
    gone = list(_SPARSE_ATTRIBUTES)
    if layer.transposed:
        gone += _TRANSPOSED_ATTRIBUTES
    return partial(_become, layer, layer.dense_class, layer.values, gone, params, {}, layer.dense_attributes())


def _become(
    layer: nn.Module,
    cls: type[nn.Module],
    old_weight: Tensor,
    gone: list[str],
    params: Mapping[str, nn.Parameter | None],
    buffers: Mapping[str, Tensor],
    attributes: Mapping[str, Any],
) -> None:
    """Make ``layer`` an instance of ``cls``, without the attributes ``gone`` and with the given ones."""
    _check_every_step()
    _REPLACED[id(old_weight)] = old_weight
    old_weight.grad = None
    layer.__class__ = nn.Module  # which has no properties in the way of the names
    for name in (*gone, *params):  # the bias too, so that it comes after the weight again
        if hasattr(layer, name):
            delattr(layer, name)
    layer.__class__ = cls
    vars(layer).update(attributes)
    for name, param in params.items():
        layer.register_parameter(name, param)
    for name, indices in buffers.items():
        layer.register_buffer(name, indices, persistent=name in SAVED_BUFFERS)
