"""``save_pretrained`` writes some models under older names, or with their weights split or joined. This undoes that."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any


def in_the_models_form(model: Any, saved: Mapping[str, Any], file: Path | None) -> Mapping[str, Any]:
    """``saved`` as ``from_pretrained`` would convert it, whatever its shapes. What has no place keeps its name."""
    own = model.state_dict()
    is_pretrained = file and file.name.startswith("model.safetensors") and file.with_name("config.json").is_file()
    if not is_pretrained and saved.keys() <= own.keys():
        return saved

    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    transforms = get_model_conversion_mapping(model)
    renamings = [one for one in transforms if isinstance(one, loading.WeightRenaming)]
    converters = [one for one in transforms if isinstance(one, loading.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    state: dict[str, Any] = {}
    pending: dict[str, Any] = {}
    for name in sorted(saved, key=loading.dot_natural_key):
        target, pattern = loading.rename_source_key(name, renamings, converters, model.base_model_prefix, own)
        if target not in own or target in state:
            state[name] = saved[name]
        elif pattern is None:
            state[target] = saved[name]
        else:
            converter = pending.setdefault(target, copy.deepcopy(by_pattern[pattern]))
            converter.add_tensor(target, name, pattern, saved[name])
    try:
        config = model.config
        if file and is_pretrained and pending:  # some conversions count the heads
            config = type(config).from_pretrained(file.parent)
        for target, converter in pending.items():
            for name, value in converter.convert(target, model=model, config=config).items():
                state[name] = value[0] if isinstance(value, list) else value
    except Exception as error:  # each conversion raises its own
        raise ValueError(f"Transformers cannot convert the saved weights for {type(model).__name__}: {error}") from None
    constants = getattr(model, "_keys_to_ignore_on_save", None) or ()
    return {name: own[name] for name in constants if name in own} | state
