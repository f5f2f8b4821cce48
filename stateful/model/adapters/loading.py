"""``load_adapter``: a saved LoRA adapter, under the masks that it was trained with."""

import os
from functools import partial
from typing import Any

from torch import Tensor, nn

from ....pure.checks import check_is_module
from ....pure.masks.adapters import WeightRecord, recorded_mask
from ...host.extras import require
from ...inplace.tensors import mask_
from ...inplace.writes import commit
from .checks import LOAD_WITH_REGROW
from .record import checked_weights, pop_records
from .structure import places_in

_PREFIX = "base_model."


def load_adapter(
    model: nn.Module, path: str | os.PathLike[str], adapter_name: str = "default", *, is_trainable: bool = False
) -> Any:
    """Load a LoRA adapter that was trained under :func:`~regrow.stateful.sparsify`, and return the ``PeftModel``.

    Use it in place of ``PeftModel.from_pretrained``, which refuses such an adapter. The result computes what the
    trained model did, and its ``merge_and_unload()`` keeps the zeros. If ``sparsify`` pruned the base model, it is
    pruned again by the masks that were saved with the adapter. Any other adapter loads as PEFT loads it. See
    :doc:`/guides/adapters`.

    Args:
        model: The base model, which is changed in place, as by PEFT. It may have another dtype than in training.
        path: The folder that ``save_pretrained`` or the Transformers ``Trainer`` wrote, or a name on the Hub.
        adapter_name: What to call the adapter.
        is_trainable: Whether the adapter takes gradients. It stays masked under any optimizer.

    Raises:
        ValueError: If the adapter was trained on other weights than those of ``model``, which is then unchanged.

    Example:
        >>> import copy, tempfile
        >>> from peft import LoraConfig, get_peft_model
        >>> from regrow.stateful import load_adapter, sparsify
        >>> base = torch.nn.Sequential(torch.nn.Linear(8, 8))
        >>> model = get_peft_model(copy.deepcopy(base), LoraConfig(r=2, target_modules=["0"]))
        >>> optimizer = sparsify(model, torch.optim.Adam(model.parameters()), 0.75)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     model.save_pretrained(folder)
        ...     merged = load_adapter(base, folder).merge_and_unload()
        >>> int(merged[0].weight.count_nonzero())
        16
    """
    require("load_adapter", "peft", extra="peft")
    import peft

    from .lora import mask_adapters

    check_is_module(model)
    if any(place.part == "adapter" for _, _, place in places_in(model)):
        raise ValueError(
            "The model has adapters already. Pass the base model, and load further adapters with the load_adapter "
            "method of the result."
        )
    path = os.fspath(path)
    config: Any = peft.PeftConfig.from_pretrained(path)
    load = partial(peft.PeftModel.from_pretrained, model, path, adapter_name, is_trainable, config)
    if getattr(config, "init_lora_weights", None) != LOAD_WITH_REGROW:
        return load()

    state = peft.load_peft_weights(path, device="cpu")
    records = pop_records(state, _PREFIX)
    if not records:
        raise ValueError(f"The adapter in {path!r} was trained under masks, but its file no longer holds them.")
    weights = checked_weights(model, records, state, _PREFIX)
    config.init_lora_weights = True
    wrapped = load(strict_adapter_check="ignore")  # a plain LoraModel has no place for the masks
    writes = [partial(_prune, weight, records[name]) for name, weight in weights.items()]
    commit([*writes, partial(mask_adapters, wrapped.base_model, records)])
    wrapped.load_adapter(path, adapter_name, is_trainable)  # again, now with PEFT's check of the keys
    return wrapped


def _prune(weight: Tensor, record: WeightRecord) -> None:
    mask_([weight.detach()], recorded_mask(record, weight))
