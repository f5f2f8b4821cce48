"""The report says what the weights are, and what it cannot know."""

from collections import UserDict

import pytest
import torch
from torch import nn

from regrow.stateful import Adam, Report, Static, sparsify, to_sparse_layers
from tests.helpers import CONFIGS, build, mlp, train


def test_weights_written_after_sparsify_show():
    model, optimizer = build(0.5)
    assert [row.zeros for row in optimizer.report().layers] == [0.5, 0.5]
    assert "disagree" not in str(optimizer.report())
    with torch.no_grad():
        model[0].weight += torch.ones(16, 2) @ torch.ones(2, 8)
    for report in (optimizer.report(), Report.from_tensors(model.state_dict(), optimizer.masks())):
        assert [(row.sparsity, row.zeros, row.outside_mask) for row in report.layers] == [(0.5, 0, 64), (0.5, 0.5, 0)]
        assert (report.selected.zeros, report.model.zeros) == (32 / 192, 32 / 212)
        assert str(report).splitlines()[2].split()[5:7] == ["50.00%", "0.00%"]
        assert "disagree in '0.weight': 64 pruned weights are not zero" in str(report)
    optimizer.apply_masks()
    assert "disagree" not in str(optimizer.report())


@pytest.mark.parametrize("convert", [False, True])
def test_grown_weights_are_zeros_but_no_disagreement(convert):
    model = mlp()
    if convert:
        to_sparse_layers(model, CONFIGS["set"], force=True)
    optimizer = sparsify(model, Adam(model.parameters()), CONFIGS["set"])
    train(model, optimizer, 3)
    row = optimizer.report()["0.weight"]
    assert row.zeros == (model[0].weight == 0).float().mean() > row.sparsity
    assert "disagree" not in str(optimizer.report())


def test_convolutions_are_unknown_without_an_example():
    model = nn.Sequential(nn.Conv1d(4, 8, 3, groups=2), nn.ConvTranspose1d(8, 4, 2, stride=2), nn.Linear(16, 2))
    sparsity = Static(model, 0.5)
    for report in (sparsity.report(), Report.from_tensors(model.state_dict(), sparsity.masks())):
        assert [row.multiply_adds_known for row in (*report.layers, report.model)] == [False, False, True, False]
        assert report.layers[2].multiply_adds == 16
        assert str(report).splitlines()[2].split()[-2:] == ["unknown", "-"]
        assert "report(example)" in str(report)
    report = sparsity.report(torch.ones(1, 4, 10))
    assert [row.dense_multiply_adds for row in report.layers] == [48 * 8, 64 * 8, 32 * 4]
    assert "unknown" not in str(report)


def test_each_use_of_a_weight_counts_and_a_lookup_does_not():
    model = nn.Sequential(nn.Embedding(10, 8), nn.TransformerEncoderLayer(8, 2, 16), nn.Linear(8, 10))
    model[2].weight = model[0].weight
    report = Static(model, 0.5).report(torch.zeros(5, 1, dtype=torch.long))
    assert report.model.dense_multiply_adds == 5 * (4 * 8 * 8 + 2 * 8 * 16 + 8 * 10)


def module(forward):
    model = type("Model", (nn.Module,), {"forward": forward})()
    model.layer = nn.Linear(4, 2)
    return model


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.layer(x),
        lambda self, *args, flag=False, **kwargs: self.layer(kwargs["x"]),
        lambda self, batch: self.layer(batch["x"]),
        lambda self, batch=None, **_: self.layer(batch["x"]),
    ],
)
def test_a_dict_is_keywords_where_they_fit_and_else_one_argument(forward):
    model = module(forward)
    assert Static(model, 0.5).report({"x": torch.ones(3, 4)}).model.dense_multiply_adds == 3 * 8


def test_a_dict_in_a_tuple_is_one_argument_and_stays_as_it_is():
    model, batch = module(lambda self, x: self.layer(x.pop("x").zero_())), UserDict(x=torch.ones(3, 4))
    assert Static(model, 0.5).report((batch,)).model.dense_multiply_adds == 3 * 8
    assert batch["x"].all()


def test_a_product_outside_its_layer_counts():
    model = module(lambda self, x: self.layer(x) @ self.layer.weight.new_ones(2, 4) @ self.layer.weight.T)
    assert Static(model, 0.5).report(torch.ones(3, 4)).model.dense_multiply_adds == 2 * 3 * 8


@pytest.mark.parametrize("width", [8, 4])
def test_attention_projects_the_keys_and_values_of_its_memory(width):
    model, memory = nn.MultiheadAttention(8, 2, kdim=width, vdim=width), torch.ones(7, 1, width)
    nn.utils.parametrizations.weight_norm(model.out_proj)
    report = Static(model, 0.5).report((torch.ones(3, 1, 8), memory, memory))
    assert report.model.dense_multiply_adds == 2 * 3 * 8 * 8 + 2 * 7 * 8 * width


def test_a_recurrent_layer_uses_its_weights_at_each_step_of_a_packed_sequence():
    model, packed = nn.GRU(4, 2), nn.utils.rnn.pack_sequence([torch.ones(3, 4), torch.ones(2, 4)])
    assert Static(model, 0.5).report(packed).model.dense_multiply_adds == 5 * 6 * (4 + 2)
