"""What a masked adapter's ``state_dict`` holds of its base model: a ``WeightRecord`` of each sparse weight."""

from collections.abc import Mapping, MutableMapping
from typing import Any

from torch import Tensor, nn

from ....pure.masks.adapters import WeightRecord, why_not_recorded
from .structure import places_in

KEY = "regrow_masks"
_VERSION = 1
_SAME_BASE = (
    "Load the base model that it was trained on. If prune adjusted the weights, that is the pruned model, and not "
    "the dense one."
)


def entries_of(records: Mapping[str, WeightRecord], prefix: str) -> dict[str, Tensor]:
    """The entries for a ``state_dict``. ``prefix`` is that of PEFT's ``LoraModel``."""
    entries = {}
    for name, record in records.items():
        for field, tensor in record._asdict().items():
            entries[f"{prefix}{KEY}.v{_VERSION}.{name}.{field}"] = tensor.cpu()
    return entries


def pop_records(state: MutableMapping[str, Any], prefix: str) -> dict[str, WeightRecord]:
    """Take the entries of :func:`entries_of` out of ``state``."""
    fields: dict[str, dict[str, Tensor]] = {}
    for key in [key for key in state if key.startswith(f"{prefix}{KEY}.")]:
        version, _, rest = key.removeprefix(f"{prefix}{KEY}.").partition(".")
        if version != f"v{_VERSION}":
            raise ValueError(f"The adapter's masks have the format {version}, which is too new: upgrade regrow.")
        name, _, field = rest.rpartition(".")
        fields.setdefault(name, {})[field] = state.pop(key)
    for name, found in fields.items():
        if found.keys() != set(WeightRecord._fields) or found["bits"].is_floating_point():
            raise ValueError(f"The adapter's mask of {name!r} is damaged.")
    return {name: WeightRecord(**found) for name, found in fields.items()}


def checked_weights(
    base: nn.Module, records: Mapping[str, WeightRecord], state: Mapping[str, Any], prefix: str
) -> dict[str, Tensor]:
    """The recorded weights of ``base``, less those that ``state`` will replace. Refuse another base model."""
    weights: dict[str, Tensor] = dict(base.named_parameters(remove_duplicate=False))
    weights |= {place.plain_name: param for _, param, place in places_in(base) if place.part in ("base", "replaced")}
    replaced = {key.removeprefix(f"{prefix}model.").replace(".base_layer.", ".") for key in state}
    checked = {}
    for name, record in records.items():
        if name not in weights:
            raise ValueError(f"The adapter was trained on a model with {name!r}, which this one lacks. {_SAME_BASE}")
        if weights[name].is_meta or not weights[name].is_floating_point():
            raise ValueError(f"{name!r} is offloaded or quantized, but a masked adapter needs its plain values.")
        if name in replaced:
            continue
        if why := why_not_recorded(record, weights[name].detach()):
            raise ValueError(f"{name!r} {why} than the weight that the adapter was trained on. {_SAME_BASE}")
        checked[name] = weights[name]
    return checked
