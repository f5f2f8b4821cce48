"""Small configs, and ways to compare what runs leave behind."""

import json
import os
import signal
import sys
import tempfile
from pathlib import Path
from subprocess import CompletedProcess

import torch
import yaml

from regrow.stateful.cli import main
from tests.forks import fork

RIGL = {"algorithm": "rigl", "sparsity": 0.5, "update": {"freq": 3}}
GMP = {
    "algorithm": "gmp",
    "sparsity": {"type": "polynomial", "init": 0, "final": 0.5, "stop": "75%"},
    "update": {"freq": 3, "stop": "75%"},
}


def write_config(folder, name="run.yaml", **changes):
    """Twenty steps in four epochs, on the code of the ``project`` fixture."""
    config = {
        "model": {"target": "user_code:Net"},
        "data": {"target": "user_code:blobs"},
        "optimizer": {"type": "adamw"},
        "schedules": {
            "lr": {"type": "cosine", "init": 0.05, "half_period": "100%"},
            "betas.0": {"type": "linear", "init": 0.8, "slope": 0.005},
        },
        "sparsity": RIGL,
        "clip_grad_norm": 1.0,
        "epochs": 4,
        "batch_size": 12,
        "checkpoint_every": 4,
    }
    (folder / name).write_text(yaml.safe_dump(config | changes))
    return folder / name


def _command(arguments, folder):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
    for descriptor, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(folder / name, os.O_WRONLY | os.O_CREAT), descriptor)
    sys.exit(main(arguments))


def in_a_process(*arguments):
    """Run the command line in a process of its own, which a signal may end."""
    with tempfile.TemporaryDirectory() as name:
        process = fork(_command, list(map(str, arguments)), Path(name))
        process.join(300)
        process.kill()
        return CompletedProcess(arguments, process.exitcode, *(Path(name, file).read_text() for file in ("out", "err")))


def checkpoint(folder):
    return torch.load(Path(folder, "checkpoint.pt"), weights_only=True)


def weights(folder):
    return torch.load(Path(folder, "model.pt"), weights_only=True)


def metrics(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.name != ".lock"}


def assert_equal(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def assert_same_run(ours, theirs):
    assert_equal(weights(ours), weights(theirs))
    optimizers = [checkpoint(folder)["optimizer"] for folder in (ours, theirs)]
    assert_equal(*([optimizer["state"], optimizer["sparsity"]["masks"]] for optimizer in optimizers))
    assert metrics(ours) == metrics(theirs)
    assert contents(ours).keys() == contents(theirs).keys()
