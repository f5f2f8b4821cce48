"""``inspect``, ``export`` and ``weights`` on the files that people have."""

import argparse
import collections
import gc
import json
import os
import pickle
import re
import sys
import zipfile
from pathlib import Path

import numpy
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.nn.utils import parametrize, prune

from regrow.pure import SparsityWarning
from regrow.stateful import dense_state_dict, load_compact, save_compact, sparsify, to_sparse_layers
from regrow.stateful.cli import file_commands
from regrow.stateful.cli.starting_weights import load_weights
from regrow.stateful.host import extras
from tests.stacks.ranks import on_ranks
from tests.stacks.runs import shard

from .runs import assert_equal

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(30, 20), nn.LayerNorm(20)
        self.fc, self.head = nn.Linear(20, 50), nn.Linear(50, 10)


def pruned():
    torch.manual_seed(0)
    model = Net()
    return model, sparsify(model, torch.optim.Adam(model.parameters()), 0.9)


def table(done):
    """Each row's counts of kept and of all weights."""
    rows = re.findall(r"^(\S+|whole model) +(?:[\dx]+ +)?([\d,]+) +([\d,]+) +(?:-|[\d.]+%) +[\d.]+%", done.out, re.M)
    return {name: (int(kept.replace(",", "")), int(size.replace(",", ""))) for name, kept, size in rows}


def saved(contents, path="file.pt", **options):
    torch.save(contents, path, **options)
    return path


def sharded(state, name="model.safetensors", size=3):
    Path("shards").mkdir()
    (stem, suffix), names, places = name.split("."), list(state), {}
    for start in range(0, len(names), size):
        shard_name = f"{stem}-{start:05}-of-{len(names):05}.{suffix}"
        part = {key: state[key] for key in names[start : start + size]}
        (torch.save if suffix == "bin" else safetensors.torch.save_file)(part, f"shards/{shard_name}")
        places |= dict.fromkeys(part, shard_name)
    Path(f"shards/{name}.index.json").write_text(json.dumps({"weight_map": places}))
    return "shards"


def distributed(contents):
    dcp.save(contents, checkpoint_id="ranks")
    return "ranks"


def plain_safetensors(state):
    safetensors.torch.save_file(state, "file.safetensors")
    return "file.safetensors"


def compact(state):
    save_compact(state, "compact")
    return "compact"


def in_a_folder(state):
    Path("folder").mkdir()
    saved({"state_dict": state}, "folder/epoch=3.ckpt")
    return "folder"


def recompressed(state):
    with zipfile.ZipFile(saved(state)) as old, zipfile.ZipFile("small.pt", "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    return "small.pt"


class Settings(dict):
    pass


def with_objects(state):
    history = collections.defaultdict(list, loss=[numpy.float64(1), numpy.ones(3)])
    objects = {"args": argparse.Namespace(out=Path("x")), "history": history, "hyper_parameters": Settings(lr=1)}
    return saved({**objects, "model": state, "model_ema": Net().state_dict()})


FORMS = {
    "state_dict": saved,
    "before torch 1.6": lambda state: saved(state, _use_new_zipfile_serialization=False),
    "compressed": recompressed,
    "misnamed": lambda state: saved(state, "file.safetensors"),
    "under model": lambda state: saved({"epoch": 3, "model": state, "rng": torch.get_rng_state()}),
    "under state_dict": lambda state: saved({"state_dict": state}),
    "under another key": lambda state: saved({"best": {"weights": state}, "loss": torch.tensor(1.0)}),
    "beside objects": with_objects,
    "alone in a folder": in_a_folder,
    "safetensors": plain_safetensors,
    "compact": compact,
    "sharded": sharded,
    "sharded bin": lambda state: sharded(state, "pytorch_model.bin"),
    "distributed": lambda state: distributed({"app": {"model": state}, "step": 3}),
    "distributed and flat": distributed,
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_every_form_is_inspected_exported_and_loaded(regrow, form):
    state = pruned()[0].state_dict()
    path = form(state)
    done = regrow("inspect", path)
    expected = {"fc.weight": (100, 1000), "head.weight": (50, 500), "selected": (150, 1500), "whole model": (850, 2200)}
    assert (table(done), done.err) == (expected, "")
    written = re.search(r"Wrote (.*?):", regrow("export", path).out)[1]
    assert_equal(load_compact(written), state)
    model = Net()
    load_weights(model, path)
    assert_equal(model.state_dict(), state)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["safetensors", "compact", "sharded", "sharded bin", "distributed", "state_dict"])
def test_inspect_holds_about_one_tensor_at_a_time(regrow, monkeypatch, name):
    """Count the tensors that are alive, and on Linux the resident pages of the files, whenever one is counted."""
    size = 1 << 20
    path = FORMS[name]({f"layer{index}.weight": torch.ones(size // 2048, 512) for index in range(12)})
    count, peaks = file_commands._count, []

    def alive():
        tensors = [value for value in gc.get_objects() if type(value) is torch.Tensor and not value.is_meta]
        mapped = re.findall(rf"{re.escape(os.getcwd())}/.*?^Rss: +(\d+) kB", smaps(), re.M | re.S)
        heap = {t.data_ptr(): t.nbytes for t in tensors if t.layout == torch.strided and not is_mapped(t)}
        return sum(heap.values()) + 1024 * sum(map(int, mapped))

    def smaps():
        return Path("/proc/self/smaps").read_text()

    def is_mapped(tensor):
        return any(start <= tensor.data_ptr() < stop for start, stop in regions)

    def watch(weight, mask):
        counts = count(weight, mask)
        spans = re.findall(rf"^(\w+)-(\w+) .*{re.escape(os.getcwd())}/", smaps(), re.M)
        regions[:] = [(int(start, 16), int(stop, 16)) for start, stop in spans]
        peaks.append(alive())
        return counts

    if sys.platform != "linux":
        pytest.skip("reads /proc")
    regions = []
    gc.collect()
    gc.freeze()  # so that only what is made from here on is listed
    try:
        monkeypatch.setattr(file_commands, "_count", watch)
        monkeypatch.setattr("regrow.stateful.files.stored._REMAP_BYTES", size)
        regrow("inspect", path)
    finally:
        gc.unfreeze()
    assert len(peaks) == 12 and size <= max(peaks) <= 5 * size  # the kernel may map a few MB around what is read


@pytest.mark.parametrize("shard_size", ["1GB", "8KB"])
def test_a_transformers_folder(regrow, shard_size):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=50, n_positions=8, n_embd=20, n_layer=2, n_head=2)
    model = transformers.GPT2LMHeadModel(config)
    report = sparsify(model, torch.optim.SGD(model.parameters()), 0.9).report()
    model.save_pretrained("gpt", max_shard_size=shard_size)
    rows = [*report.layers, report.selected, report.model]
    assert table(regrow("inspect", "gpt")) == {row.name: (row.kept, row.size) for row in rows}

    holder = nn.ModuleDict({"body": transformers.GPT2LMHeadModel(config)})
    load_weights(holder, "gpt")  # which lacks the tied head, and the prefix
    assert_equal(holder["body"].state_dict(), model.state_dict())

    done = regrow("export", "gpt")
    assert done.err.startswith("regrow: warning: The compact file is named model.compact.safetensors")
    assert done.err.count("\n") == 1 and "lm_head.weight" not in load_compact("gpt/model.compact.safetensors")
    assert_equal(transformers.GPT2LMHeadModel.from_pretrained("gpt").state_dict(), model.state_dict())
    weights = next(path for path in Path("gpt").glob("*.safetensors") if "compact" not in path.name)
    assert "is the file to export" in regrow("export", "gpt", weights, "--overwrite", status=2).err


@pytest.mark.parametrize("kind", ["ViTForImageClassification", "GPTNeoXForCausalLM", "MixtralForCausalLM"])
def test_a_folder_in_an_older_layout_of_transformers_is_loaded(kind):
    cls = getattr(pytest.importorskip("transformers"), kind)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}

    def make(layers):
        return cls(cls.config_class(**sizes, num_hidden_layers=layers, vocab_size=9, image_size=16))

    source, holder = make(2), nn.ModuleDict({"body": make(2)})
    source.save_pretrained("folder")
    load_weights(holder, "folder")
    assert_equal(holder["body"].state_dict(), source.state_dict())
    for layers, problem in ((1, "has no place for"), (3, "it lacks")):
        with pytest.raises(ValueError, match=problem):
            load_weights(make(layers), "folder")


def test_a_compact_file_never_takes_the_place_of_pretrained_weights(regrow):
    saved(Net().state_dict(), "model.pt")
    Path("config.json").write_text("{}")
    safetensors.torch.save_file(Net().state_dict(), "model.fp16.safetensors")
    Path("elsewhere").mkdir()
    Path("elsewhere/link").symlink_to("../model.fp16.safetensors")
    before = {path: path.read_bytes() for path in Path().glob("*.*")}
    for name in ("model.safetensors", "pytorch_model.bin", "model.fp16.safetensors", "elsewhere/link"):
        assert "from_pretrained" in regrow("export", "model.pt", name, "--overwrite", status=2).err
    assert {path: path.read_bytes() for path in Path().glob("*.*")} == before
    for _ in range(2):
        save_compact(Net(), "model.compact.safetensors")


def test_an_old_transformers_is_refused(monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.setattr(extras, "version", lambda name: "5.4.1")
    with pytest.raises(ImportError, match="needs transformers 5.27 or later, not 5.4.1"):
        extras.require("This", "transformers")
    monkeypatch.setattr(extras, "version", lambda name: "5.100.0.dev0")
    extras.require("This", "transformers")


def test_a_lightning_checkpoint_brings_its_masks(regrow):
    lightning = pytest.importorskip("lightning")

    class Sparse(lightning.LightningModule):
        def __init__(self, folder):
            super().__init__()
            self.save_hyperparameters()
            self.model = Net()

        def training_step(self, batch, index):
            return self.model.fc(batch).sum()

        def configure_optimizers(self):
            return sparsify(self.model, torch.optim.Adam(self.parameters()), {"sparsity": 0.9, "exclude": "head.*"})

    module = Sparse(Path("data"))
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = lightning.Trainer(max_steps=1, accelerator="cpu", **quiet)
    trainer.fit(module, torch.utils.data.DataLoader(torch.ones(2, 20)))
    trainer.save_checkpoint("last.ckpt")
    done = regrow("inspect", "last.ckpt")
    assert table(done)["selected"] == table(done)["fc.weight"] == (100, 1000) and "['state_dict']" in done.out
    model = Net()
    load_weights(model, "last.ckpt")
    assert_equal(model.state_dict(), module.model.state_dict())


def two_layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(10, 7), nn.Linear(7, 1))


def save_from_this_rank(folder):
    model = shard(two_layers())
    optimizer = sparsify(model, torch.optim.Adam(model.parameters(), lr=0), {"sparsity": 0.7, "init_method": "topk"})
    weights, state = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=folder)


@pytest.mark.slow
def test_a_checkpoint_of_two_ranks_is_put_together(regrow, tmp_path):
    on_ranks(2, save_from_this_rank, tmp_path / "ranks")
    model = two_layers()
    sparsify(model, torch.optim.Adam(model.parameters()), {"sparsity": 0.7, "init_method": "topk"})
    done = regrow("inspect", "ranks")
    assert table(done)["selected"] == (23, 77) and "no masks" not in done.out
    regrow("export", "ranks", "whole")
    assert_equal(load_compact("whole"), model.state_dict())


def test_weights_that_disagree_with_their_masks_are_named(regrow):
    model, optimizer = pruned()
    model.fc.weight.data += 1
    model.head.weight.data.zero_()
    done = regrow("inspect", saved({"model": model.state_dict(), "optimizer": optimizer.state_dict()}))
    shares = re.findall(r"^\w+.weight .* ([\d.]+)% +([\d.]+)% ", done.out, re.M)  # by the mask, and of real zeros
    assert shares == [("90.00", "0.00"), ("90.00", "100.00")]
    assert "disagree in 'fc.weight': 900 pruned weights" in done.out


def test_the_targets_of_weights_that_came_pruned_are_shown(regrow):
    model = pruned()[0]
    optimizer = sparsify(model, torch.optim.SGD(model.parameters()), 0.95)
    done = regrow("inspect", saved({"model": model.state_dict(), "optimizer": optimizer.state_dict()}))
    assert re.search(r"^fc.weight .* 1,000 +95.00% +95.00%", done.out, re.M)


def by_prune(model):
    for layer in (model.fc, model.head):
        mask = layer.weight != 0
        layer.weight.data[~mask] = 7
        prune.custom_from_mask(layer, "weight", mask)
    return model.state_dict()


class Masking(nn.Module):
    def __init__(self, mask):
        super().__init__()
        self.register_buffer("mask", mask)

    def forward(self, weight):
        return weight * self.mask


def by_parametrization(model):
    for layer in (model.fc, model.head):
        mask = layer.weight != 0
        layer.weight.data[~mask] = 7
        parametrize.register_parametrization(layer, "weight", Masking(mask))
    return model.state_dict()


def as_sparse_layers(model):
    to_sparse_layers(model, force=True)
    return model.state_dict()


def converted(convert):
    def state(model):
        model.fc.weight.data.sign_(), model.head.weight.data.sign_()
        return model.state_dict() | {f"{n}.weight": convert(getattr(model, n).weight.data) for n in ("fc", "head")}

    return state


def quantized(model):
    layers = {name: getattr(model, name) for name in ("fc", "head")}
    state = {name: value for name, value in model.state_dict().items() if not name.startswith(tuple(layers))}
    for name, layer in layers.items():
        weight = torch.quantize_per_tensor(layer.weight.data.sign(), 0.1, 0, torch.qint8)
        state[f"{name}._packed_params.dtype"] = torch.qint8
        state[f"{name}._packed_params._packed_params"] = (weight, layer.bias)
    return state


LOADABLE = {
    "prune": by_prune,
    "parametrization": by_parametrization,
    "SparseLinear": as_sparse_layers,
    "coo": converted(torch.Tensor.to_sparse),
    "csr": converted(torch.Tensor.to_sparse_csr),
    "bfloat16": converted(torch.Tensor.bfloat16),
    "DDP and compile": lambda model: {f"module._orig_mod.{k}": v for k, v in model.state_dict().items()},
    "old buffers": lambda model: {
        **model.state_dict(),
        "attn.bias": torch.ones(1, 1, 9, 9).tril(),
        "position_ids": torch.arange(9)[None],
    },
}
QUANTIZED = {
    "int8": converted(torch.Tensor.char),
    "float8": converted(lambda weight: weight.to(torch.float8_e4m3fn)),
    "zero point": converted(lambda weight: torch.quantize_per_tensor(weight, 0.1, 128, torch.quint8)),
    "dynamic quantization": quantized,
}


@pytest.mark.filterwarnings("ignore:.*(beta state|deprecated)")
@pytest.mark.parametrize("name", LOADABLE | QUANTIZED)
def test_a_90_percent_model_shows_as_that_however_it_is_stored(regrow, name):
    model = pruned()[0]
    path = saved((LOADABLE | QUANTIZED)[name](model))
    rows = table(regrow("inspect", path))
    assert list(rows) == ["fc.weight", "head.weight", "selected", "whole model"] and rows["selected"] == (150, 1500)
    plain = Net()
    if name in QUANTIZED:
        with pytest.raises(ValueError, match="does not fit the model"):
            load_weights(plain, path)
    else:
        load_weights(plain, path)
        assert_equal([plain.fc.weight, plain.head.weight], [model.fc.weight.clone(), model.head.weight.clone()])


def test_a_sparse_layer_with_unused_last_columns(regrow):
    model, plain = Net(), Net()
    model.fc.weight.data[:, 15:] = 0
    to_sparse_layers(model, force=True)
    done = regrow("inspect", saved(model.state_dict()))
    assert table(done)["fc.weight"] == (750, 750) and "saves no width" in done.out
    load_weights(plain, "file.pt")
    assert_equal(plain.state_dict(), dense_state_dict(model))
    optimizer = sparsify(model, torch.optim.SGD(model.parameters()), {"init_method": "from_zeros"})
    done = regrow("inspect", saved({"model": model.state_dict(), "optimizer": optimizer.state_dict()}))
    assert table(done)["fc.weight"] == (750, 1000) and "saves no width" not in done.out


def test_what_cannot_be_counted_or_shrunk_is_said(regrow):
    packed = {"a.qweight": torch.ones(4, 32).int(), "a.scales": torch.ones(1, 32), "b.weight": torch.eye(4)}
    done = regrow("inspect", saved(packed))
    assert table(done)["selected"] == (4, 16) and "zeros of 'a.qweight' cannot be counted" in done.err
    assert "squash_mask" in regrow("inspect", saved({"fc.parametrizations.weight.original": torch.eye(2)})).out
    assert "adopt_pruned" in regrow("export", saved(by_prune(pruned()[0]))).err
    assert "fc.weight_mask" in load_compact("file.safetensors")


def test_a_file_does_not_guess_the_multiply_adds_of_a_convolution(regrow):
    layer = nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 4, 3))
    done = regrow("inspect", saved(layer.state_dict()))
    assert table(done)["selected"] == (48, 48) and re.search(r"^selected .* unknown", done.out, re.M)


def test_several_models_in_one_file_keep_their_keys(regrow):
    contents = {"generator": {"weight": torch.eye(2)}, "critic": {"weight": torch.eye(3)}}
    rows = table(regrow("inspect", saved(contents | {"optimizer": {"exp_avg": torch.ones(2, 2)}})))
    assert (rows["generator.weight"], rows["critic.weight"], rows["whole model"]) == ((2, 4), (3, 9), (5, 13))


@pytest.mark.parametrize("form", [saved, compact, lambda state: distributed({"model": state})])
def test_a_head_that_is_tied_to_an_embedding_counts_once_and_is_not_selected(regrow, form):
    model = pruned()[0]
    model.head = nn.Linear(20, 30, bias=False)
    model.head.weight = model.embed.weight
    rows = table(regrow("inspect", form(model.state_dict())))
    assert (rows["selected"], rows["whole model"]) == ((100, 1000), (790, 1690))


class MakesAFile:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("payload", [MakesAFile(open, "ran", "w"), MakesAFile(os.mkdir, "ran")], ids=["open", "mkdir"])
def test_no_code_in_a_file_runs(regrow, payload):
    state = Net().state_dict()
    regrow("inspect", saved({"model": state, "extra": payload}), status=0 if payload.call[0] is open else 2)
    regrow("inspect", saved({"model": state, "extra": payload}, _use_new_zipfile_serialization=False), status=2)
    Path(distributed(state), ".metadata").write_bytes(pickle.dumps(payload))
    assert "not a distributed checkpoint's metadata" in regrow("inspect", "ranks", status=2).err
    assert not Path("ran").exists()
    with pytest.raises(pickle.UnpicklingError):  # and torch is as strict afterwards as it was
        torch.load(saved(payload), weights_only=True)


def then(form, pattern, damage):
    def make(state):
        path = form(state)
        damage(sorted(Path().glob(pattern))[0])
        return path

    return make


def cut(path):
    os.truncate(path, path.stat().st_size - 20)


def flip(path):
    data = bytearray(path.read_bytes())
    data[data.index(numpy.ones(20, "float32").tobytes())] ^= 1
    path.write_bytes(data)


def index_of(places):
    return lambda path: path.write_text(json.dumps({"weight_map": places}))


def script(state):
    torch.jit.trace(nn.Linear(1, 1), torch.ones(1)).save("script.pt")
    return "script.pt"


def looped(state):
    contents = {"epoch": 1}
    contents["model"] = contents
    return saved(contents)


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda state: saved(Net()), "pickled objects .*Net.*state_dict"),
        (lambda state: saved({"model": Net(), "epoch": 1}), "pickled objects"),
        (script, "TorchScript"),
        (lambda state: saved({"epoch": 1}), "holds no weights"),
        (lambda state: saved([state]), "holds no weights"),
        (looped, "holds no weights"),
        (lambda state: saved(Net().to("meta").state_dict()), "'embed.weight' is a meta tensor"),
        (lambda state: ".", "holds no weights"),
        (
            lambda state: saved(state, "a.pt") and saved(state, "b.ckpt") and ".",
            "Name what to read in it: a.pt, b.ckpt",
        ),
        (lambda state: distributed(state) and ".", "Name what to read in it: ranks"),
        (then(saved, "*.pt", lambda path: path.write_text("version https://git-lfs.github.com/spec/v1")), "git lfs"),
        (then(saved, "*.pt", flip), "damaged"),
        (then(plain_safetensors, "file*", cut), "file.safetensors: it is truncated"),
        (then(sharded, "*/model-*", cut), "model-00000-of-00007.safetensors: it is truncated"),
        (then(sharded, "*/model-*", os.remove), "model-00000-of-00007.safetensors: No such file"),
        (then(sharded, "*/*.json", os.remove), "Name what to read"),
        (then(sharded, "*/*.json", cut), "no 'weight_map'"),
        (then(sharded, "*/*.json", index_of({"a": "../file.pt"})), "files in its folder"),
        (then(sharded, "*/*.json", index_of({"a": "model-00000-of-00007.safetensors"})), "lists 'a' in model-"),
        (then(distributed, "*/*.distcp", cut), "distcp: it is truncated"),
        (then(distributed, "*/*.distcp", flip), "distcp: it is damaged"),
        (then(distributed, "*/*.distcp", os.remove), "distcp: No such file"),
        (then(distributed, "*/.metadata", cut), "metadata: it is damaged"),
    ],
)
def test_a_bad_file_gets_one_message_and_nothing_is_written(regrow, make, message):
    path = make(Net().state_dict())
    done = regrow("export", path, "out", status=2)
    assert re.fullmatch(f"regrow: error: .*{message}.*\n", done.err), done.err
    assert not Path("out").exists()


def test_weights_with_nan_are_named_and_not_loaded(regrow):
    model = Net()
    model.fc.weight.data[0, 0] = torch.nan
    for command in ("inspect", "export"):
        assert "has NaN in 'fc.weight', as after" in regrow(command, saved(model.state_dict())).err
    for value in (torch.nan, torch.inf):
        model.fc.weight.data[0, 0], fresh = value, Net()
        with pytest.raises(ValueError, match="has NaN or infinity in 'fc.weight'"):
            load_weights(fresh, saved(model.state_dict()))
        assert fresh.fc.weight.isfinite().all()


def test_a_file_that_lacks_a_weight_or_has_one_too_many_loads_none():
    model, state = Net(), Net().state_dict()
    before = model.fc.weight.clone()
    with pytest.raises(ValueError, match="it lacks 'head.bias'"):
        load_weights(model, saved({f"model.{k}": v for k, v in state.items() if k != "head.bias"}))
    held = {f"model.{name}": value for name, value in state.items()}
    for contents in (state | {"pooler.bias": torch.ones(2)}, held | {"model.pooler.bias": torch.ones(2)}):
        with pytest.raises(ValueError, match="no place for '(model.)?pooler.bias'"):
            load_weights(model, saved(contents))
    assert_equal(model.fc.weight, before)
    with pytest.warns(SparsityWarning, match="the part 'model' of file.pt, which also holds 'loss.weight'"):
        load_weights(model, saved(held | {"loss.weight": torch.ones(2), "model.position_ids": torch.ones(1, 2)}))
    assert_equal(model.state_dict(), state)
