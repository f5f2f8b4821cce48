"""The batches of ``regrow prune --speedup``: rows of running text for a causal model, and else separate texts."""

import argparse
import copy
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor

from ...pure.recovery.schedule import batches_needed
from ..host.warning import warn
from .text_file import Passage, check_chat_template, read_passages, read_texts, text_to_tokenize
from .text_rows import check_vocabulary, choose_context, choose_rows

T = TypeVar("T")
Batches: TypeAlias = list[dict[str, Any]]

_TOKENS_IN_A_BATCH = 1024
_MOST_ROWS_IN_A_BATCH = 32
_FEWEST_BATCHES = 5  # so that a fifth of a short text can be held out
_MASKED_SHARE = 0.15  # as in BERT's training


def batches_of_rows(arguments: argparse.Namespace, tokenizer: Any, config: Any) -> tuple[Batches, Tensor]:
    """The batches for a causal model, and the held-out rows for its perplexity."""
    context = choose_context(arguments, config)
    wanted = argparse.Namespace(**vars(arguments) | {"rows": _rows_wanted(arguments, context), "recover": None})
    rows = choose_rows(wanted, read_passages(arguments.text), tokenizer, config)
    if len(rows.calibration) < 2:
        raise ValueError(
            f"{arguments.text} is too short: --speedup needs three rows of {context} tokens. Give a longer text, or a "
            "smaller --context."
        )
    groups = _grouped(_shuffled(list(rows.calibration)), context)
    return [{"input_ids": torch.stack(group), "use_cache": False} for group in groups], rows.held_out


def batches_of_texts(arguments: argparse.Namespace, tokenizer: Any, config: Any, with_masks: bool) -> Batches:
    """Padded batches for a classifier or an encoder. ``with_masks`` hides some tokens, for a masked language model."""
    path, context = arguments.text, choose_context(arguments, config, tokenizer.model_max_length)
    if arguments.test_rows is not None:
        raise ValueError(
            f"--test-rows is for the perplexity of a causal language model, and {arguments.model} is none."
        )
    if tokenizer.pad_token is None:
        raise ValueError(f"The tokenizer of {arguments.model} has no pad_token. Set one, and save it with the model.")
    if context <= tokenizer.num_special_tokens_to_add(pair=True):
        raise ValueError(f"--context is {context}, which leaves no room beside the special tokens.")
    passages = read_texts(path)
    check_chat_template(path, passages, tokenizer)
    if len(passages) < 2:
        raise ValueError(f"{path} has only one text, but two are needed. For this model, each line is one text.")
    if path.suffix.lower() in (".csv", ".tsv"):
        warn(f"Each whole line of {path} is read as one text. If it has other columns, give only that of the texts.")
    tokenizer = copy.deepcopy(tokenizer)  # it would save the truncation among its settings

    def encode(passage: Passage) -> Any:
        options = {"add_special_tokens": not passage.is_chat, "truncation": True, "max_length": context}
        return tokenizer(text_to_tokenize(path, passage, tokenizer), passage.pair, **options)

    texts = [encode(passage) for passage in _shuffled(passages)[: _rows_wanted(arguments, 1)]]
    length = sum(len(text["input_ids"]) for text in texts) // len(texts)
    groups = _grouped(texts[: _rows_wanted(arguments, length)], length)
    batches = [dict(tokenizer.pad(group, return_tensors="pt")) for group in groups]
    generator = torch.Generator().manual_seed(0)
    for ids in (batch["input_ids"] for batch in batches):
        check_vocabulary(ids, config.vocab_size, arguments.model)
        if with_masks and tokenizer.mask_token is not None:
            is_drawn = torch.rand(ids.shape, generator=generator) < _MASKED_SHARE
            ids[is_drawn & ~torch.isin(ids, torch.tensor(tokenizer.all_special_ids))] = tokenizer.mask_token_id
    return batches


def _rows_wanted(arguments: argparse.Namespace, length: int) -> int:
    """By default, enough for the batches that ``compress`` reads of a loader."""
    return arguments.rows or batches_needed(arguments.recover or 0) * _batch_size(length)


def _batch_size(length: int) -> int:
    return min(max(_TOKENS_IN_A_BATCH // max(length, 1), 1), _MOST_ROWS_IN_A_BATCH)


def _grouped(rows: list[T], length: int) -> list[list[T]]:
    size = min(_batch_size(length), max(len(rows) // _FEWEST_BATCHES, 1))
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def _shuffled(rows: list[T]) -> list[T]:
    """A file may be sorted by class or topic. Every run gives the same order."""
    return [rows[index] for index in torch.randperm(len(rows), generator=torch.Generator().manual_seed(0)).tolist()]
