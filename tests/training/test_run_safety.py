"""``regrow train`` never loses its starting weights, and never misstates a result."""

import os
import re
import sys
from pathlib import Path

import pytest
import torch

from regrow.stateful.cli.finished_runs import select_runs
from regrow.stateful.training.models import mlp

from .runs import GMP, RIGL, assert_equal, assert_same_run, checkpoint, contents, write_config

pytestmark = pytest.mark.usefixtures("no_picture")


@pytest.mark.parametrize("source", ["ft/model.pt", "ft/checkpoint.pt", "ft", "link.pt"])
def test_a_run_never_replaces_its_own_starting_weights(regrow, project, source):
    regrow("train", write_config(project, sparsity=None), "--out", project / "ft")
    (project / "link.pt").symlink_to(project / "ft" / "model.pt")
    before = contents(project / "ft")
    done = regrow("train", write_config(project, weights=source), "--out", project / "ft", "--overwrite", status=2)
    assert "would replace. Choose another --out" in done.err
    assert contents(project / "ft") == before


ADOPTED = {"init_method": "from_zeros", "algorithm": "rigl", "update": {"freq": 2}}
STARTS = {  # the share of zeros in the file, the sparsity config, and whether there are sparse layers
    "dense": (0, None, False),
    "rigl": (0, RIGL, False),
    "gmp": (0, GMP, False),
    "gmp, from pruned weights": (0.2, GMP, False),
    "acdc": (0, {"algorithm": "acdc", "sparsity": 0.5, "total_steps": 7}, False),
    "2 of 4": (0, {"pattern": "2:4", "init_method": "topk", "rescale": True, "seed": 3}, False),
    "adopted, in sparse layers": (0.98, ADOPTED, True),
    "adopted, then sparser": (0.3, ADOPTED | {"sparsity": 0.98}, True),
    "global, in sparse layers": (
        0,
        {"sparsity": 0.98, "init_method": "topk", "distribution": "global", "max_sparsity": 0.99},
        True,
    ),
}


@pytest.mark.parametrize(("name", "stop"), [*((name, 5) for name in STARTS), ("gmp", 1), ("rigl", 1)])
def test_a_resume_never_needs_the_starting_file(regrow, monkeypatch, name, stop):
    zeros, sparsity, layers = STARTS[name]
    hidden = [512, 512] if layers else [16]
    state = mlp((1, 8, 8), 10, hidden=hidden).state_dict()
    torch.save({key: value * (torch.rand_like(value) >= zeros) for key, value in state.items()}, "start.pt")
    settings = {"model": {"hidden": hidden}, "data": "digits", "schedules": None, "epochs": None, "steps": 7}
    config = write_config(Path(), **settings, weights="start.pt", sparsity=sparsity, sparse_layers=layers)
    regrow("train", config, "--out", "unbroken")
    assert bool(checkpoint("unbroken")["kept_zeros"]) == ("in sparse layers" in name)

    def interrupt(self, trainer):
        if trainer.step == stop:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("regrow.stateful.training.LogSparsity.on_step_end", interrupt)
        regrow("train", config, "--out", "broken", status=130)
    assert checkpoint("broken")["step"] == stop - 1
    os.remove("start.pt")
    assert "warning" not in regrow("train", "--resume", "--out", "broken").err
    assert_equal(checkpoint("broken")["first_mask"], checkpoint("unbroken")["first_mask"])
    if sparsity is None:
        assert contents("broken")["metrics.jsonl"] == contents("unbroken")["metrics.jsonl"]
    else:
        assert_same_run("broken", "unbroken")


@pytest.mark.parametrize("precision", ["float32", "float16"])  # which skips every step from then on
def test_a_run_that_diverges_fails_and_keeps_its_last_finite_checkpoint(regrow, project, precision):
    rates = {"type": "sequential", "schedules": [0.01, 1e38], "milestones": [5]}
    settings = {"model": {"hidden": [16]}, "optimizer": "sgd", "schedules": {"lr": rates}, "clip_grad_norm": None}
    config = write_config(project, **settings, precision=precision)
    for arguments in ([config], ["--resume"]):
        done = regrow("train", *arguments, status=1)
        assert "regrow: error: The run diverged" in done.err and "accuracy" not in done.out
        assert checkpoint("runs/1")["step"] == 4 and "model.pt" not in contents("runs/1")
    assert len(select_runs([Path("runs")]).diverged) == 1


def test_a_callback_with_a_wrong_hook_is_refused_before_anything_is_deleted(regrow, project):
    regrow("train", write_config(project, epochs=1), "--out", "run")
    before = contents("run")
    config = write_config(project, callbacks=["user_code:Misspelled"])
    assert "on_epoch_end is not a hook" in regrow("train", config, "--out", "run", "--overwrite", status=2).err
    assert contents("run") == before


def test_a_resume_imports_nothing_from_the_run_folder_or_before_its_checks(regrow, project):
    regrow("train", write_config(project, epochs=1), "--out", "run")
    Path("run/user_code.py").write_text("raise SystemExit")
    sys.modules.pop("user_code")
    saved = Path("run/config.yaml").read_text()
    Path("run/config.yaml").write_text(re.sub("code_folder: .*", "code_folder: .", saved))
    assert "import code from its own folder" in regrow("train", "--resume", "--out", "run", status=2).err
    Path("run/config.yaml").write_text(saved.replace("seed: 0", "seed: 1"))
    assert "seed is 1, but was 0" in regrow("train", "--resume", "--out", "run", status=2).err
    assert "user_code" not in sys.modules


@pytest.mark.skipif(os.name != "posix", reason="has no modes")
def test_a_restart_keeps_private_results_private(regrow, project):
    config = write_config(project, epochs=1)
    regrow("train", config, "--out", "run")
    for name in contents("run"):
        os.chmod(f"run/{name}", 0o600)
    regrow("train", config, "--out", "run", "--overwrite")
    assert {os.stat(f"run/{name}").st_mode & 0o777 for name in contents("run")} == {0o600}
    Path("later").touch()
    assert Path("later").stat().st_mode == config.stat().st_mode


def changed_position(**changes):
    return lambda saved: saved["ranks"][0].update(changes)


@pytest.mark.parametrize(
    ("damage", "key"),
    [
        (lambda saved: saved.update(optimizer=None), "'optimizer'"),
        (lambda saved: saved.update(optimizer=[]), "'optimizer'"),
        (lambda saved: saved.pop("optimizer"), "'optimizer'"),
        (lambda saved: saved["optimizer"].update(sparsity=None), "'sparsity'"),
        (lambda saved: saved["optimizer"].update(param_groups=None), "OptimizerCallback"),
        (lambda saved: saved.update(step=-1), "'step' is missing or damaged (it is -1)"),
        (lambda saved: saved.update(step=True), "'step'"),
        (lambda saved: saved.update(step=99), "'step' is 99"),
        (lambda saved: saved.update(version=0), "'version'"),
        (lambda saved: saved.update(schedulers=None), "'schedulers'"),
        (lambda saved: saved.update(schedulers=[]), "'schedulers'"),
        (lambda saved: saved.update(sparse_layers=None), "'sparse_layers'"),
        (lambda saved: saved.update(kept_zeros=None), "'kept_zeros'"),
        (lambda saved: saved.update(metrics={"loss": None}), "'metrics'"),
        (lambda saved: saved.update(metrics={}), "'metrics'"),
        (lambda saved: saved["model"].update({"between.0.num_batches_tracked": None}), "is not a tensor"),
        (changed_position(batch=-1), "'ranks'"),
        (changed_position(epoch_start=None), "'ranks'"),
        (changed_position(random={"torch": torch.ones(3)}), "'ranks'"),
    ],
)
def test_a_damaged_checkpoint_is_refused_by_key(regrow, project, damage, key):
    regrow("train", write_config(project, epochs=None, steps=2), "--out", "run")
    saved = checkpoint("run")
    damage(saved)
    torch.save(saved, "run/checkpoint.pt")
    before = contents("run")
    done = regrow("train", "--resume", "--out", "run", status=2)
    assert key in done.err and "checkpoint.pt" in done.err and contents("run") == before


def test_a_model_that_needs_a_larger_batch_still_gets_its_table(regrow, project):
    done = regrow("train", write_config(project, model={"target": "user_code:BatchStatistics"}, batch_size=20))
    assert "warning: The multiply-adds are not measured" in done.err and "whole model" in done.out


def test_the_multiply_adds_of_a_cnn_are_those_of_one_example(regrow):
    Path("run.yaml").write_text("model: {type: cnn, channels: [4, 8], hidden: []}\nsparsity: 0.5\nsteps: 1")
    out = regrow("train", "run.yaml").out
    kept = {"conv1.weight": 18 * 8 * 8, "conv2.weight": 144 * 4 * 4, "head.weight": 160}
    for name, count in kept.items():
        assert re.search(rf"^{name} .* {count:,} +0.500x", out, re.M), out
