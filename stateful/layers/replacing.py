"""Turn a layer itself into its sparse or dense form, so that its hooks and every reference to it hold."""

from collections import OrderedDict
from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn

from ..writes import Write, commit
from .base import SAVED_BUFFERS, SparseLayer, stop_recording
from .linear import SparseLinear

_REPLACED = "_replaced_by_regrow"


def was_replaced(param: Tensor) -> bool:
    """Whether a conversion has taken ``param`` out of its layer."""
    return getattr(param, _REPLACED, False)


def prepare_sparse(linear: nn.Linear, mask: Tensor) -> Write:
    """Return the write that makes ``linear`` a :class:`SparseLinear`."""
    sparse = SparseLinear(linear.weight, mask)
    sparse.values.requires_grad_(linear.weight.requires_grad)
    buffers = {name: (indices, name in SAVED_BUFFERS) for name, indices in sparse.named_buffers()}
    params = {"values": sparse.values, "bias": linear.bias}
    return partial(_become, linear, SparseLinear, linear.weight, ["weight"], params, buffers)


def to_dense_layers(model: nn.Module) -> None:
    """Make each ``SparseLinear`` of ``model`` an ``nn.Linear`` again, with zeros where it had no weights."""
    for layer in model.modules():
        if isinstance(layer, SparseLinear):
            stop_recording(layer)
            params = {"weight": nn.Parameter(layer.weight.detach(), layer.values.requires_grad), "bias": layer.bias}
            gone = ["values", *layer.buffers_for(layer.positions())]
            commit([partial(_become, layer, nn.Linear, layer.values, gone, params, {})])


def _become(
    layer: nn.Module,
    cls: type[nn.Module],
    old_weight: Tensor,
    gone: list[str],
    params: Mapping[str, nn.Parameter | None],
    buffers: dict[str, tuple[Tensor, bool]],
) -> None:
    setattr(old_weight, _REPLACED, True)
    layer.__class__ = nn.Module  # which has no properties in the way of the names
    for name in (*gone, *params):  # the bias too, so that it comes after the weight again
        if hasattr(layer, name):
            delattr(layer, name)
    layer.__class__ = cls
    for name, param in params.items():
        layer.register_parameter(name, param)
    for name, (indices, persistent) in buffers.items():
        layer.register_buffer(name, indices, persistent)


def dense_state_dict(model: nn.Module) -> dict[str, Tensor]:
    """Return the ``state_dict`` that ``model`` would have after :func:`to_dense_layers`, without changing it."""
    state_dict = model.state_dict()
    layers = {path: one for path, one in model.named_modules(remove_duplicate=False) if isinstance(one, SparseLayer)}
    dense: Any = OrderedDict()
    vars(dense).update(getattr(state_dict, "__dict__", {}))  # where torch notes the version of each module
    for key, value in state_dict.items():
        path, dot, leaf = key.rpartition(".")
        if path not in layers or leaf in ("weight", "bias"):
            dense[key] = value
        elif leaf == "values":
            dense[f"{path}{dot}weight"] = layers[path].weight.detach()
    return dense
