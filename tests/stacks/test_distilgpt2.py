"""The distilgpt2 example and benchmark, on a tiny model."""

import re
import runpy

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.benchmarks import distilgpt2 as benchmark
from tests.stacks.gpt2 import tiny_gpt2
from tests.stacks.recipes import DOCS

WORDS = ["one", "weight", "goes", "and", "another", "grows", "back"]
EXAMPLE = runpy.run_path(str(DOCS / "examples" / "prune_distilgpt2.py"))


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(["?", *WORDS])}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    tiny_gpt2().save_pretrained(folder)
    return folder


@pytest.fixture
def run(model_folder, tmp_path):
    def run(content, *options):
        if content is not None:
            (tmp_path / "text.txt").write_bytes(content)
        EXAMPLE["main"]([str(tmp_path / "text.txt"), "--model", str(model_folder), "--context", "8", *options])

    return run


def test_every_run_reaches_its_sparsity_and_learns(run, capsys):
    run(" ".join(WORDS * 40).encode(), "--steps", "20", "--lr", "0.01")
    out = capsys.readouterr().out
    assert "256 tokens to train on, 24 held out" in out
    rows = re.findall(r"\| (\S+) \| (\d+)% \| (\S+) \|", out)
    expected = [("dense", "0"), ("one-shot", "50"), ("gradual", "50"), ("one-shot", "80"), ("gradual", "80")]
    assert [row[:2] for row in rows] == expected
    assert all(1 <= float(row[2]) < len(WORDS) for row in rows)  # better than guessing among the words


def test_perplexity_is_that_of_the_models_own_loss():
    model, sequences = tiny_gpt2().eval(), torch.randint(32, (5, 8))
    expected = model(sequences, labels=sequences).loss.exp().item()
    assert EXAMPLE["perplexity"](model, sequences, 2) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (None, [], "Cannot read .*text.txt: No such file"),
        (b"", [], "too short: it has 0 tokens, and needs 80"),
        (b"one " * 79, [], "too short: it has 79 tokens, and needs 80"),
        ("one café".encode("latin-1"), [], "not UTF-8 text: byte 7"),
        (b"one " * 400, ["--context", "17"], "--context is 17, but .* from 2 to 16"),
    ],
    ids=["missing", "empty", "short", "latin-1", "long context"],
)
def test_bad_input_is_named(run, content, options, message):
    with pytest.raises(SystemExit, match=message):
        run(content, *options)


def test_a_folder_without_a_model_is_named(run, tmp_path):
    with pytest.raises(SystemExit, match="Cannot load the model"):
        run(b"one", "--model", str(tmp_path))


def test_a_count_must_be_positive(run, capsys):
    with pytest.raises(SystemExit):
        run(b"one", "--steps", "0")
    assert "--steps: must be above 0" in capsys.readouterr().err


def test_the_benchmark_runs(capsys):
    benchmark.main(["--tiny", "--rounds", "2"])
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if line.startswith("| ")]
    assert [row[0] for row in rows[1:]] == ["| dense", "| RigL", "| torch.nn.utils.prune"]
