"""Rows of tokens for a causal language model, which are spread over the text."""

import argparse
import math
from bisect import bisect_right
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...pure.recovery.schedule import batches_needed
from ..model.transformers.language_models import start_of_a_text
from ..training.distributed import world_size
from .text_file import Passage, check_chat_template, text_to_tokenize

_CONTEXT = 256
_ROWS = 64
_TEST_ROWS = 32


class Rows(NamedTuple):
    """The rows of tokens of all ranks."""

    calibration: Tensor
    recovery: Tensor
    held_out: Tensor


def choose_rows(arguments: argparse.Namespace, passages: list[Passage], tokenizer: Any, config: Any) -> Rows:
    """Rows for calibration and recovery from the first four fifths of the text, and held-out rows from the last."""
    context = choose_context(arguments, config)
    to_calibrate, to_test = arguments.rows or _ROWS, arguments.test_rows or _TEST_ROWS
    to_recover = 0 if arguments.recover is None else batches_needed(arguments.recover) * world_size()
    fifth = max(math.ceil((to_calibrate + to_recover) / 4), to_test)
    rows = _Tokens(arguments.text, passages, tokenizer, context).rows(5 * fifth)
    if len(rows) < 2:
        raise ValueError(
            f"{arguments.text} is too short: it needs two rows of {context} tokens, to calibrate on one and hold one "
            "out. Give a longer text, or a smaller --context."
        )
    check_vocabulary(rows, config.vocab_size, arguments.model)
    first, last = rows.tensor_split([len(rows) - max(len(rows) // 5, 1)])
    calibrates = _spread(to_calibrate, len(first))
    # Pruning has fitted the weights to its own rows, so recovery takes those only if the text has too few others.
    others = first[~calibrates]
    recovery = others if 2 * len(others) >= to_recover else first
    return Rows(first[calibrates], recovery, last[_spread(to_test, len(last))])


def choose_context(arguments: argparse.Namespace, config: Any, longest: float = math.inf) -> int:
    """The most tokens in a row. The model takes no more than its config says, and no more than ``longest``."""
    positions = getattr(config, "max_position_embeddings", None)
    if isinstance(positions, int) and positions > 0:
        longest = min(longest, positions)
    context = int(arguments.context or min(_CONTEXT, longest))
    if context > longest:
        raise ValueError(f"--context is {context}, but {arguments.model} takes at most {longest} tokens.")
    return context


def check_vocabulary(ids: Tensor, vocab_size: int, name: str) -> None:
    if (ids >= vocab_size).any():
        raise ValueError(
            f"The tokenizer of {name} gives the token id {int(ids.max())}, but the model's vocabulary has "
            f"only {vocab_size} tokens. Save the model's own tokenizer with it."
        )


def _spread(count: int, total: int) -> Tensor:
    """Flags for at most ``count`` of ``total`` rows, evenly spaced."""
    count = min(count, total)
    return torch.isin(torch.arange(total), torch.arange(count) * total // count)


class _Tokens:
    """The tokens of a file. A passage is tokenized only when a row needs it."""

    def __init__(self, path: Path, passages: list[Passage], tokenizer: Any, context: int) -> None:
        self._path = path
        self._passages = passages
        self._tokenizer = tokenizer
        self._start = start_of_a_text(tokenizer, "A text", context)
        self._length = context - len(self._start)
        check_chat_template(path, passages, tokenizer)

    def rows(self, count: int) -> Tensor:
        """At most ``count`` rows that do not overlap. They are evenly spaced, or adjacent if the text is short."""
        offsets = [0, *accumulate(len(passage.content) for passage in self._passages)]
        rows = []
        tokens: list[int] = []
        unread = 0  # the index of the next passage
        for number in range(count):
            offset = number * offsets[-1] // count
            index = bisect_right(offsets, offset) - 1
            if index >= unread:  # skip ahead, to about that character
                tokens = self._tokenize(index)
                del tokens[: len(tokens) * (offset - offsets[index]) // len(self._passages[index].content)]
                unread = index + 1
            tokens = self._without_start(tokens)
            while len(tokens) < self._length and unread < len(self._passages):
                tokens = self._without_start(tokens + self._tokenize(unread))
                unread += 1
            if len(tokens) < self._length:
                break
            rows.append(self._start + tokens[: self._length])
            del tokens[: self._length]
        return torch.tensor(rows, dtype=torch.int64)

    def _tokenize(self, index: int) -> list[int]:
        """A record starts as a text does. If no token marks that, EOS parts it from a text before it."""
        passage = self._passages[index]
        text = text_to_tokenize(self._path, passage, self._tokenizer)
        tokens: list[int] = self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        if passage.record_line is None:
            return tokens
        if self._start:
            return self._start + self._without_start(tokens)
        follows_text = index > 0 and not self._passages[index - 1].is_chat
        if follows_text and self._tokenizer.eos_token_id is not None:
            return [self._tokenizer.eos_token_id, *tokens]
        return tokens

    def _without_start(self, tokens: list[int]) -> list[int]:
        while self._start and tokens[: len(self._start)] == self._start:
            tokens = tokens[len(self._start) :]
        return tokens
