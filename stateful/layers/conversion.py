"""Prune a model, and choose which of its layers become sparse layers."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from ...pure.kernels.cost import Use, is_faster_than_dense
from ...pure.kernels.operators import is_supported
from ..checks import check_flag, check_integer
from ..model.catalog import Catalog
from ..sparsity.config import make_sparsity_optimizer, parse_config
from ..sparsity.optimizer import run_of
from ..sparsity.spec import GroupSpec
from ..tensors import is_sharded
from ..weights import SparseWeight
from ..writes import commit
from .base import SparseLayer
from .replacing import prepare_sparse


@dataclass(frozen=True)
class Conversion:
    """What :func:`to_sparse_layers` chose: the weights that are ``converted``, and why each ``masked`` one is not."""

    converted: tuple[str, ...]
    masked: dict[str, str]

    def __str__(self) -> str:
        lines = [f"{name}: SparseLinear" for name in self.converted]
        return "\n".join([*lines, *(f"{name}: stays masked: {reason}" for name, reason in self.masked.items())])


def _why_masked(module: Any, weight: SparseWeight, spec: GroupSpec, batch_size: int, force: bool) -> str | None:
    param = weight.param
    if type(module) is not nn.Linear or module.weight is not param:
        return f"it is not the weight of a plain nn.Linear, but in a {type(module).__name__}"
    if len(weight.info.names) > 1:
        return f"it is tied to {weight.info.names[1]}"
    if is_sharded(param):
        return "it is sharded"
    if not is_supported(param):
        return f"the kernel takes float32 or float64 on the CPU, not {param.dtype} on {param.device}"
    if reason := spec.why_not_compressed():
        return reason
    use = Use((batch_size, weight.shape[1]), (batch_size, weight.shape[0]))
    if force or is_faster_than_dense(weight.shape.numel(), weight.count(), [use]):
        return None
    return f"dense is faster for {weight.count():,} of {weight.shape.numel():,} weights"


def to_sparse_layers(model: nn.Module, config: Any = None, *, batch_size: int = 128, force: bool = False) -> Conversion:
    """Prune ``model`` as ``config`` says, and make each linear layer a ``SparseLinear`` where that is faster.

    Call it before the optimizer is made, and give ``sparsify`` the same config. Without a config, the zeros that the
    weights have are the masks. ``batch_size`` is how many rows a layer sees at a time; ``force`` ignores speed.
    """
    batch_size, force = check_integer("batch_size", batch_size, 1), check_flag("force", force)
    configs, shared = parse_config({"init_method": "from_zeros"} if config is None else config)
    catalog = Catalog.of(model)
    run = run_of(make_sparsity_optimizer(catalog, list(catalog.infos.values()), configs, shared))
    converted, masked = [], {}
    for group in run.groups:
        for weight in group.weights:
            module: Any = weight.info.module
            if not (isinstance(module, SparseLayer) and module.values is weight.param):
                if reason := _why_masked(module, weight, group.spec, batch_size, force):
                    masked[weight.name] = reason
                    continue
                commit([prepare_sparse(module, weight.mask)])
            converted.append(weight.name)
    return Conversion(tuple(converted), masked)
