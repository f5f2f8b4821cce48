"""regrow train with the pattern "units" also saves the shrunk model."""

from pathlib import Path

import pytest
import torch
import yaml

from regrow.stateful import load_shrunk
from regrow.stateful.training.models import resnet

from .runs import contents, weights

pytestmark = pytest.mark.usefixtures("no_picture")
UNITS = {
    "algorithm": "gmp",
    "sparsity": {"type": "polynomial", "init": 0, "final": 0.5, "stop": "75%"},
    "update": {"freq": 2, "stop": "75%"},
    "pattern": "units",
    "multiple_of": 2,
}


def write(**settings):
    model = {"type": "resnet", "channels": [4, 8], "blocks": 1}
    Path("units.yaml").write_text(yaml.safe_dump({"model": model, "steps": 8, "sparsity": UNITS, **settings}))
    return "units.yaml"


def test_the_shrunk_model_is_saved_and_computes_the_same(regrow):
    done = regrow("train", write())
    assert "model.pt, shrunk.pt" in done.out and "The units of 'head.weight' stay" in done.out
    masked, small = (resnet((1, 8, 8), 10, channels=(4, 8), blocks=1).eval() for _ in range(2))
    masked.load_state_dict(weights("runs/1"))
    load_shrunk(small, torch.load("runs/1/shrunk.pt", weights_only=True))
    x = torch.randn(3, 1, 8, 8)
    torch.testing.assert_close(small(x), masked(x))
    assert small.stage2[0].conv1.weight.shape == (4, 2, 3, 3)
    assert "stem_norm.bias" in regrow("inspect", "runs/1").out

    regrow("train", write(sparsity=0.5), "--out", "runs/1", "--overwrite")
    assert "shrunk.pt" not in contents("runs/1")


def test_a_run_from_weights_resumes(regrow):
    regrow("train", write(sparsity=None))
    config = write(weights="runs/1/model.pt", sparsity=[{"sparsity": 0.5, "pattern": "units", "seed": 3}])
    regrow("train", config)
    first = torch.load("runs/2/shrunk.pt")
    Path("runs/2/shrunk.pt").unlink()
    regrow("train", "--resume", "--out", "runs/2")
    torch.testing.assert_close(torch.load("runs/2/shrunk.pt"), first, rtol=0, atol=0)


def test_a_run_that_diverges_saves_no_shrunk_model(regrow):
    assert "The run diverged" in regrow("train", write(optimizer={"type": "sgd", "lr": 1e38}), status=1).err
    assert "shrunk.pt" not in contents("runs/1")


def test_the_example_comes_from_the_data(regrow):
    assert "leave example out" in regrow("train", write(sparsity={**UNITS, "example": [1]}), status=2).err
