"""LoRA that keeps zeros, as a variant of PEFT's layers. Pickles of masked models name these classes and hooks."""

import copy
from collections.abc import Collection, Iterator
from typing import Any

import torch
from peft import LoraModel
from peft.tuners.lora.layer import LoraVariant
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ....pure.masks.adapters import masked_update, record_of, recorded_mask, with_update
from ...host.warning import warn
from . import record
from .checks import LOAD_WITH_REGROW, check_layer, check_lora_config, fills_zeros
from .structure import Place, places_in


class MaskedLora(LoraVariant):
    """One adapter of one layer, which adds ``B A`` only where the layer's weight is not zero."""

    def supports_lora_conversion(self) -> bool:
        return False

    @staticmethod
    def forward(module: Any, active_adapter: str, x: Tensor, result: Tensor, **_: Any) -> Tensor:
        lora_a, lora_b = module.lora_A[active_adapter], module.lora_B[active_adapter]
        scaling = module.scaling[active_adapter]
        is_linear = isinstance(lora_a, nn.Linear)

        def multiply(x: Tensor, weight: Tensor, a: Tensor, b: Tensor) -> Tensor:
            update = masked_update(weight.T if _is_transposed(module) else weight, a, b, scaling).to(x.dtype)
            if is_linear:
                return nn.functional.linear(x, update)
            return torch.func.functional_call(lora_a, {"weight": update}, x)  # it has the layer's stride and padding

        # The update is as large as the weight, so the backward pass computes it again and nothing keeps it.
        x = module.lora_dropout[active_adapter](x).to(result.dtype)
        operands = x, module.base_layer.weight, lora_a.weight, lora_b.weight
        result = result + checkpoint(multiply, *operands, use_reentrant=False, preserve_rng_state=False)
        if lora_b.bias is not None:
            result = result + scaling * lora_b.bias.reshape(-1, *[1] * (lora_b.weight.dim() - 2))
        return result

    @staticmethod
    def merge_safe(module: Any, active_adapter: str, orig_weight: Tensor) -> Tensor:
        return _with_adapter(module, active_adapter, orig_weight, sign=1)

    @staticmethod
    def merge_unsafe(module: Any, active_adapter: str, orig_weight: Tensor) -> None:
        orig_weight.data.copy_(_with_adapter(module, active_adapter, orig_weight, sign=1))

    @staticmethod
    def unmerge(module: Any, active_adapter: str, orig_weight: Tensor) -> Tensor:
        return _with_adapter(module, active_adapter, orig_weight, sign=-1)


def _is_transposed(layer: nn.Module) -> bool:
    return getattr(layer, "fan_in_fan_out", False)


@torch.no_grad()
def _with_adapter(layer: Any, adapter: str, weight: Tensor, sign: int) -> Tensor:
    dtype = torch.promote_types(weight.dtype, torch.float32)
    a, b = layer.lora_A[adapter].weight.to(dtype), layer.lora_B[adapter].weight.to(dtype)
    weight = weight.T if _is_transposed(layer) else weight
    total = with_update(weight, masked_update(weight, a, b, sign * layer.scaling[adapter]))
    return total.T if _is_transposed(layer) else total


class SparseLoraModel(LoraModel):
    """What :func:`mask_adapters` turns a ``LoraModel`` into, so that the adapters that come later are masked too."""

    sparse_names: frozenset[str]  # of the base model's sparse weights, as it called them before it was wrapped

    def inject_adapter(self, model: nn.Module, adapter_name: str, *args: Any, **kwargs: Any) -> None:
        config: Any = copy.copy(self.peft_config[adapter_name])
        check_lora_config(adapter_name, config)
        if config.init_lora_weights == LOAD_WITH_REGROW:
            config.init_lora_weights = True
        self.peft_config[adapter_name] = config
        super().inject_adapter(model, adapter_name, *args, **kwargs)
        try:
            for weight, place in _sparse_weights(self):
                check_layer(place.plain_name, weight, place)
        except ValueError:
            self.delete_adapter(adapter_name)
            raise
        mask_adapters(self, ())


def mask_adapters(tuner: Any, names: Collection[str]) -> None:
    """Mask all adapters of the base weights with these ``names``, and have them saved with their masks."""
    if not isinstance(tuner, SparseLoraModel):
        tuner.sparse_names = frozenset()
        tuner.add_module(record.KEY, nn.Module())  # PEFT saves the entries under the name of any child
        tuner.register_state_dict_post_hook(_save_masks)
        tuner.register_load_state_dict_pre_hook(_check_masks)
        tuner.__class__ = SparseLoraModel
    tuner.sparse_names |= set(names)
    for _, place in _sparse_weights(tuner):
        if fills_zeros(place):
            layer: Any = place.adapter_layer
            layer.lora_variant.update(dict.fromkeys(layer.lora_A, MaskedLora()))
    for adapter, config in tuner.peft_config.items():
        tuner.peft_config[adapter] = copy.copy(config)  # the user may make another model from the original
        tuner.peft_config[adapter].init_lora_weights = LOAD_WITH_REGROW


def _sparse_weights(tuner: SparseLoraModel) -> Iterator[tuple[Tensor, Place]]:
    for _, param, place in places_in(tuner):
        if place.part in ("base", "replaced") and place.plain_name in tuner.sparse_names:
            yield param, place


def _save_masks(tuner: SparseLoraModel, state: dict[str, Any], prefix: str, _: Any) -> None:
    records = {}
    for weight, place in _sparse_weights(tuner):
        weight = weight.detach()
        for adapter in getattr(place.adapter_layer, "merged_adapters", ()):
            weight = MaskedLora.unmerge(place.adapter_layer, adapter, weight)
        records[place.plain_name] = record_of(weight)
    state.update(record.entries_of(records, prefix))


def _check_masks(tuner: SparseLoraModel, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Before anything is loaded, refuse an adapter that was trained on other base weights."""
    records = record.pop_records(state, prefix)
    if not records:
        if any(key.startswith(prefix) and ".lora_B." in key for key in state):
            warn("This adapter was saved without masks. It now computes under the model's, which changes its outputs.")
        return
    differing = records.keys() ^ tuner.sparse_names
    for name, weight in record.checked_weights(tuner, records, state, prefix).items():
        if weight.detach().masked_fill(recorded_mask(records[name], weight), 0).any():
            differing.add(name)
    if differing:
        raise ValueError(
            f"The adapter was trained under another mask of {min(differing)!r} than this model has. Give sparsify the "
            "config that the adapter had, or load it onto a base model of its own with regrow.load_adapter."
        )
