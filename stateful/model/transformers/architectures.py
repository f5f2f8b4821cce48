"""The class that a pretrained text model was saved from."""

from typing import Any

import transformers

_CLASSIFIERS = ("ForSequenceClassification", "ForTokenClassification")
_MASKED_MODELS = ("ForMaskedLM", "ForPreTraining")


def text_model_class(name: str, config: Any, is_for_embeddings: bool) -> Any:
    """The class that the config names. One that needs more than plain text is refused."""
    class_name = (config.architectures or [""])[0]
    found = getattr(transformers, class_name, None)
    if found is None:
        raise ValueError(
            f"The config of {name} names no class of Transformers: its 'architectures' is {config.architectures}."
        )
    # The config of an embedding model may still name the language model that it was trained from.
    if is_for_embeddings and (found.can_generate() or fills_masks(found)):
        found = transformers.MODEL_MAPPING[type(config)]
    if config.is_encoder_decoder:
        takes_text = class_name.endswith((*_CLASSIFIERS, "EncoderModel"))
    else:
        takes_text = found.can_generate() or class_name.endswith((*_CLASSIFIERS, *_MASKED_MODELS, "Model"))
    if not takes_text or found.main_input_name != "input_ids":
        raise ValueError(
            f"{name} is a {class_name}, and not a causal language model, a text classifier or an encoder. Compress "
            "it in Python, with regrow.compress(model, batches, speedup=2)."
        )
    return found


def fills_masks(model_class: Any) -> bool:
    return model_class.__name__.endswith(_MASKED_MODELS)
