"""The tests of ``tests/device`` on the simulated device, and what holds of devices without one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from regrow.stateful import Adam, Static
from tests.helpers import assert_same, build, loss_at, mlp, snapshot, train


@pytest.mark.slow
def test_on_the_simulated_device():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/device"]
    environment = {**os.environ, "REGROW_TEST_DEVICE": "simulated"}
    done = subprocess.run(command, cwd=Path(__file__).parents[1], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-2000:]


@pytest.mark.parametrize("stepped", ["wrapper", "inner", "sparsity alone", "ours alone"])
def test_a_step_that_is_being_captured_is_refused(stepped, monkeypatch):
    model, wrapper = build(0.5, torch.optim.SGD)
    train(model, wrapper, 1)
    optimizer = {
        "wrapper": wrapper,
        "inner": wrapper.optimizer,
        "sparsity alone": Static(mlp(), 0.5),
        "ours alone": Adam(model.parameters()),
    }[stepped]
    loss_at(1, model).backward()
    before = snapshot(model, wrapper)
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="cannot be captured in a CUDA graph"):
        patch.setattr(torch.cuda, "is_available", lambda: True)
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        optimizer.step()
    assert_same(snapshot(model, wrapper), before)


@pytest.mark.parametrize("name", ["keep_best", "noise"])
def test_operators_that_read_on_the_host_are_kept_out_of_graphs(name):
    assert torch.Tag.cudagraph_unsafe in getattr(torch.ops.regrow, name).default.tags


def test_a_gradient_of_another_dtype_than_its_weight():
    # This first mask leaves every hidden unit an output, so that each kept weight has a gradient.
    config = {"algorithm": "rigl", "sparsity": 0.5, "update": {"freq": 2}, "init_method": "random"}
    model, optimizer = build(config, dtype=torch.bfloat16)
    for param in model.parameters():
        param.grad_dtype = torch.float32
    train(model, optimizer, 3)
    assert model[0].weight.grad.dtype == torch.float32
    assert torch.equal(optimizer.state[model[0].weight]["exp_avg"] != 0, optimizer.masks()["0.weight"])
