"""Sparse base weights under PEFT's adapters: which are selected, and what must hold for them."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from ...pure.checks import listed
from ...pure.config import ParsedConfig
from ..host.extras import require
from ..host.warning import warn
from ..inplace.tensors import local
from ..inplace.writes import Write
from ..model.adapters.checks import check_layer, check_lora_config, is_lora
from ..model.adapters.structure import places_in
from ..model.catalog import Catalog
from ..model.transformers.language_models import language_model_heads
from .selection import Selection


def leave_head_dense(catalog: Catalog, base_weights: Collection[Tensor], configs: Sequence[ParsedConfig]) -> None:
    """As ``prune`` does, spare a language model's head, which cannot recover while it is frozen."""
    if catalog.model is None or not base_weights or all(config.init_method == "from_zeros" for config in configs):
        return
    for head in language_model_heads(catalog.model, catalog):
        if head.param in base_weights and not head.param.requires_grad:
            head.by_default = False


def prepare_adapters(selection: Selection) -> list[Write]:
    """The writes that mask the adapters of the selected weights. Refuse what cannot keep their zeros."""
    if (model := selection.catalog.model) is None:
        return []
    configs = {info.param: config for config, infos in selection.groups for info in infos}
    tuners: dict[nn.Module, set[Tensor]] = {}
    for name, param, place in places_in(model):
        if param in configs and place.part == "base":
            _check_config(configs[param], name, param)
            check_layer(name, param, place)
            if getattr(place.adapter_layer, "merged", False):
                raise ValueError(f"An adapter is merged into {name!r}: call unmerge_adapter() first.")
            if place.tuner is not None and is_lora(place.tuner):
                tuners.setdefault(place.tuner, set()).add(param)
    return [_prepare_lora(tuner, weights) for tuner, weights in tuners.items()]


def _check_config(config: ParsedConfig, name: str, weight: Tensor) -> None:
    if config.units is not None:
        raise ValueError(
            "The pattern 'units' does not work under adapters. Prune and shrink the model before get_peft_model."
        )
    for key in ("algorithm", "rescale", "scale_lr"):
        if getattr(config, key) and not weight.requires_grad:
            raise ValueError(
                f"{key} is set, but {name!r} is a frozen base weight: it does not train, and is not saved with the "
                f"adapter, so it can only have a fixed mask. Leave {key} out, or use it before get_peft_model."
            )


def _prepare_lora(tuner: Any, weights: set[Tensor]) -> Write:
    require("LoRA under masks", "peft", extra="peft")
    from ..model.adapters.lora import mask_adapters

    for adapter, config in tuner.peft_config.items():
        check_lora_config(adapter, config)
    names = [place.plain_name for _, param, place in places_in(tuner) if param in weights and place.part == "base"]
    return partial(mask_adapters, tuner, names)


@contextlib.contextmanager
def warning_of_unsaved_zeros(model: nn.Module, selection: Selection) -> Iterator[None]:
    """Warn if the block prunes base weights under adapters whose folder holds no masks."""
    selected = {info.param for _, infos in selection.groups for info in infos}
    watched = {}
    for name, param, place in places_in(model):
        if param in selected and place.part == "base" and not is_lora(place.tuner) and not param.is_meta:
            watched[name] = param, int(local(param).count_nonzero())
    yield
    if names := [name for name, (param, before) in watched.items() if local(param).count_nonzero() < before]:
        warn(
            f"sparsify has pruned {listed(names)}, which this kind of adapter does not save. It will need the pruned "
            "base model, so save that too, or the merged one."
        )
