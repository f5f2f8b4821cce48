"""The keys ``callbacks``, ``precision`` and ``accumulate`` of ``regrow train``, and data sets of dicts."""

from pathlib import Path

import pytest
import torch

from regrow.stateful.cli.finished_runs import select_runs
from regrow.stateful.cli.yaml_file import format_yaml, parse_yaml
from regrow.stateful.files.migrations.trainer_checkpoints import LATER_CONFIG_KEYS

from .runs import RIGL, assert_same_run, checkpoint, metrics, weights, write_config

pytestmark = pytest.mark.usefixtures("no_picture")
TAGGING = {"model": {"target": "user_code:Tagger"}, "data": {"target": "user_code:sentences"}, "loss": None}


@pytest.fixture
def interrupted(regrow, monkeypatch):
    def interrupt(self, trainer):
        if trainer.step == 6:
            raise KeyboardInterrupt

    def run(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr("regrow.stateful.training.LogSparsity.on_step_end", interrupt)
            regrow("train", *arguments, status=130)

    return run


def test_a_run_with_all_three_keys_resumes_bit_for_bit(regrow, project, interrupted):
    loss = {"target": "user_code:scaled_loss", "args": {"scale": 100}}  # whose gradient overflows at first
    config = write_config(project, callbacks=["user_code:Counter"], loss=loss, precision="float16", accumulate=2)
    assert "Training for 12 steps" in regrow("train", config, "--out", "unbroken").out
    interrupted(config, "--out", "broken")
    assert "Resuming at step 4" in regrow("train", "--resume", "--out", "broken").out
    assert_same_run("broken", "unbroken")
    rows = metrics("broken")
    assert (rows[-1]["count"], rows[7]["lr/0"]) == (12, pytest.approx(0.025))
    assert rows[4]["loss_scale"] < 2**16  # so the resume had a scale to restore
    assert [row["step"] for row in rows if "val_loss" in row] == [3, 6, 9, 12]


@pytest.mark.parametrize("limit", [4, 5])
def test_a_run_that_a_callback_stops_is_finished(regrow, project, limit):
    changes = "--set", "callbacks.0.target=user_code:Counter", "--set", f"callbacks.0.args.limit={limit}"
    done = regrow("train", write_config(project), *changes)
    assert f"ended the run at step {limit} of 20" in done.out and "Validation accuracy" in done.out
    rows = metrics("runs/1")
    assert [row["step"] for row in rows if "val_loss" in row] == [limit]
    assert regrow("train", "--resume").out.splitlines()[1:] == done.out.splitlines()[1:]
    assert metrics("runs/1") == rows
    assert [run.steps for run in select_runs([Path("runs")]).runs] == [limit]


def test_callbacks_that_save_under_one_key_are_refused(regrow, project):
    done = regrow("train", write_config(project, callbacks=["user_code:Counter"] * 2, epochs=1), status=2)
    assert "Counter replaces the checkpoint's entry 'count'" in done.err


def test_a_run_saved_before_the_keys_existed_resumes_and_compares(regrow, project, interrupted):
    def as_earlier(text):
        return format_yaml({key: value for key, value in parse_yaml(text, "").items() if key not in LATER_CONFIG_KEYS})

    regrow("train", write_config(project), "--out", "unbroken")
    interrupted(write_config(project), "--out", "old")
    earlier = as_earlier(checkpoint("old")["config"])
    torch.save(checkpoint("old") | {"config": earlier}, "old/checkpoint.pt")
    Path("not_begun").mkdir()
    for folder in ("old", "not_begun"):
        Path(folder, "config.yaml").write_text(earlier)
        regrow("train", "--resume", "--out", folder)
        assert_same_run(folder, "unbroken")
    torch.save(checkpoint("old") | {"config": earlier}, "old/checkpoint.pt")
    ((_, reason),) = select_runs([Path("unbroken"), Path("old")]).left_out
    assert reason == "it repeats the settings and the seed of unbroken."


def test_a_data_set_of_dicts_trains_in_sparse_layers_and_is_measured(regrow, project):
    wide = {"target": "user_code:Tagger", "args": {"width": 1024}}
    settings = {"model": wide, "sparsity": RIGL | {"sparsity": 0.98}, "sparse_layers": True, "epochs": 1}
    done = regrow("train", write_config(project, **TAGGING | settings))
    assert "mix.weight: SparseLinear" in done.out and "Validation accuracy" in done.out and "warning" not in done.err
    kept = int(checkpoint("runs/1")["optimizer"]["sparsity"]["masks"]["mix.weight"].sum())
    assert f"{3 * kept:,}" in done.out  # the multiply-adds of three tokens


def test_a_data_set_of_dicts_takes_its_own_loss_and_whole_units(regrow, project):
    units = {"sparsity": 0.5, "pattern": "units"}
    regrow("train", write_config(project, **TAGGING, sparsity=units))
    regrow("train", write_config(project, **TAGGING | {"loss": {"target": "user_code:token_loss"}}, sparsity=units))
    assert_same_run("runs/1", "runs/2")
    assert len(torch.load("runs/1/shrunk.pt")["mix.bias"]) == len(weights("runs/1")["mix.bias"]) / 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"loss": {"target": "torch.nn:MSELoss"}}, "set loss: null"),
        ({"loss": "cross_entropy"}, "the logits of tokens have them last"),
        ({"model": "mlp"}, "holds dicts, but the built-in models"),
        ({"data": {"target": "user_code:sentences", "args": {"ragged": True}}}, "'input_ids' have different shapes"),
    ],
)
@pytest.mark.filterwarnings("ignore:Using a target size")
def test_dicts_that_do_not_fit_are_refused(regrow, project, changes, message):
    assert message in regrow("train", write_config(project, **TAGGING | changes), status=2).err


@pytest.mark.parametrize("arguments", [{}, {"foreach": False}])
def test_a_run_whose_bare_name_meant_torchs_class_resumes(regrow, project, interrupted, arguments):
    config = write_config(project, optimizer={"type": "torch.nadam", **arguments}, epochs=2)
    regrow("train", config, "--out", "whole")
    interrupted(config, "--out", "old")
    saved = checkpoint("old")
    text = saved["config"].replace("torch.nadam", "nadam")
    assert text != saved["config"]
    torch.save(saved | {"config": text}, "old/checkpoint.pt")
    Path("old/config.yaml").write_text(text)
    assert "Resuming at step 4" in regrow("train", "--resume", "--out", "old").out
    torch.testing.assert_close(weights("old"), weights("whole"))
