"""The text of ``regrow prune``: read plain text or JSON Lines, and tokenize rows that are spread over the file."""

import argparse
import json
import math
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate, chain
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...pure.recovery.schedule import batches_needed
from ..model.transformers.language_models import start_of_a_text
from ..training.distributed import world_size

_CONTEXT = 256
_PASSAGE_LENGTH = 2000  # characters
_PASSAGE = re.compile(rf".{{1,{_PASSAGE_LENGTH}}}\S{{0,100}}", re.DOTALL)  # it goes on to the end of a word
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # bytes that are not UTF-8 are read as such surrogates
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_WHAT_A_RECORD_IS = (
    'Each line must be one record, such as {"text": "..."} or {"messages": [{"role": "user", "content": "..."}]}.'
)


class Passage(NamedTuple):
    """A part of the file that is tokenized by itself: some text, or the JSON of one chat."""

    content: str
    record_line: int | None = None  # the number of its line, if it is the start of a record
    is_chat: bool = False


class Rows(NamedTuple):
    """The rows of tokens of all ranks."""

    calibration: Tensor
    recovery: Tensor
    held_out: Tensor


def read_passages(path: Path) -> list[Passage]:
    """Read and check the whole file. It is JSON Lines if its name says so, or if its first line is a record."""
    lines = _lines(path)
    first = next(((number, line) for number, line in lines if line.strip()), (1, ""))
    lines = chain([first], lines)
    if path.suffix.lower() in _JSON_SUFFIXES or _is_record(first[1]):
        passages = list(_passages_of_records(path, lines))
    else:
        passages = list(_passages_of_text(lines))
    if not any(passage.content.strip() for passage in passages):
        raise ValueError(f"{path} has no text.")
    return passages


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, line in enumerate(file, 1):
            if found := _NOT_TEXT.search(line):
                index, byte = len(line[: found.start()].encode()), found[0].encode(errors="surrogateescape")
                raise ValueError(f"{path} is not UTF-8 text: byte {index} of line {number} is 0x{byte.hex()}.")
            yield number, line


def _passages_of_text(lines: Iterable[tuple[int, str]]) -> Iterator[Passage]:
    rest = ""
    for _, line in lines:
        rest += line
        if len(rest) > _PASSAGE_LENGTH:
            *whole, rest = _PASSAGE.findall(rest)
            yield from map(Passage, whole)
    if rest:
        yield Passage(rest)


def _passages_of_records(path: Path, lines: Iterable[tuple[int, str]]) -> Iterator[Passage]:
    for number, line in lines:
        if not line.strip():
            continue
        try:
            text = _text_of_record(line)
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}. {_WHAT_A_RECORD_IS}") from None
        if text is None:
            yield Passage(line, number, is_chat=True)
        elif text.strip():
            first, *others = _PASSAGE.findall(text)
            yield Passage(first, number)
            yield from map(Passage, others)


def _is_record(line: str) -> bool:
    try:
        _text_of_record(line)
    except ValueError:
        return False
    return True


def _text_of_record(line: str) -> str | None:
    """The record's ``text``, or ``None`` if it is a chat. Anything else is an error."""
    try:
        record = json.loads(line.rstrip())
    except json.JSONDecodeError as error:
        raise ValueError(f"this is not JSON ({error.msg}: column {error.colno})") from None
    except RecursionError:
        raise ValueError("this is nested too deeply") from None
    if not isinstance(record, dict):
        raise ValueError("this is not a JSON object")
    text, messages = record.get("text"), record.get("messages")
    if messages and not text:
        if not isinstance(messages, list) or not all(map(_is_message, messages)):
            raise ValueError("'messages' is not a list of objects with a 'role' and a 'content'")
        return None
    if "text" not in record:
        raise ValueError(f"the record has no 'text' and no 'messages' to read. Its keys are {list(record)}")
    if not isinstance(text, str):
        raise ValueError("'text' is not a string")
    return text


def _is_message(message: Any) -> bool:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        return False
    return isinstance(message.get("content"), str | list) or bool(message.get("tool_calls"))


def choose_rows(arguments: argparse.Namespace, passages: list[Passage], tokenizer: Any, config: Any) -> Rows:
    """Rows for calibration and recovery from the first four fifths of the text, and held-out rows from the last."""
    longest = getattr(config, "max_position_embeddings", None)
    if not isinstance(longest, int) or longest <= 0:
        longest = math.inf
    context = int(arguments.context or min(_CONTEXT, longest))
    if context > longest:
        raise ValueError(f"--context is {context}, but {arguments.model} takes at most {longest} tokens.")
    to_recover = 0 if arguments.recover is None else batches_needed(arguments.recover) * world_size()
    fifth = max(math.ceil((arguments.rows + to_recover) / 4), arguments.test_rows)
    rows = _Tokens(arguments.text, passages, tokenizer, context).rows(5 * fifth)
    if len(rows) < 2:
        raise ValueError(
            f"{arguments.text} is too short: it needs two rows of {context} tokens, to calibrate on one and hold one "
            "out. Give a longer text, or a smaller --context."
        )
    if rows.max() >= config.vocab_size:
        raise ValueError(
            f"The tokenizer of {arguments.model} gives the token id {int(rows.max())}, but the model's vocabulary has "
            f"only {config.vocab_size} tokens. Save the model's own tokenizer with it."
        )
    first, last = rows.tensor_split([len(rows) - max(len(rows) // 5, 1)])
    calibrates = _spread(arguments.rows, len(first))
    # Pruning has fitted the weights to its own rows, so recovery takes those only if the text has too few others.
    others = first[~calibrates]
    recovery = others if 2 * len(others) >= to_recover else first
    return Rows(first[calibrates], recovery, last[_spread(arguments.test_rows, len(last))])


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
        chat = next((passage for passage in passages if passage.is_chat), None)
        if chat is not None and not tokenizer.chat_template:
            raise ValueError(
                f"{path}, line {chat.record_line}: the record has 'messages', but the model's tokenizer has no chat "
                "template. Give records with 'text'."
            )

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
        text = self._chat_as_text(passage) if passage.is_chat else passage.content
        text = _NOT_TEXT.sub("\ufffd", text)  # JSON can hold half of an emoji, which tokenizers refuse
        tokens: list[int] = self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        if passage.record_line is None:
            return tokens
        if self._start:
            return self._start + self._without_start(tokens)
        follows_text = index > 0 and not self._passages[index - 1].is_chat
        if follows_text and self._tokenizer.eos_token_id is not None:
            return [self._tokenizer.eos_token_id, *tokens]
        return tokens

    def _chat_as_text(self, passage: Passage) -> str:
        record = json.loads(passage.content)
        try:
            return self._tokenizer.apply_chat_template(record["messages"], tools=record.get("tools"), tokenize=False)
        except Exception as error:  # a template may raise anything
            raise ValueError(
                f"{self._path}, line {passage.record_line}: the tokenizer's chat template refuses this chat: {error}"
            ) from None

    def _without_start(self, tokens: list[int]) -> list[int]:
        while self._start and tokens[: len(self._start)] == self._start:
            tokens = tokens[len(self._start) :]
        return tokens
