"""Turn a model's linear layers into ``SparseLinear`` where that is faster, and back."""

from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ...pure.linear import serves
from ..checks import check_flag, check_integer
from ..sparse_linear import SparseLinear, make_dense, make_sparse
from ..tensors import is_sharded
from .budget import Budget, why_not_sparse_layer
from .bystanders import unwatch
from .catalog import catalog, join
from .config import RETIRED, make_sparsity_optimizer, parse
from .slots import Slot

# The cost of a forward and backward pass, in dense weights for one sample; fitted with tests/benchmarks/layer.py.
# A model, not a timing, decides, so that every rank and every resumed run converts the same layers. For the same
# reason, other numbers here need a migration: a checkpoint fits only the layers that its run converted.
_PER_KEPT_WEIGHT = 2.5
_PER_FEATURE = 55.0
_PER_CALL = 2e6
_PER_KEPT_WEIGHT_AND_CALL = 20.0


@dataclass(frozen=True)
class Conversion:
    """What :func:`to_sparse_layers` chose: the weights that are ``converted``, and why each ``masked`` one is not."""

    converted: tuple[str, ...]
    masked: dict[str, str]

    def __str__(self) -> str:
        lines = [f"{name}: SparseLinear" for name in self.converted]
        return "\n".join([*lines, *(f"{name}: stays masked: {reason}" for name, reason in self.masked.items())])


def _why_masked(slot: Slot, budget: Budget, batch_size: int, force: bool) -> str | None:
    module = slot.entry.owner and slot.entry.owner()
    if type(module) is not nn.Linear or module.weight is not slot.param:
        return f"it is not the weight of a plain nn.Linear, but in a {type(module).__name__}"
    if len(slot.entry.names) > 1:
        return f"it is tied to {slot.entry.names[1]}"
    if is_sharded(slot.param):
        return "it is sharded"
    if not serves(slot.param):
        return f"the kernel takes float32 or float64 on the CPU, not {slot.param.dtype} on {slot.param.device}"
    if reason := why_not_sparse_layer(budget.group):
        return reason
    size, kept = slot.shape.numel(), slot.kept()
    call = _PER_CALL + _PER_KEPT_WEIGHT_AND_CALL * kept
    cost = _PER_KEPT_WEIGHT * kept + _PER_FEATURE * sum(slot.shape) + call / batch_size
    return None if force or cost < size else f"dense is faster for {kept:,} of {size:,} weights"


def to_sparse_layers(model: nn.Module, config: Any = None, *, batch_size: int = 128, force: bool = False) -> Conversion:
    """Prune ``model`` as ``config`` says, and make each linear layer a ``SparseLinear`` where that is faster.

    Call it before the optimizer is made, and give ``sparsify`` the same config. Without a config, the zeros that the
    weights have are the masks. ``batch_size`` is how many rows a layer sees at a time; ``force`` ignores speed.
    """
    batch_size, force = check_integer("batch_size", batch_size, 1), check_flag("force", force)
    rules, shared = parse({"init_method": "from_zeros"} if config is None else config)
    entries = catalog(model)
    engine = make_sparsity_optimizer(model, rules, shared, entries, entries)._engine
    unwatch(engine)
    converted, masked = [], {}
    for budget in engine.budgets:
        for slot in budget.slots:
            if slot.entry.layer is None and (reason := _why_masked(slot, budget, batch_size, force)):
                masked[slot.name] = reason
                continue
            if slot.entry.layer is None:
                make_sparse(slot.entry.owner(), slot.copy_mask())  # type: ignore[arg-type,misc]
                setattr(slot.param, RETIRED, True)
            converted.append(slot.name)
    return Conversion(tuple(converted), masked)


def to_dense_layers(model: nn.Module) -> None:
    """Make each ``SparseLinear`` of ``model`` an ``nn.Linear`` again, with zeros where it had no weights."""
    for module in model.modules():
        if isinstance(module, SparseLinear):
            setattr(module.values, RETIRED, True)
            make_dense(module)


def dense_state_dict(model: nn.Module) -> dict[str, Tensor]:
    """Return the ``state_dict`` that ``model`` would have after :func:`to_dense_layers`, which it is spared."""
    state_dict = model.state_dict()
    layers = {
        path: layer for path, layer in model.named_modules(remove_duplicate=False) if isinstance(layer, SparseLinear)
    }
    dense: Any = OrderedDict()
    dense._metadata = getattr(state_dict, "_metadata", None)
    for key, value in state_dict.items():
        path, _, leaf = key.rpartition(".")
        if path not in layers or leaf == "bias":
            dense[key] = value
        elif leaf == "values":
            dense[join(path, "weight")] = layers[path].weight.detach()
    return dense
