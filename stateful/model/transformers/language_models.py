"""Language models: which weight is the head, and how one of Transformers is calibrated and evaluated on a text."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...host.modes import evaluating
from ..adapters.checks import refuse_adapted
from ..catalog import Catalog
from ..info import ParameterInfo

_TOKENS_IN_A_BATCH = 1024


def catalog_for_pruning(model: nn.Module) -> Catalog:
    """The parameters as ``prune`` and ``sensitivity`` select them: a language model's head is dense by default."""
    refuse_adapted(model, "pruning")
    catalog = Catalog.of(model)
    for head in language_model_heads(model, catalog):
        head.by_default = False
    return catalog


def language_model_heads(model: nn.Module, catalog: Catalog) -> list[ParameterInfo]:
    """The weights that give a logit for each token: Transformers names them, and elsewhere their size shows it."""
    infos = catalog.infos.values()
    models: list[Any] = [module for module in model.modules() if hasattr(type(module), "get_output_embeddings")]
    if models:
        named = [one.get_output_embeddings() for one in models]
        named = [getattr(head, "base_layer", head) for head in named]  # inside an adapter's layer
        return [info for info in infos if info.module is not None and info.module in named]
    vocabularies = {module.num_embeddings for module in model.modules() if isinstance(module, nn.Embedding)}
    return [info for info in infos if info.is_output and info.axes.sizes(info.shape)[2] in vocabularies]


def start_of_a_text(tokenizer: Any, sample: str, context: int) -> list[int]:
    """The special tokens, such as BOS, that the tokenizer puts before a text. They must leave room in a row."""
    whole = tokenizer(sample, add_special_tokens=True, verbose=False)["input_ids"]
    bare = tokenizer(sample, add_special_tokens=False, verbose=False)["input_ids"]
    count = next((index for index in range(len(whole)) if whole[index : index + len(bare)] == bare), 0)
    if count >= context:
        raise ValueError(f"A row of {context} tokens has no room for text after the {count} that start each text.")
    return whole[:count]


def batches_of(rows: Tensor) -> list[dict[str, Any]]:
    """The model's keywords, for a few rows at a time."""
    return [{"input_ids": part, "use_cache": False} for part in rows.split(max(_TOKENS_IN_A_BATCH // rows.shape[1], 1))]


def loss_of(model: nn.Module, rows: Tensor) -> Tensor:
    """The mean cross-entropy of each token after the first of its row."""
    logits = model(input_ids=rows, use_cache=False).logits
    return functional.cross_entropy(logits[:, :-1].flatten(0, 1).float(), rows[:, 1:].flatten().to(logits.device))


def perplexity(model: nn.Module, rows: Tensor) -> float:
    """The exponential of the mean loss over ``rows``, taken one at a time, since logits are large."""
    device = next(model.parameters()).device
    with evaluating(model):
        return float(torch.stack([loss_of(model, row[None].to(device)) for row in rows]).mean().exp())
