"""Refuse adapters that would fill in the zeros of a sparse weight."""

import dataclasses
from typing import Any

from torch import Tensor, nn

from ....pure.checks import listed
from ...inplace.tensors import is_sharded
from .structure import Place, is_peft, places_in

_KEEP_ZEROS = ("IA3Layer", "HiraLayer", "BeftLayer")  # they multiply a weight, or change only the bias
_LORA_LAYERS = [f"peft.tuners.lora.layer.{name}" for name in ("Linear", "Conv1d", "Conv2d", "Conv3d")]
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal", "nora")  # the others rewrite the base weights
LOAD_WITH_REGROW = "This adapter was trained under masks: load it with regrow.load_adapter(base_model, folder)."
"""The ``init_lora_weights`` of a masked adapter. PEFT does not know it, so it refuses the adapter and prints this."""


def fills_zeros(place: Place) -> bool:
    """Whether an adapter adds to the base parameter at ``place``."""
    return place.part == "base" and place.adapter_layer is not None and not is_peft(place.adapter_layer, *_KEEP_ZEROS)


def is_lora(tuner: nn.Module | None) -> bool:
    """Whether it is plain or masked LoRA. AdaLoRA's model is a subclass too."""
    return is_peft(tuner, "LoraModel") and not is_peft(tuner, "AdaLoraModel")


def refuse_adapted(model: nn.Module, caller: str) -> None:
    """For a function that changes weights without regard to their adapters."""
    if names := [name for name, _, place in places_in(model) if fills_zeros(place)]:
        raise ValueError(
            f"{listed(names)} have adapters, which {caller} cannot take into account. Do this before get_peft_model, "
            "or after merge_and_unload. To train LoRA on a pruned model, use sparsify."
        )


def check_layer(name: str, weight: Tensor, place: Place) -> None:
    """Refuse to make ``weight`` sparse, unless its adapters keep zeros or can be masked."""
    if not fills_zeros(place):
        return
    layer: Any = place.adapter_layer
    kind = f"{type(layer).__module__}.{type(layer).__name__}"
    why = None
    if kind not in _LORA_LAYERS:
        why = f"it is a {kind}, and only LoRA on linear layers and convolutions can be masked"
    elif place.tuner is None:
        why = "this model is no PeftModel, which would save the masks. Pass the model that get_peft_model returns"
    elif not is_lora(place.tuner):
        why = f"it belongs to a {type(place.tuner).__name__}, and only those of a LoraModel can be masked"
    elif layer.base_layer.weight is not weight:
        why = "the layer computes its weight, as a sparse or parametrized one does"
    elif getattr(layer.base_layer, "groups", 1) > 1:
        why = "PEFT cannot merge into a grouped convolution"
    elif is_sharded(weight):
        why = "the weight is sharded"
    elif not weight.is_meta and not weight.any():
        why = "the weight is all zero, so a masked adapter would learn nothing"
    if why is not None:
        raise ValueError(f"The adapter of {name!r} cannot keep zeros: {why}. To leave the weight dense, exclude it.")


def check_lora_config(adapter: str, config: Any) -> None:
    """Refuse the settings with which LoRA computes anything but ``W + B A`` from the base model's ``W``."""
    variants = [field.name for field in dataclasses.fields(config) if field.metadata.get("is_lora_variant")]
    unusual = [key for key in (*variants, "layer_replication") if getattr(config, key)]
    if config.init_lora_weights not in (*_PLAIN_INITS, LOAD_WITH_REGROW):
        unusual.append("init_lora_weights")
    if unusual:
        raise ValueError(
            f"The adapter {adapter!r} has {unusual[0]}={getattr(config, unusual[0])!r}, with which it cannot keep "
            "zeros. Leave that out of its LoraConfig."
        )
