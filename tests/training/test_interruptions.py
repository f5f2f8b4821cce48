"""Real processes, ended by real signals."""

import signal
from pathlib import Path

import pytest

from .runs import assert_same_run, checkpoint, in_a_process, metrics, write_config

pytestmark = pytest.mark.usefixtures("no_picture")


@pytest.mark.slow
def test_a_run_killed_again_and_again_ends_as_an_unbroken_one(regrow, project, monkeypatch):
    config = write_config(project)
    regrow("train", config, "--out", "unbroken")
    kills = [
        ("step:3", None, 2),  # before the first checkpoint
        ("step:8", 4, 7),  # inside an epoch, with metrics ahead of the checkpoint
        ("write:2", 8, 12),  # halfway through writing a checkpoint
        ("model:1", 20, 20),  # halfway through writing model.pt
    ]
    for moment, saved_step, logged_step in kills:
        with monkeypatch.context() as patch:
            patch.setenv("STRIKE", f"{moment}:SIGKILL:0")
            assert in_a_process("train", config, "--out", "killed", "--resume").returncode == -signal.SIGKILL
        assert (checkpoint("killed")["step"] if Path("killed/checkpoint.pt").exists() else None) == saved_step
        assert metrics("killed")[-1]["step"] == logged_step
        assert len(list(Path("killed").glob(".*.partial"))) == (not moment.startswith("step"))
        with open("killed/metrics.jsonl", "a") as file:
            file.write('{"step": 1')
    assert not Path("killed/model.pt").exists()
    regrow("train", "--out", "killed", "--resume")
    assert_same_run("killed", "unbroken")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "status"), [("SIGINT", 130), ("SIGTERM", -signal.SIGTERM)])
def test_ctrl_c_and_sigterm_leave_a_checkpoint_of_the_step_they_hit(regrow, project, monkeypatch, name, status):
    config = write_config(project)
    regrow("train", config, "--out", "unbroken")
    with monkeypatch.context() as patch:
        patch.setenv("STRIKE", f"step:7:{name}:0")
        done = in_a_process("train", config)
    assert done.returncode == status
    assert "Traceback" not in done.stderr
    assert ("regrow train --resume --out runs/1" in done.stdout) == (name == "SIGINT")
    assert checkpoint("runs/1")["step"] == 7
    assert "Resuming at step 7 of 20" in regrow("train", "--resume").out
    assert_same_run("runs/1", "unbroken")
