"""The text file of ``regrow prune``: read and check plain text or JSON Lines."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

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
    pair: str | None = None  # a record's second text, which only a classifier or an encoder reads


def read_passages(path: Path) -> list[Passage]:
    """Read and check the whole file as running text, in passages of a bounded length."""
    lines, has_records = _open(path)
    passages = _passages_of_records(_records(path, lines)) if has_records else _passages_of_text(lines)
    return _with_text(path, list(passages))


def read_texts(path: Path) -> list[Passage]:
    """Read and check the whole file as separate texts: one for each record, or for each line that is not empty."""
    lines, has_records = _open(path)
    if has_records:
        return _with_text(path, list(_records(path, lines)))
    return _with_text(path, [Passage(line.strip()) for _, line in lines if line.strip()])


def check_chat_template(path: Path, passages: list[Passage], tokenizer: Any) -> None:
    chat = next((passage for passage in passages if passage.is_chat), None)
    if chat is not None and not tokenizer.chat_template:
        raise ValueError(
            f"{path}, line {chat.record_line}: the record has 'messages', but the model's tokenizer has no chat "
            "template. Give records with 'text'."
        )


def text_to_tokenize(path: Path, passage: Passage, tokenizer: Any) -> str:
    """The passage's text. A chat goes through the tokenizer's template."""
    text = passage.content
    if passage.is_chat:
        record = json.loads(passage.content)
        try:
            text = tokenizer.apply_chat_template(record["messages"], tools=record.get("tools"), tokenize=False)
        except Exception as error:  # a template may raise anything
            raise ValueError(
                f"{path}, line {passage.record_line}: the tokenizer's chat template refuses this chat: {error}"
            ) from None
    return _mended(text)


def _mended(text: str) -> str:
    """JSON can hold half of an emoji, which tokenizers refuse."""
    return _NOT_TEXT.sub("\ufffd", text)


def _open(path: Path) -> tuple[Iterator[tuple[int, str]], bool]:
    """The numbered lines, and whether they are JSON Lines: the file's name says so, or its first line is a record."""
    lines = _lines(path)
    first = next(((number, line) for number, line in lines if line.strip()), (1, ""))
    return chain([first], lines), path.suffix.lower() in _JSON_SUFFIXES or _is_record(first[1])


def _with_text(path: Path, passages: list[Passage]) -> list[Passage]:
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


def _passages_of_records(records: Iterable[Passage]) -> Iterator[Passage]:
    for record in records:
        if record.is_chat:
            yield record
        else:
            first, *others = _PASSAGE.findall(record.content)
            yield Passage(first, record.record_line)
            yield from map(Passage, others)


def _records(path: Path, lines: Iterable[tuple[int, str]]) -> Iterator[Passage]:
    for number, line in lines:
        if not line.strip():
            continue
        try:
            record = _record(line, number)
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}. {_WHAT_A_RECORD_IS}") from None
        if record.content.strip():
            yield record


def _is_record(line: str) -> bool:
    try:
        _record(line, 1)
    except ValueError:
        return False
    return True


def _record(line: str, number: int) -> Passage:
    try:
        record = json.loads(line.rstrip())
    except json.JSONDecodeError as error:
        raise ValueError(f"this is not JSON ({error.msg}: column {error.colno})") from None
    except RecursionError:
        raise ValueError("this is nested too deeply") from None
    if not isinstance(record, dict):
        raise ValueError("this is not a JSON object")
    text, pair, messages = map(record.get, ("text", "text_pair", "messages"))
    if messages and not text:
        if not isinstance(messages, list) or not all(map(_is_message, messages)):
            raise ValueError("'messages' is not a list of objects with a 'role' and a 'content'")
        return Passage(line, number, is_chat=True)
    if "text" not in record:
        raise ValueError(f"the record has no 'text' and no 'messages' to read. Its keys are {list(record)}")
    if not isinstance(text, str):
        raise ValueError("'text' is not a string")
    if not isinstance(pair, str | None):
        raise ValueError("'text_pair' is not a string")
    return Passage(text, number, pair=pair and _mended(pair))


def _is_message(message: Any) -> bool:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        return False
    return isinstance(message.get("content"), str | list) or bool(message.get("tool_calls"))
