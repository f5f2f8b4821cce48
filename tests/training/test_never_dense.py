"""A layer that was never dense stays so through training, reports and files, and corrupt files are refused."""

import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from regrow.stateful import Adam, SparseLinear, load_compact, save_compact, sparsify, to_sparse_layers
from regrow.stateful.training import LogSparsity, OptimizerCallback, Trainer
from tests.helpers import assert_same, mlp, snapshot

from .runs import checkpoint, weights, write_config
from .small_runs import BATCHES, make_trainer, trained

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
SET = {"algorithm": "set", "update": {"freq": 2}, "init_method": "from_zeros", "seed": 1}


class AtMost(TorchDispatchMode):
    """Refuses a larger tensor. Untouched memory costs nothing, so even a huge one fails only the test."""

    def __init__(self, entries):
        super().__init__()
        self.entries = entries

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        sizes = [arg for arg in args if isinstance(arg, list) and all(type(size) is int for size in arg)]
        if func.__name__.startswith(("zeros", "new_zeros", "ones", "full")):
            assert all(torch.Size(size).numel() <= self.entries for size in sizes), func
        result = func(*args, **kwargs or {})
        for leaf in tree_leaves(result):
            if torch.is_tensor(leaf) and leaf.layout == torch.strided and not leaf.is_meta:
                assert leaf.numel() <= self.entries, func
        return result


def huge(seed):
    """10^10 weights, of which it keeps 20,000."""
    model = nn.Sequential(SparseLinear.random(50_000, 200_000, 1 - 2e-6, seed=seed))
    optimizer = sparsify(model, Adam(model.parameters()), SET)
    return Trainer(model, nn.functional.mse_loss, [OptimizerCallback(optimizer), LogSparsity()])


def test_ten_billion_weights_are_trained_reported_saved_and_loaded(regrow):
    batches = [(torch.randn(1, 50_000), torch.randn(1, 200_000))]
    with AtMost(20_000_000):
        run, resumed, from_compact = huge(0), huge(1), huge(2)
        run.fit(batches, steps=2)
        run.save_checkpoint("run.pt")
        resumed.load_checkpoint("run.pt")
        for trainer in (run, resumed):
            trainer.fit(batches, steps=4)
        row = run.optimizer.report(batches[0][0])["0.weight"]
        run.optimizer.apply_masks(resumed.model)
        save_compact(run.model, "run.compact.safetensors")
        from_compact.model.load_state_dict(load_compact("run.compact.safetensors"))
        exported = regrow("export", "run.pt").out
        tables = [regrow("inspect", path).out for path in ("run.pt", "run.safetensors")]
    assert_same(snapshot(resumed.model, resumed.optimizer), snapshot(run.model, run.optimizer))
    assert_same(from_compact.model.state_dict(), run.model.state_dict())
    assert run.model[0].positions().max() > 2**33
    assert (run.metrics["churn/0.weight"], run.metrics["sparsity"]) == (0.3, pytest.approx(1 - 2e-6, abs=1e-12))
    assert (row.kept, row.size, row.multiply_adds, row.bytes) == (20_000, 10**10, 20_000, 160_000 + 800_004)
    assert "0.000 of the dense tensors' 40,000,800,000" in exported
    assert all("200000x50000" in table and "10,000,000,000" in table for table in tables)
    assert " 20,000 " in tables[0] and " 14,000 " in tables[1]  # a file without masks cannot tell the grown zeros


def test_inspect_counts_one_of_torchs_sparse_tensors_as_it_is(regrow):
    weight = torch.sparse_coo_tensor(
        [[0, 199_999, 5], [7, 7, 9]], [1.0, 2.0, 0.0], (200_000, 50_000), check_invariants=True
    )
    torch.save({"fc.weight": weight}, "coo.pt")
    with AtMost(1000):
        assert regrow("inspect", "coo.pt").out.splitlines()[2].split()[:4] == [
            "fc.weight",
            "200000x50000",
            "2",
            "10,000,000,000",
        ]


def test_a_converted_layer_is_dense_only_in_files():
    model = mlp(sizes=(1024, 1024, 4))
    config = {"algorithm": "rigl", "sparsity": 0.95, "update": {"freq": 2}}
    to_sparse_layers(model, config, force=True)
    with AtMost(1024 * 1024 // 2):
        optimizer = sparsify(model, Adam(model.parameters()), config)
        trainer = Trainer(model, nn.functional.mse_loss, [OptimizerCallback(optimizer), LogSparsity()])
        trainer.fit([(torch.randn(4, 1024), torch.randn(4, 4))], steps=2)
        optimizer.report()
        with pytest.raises(AssertionError):
            trainer.save_checkpoint("run.pt")
        model[0].was_dense = False
        trainer.save_checkpoint("run.pt")
        trainer.load_checkpoint("run.pt")
        save_compact(model, "run.safetensors")


def test_regrow_train_keeps_it_sparse(regrow):
    Path("wide.py").write_text(
        "from torch import nn\nfrom regrow.stateful import SparseLinear as S\n"
        "def net(): return nn.Sequential(nn.Flatten(), S.random(64, 2000, 0.9), nn.ReLU(), S.random(2000, 10, 0.9))"
    )
    settings = {"model": {"target": "wide:net"}, "data": "digits", "schedules": None, "epochs": None, "steps": 2}
    regrow("train", write_config(Path(), **settings, sparsity=SET), "--out", "first")
    assert checkpoint("first")["first_mask"]["a corner of 1.weight"].shape == (1024, 64)
    assert "1.values" in weights("first") and "1.weight" not in checkpoint("first")["model"]
    regrow("train", write_config(Path(), **settings, sparsity=SET, weights="first"), "--out", "second")
    regrow("train", "--resume", "--out", "second")


def test_a_distributed_checkpoint_holds_positions(regrow):
    run, resumed = trained(6, "ss"), make_trainer("ss", shift=1)
    dcp.save(dict(zip(("model", "optim"), get_state_dict(run.model, run.optimizer), strict=True)), checkpoint_id="dcp")
    model_state, optim_state = get_state_dict(resumed.model, resumed.optimizer)
    dcp.load({"model": model_state, "optim": optim_state}, checkpoint_id="dcp")
    set_state_dict(resumed.model, resumed.optimizer, model_state_dict=model_state, optim_state_dict=optim_state)
    resumed.step = 6
    for trainer in (run, resumed):
        trainer.fit(BATCHES, steps=10)
    assert_same(resumed.model.state_dict(), run.model.state_dict())
    out = regrow("inspect", "dcp").out
    assert "75.00%" in out and "no masks" not in out and "count as pruned" not in out


LAYOUTS = {
    "a column out of range": ("columns", lambda columns: columns + 6),
    "a negative column": ("columns", lambda columns: columns - 6),
    "columns that repeat": ("columns", torch.zeros_like),
    "float columns": ("columns", torch.Tensor.float),
    "too few values": ("values", lambda values: values[1:]),
    "rows that fall": ("row_starts", lambda starts: starts.flip(0)),
    "a narrower shape": ("dense_shape", lambda shape: torch.tensor([4, 1])),
    "a negative shape": ("dense_shape", torch.neg),
    "an immense shape": ("dense_shape", lambda shape: torch.tensor([4, 2**62])),
}
POSITIONS = {
    "out of range": ("positions", lambda positions: positions + 24),
    "negative": ("positions", lambda positions: positions - 24),
    "out of order": ("positions", lambda positions: positions.flip(0)),
    "repeated": ("positions", torch.zeros_like),
    "floats": ("positions", torch.Tensor.double),
    "a matrix": ("positions", lambda positions: positions[None]),
    "no tensor": ("positions", torch.Tensor.tolist),
    "another shape": ("shapes", lambda shape: shape.flip(0)),
    "no shape": ("shapes", lambda shape: None),
}


@pytest.mark.parametrize("now", ["mm", "ms"])
@pytest.mark.parametrize("damage", LAYOUTS | POSITIONS)
def test_a_corrupt_checkpoint_is_refused_and_changes_nothing(regrow, damage, now):
    saved = torch.load(Path(__file__).parent / "data" / "checkpoint_v2.pt", weights_only=True)
    part, change = (LAYOUTS | POSITIONS)[damage]
    holder, key = (
        (saved["model"], f"2.{part}") if damage in LAYOUTS else (saved["optimizer"]["sparsity"][part], "2.weight")
    )
    holder[key] = change(holder[key])
    torch.save(saved, "run.pt")
    trainer = make_trainer(now, shift=1)
    before = snapshot(trainer.model, trainer.optimizer)
    with pytest.raises(ValueError, match=r"run.pt.*'2\."):
        trainer.load_checkpoint("run.pt")
    assert_same(snapshot(trainer.model, trainer.optimizer), before)
    assert "run.pt" in regrow("inspect", "run.pt", status=2).err
    if damage in LAYOUTS:
        assert "run.pt" in regrow("export", "run.pt", status=2).err
        with pytest.raises(ValueError, match=r"2\."):
            trainer.model.load_state_dict(saved["model"])


@pytest.mark.parametrize("damage", LAYOUTS)
def test_a_corrupt_layout_is_neither_written_to_a_compact_file_nor_read(damage):
    state, (part, change) = make_trainer("ms").model.state_dict(), LAYOUTS[damage]
    state[f"2.{part}"] = change(state[f"2.{part}"])
    with pytest.raises(ValueError, match=r"'2\."):
        save_compact(state, "bad.safetensors")
    save_compact({f"{name}!": value for name, value in state.items()}, "bad.safetensors")  # which hides the layer
    with safetensors.safe_open("bad.safetensors", "pt") as file:
        index = json.loads(file.metadata()["regrow.compact"].replace("!", "")) | {"version": 2, "sparse_layers": ["2."]}
        tensors = {name.removesuffix("!"): file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    safetensors.torch.save_file(tensors, "corrupt.safetensors", {"regrow.compact": json.dumps(index)})
    with pytest.raises(ValueError, match=r"corrupt.safetensors.*'2\."):
        load_compact("corrupt.safetensors")
