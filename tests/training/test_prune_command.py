"""``regrow prune`` and the benchmarks of one-shot pruning, on a tiny language model."""

import errno
import io
import json
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from regrow.stateful import prune
from regrow.stateful.cli import main
from regrow.stateful.cli.saved_work import SavedWork
from regrow.stateful.model.transformers import pretrained
from regrow.stateful.model.transformers.language_models import batches_of, perplexity
from tests.benchmarks import fine_tuning, one_shot
from tests.helpers import assert_same, token_rows
from tests.stacks.gpt2 import MATRICES, tiny_gpt2
from tests.stacks.ranks import on_ranks

WORDS = ["one", "weight", "goes", "and", "another", "grows", "back"]


@pytest.fixture(scope="module")
def saved_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(["?", *WORDS])}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    tiny_gpt2().save_pretrained(folder)
    return folder


@pytest.fixture(autouse=True)
def files(isolated, saved_model, monkeypatch):
    # This would change the process for all later tests.
    monkeypatch.setattr("regrow.stateful.cli.prune_command.free_large_tensors_at_once", lambda: None)
    shutil.copytree(saved_model, "model")
    Path("text").write_text(" ".join(WORDS * 80))


def listing():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def loaded(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def test_the_folder_holds_the_pruned_model_whose_perplexity_is_printed(regrow):
    out = regrow("prune", "model", "new/out", "--text", "text", "--sparsity", 0.75).out
    assert "Rows of 16 tokens: 28 to calibrate on and 7 held out." in out
    assert "Pruned 4,608 of the 6,144 weights in 8 layers (75.0%)." in out
    assert sorted(path.name for path in Path("new").iterdir()) == ["out"]
    tokens = transformers.AutoTokenizer.from_pretrained("new/out")(Path("text").read_text(), return_tensors="pt")
    held_out = tokens["input_ids"].view(35, 16)[28:]
    for when, folder in [("before", "model"), ("after", "new/out")]:
        assert f"perplexity {when}: {loaded(folder)(held_out, labels=held_out).loss.exp().item():.2f}" in out
    weights = loaded("new/out").state_dict()
    assert [name for name, value in weights.items() if (value == 0).float().mean() == 0.75] == MATRICES


def test_the_options_reach_the_model(regrow):
    Path("out").mkdir()
    options = ["--pattern", "2:4", "--method", "wanda", "--exclude", "*.mlp.*", "--dtype", "bfloat16"]
    out = regrow("prune", "model", "out", "--text", "text", *options, "--context", 8, "--rows", 3, "--test-rows", 2).out
    assert "Rows of 8 tokens: 3 to calibrate on and 2 held out." in out
    dense, pruned = tiny_gpt2().bfloat16().state_dict(), loaded("out").state_dict()
    for name in MATRICES:
        kept = pruned[name] != 0
        assert (kept.T.reshape(-1, 4).sum(1) == (4 if ".mlp." in name else 2)).all()
        torch.testing.assert_close(pruned[name], dense[name] * kept, rtol=0, atol=0)


def write(name, content):
    return lambda: Path(name).write_bytes(content)


def remove(*names):
    return lambda: [Path("model", name).unlink() for name in names]


def add_a_classifier():
    transformers.GPT2ForSequenceClassification(tiny_gpt2().config).save_pretrained("model")


def add_tensors(*names):
    def add():
        stored = {name: value.clone() for name, value in load_file("model/model.safetensors").items()}
        added = {name: stored["transformer.wte.weight"].clone() for name in names}
        save_file(stored | added, "model/model.safetensors", {"format": "pt"})

    return add


def reconfigure(**settings):
    path = Path("model/config.json")
    return lambda: path.write_text(json.dumps(json.loads(path.read_text()) | settings))


@pytest.mark.parametrize(
    ("prepare", "arguments", "message"),
    [
        (None, "model out", "--sparsity is missing"),
        (None, "model out --sparsity 50", "sparsity is 50.0, but must be a number in"),
        (None, "model out --pattern 2:4 --sparsity 0.7", "means a sparsity of 0.5"),
        (None, "model out --pattern units --sparsity 0.5", "such as --speedup 2"),
        (None, "model out --sparsity 0.5 --no-portable", "--no-portable needs --speedup"),
        (None, "model out --pattern 1:5", "does not fit"),
        (None, "model out --sparsity 0.5 --exclude nothing", "matches no parameter"),
        (None, "model out --sparsity 0.5 --rows 0", "--rows is 0"),
        (None, "model out --sparsity 0.5 --context 17", "takes at most 16 tokens"),
        (None, "model out --sparsity 0.5 --device abacus", "device is 'abacus'"),
        (None, "model model --sparsity 0.5", "model exists"),
        (None, "model text --sparsity 0.5", "text exists"),
        (None, "model text/out --sparsity 0.5", "text/out: Not a directory"),
        (None, "text out --sparsity 0.5", "no config.json"),
        (None, "model out --sparsity 0.5 --text gone", "gone: No such file"),
        (write("text", b" \n"), "model out --sparsity 0.5", "has no text"),
        (write("text", b"one " * 31), "model out --sparsity 0.5", "too short"),
        (write("text", "one café".encode("latin-1")), "model out --sparsity 0.5", "not UTF-8 text: byte 7"),
        (write("model/model.safetensors", b"broken"), "model out --sparsity 0.5", "Cannot load model"),
        (remove("tokenizer.json", "tokenizer_config.json"), "model out --sparsity 0.5", "has no tokenizer"),
        (reconfigure(n_inner=24), "model out --sparsity 0.5", r"c_fc.weight' as \(16, 64\), but its config needs"),
        (reconfigure(quantization_config={"quant_method": "gptq"}), "model out --sparsity 0.5", "is quantized"),
        (None, "model new/out --sparsity 0.5 --recover 0", "--recover is 0"),
        (write("text", b"one " * 33), "model new/out --sparsity 0.5 --recover 5", "--recover needs two"),
        (reconfigure(n_layer=3), "model out --sparsity 0.5", "has no weights for 'transformer.h.2"),
        (add_a_classifier, "model out --sparsity 0.5", "lack them: 'score.weight'.*--speedup"),
        (add_tensors("experts.gate_up_proj"), "model out --sparsity 0.5", "lack them: 'experts.gate_up_proj'"),
        (add_tensors("head.bias"), "model out --sparsity 0.5", "lack them: 'head.bias'"),
        (None, "model out --sparsity 0.5 --rows 1", "too little calibration data"),
        (lambda: transformers.BertConfig().save_pretrained("model"), "model out --sparsity 0.5", "causal.*--speedup"),
        (lambda: transformers.BartConfig().save_pretrained("model"), "model out --sparsity 0.5", "not a causal"),
    ],
)
def test_bad_input_is_refused_before_the_long_work(regrow, prepare, arguments, message):
    if prepare:
        prepare()
    before = listing()
    result = regrow("prune", "--text", "text", *arguments.split(), status=2)
    assert re.search(f"regrow: error: .*{message}.*\n$", result.err)
    assert (result.out, listing()) == ("", before)


def test_weights_that_the_class_leaves_out_in_silence_are_refused(regrow, monkeypatch):
    monkeypatch.setattr(transformers.GPT2LMHeadModel, "_keys_to_ignore_on_load_unexpected", ["^mtp"])
    add_tensors("mtp.a", "mtp.b")()
    err = regrow("prune", "model", "out", "--text", "text", "--sparsity", 0.5, status=2).err
    assert f"would lack them: {2 * tiny_gpt2().transformer.wte.weight.numel():,} values" in err


def test_old_constants_and_a_copy_of_a_tied_weight_are_no_loss(regrow):
    add_tensors("transformer.h.0.attn.bias", "transformer.h.0.attn.masked_bias", "lm_head.weight")()
    assert "Wrote out" in regrow("prune", "model", "out", "--text", "text", "--sparsity", 0.5, "--method", "wanda").out


def test_the_extra_is_named(regrow, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "'transformers' extra" in regrow("prune", "model", "out", "--text", "text", "--pattern", "2:4", status=2).err


@pytest.mark.parametrize(("error", "status"), [(KeyboardInterrupt(), 130), (RuntimeError("No space left"), 2)])
def test_a_folder_is_never_half_written(regrow, monkeypatch, error, status):
    def fail(*_):
        raise error

    monkeypatch.setattr(transformers.PreTrainedTokenizerFast, "save_pretrained", fail)
    before = listing()
    regrow("prune", "model", "out", "--text", "text", "--sparsity", 0.5, "--method", "magnitude", status=status)
    assert listing() == before


def test_a_folder_that_is_filled_meanwhile_is_kept_and_so_is_the_result(regrow, monkeypatch):
    monkeypatch.setattr(transformers.PreTrainedTokenizerFast, "save_pretrained", lambda *_: Path("out/theirs").touch())
    Path("out").mkdir()
    err = regrow("prune", "model", "out", "--text", "text", "--sparsity", 0.5, "--method", "magnitude", status=2).err
    assert list(Path("out").iterdir()) == [Path("out/theirs")]
    assert not loaded(re.search(r"The pruned model is in (.*)\.", err)[1]).get_parameter(MATRICES[0]).all()


def test_a_killed_runs_folder_goes_and_an_empty_output_folder_keeps_its_mode(regrow, monkeypatch):
    def rename_as_on_windows(path, target):
        if target.exists():
            raise FileExistsError(target)
        return path.replace(target)

    monkeypatch.setattr(Path, "rename", rename_as_on_windows)
    Path("out").mkdir(0o750)
    for name in (".out.0123abcd.partial", ".out.v2.0123abcd.partial"):
        shutil.copytree("model", name)
    regrow("prune", "model", "out", "--text", "text", "--sparsity", 0.5, "--method", "magnitude")
    assert sorted(path.name for path in Path().iterdir()) == [".out.v2.0123abcd.partial", "model", "out", "text"]
    assert Path("out").stat().st_mode & 0o777 == 0o750


@pytest.mark.parametrize("method", ["magnitude", "wanda"])
def test_what_the_text_does_not_reach_is_kept(regrow, method):
    config = transformers.GPT2Config.from_pretrained("model", add_cross_attention=True)
    transformers.GPT2LMHeadModel(config).save_pretrained("model")
    Path("model/processor_config.json").write_text('{"size": 3}')
    regrow("prune", "model", "out", "--text", "text", "--sparsity", 0.5, "--method", method)
    assert [
        name for name, value in loaded("out").named_parameters() if value.dim() == 2 and not value.all()
    ] == MATRICES
    assert Path("out/processor_config.json").read_text() == '{"size": 3}'


def saved_in_a_pickle(folder):
    (folder / "model.safetensors").unlink()
    torch.save(tiny_gpt2().state_dict(), folder / "pytorch_model.bin")


def saved_with_only_the_head(folder):
    state = {name: value for name, value in tiny_gpt2().state_dict().items() if "wte" not in name}
    save_file(state, folder / "model.safetensors", {"format": "pt"})


def saved_with_another_head(folder):
    state = tiny_gpt2().state_dict() | {"lm_head.weight": torch.randn(32, 16)}
    save_file(state, folder / "model.safetensors", {"format": "pt"})


def saved_with_experts(folder):
    """Loading fuses the experts' weights, and keeps the router of a 16-bit model in float32."""
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "moe_intermediate_size": 8}
    sizes |= {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 2, "n_routed_experts": 2, "num_experts_per_tok": 2}
    config = transformers.DeepseekV2Config(**sizes, **counts, max_position_embeddings=16)
    transformers.DeepseekV2ForCausalLM(config).save_pretrained(folder)


@pytest.mark.parametrize(
    "save", [saved_in_a_pickle, saved_with_only_the_head, saved_with_another_head, saved_with_experts]
)
def test_the_shards_hold_what_pruning_in_memory_would_save(regrow, monkeypatch, save):
    save(Path("model"))
    before = listing()
    monkeypatch.setattr(pretrained, "_SMALLEST_SHARD", 0)
    regrow("prune", "model", "out", "--text", "text", "--pattern", "2:4", "--method", "wanda", "--dtype", "bfloat16")
    expected = transformers.AutoModelForCausalLM.from_pretrained("model", dtype="bfloat16")
    rows = token_rows(transformers.AutoTokenizer.from_pretrained("out"), Path("text").read_text(), 16)
    prune(expected, {"pattern": "2:4", "method": "wanda"}, batches_of(rows[:28]), progress=False)
    expected.save_pretrained("expected")
    shards = [load_file(path) for path in Path("out").glob("*.safetensors")]
    assert len(shards) > 2
    written = {name: value for shard in shards for name, value in shard.items()}
    torch.testing.assert_close(written, load_file("expected/model.safetensors"), rtol=0, atol=0)
    assert before.items() <= listing().items()


def test_a_weight_that_loading_splits_is_whole_in_small_shards(regrow, monkeypatch):
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "head_dim": 8}
    config = transformers.HrmTextConfig(**sizes, num_hidden_layers=1, H_cycles=1, L_cycles=1)
    transformers.HrmTextForCausalLM(config).save_pretrained("model")
    monkeypatch.setattr(pretrained, "_SMALLEST_SHARD", 0)
    regrow("prune", "model", "out", "--text", "text", "--sparsity", 0.5, "--method", "magnitude", "--context", 16)
    expected = loaded("model")
    prune(expected, 0.5)
    assert_same(loaded("out").state_dict(), expected.state_dict())


def interrupt_after(monkeypatch, layers):
    def save(self, *arguments):
        original(self, *arguments)
        if len(self.names()) == layers:
            raise KeyboardInterrupt

    original = SavedWork.save
    monkeypatch.setattr(SavedWork, "save", save)


@pytest.mark.parametrize(("method", "layers"), [("guided", 5), ("sparsegpt", 2)])
def test_an_interrupted_run_goes_on_to_the_same_result(regrow, monkeypatch, method, layers):
    options = ["--text", "text", "--sparsity", 0.6, "--distribution", "lamp", "--method", method]
    regrow("prune", "model", "whole", *options)
    interrupt_after(monkeypatch, layers)
    assert "The same command goes on" in regrow("prune", "model", "out", *options, status=130).err
    assert not Path("out").exists()
    assert f"has finished {layers} layers" in regrow("prune", "model", "out", *options).out
    assert_same(load_file("out/model.safetensors"), load_file("whole/model.safetensors"))
    assert sorted(path.name for path in Path().iterdir()) == ["model", "out", "text", "whole"]


@pytest.mark.parametrize(
    ("change", "options"),
    [
        (lambda: tiny_gpt2(seed=1).save_pretrained("model"), []),
        (reconfigure(activation_function="relu"), []),
        (write("text", " ".join(WORDS[::-1] * 80).encode()), []),
        (None, ["--exclude", "*.1.mlp.*"]),
        (None, ["--dtype", "bfloat16"]),
    ],
)
def test_the_work_of_another_run_is_not_taken(regrow, monkeypatch, change, options):
    command = ["prune", "model", "out", "--text", "text", "--sparsity", 0.5, "--method", "wanda"]
    with monkeypatch.context() as patch:
        interrupt_after(patch, 1)
        regrow(*command, status=130)
    if change:
        change()
    assert "earlier run" not in regrow(*command, *options).out
    assert sorted(path.name for path in Path().iterdir()) == ["model", "out", "text"]


@pytest.mark.slow
def test_two_ranks_share_the_rows_and_write_one_folder(regrow):
    options = ["--text", "text", "--sparsity", "0.5", "--method", "sparsegpt", "--test-rows", "1"]
    assert on_ranks(2, main, ["prune", "model", "out", *options]) == [0, 0]
    regrow("prune", "model", "alone", *options)
    torch.testing.assert_close(load_file("out/model.safetensors"), load_file("alone/model.safetensors"))
    assert sorted(path.name for path in Path().iterdir()) == ["alone", "model", "out", "text"]


def test_a_full_disk_is_named_with_its_folder(regrow, monkeypatch):
    class Full(io.BytesIO):
        def write(self, data):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.delenv("TMPDIR", raising=False)
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: Full())
    before = listing()
    err = regrow("prune", "model", "new/out", "--text", "text", "--sparsity", 0.5, status=2).err
    assert re.search(f"No space left on device.* in {re.escape(os.path.realpath('new'))}", err)
    assert listing() == before


def test_recovery_brings_the_outputs_closer_and_keeps_the_zeros(regrow):
    options = ["--text", "text", "--sparsity", 0.75, "--method", "magnitude"]
    regrow("prune", "model", "pruned", *options)
    assert "perplexity after recovery" in regrow("prune", "model", "out", *options, "--recover", 20).out
    dense, pruned, recovered = loaded("model"), loaded("pruned"), loaded("out")
    assert all(torch.equal(pruned.get_parameter(name) == 0, recovered.get_parameter(name) == 0) for name in MATRICES)
    row = torch.arange(1, 8).repeat(2)[None]
    errors = [(model(row).logits.softmax(-1) - dense(row).logits.softmax(-1)).norm() for model in (recovered, pruned)]
    assert errors[0] < errors[1]


def test_recovery_is_refused_at_once_where_the_memory_is_too_small(regrow, monkeypatch):
    monkeypatch.setattr("regrow.stateful.cli.memory._BYTES_TO_RECOVER", 1 << 40)
    result = regrow("prune", "model", "out", "--text", "text", "--sparsity", 0.5, "--recover", 5, status=2)
    assert "trains the whole model in memory" in result.err and not result.out


@pytest.mark.parametrize(("template", "start"), [("$A", []), ("? $A", [0]), ("? ? $A ?", [0, 0]), ("$A ?", [])])
def test_each_row_starts_as_a_text_does(template, start):
    tokenizer = Tokenizer.from_file("model/tokenizer.json")
    tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=[("?", 0)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)
    rows = token_rows(tokenizer, " ".join(WORDS), len(start) + 3)
    assert rows.tolist() == [[*start, 1, 2, 3], [*start, 4, 5, 6]]


def test_perplexity_is_that_of_the_models_own_loss():
    model, rows = tiny_gpt2().eval(), torch.randint(32, (5, 8))
    assert perplexity(model, rows) == pytest.approx(model(rows, labels=rows).loss.exp().item())


def table_of(benchmark, capsys, *options):
    benchmark.main(["text", "--model", "model", "--context", "8", *options])
    return [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines() if line.startswith("| ")][1:]


def test_the_benchmarks_run(capsys):
    Path("text").write_text(" ".join(WORDS * 150))
    assert [row[1] for row in table_of(one_shot, capsys, "--settings", "2:4")] == ["dense", *one_shot.METHODS]
    rows = table_of(fine_tuning, capsys, "--steps", "20", "--lr", "0.01")
    assert [row[2] for row in rows] == ["70%"] * 3
    assert all(1 <= float(row[3]) < len(WORDS) for row in rows[1:])  # better than guessing among the words
