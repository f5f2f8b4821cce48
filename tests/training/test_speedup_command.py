"""``regrow prune --speedup``, on tiny text models and with made-up times."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import regrow as library
from regrow.stateful.cli import speedup_command
from tests.helpers import assert_same

pytestmark = pytest.mark.usefixtures("time_by_work")

PAD, CLS, SEP, MASK, UNKNOWN, FIRST_WORD = range(6)
SPECIAL = {"pad_token": "<pad>", "cls_token": "<cls>", "sep_token": "<sep>", "mask_token": "<mask>", "unk_token": "?"}
VOCABULARY = [*SPECIAL.values(), *(f"w{index}" for index in range(FIRST_WORD, 32))]
SIZES = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"max_position_embeddings": 16, "initializer_range": 0.2}
COMMAND = ["prune", "model", "out", "--text", "text", "--speedup", 1.3]


def sentence(number):
    """Its first two words tell its number, and up to five more follow."""
    words = [number // 27, number % 27, *(number * place % 23 for place in range(number % 6))]
    return " ".join(VOCABULARY[FIRST_WORD + word] for word in words)


def numbers_in(batches):
    rows = [row.tolist() for batch in batches for row in batch["input_ids"] - FIRST_WORD]
    return [27 * row[1] + row[2] for row in rows]


def write_lines(count):
    Path("text").write_text("".join(f"{sentence(number)}\n" for number in range(count)))


def save(class_name, special=SPECIAL, **settings):
    """A model with far more neurons than it needs."""
    model_class = getattr(transformers, class_name)
    width = {"n_inner": 128} if "GPT2" in class_name else {"intermediate_size": 128}
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**SIZES | width | settings))
    model.save_pretrained("model")
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(VOCABULARY)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if special:
        tokenizer.post_processor = processors.TemplateProcessing(
            "<cls> $A <sep>", "<cls> $A <sep> $B <sep>", [("<cls>", CLS), ("<sep>", SEP)]
        )
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained("model")
    return model.eval()


def update(file, **settings):
    path = Path("model", file)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | settings))


def loaded(class_name):
    model, found = getattr(transformers, class_name).from_pretrained("out", output_loading_info=True)
    assert not any(found.values())
    return model


@pytest.fixture(autouse=True)
def text(isolated):
    write_lines(100)


@pytest.fixture
def results(monkeypatch):
    """The models that ``compress`` has returned."""
    found = []

    def compress(*args, **kwargs):
        small, report = library.compress(*args, **kwargs)
        found.append(small)
        return small, report

    monkeypatch.setattr(speedup_command, "compress", compress)
    return found


@pytest.fixture
def given(monkeypatch):
    """What ``compress`` is given. It does no work."""
    found = SimpleNamespace()

    def compress(model, batches, **options):
        found.model, found.is_list, found.batches, found.options = model, type(batches) is list, list(batches), options
        return model, SimpleNamespace(is_portable=True)

    monkeypatch.setattr(speedup_command, "compress", compress)
    return found


@pytest.mark.parametrize("class_name", ["BertForSequenceClassification", "BertModel"])
def test_the_folder_holds_the_smaller_model_of_the_same_class(regrow, results, class_name):
    original = save(class_name)
    out = regrow(*COMMAND).out
    assert "100 rows of up to 9 tokens, in batches of 20." in out
    assert float(re.search(r"speed-up is ([\d.]+)x", out)[1]) >= 1.3
    assert f"transformers.{class_name}.from_pretrained('out')" in out
    assert_same(loaded(class_name).state_dict(), results[0].state_dict())
    assert loaded(class_name).num_parameters() < 0.8 * original.num_parameters()
    assert transformers.AutoTokenizer.from_pretrained("out")("w7")["input_ids"] == [CLS, 7, SEP]
    assert json.loads(Path("out/tokenizer.json").read_text())["truncation"] is None
    assert sorted(path.name for path in Path().iterdir()) == ["model", "out", "text"]


def test_a_causal_model_has_its_perplexity_printed(regrow):
    original = save("GPT2LMHeadModel", special={})
    out = regrow(*COMMAND, "--recover", 10).out
    assert "22 rows of up to 16 tokens, in batches of 4." in out
    tokens = transformers.AutoTokenizer.from_pretrained("out")(Path("text").read_text(), return_tensors="pt")
    rows = tokens["input_ids"][0, : 27 * 16].view(27, 16)[-5:]
    before, after = (model(rows, labels=rows).loss.exp().item() for model in (original, loaded("GPT2LMHeadModel")))
    assert f"perplexity: {before:.2f} before, and {after:.2f} after" in out


def test_what_only_no_portable_reaches_loads_as_the_command_says(regrow, results, monkeypatch):
    monkeypatch.setattr("regrow.stateful.model.transformers.pretrained._SMALLEST_SHARD", 0)
    save("BertModel", num_hidden_layers=2)
    options = ["--exclude", "encoder.layer.0.*", "--exclude", "encoder.layer.1.attention.*"]
    assert re.search("cannot reach .* portable", regrow(*COMMAND, *options, status=2).err)
    code = regrow(*COMMAND, *options, "--no-portable").out.partition("Load it with ")[2]
    model = eval(code, {"transformers": transformers, "regrow": library})
    assert_same(model.state_dict(), results[0].state_dict())
    widths = [layer.intermediate.dense.out_features for layer in model.encoder.layer]
    assert widths[0] == 128 > widths[1]


def test_a_result_near_chance_fails_and_is_not_written(regrow, monkeypatch):
    save("BertModel")
    monkeypatch.setattr("regrow.pure.compression.agreement._LEAST_SKILL", 1)
    assert "nothing was written. Try a smaller --speedup" in regrow(*COMMAND, status=1).err
    assert sorted(path.name for path in Path().iterdir()) == ["model", "text"]


def test_all_of_the_rows_asked_for_calibrate_and_come_from_the_whole_file(regrow, given):
    save("BertModel")
    write_lines(720)
    regrow(*COMMAND, "--rows", 20, "--dtype", "bfloat16")
    numbers = numbers_in(given.batches)
    assert len(set(numbers)) == 20 and min(numbers) < 200 and max(numbers) > 520
    assert given.is_list and given.options["steps"] == 0
    assert loaded("BertModel").dtype == given.model.dtype == torch.bfloat16


@pytest.mark.parametrize("class_name", ["BertModel", "GPT2LMHeadModel"])
@pytest.mark.parametrize(("options", "steps", "count"), [([], 0, 40), (["--recover", 50], 50, 58)])
def test_by_default_each_step_of_recovery_has_a_batch(regrow, given, class_name, options, steps, count):
    save(class_name, max_position_embeddings=64)
    Path("text").write_text(f"{'w7 ' * 70}\n" * 1200)
    regrow(*COMMAND, *options)
    assert [batch["input_ids"].shape for batch in given.batches] == [(16, 64)] * count
    assert not given.is_list and given.options["steps"] == steps


@pytest.mark.parametrize(
    ("prepare", "options", "length"),
    [
        (None, [], 16),
        (None, ["--context", 5], 5),
        (lambda: update("tokenizer_config.json", model_max_length=8), [], 8),
    ],
)
def test_each_record_is_one_text_that_is_cut_to_the_limit(regrow, given, prepare, options, length):
    save("BertModel")
    if prepare:
        prepare()
    Path("text").write_text("\n\n".join(json.dumps({"text": text}) for text in ["w7\n" * 1000, " ", "w8"]))
    regrow(*COMMAND, *options)
    rows = sorted(batch["input_ids"][0].tolist() for batch in given.batches)
    assert rows == [[CLS, *[7] * (length - 2), SEP], [CLS, 8, SEP]]


def test_a_record_may_hold_a_pair_of_texts(regrow, given):
    save("BertForSequenceClassification")
    Path("text").write_text('{"text": "w7", "text_pair": "w8 w9"}\n' * 2)
    regrow(*COMMAND)
    assert given.batches[0]["input_ids"].tolist() == [[CLS, 7, SEP, 8, 9, SEP]]


def test_a_table_gets_a_warning(regrow, given):
    save("BertModel")
    Path("text").rename("text.csv")
    assert "warning: Each whole line of text.csv" in regrow(*COMMAND, "--text", "text.csv").err


def test_a_masked_model_gets_masks_and_its_unused_heads_are_named(regrow, given):
    save("BertForPreTraining")
    update("config.json", architectures=["BertForMaskedLM"])
    assert re.search("warning: .*lack them: 'bert.pooler.*'cls.seq_relationship", regrow(*COMMAND).err)
    ids = torch.cat([batch["input_ids"].flatten() for batch in given.batches])
    assert 0.1 < (ids == MASK).sum() / (ids >= MASK).sum() < 0.2
    assert (ids == CLS).sum() == (ids == SEP).sum() == 100
    assert loaded("BertForMaskedLM").config.architectures == ["BertForMaskedLM"]


def test_the_files_of_sentence_transformers_are_copied(regrow, given):
    transformers.BertModel(save("BertModel").config, add_pooling_layer=False).save_pretrained("model")
    update("config.json", architectures=["BertForMaskedLM"])
    files = ["modules.json", "1_Pooling/config.json", "2_Dense/model.safetensors", "config_sentence_transformers.json"]
    for file in [*files, "onnx/model.onnx"]:
        Path("model", file).parent.mkdir(exist_ok=True)
        Path("model", file).write_text(json.dumps({"name": file}))
    regrow(*COMMAND)
    assert all(Path("out", file).read_text() == Path("model", file).read_text() for file in files)
    assert not Path("out/onnx").exists()
    assert loaded("BertModel").config.architectures == ["BertModel"]


def named(class_name):
    return lambda _: update("config.json", architectures=[class_name])


def with_nan(_):
    model = save("BertForTokenClassification")
    model.classifier.bias.data[0] = torch.nan
    model.save_pretrained("model")


@pytest.mark.parametrize(
    ("prepare", "options", "message"),
    [
        (None, "--sparsity 0.5 --pattern 2:4", "--sparsity, --pattern cannot be used with --speedup"),
        (None, "--method guided --distribution erk --max-sparsity 0", "--method, --distribution, --max-sparsity can"),
        (None, "--speedup 1", "--speedup is 1, but must be"),
        (None, "--speedup nan", "--speedup is nan, but must be"),
        (None, "--rows 1", "--rows is 1"),
        (None, "--test-rows 4", "--test-rows is for the perplexity of a causal"),
        (None, "--context 17", "takes at most 16 tokens"),
        (None, "--context 2", "no room beside the special tokens"),
        (lambda _: write_lines(1), "", "has only one text"),
        (lambda _: (save("GPT2LMHeadModel"), write_lines(10)), "", "needs three rows of 16 tokens"),
        (
            lambda _: Path("text").write_text('{"text": "w7"}\n{"text": "w7", "text_pair": 1}'),
            "",
            "line 2: 'text_pair'",
        ),
        (lambda _: save("GPT2ForSequenceClassification", special={}), "", "has no pad_token"),
        (lambda _: save("GPT2ForSequenceClassification"), "", "no padding token is defined"),
        (lambda patch: patch.setattr("regrow.stateful.cli.prune_options.world_size", lambda: 2), "", "one process"),
        (lambda patch: patch.setattr("regrow.stateful.cli.memory._COPIES_TO_COMPRESS", 1e12), "", "copies of the"),
        (lambda patch: patch.setattr("regrow.stateful.cli.memory._BYTES_TO_RECOVER", 1e12), "--recover 5", "trains"),
        (named("BertForQuestionAnswering"), "", "is a BertForQuestionAnswering, and not"),
        (named("BertForMaskedLM"), "", "has no weights for 'cls.predictions"),
        (named("MyOwnTagger"), "", "names no class of Transformers"),
        (
            lambda _: transformers.T5Config(architectures=["T5Model"]).save_pretrained("model"),
            "",
            "is a T5Model, and not",
        ),
        (lambda _: update("config.json", vocab_size=20), "", "vocabulary has only 20 tokens"),
        (with_nan, "", "gives NaN before any pruning"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(regrow, monkeypatch, prepare, options, message):
    save("BertForTokenClassification")
    if prepare:
        prepare(monkeypatch)
    result = regrow(*COMMAND, *options.split(), status=2)
    assert re.search(f"regrow: error: .*{message}.*\n$", result.err)
    assert sorted(path.name for path in Path().iterdir()) == ["model", "text"]
