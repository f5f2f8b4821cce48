"""Small configs, and ways to compare what runs leave behind."""

import json
import subprocess
import sys
from pathlib import Path

import torch
import yaml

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


def in_a_process(*arguments):
    command = [sys.executable, "-m", "regrow.stateful.training", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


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
