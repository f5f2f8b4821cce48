"""The built-in ResNet, and ``sparse_layers`` on its convolutions."""

from pathlib import Path

import pytest
import torch
import yaml

from regrow.stateful.training.models import resnet

EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "resnet.yaml"


def test_it_has_the_size_of_the_papers_resnet_20():
    model = resnet((3, 32, 32), 10, channels=(16, 32, 64), blocks=3)
    assert sum(param.numel() for param in model.parameters()) == 272_474  # with projections as shortcuts
    assert model[:-3](torch.ones(2, 3, 32, 29)).shape == (2, 64, 8, 8)


def test_a_block_adds_to_its_input():
    block, x = resnet((1, 8, 8), 10, channels=4, blocks=1).stage1[0], torch.rand(2, 4, 8, 8)
    torch.nn.init.zeros_(block.norm2.weight)
    assert torch.equal(block(x), x)


@pytest.mark.parametrize(
    ("keys", "message"),
    [("channels: []", "model.channels is empty"), ("blocks: 0", "model.blocks is 0"), ("hidden: 3", "'hidden'")],
)
def test_mistakes_are_named(regrow, keys, message):
    Path("run.yaml").write_text(f"model: {{type: resnet, {keys}}}")
    assert message in regrow("train", "run.yaml", status=2).err


def test_the_example_converts_convolutions_and_saves_ordinary_weights(regrow, no_picture):
    config = yaml.safe_load(EXAMPLE.read_text())
    del config["epochs"]
    config["sparsity"] |= {"sparsity": 0.98, "update": {"freq": 2}}
    Path("run.yaml").write_text(yaml.safe_dump(config | {"steps": 3}))
    assert "stage2.0.conv2.weight: SparseConv2d" in "".join(vars(regrow("train", "run.yaml", "--out", "run")).values())
    model = resnet((1, 8, 8), 10, channels=config["model"]["channels"], blocks=config["model"]["blocks"])
    model.load_state_dict(torch.load("run/model.pt"))
    assert 0 < model.stage2[0].conv2.weight.count_nonzero() <= 0.02 * 128 * 128 * 9 + 1
    assert "128x128x3x3" in regrow("inspect", "run").out
