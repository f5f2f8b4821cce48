import os
import re
from pathlib import Path

import pytest
import torch
import yaml
from matplotlib.image import imread

from regrow.stateful import load_compact
from regrow.stateful.cli import run_folder
from regrow.stateful.cli.config import load_config
from regrow.stateful.cli.config_keys import DEFAULTS
from regrow.stateful.training.models import mlp

from .runs import RIGL, assert_equal, assert_same_run, checkpoint, contents, metrics, weights, write_config

DOCS = Path(__file__).parents[2] / "docs"


def accuracy(done):
    return float(re.search(r"accuracy: ([\d.]+)%", done.out)[1])


def masks(folder):
    return checkpoint(folder)["optimizer"]["sparsity"]["masks"]


def test_train_with_no_arguments_then_inspect_and_export(regrow):
    done = regrow("train")
    assert accuracy(done) > 95
    assert "880/880" in done.err
    assert set(contents("runs/1")) == {"checkpoint.pt", "model.pt", "metrics.jsonl", "summary.png", "config.yaml"}
    assert imread("runs/1/summary.png").std() > 0.05
    assert sum(row.get("churn/fc1.weight", 0) for row in metrics("runs/1")) > 1

    model = mlp((1, 8, 8), 10)
    model.load_state_dict(weights("runs/1"))
    matrices = torch.cat([weight.flatten() for weight in model.parameters() if weight.ndim == 2])
    assert (matrices == 0).float().mean().item() == pytest.approx(0.9, abs=0.002)
    assert regrow("inspect", "runs/1/checkpoint.pt").out in done.out

    regrow("export", "runs/1")
    assert_equal(load_compact("runs/1/model.safetensors"), weights("runs/1"))
    assert os.path.getsize("runs/1/model.safetensors") < 0.16 * os.path.getsize("runs/1/model.pt")
    tables = [regrow("inspect", f"runs/1/model.{kind}").out.split("\n\n")[0] for kind in ("pt", "safetensors")]
    assert tables[0] == tables[1]
    assert f"{weights('runs/1')['fc2.weight'].count_nonzero():,}" in tables[0]


@pytest.mark.usefixtures("no_picture")
class TestRunFolders:
    def test_the_saved_config_runs_again_into_a_new_folder(self, regrow, project):
        regrow("train", write_config(project))
        first = contents("runs/1")
        assert yaml.safe_load(first["config.yaml"]).keys() == DEFAULTS.keys()
        assert load_config(Path("runs/1/config.yaml"))["code_folder"] == str(project.resolve())
        regrow("train", "runs/1/config.yaml")
        assert contents("runs/1") == first
        assert_same_run("runs/1", "runs/2")

    def test_results_are_replaced_only_when_asked(self, regrow, project):
        regrow("train", write_config(project), "--out", "run")
        Path("run/notes.txt").write_text("mine")
        before = contents("run")
        assert "--overwrite" in regrow("train", write_config(project, seed=1), "--out", "run", status=2).err
        regrow("train", write_config(project, seed=-1), "--out", "run", "--overwrite", status=2)
        assert contents("run") == before
        regrow("train", write_config(project, steps=3, epochs=None), "--out", "run", "--overwrite")
        assert (checkpoint("run")["step"], len(metrics("run")), contents("run")["notes.txt"]) == (3, 4, b"mine")

    def test_resume_finds_the_latest_run_of_its_config(self, regrow, project):
        assert "no run to resume" in regrow("train", "--resume", status=2).err
        first, second = write_config(project, "a.yaml"), write_config(project, "b.yaml", seed=1)
        finished = regrow("train", first)
        assert "no run of" in regrow("train", second, "--resume", status=2).err
        regrow("train", second)
        logged = metrics("runs/1")
        again = regrow("train", first, "--resume")
        assert "in runs/1" in again.out and accuracy(again) == accuracy(finished) and metrics("runs/1") == logged
        assert "in runs/2" in regrow("train", "--resume").out

    def test_a_resume_that_cannot_be_exact_changes_nothing(self, regrow, project):
        regrow("train", write_config(project), "--out", "run")

        def refusal(*arguments):
            before = contents("run")
            done = regrow("train", *arguments, "--out", "run", "--resume", status=2)
            assert contents("run") == before
            return done.err

        assert "sparsity.sparsity is 0.6, but was 0.5" in refusal(
            write_config(project, sparsity=RIGL | {"sparsity": 0.6})
        )
        with run_folder.locked(Path("run")):
            assert "Another run is writing" in refusal()
        os.truncate("run/checkpoint.pt", 1000)
        assert "run/checkpoint.pt: it is truncated" in refusal()
        os.remove("run/checkpoint.pt")
        assert "has no checkpoint.pt" in refusal()

    def test_a_users_config_is_never_saved_over(self, regrow, project):
        config = write_config(project, "config.yaml")
        before = config.read_bytes()
        for flags in ([], ["--resume"], ["--overwrite"]):
            assert "Choose another --out" in regrow("train", config, "--out", project, *flags, status=2).err
        assert config.read_bytes() == before

    def test_export_replaces_a_file_only_when_asked(self, regrow, project):
        regrow("train", write_config(project), "--out", "run")
        Path("small").write_text("mine")
        assert "--overwrite" in regrow("export", "run", "small", status=2).err
        assert "is the file to export" in regrow("export", "run/model.pt", "run/model.pt", "--overwrite", status=2).err
        assert Path("small").read_text() == "mine"
        regrow("export", "run/model.pt", "small", "--overwrite")
        assert_equal(load_compact("small"), weights("run"))
        os.truncate("small", 200)
        assert "small: it is truncated" in regrow("inspect", "small", status=2).err


@pytest.mark.usefixtures("no_picture")
class TestConfigs:
    @pytest.mark.parametrize("target", ["user_code:scaled_loss", "user_code:make_loss"])
    def test_a_loss_target_is_the_loss_or_makes_it(self, regrow, project, target):
        regrow("train", write_config(project, loss={"target": "torch.nn:CrossEntropyLoss"}), "--out", "plain")
        regrow("train", write_config(project, loss={"target": target, "args": {"scale": 2}}), "--out", "doubled")
        assert metrics("doubled")[1]["loss"] == 2 * metrics("plain")[1]["loss"]

    def test_a_failure_in_the_users_code_is_located(self, regrow, project):
        done = regrow("train", write_config(project, data={"target": "user_code:broken"}), status=2)
        assert re.search(r"'user_code:broken' failed: ZeroDivisionError.*user_code.py, line \d+", done.err)

    def test_regression_on_arrays_trains_dense(self, regrow, project):
        settings = {"model": {"hidden": []}, "data": {"target": "user_code:line"}, "loss": "mse", "sparsity": None}
        done = regrow(
            "train", write_config(project, **settings, optimizer="LBFGS", schedules=None, clip_grad_norm=None)
        )
        assert "dense" in done.out and "Validation loss" in done.out
        assert weights("runs/1")["head.weight"].item() == pytest.approx(3, abs=1e-3)

    @pytest.mark.parametrize("name", ["Lion", "NAdam", "LBFGS"])
    def test_any_optimizer_trains_sparse(self, regrow, project, name):
        whole_batches = {"data": {"target": "user_code:blobs", "args": {"noisy": False}}, "batch_size": 60}
        settings = {"model": {"hidden": [16]}, "schedules": None, "clip_grad_norm": None, "epochs": 10}
        config = write_config(project, optimizer={"type": name, "lr": 0.03}, **whole_batches, **settings)
        regrow("train", config, "--out", "run")
        assert metrics("run")[-1]["loss"] < 0.8 * metrics("run")[1]["loss"]
        assert not any(weights("run")[name][~mask].any() for name, mask in masks("run").items())

    def test_schedules_drive_any_key(self, regrow, project):
        regrow("train", write_config(project), "--out", "run")
        assert metrics("run")[11]["lr/0"] == pytest.approx(0.025)
        assert metrics("run")[11]["betas/0"] == pytest.approx([0.85, 0.999])

    @pytest.mark.parametrize("file", ["model.pt", "checkpoint.pt", "model.safetensors"])
    def test_starting_weights_come_from_any_saved_file(self, regrow, project, file):
        regrow("train", write_config(project), "--out", project / "first")
        regrow("export", project / "first")
        frozen = {"schedules": {"lr": 0}, "sparsity": {"sparsity": None, "init_method": "from_zeros"}}
        regrow("train", write_config(project, weights=f"first/{file}", seed=5, **frozen), "--out", "second")
        assert_equal(weights("second")["first.weight"], weights(project / "first")["first.weight"])
        wider = {"target": "user_code:Net", "args": {"width": 20}}
        done = regrow("train", write_config(project, weights=f"first/{file}", model=wider), status=2)
        assert f"{file} does not fit the model" in done.err

    def test_a_sparsity_section_in_the_spelling_of_cerebras(self, regrow, project):
        section = {
            "type": "set",
            "schedule": 0.75,
            "init_method": "random",
            "update": {"freq": 4, "stop": 15},
            "drop_fraction": {"type": "cosine", "init": 0.4, "half_period": 15},
            "param_filter": ["*fi[r]st.weight"],
        }
        regrow("train", write_config(project, sparsity=section), "--out", "run")
        assert {name: mask.sum().item() for name, mask in masks("run").items()} == {"first.weight": 32}
        assert [row["step"] for row in metrics("run") if "churn/first.weight" in row] == [4, 8, 12]

    def test_a_section_of_model_zoo_2_0_works_after_the_changes_on_the_migration_page(self, regrow, project):
        table = (DOCS / "guides" / "migration.md").read_text().split("| Model Zoo 2.0 and 2.1 |")[1].split("\n\n")[0]
        rows = re.findall(r"^\| `(.*?)`.*?\| `(.*?)`", table.replace("dense_layer", "first"), re.MULTILINE)
        old, new = (
            yaml.safe_load("\n".join(["type: set", "sparsity: 0.75", *keys])) for keys in zip(*rows, strict=True)
        )
        error = regrow("train", write_config(project, sparsity=old), status=2).err
        assert "that as 'update'" in error and "'param_filter'" in error
        regrow("train", write_config(project, sparsity=new, schedules=None, epochs=None, steps=101), "--out", "run")
        assert list(masks("run")) == ["first.weight"]
        assert [row["step"] for row in metrics("run") if "churn/first.weight" in row] == [100]

    def test_sparse_layers_resume_exactly_and_save_ordinary_weights(self, regrow, monkeypatch):
        Path("run.yaml").write_text(
            "model: {hidden: [1024, 1024]}\nsparse_layers: true\nsteps: 8\ncheckpoint_every: 3\n"
            "sparsity: {algorithm: rigl, sparsity: 0.98, update: {freq: 2}}"
        )
        regrow("train", "run.yaml", "--out", "unbroken")
        assert checkpoint("unbroken")["kept_zeros"]
        mlp((1, 8, 8), 10, hidden=[1024, 1024]).load_state_dict(weights("unbroken"))
        assert not weights("unbroken")["fc2.weight"][~masks("unbroken")["fc2.weight"]].any()
        regrow("export", "unbroken", "small")
        assert_equal(load_compact("small"), weights("unbroken"))

        def interrupt(self, trainer):
            if trainer.step == 5:
                raise KeyboardInterrupt

        with monkeypatch.context() as patch:
            patch.setattr("regrow.stateful.training.LogSparsity.on_step_end", interrupt)
            regrow("train", "run.yaml", "--out", "broken", status=130)
        assert "Resuming at step 3" in regrow("train", "--resume", "--out", "broken").out
        assert_same_run("broken", "unbroken")

    def test_tensorboard_gets_a_folder(self, regrow, project):
        regrow("train", write_config(project, tensorboard=True), "--out", "run")
        assert b"churn/first.weight" in next(Path("run/tensorboard").iterdir()).read_bytes()

    def test_the_gradual_pruning_example(self, regrow):
        assert accuracy(regrow("train", DOCS / "examples" / "gradual_pruning.yaml")) > 95
        sparsities = [row["sparsity"] for row in metrics("runs/1") if "sparsity" in row]
        assert (sparsities[0], sparsities[-1]) == pytest.approx((0, 0.9), abs=1e-3)

    def test_the_fashion_mnist_example_on_digits(self, regrow):
        config = yaml.safe_load((DOCS / "examples" / "fashion_mnist.yaml").read_text())
        Path("run.yaml").write_text(yaml.safe_dump(config | {"data": "digits", "batch_size": 32}))
        assert accuracy(regrow("train", "run.yaml")) > 90
