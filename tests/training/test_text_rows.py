"""The text of ``regrow prune``: plain text and JSON Lines, as rows of tokens."""

import json
from argparse import Namespace
from pathlib import Path

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from regrow.stateful.cli.text_file import read_passages
from regrow.stateful.cli.text_rows import choose_rows
from tests.helpers import token_rows

COUNT = 50_000
BOS, EOS, USER, UNKNOWN = range(COUNT, COUNT + 4)
VOCABULARY = {
    word: index for index, word in enumerate([*map("{:05}".format, range(COUNT)), "<s>", "</s>", "user", "?"])
}
TURNS = "{% for message in messages %} {{ message.role }} {{ message.content }} </s>{% endfor %}"


def make_tokenizer(template):
    """Each number is its own token, so a row shows where in the file it comes from."""
    tokenizer = Tokenizer(models.WordLevel(VOCABULARY, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", BOS)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")


@pytest.fixture(scope="module")
def tokenizers():
    return {"with BOS": make_tokenizer("<s> $A"), "without BOS": make_tokenizer("$A")}


@pytest.fixture
def tokenizer(tokenizers):
    tokenizers["with BOS"].chat_template = "<s>" + TURNS
    return tokenizers["with BOS"]


def numbers(start, stop):
    return " ".join(map("{:05}".format, range(start, stop)))


def text(start, stop):
    return json.dumps({"id": start, "text": numbers(start, stop)}) + "\n"


def chat(start, stop):
    return json.dumps({"messages": [{"role": "user", "content": numbers(start, stop)}]}) + "\n"


def rows_of(content, tokenizer, name="text", context=6, recover=None):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    arguments = Namespace(text=Path(name), model="model", context=context, rows=8, test_rows=2, recover=recover)
    rows = choose_rows(arguments, read_passages(Path(name)), tokenizer, Namespace(vocab_size=2 * COUNT))
    return rows if recover else (rows.calibration, rows.held_out)


def test_recovery_has_rows_of_its_own_unless_the_text_is_short(tokenizer):
    rows = rows_of(numbers(0, 1000), tokenizer, recover=5)
    words = torch.cat(rows)[:, 1:]
    assert (*map(len, rows), len(words.unique())) == (8, 40, 2, words.numel())
    short = rows_of(numbers(0, 60), tokenizer, recover=5)
    assert (len(short.calibration), len(short.recovery)) == (8, 10)


@pytest.mark.parametrize(
    ("record", "size"), [(numbers, COUNT), (numbers, 10), (text, COUNT), (text, 10), (chat, 10), (chat, 500)]
)
def test_rows_are_spread_over_the_file_and_little_else_is_tokenized(tokenizer, monkeypatch, record, size):
    tokenized, call = [], type(tokenizer).__call__
    monkeypatch.setattr(type(tokenizer), "__call__", lambda *a, **k: tokenized.append(a[1]) or call(*a, **k))
    content = "\n".join(record(start, start + size) for start in range(0, COUNT, size))
    calibration, held_out = rows_of(content, tokenizer, context=40)
    assert (calibration.shape, held_out.shape) == ((8, 40), (2, 40))
    for index, row in enumerate(torch.cat([calibration, held_out])):
        assert row[0] == BOS != row[1]
        assert UNKNOWN not in row  # no word is cut in two
        assert (row[row < COUNT].diff() == 1).all()
        assert abs(row.min() - index * COUNT // 10) < 50
    assert sum(map(len, tokenized)) < len(content) / 8


@pytest.mark.parametrize("context", [120, 300])
def test_a_short_text_is_used_whole_and_once(tokenizer, context):
    rows = torch.cat(rows_of(numbers(0, 1000), tokenizer, context=context))
    assert rows.equal(token_rows(tokenizer, numbers(0, 1000), context))


@pytest.mark.parametrize("template", [TURNS, "<s>" + TURNS])
def test_each_record_starts_with_one_bos(tokenizer, template):
    tokenizer.chat_template = template
    rows = torch.cat(rows_of(chat(0, 3) + chat(3, 4) + '{"text": "<s> 00004"}\n' + text(5, 9), tokenizer))
    assert rows.tolist() == [[BOS, USER, 0, 1, 2, EOS], [BOS, USER, 3, EOS, BOS, 4]]


def test_without_bos_one_eos_ends_each_record(tokenizers):
    tokenizers["without BOS"].chat_template = TURNS
    rows = torch.cat(rows_of(text(0, 2) + chat(2, 3) + text(3, 5) + text(5, 9), tokenizers["without BOS"]))
    assert rows.tolist() == [[0, 1, EOS, USER, 2, EOS], [3, 4, EOS, 5, 6, 7]]


def test_json_lines_as_people_save_them(tokenizer):
    clean = text(0, 7) + text(7, 20)
    saved = "\ufeff\n" + text(0, 7) + '\n{"text": ""}\n' + text(7, 20).replace('"id"', '"messages": null, "id"')
    expected = torch.cat(rows_of(clean, tokenizer))
    assert torch.cat(rows_of(saved.replace("\n", "\r\n").rstrip(), tokenizer, "a.JSONL")).equal(expected)
    assert UNKNOWN in torch.cat(rows_of('{"text": "half \\ud83d"}\n' + clean, tokenizer))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "cut', "a.jsonl, line 3: this is not JSON .*column 10"),
        (b'[{"text": "a"}]', "a.jsonl, line 3: this is not a JSON object"),
        (b'{"content": "a"}', r"a.jsonl, line 3: the record has no 'text' .* keys are \['content'\]"),
        (b'{"text": null}', "a.jsonl, line 3: 'text' is not a string"),
        (b'{"messages": [{"from": "human", "value": "a"}]}', "a.jsonl, line 3: 'messages' is not a list of"),
        (b'{"text": "caf\xe9"}', "a.jsonl is not UTF-8 text: byte 13 of line 3 is 0xe9"),
        ("{}".encode("utf-16-le"), "a.jsonl is not UTF-8 text: byte 1 of line 3 is 0x00"),
    ],
)
def test_a_bad_line_is_named(tokenizer, line, message):
    with pytest.raises(ValueError, match=message):
        rows_of(text(0, 20).encode() + b"\n" + line, tokenizer, "a.jsonl")


@pytest.mark.parametrize(
    ("template", "message"), [(None, "has no chat template"), ("{{ raise_exception('No users') }}", "chat: No users")]
)
def test_a_chat_needs_a_template_that_takes_it(tokenizer, template, message):
    tokenizer.chat_template = template
    with pytest.raises(ValueError, match=f"text, line 2: .*{message}"):
        rows_of(text(0, 9) + chat(9, 20), tokenizer)
