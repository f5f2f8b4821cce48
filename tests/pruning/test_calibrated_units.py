"""``prune`` with the pattern "units" and calibration: the ranking, the refit, and what it leaves out."""

import copy
import pickle
import warnings

import pytest
import torch
from torch import nn

from regrow.pure import SparsityWarning
from regrow.pure.compression.ranking import Reader, unit_costs
from regrow.stateful import prune, shrink, sparsify
from regrow.stateful.model.inputs import Inputs
from regrow.stateful.pruning.batches import regrouped_without_padding
from tests.unit_networks import KINDS, LANGUAGE, Net, assert_same, make

UNITS = {"sparsity": 0.5, "pattern": "units"}


def batches_for(kind, count=4):
    if kind in LANGUAGE:
        return [torch.randint(1, 50, (32, 6)) for _ in range(count)]
    return [torch.randn(32, 3, 8, 8) for _ in range(count)]


@torch.no_grad()
def error(model, dense, x):
    """Relative to how much the dense outputs vary."""
    found, expected = (getattr(output, "logits", output) for output in (model(x), dense(x)))
    return float((found - expected).norm() / (expected - expected.mean(0)).norm())


def pruned(dense, batches, **settings):
    model = copy.deepcopy(dense)
    prune(model, {**UNITS, **settings}, batches, progress=False)
    return model


@pytest.mark.filterwarnings("ignore:The model.s Transformers config cannot describe")
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "basic"])
def test_it_beats_magnitude_and_shrinks_to_the_same_widths(kind):
    dense, x = make(kind)
    *batches, test = batches_for(kind, 5)
    model, by_magnitude = pruned(dense, batches), pruned(dense, None, method="magnitude", example=x)
    assert error(model, dense, test) < 0.9 * error(by_magnitude, dense, test)
    small = shrink(model, x)
    assert [one.shape for one in small.parameters()] == [one.shape for one in shrink(by_magnitude, x).parameters()]
    assert_same(model, small, test)


def test_the_costs_are_those_of_removing_units_one_by_one():
    size, width = 60, 2
    inputs = torch.randn(400, size * width, dtype=torch.float64) @ torch.randn(size * width, size * width).double()
    covariance = inputs.T @ inputs
    weight = torch.randn(size, width, 5, dtype=torch.float64) * torch.rand(size, 1, 1) ** 2
    costs = unit_costs(size, [Reader(torch.arange(size), weight, covariance.inverse())])
    outputs = inputs @ weight.flatten(0, 1)
    assert float(costs.sum()) == pytest.approx(float(outputs.square().sum()))
    for count in (10, 30, 50):  # the costs are made to rise, so their sums may lie a little below the true curve
        left = inputs[:, (costs > costs.kthvalue(count).values).repeat_interleave(width)]
        lost = (left @ torch.linalg.lstsq(left, outputs).solution - outputs).square().sum()
        assert 0.8 * lost < costs.sort().values[:count].sum() <= lost * (1 + 1e-6)


def test_of_two_equal_units_only_one_goes_however_many_go_at_once():
    dense = nn.Sequential(nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, 32))
    with torch.no_grad():
        dense[0].weight[48:], dense[0].bias[48:] = dense[0].weight[:48], dense[0].bias[:48]
        dense[2].weight[:, 48:] = dense[2].weight[:, :48]
    model = pruned(dense, torch.randn(2048, 64))
    assert model[0].weight.any(1).view(2, 48).sum(0).eq(1).all()
    assert error(model, dense, torch.randn(64, 64)) < 1e-3


@pytest.mark.parametrize("offset", ["bias", "batch norm"])
def test_a_constant_unit_goes_into_the_offset_of_its_reader(offset):
    norm = nn.BatchNorm1d(4) if offset == "batch norm" else nn.Identity()
    dense = nn.Sequential(nn.Linear(16, 8), nn.Linear(8, 4, bias=offset == "bias"), norm).eval()
    with torch.no_grad():
        dense[0].weight[3] *= 1e-4
        dense[0].bias[3] = 50
    model = pruned(dense, torch.randn(256, 16), sparsity=0.125)
    assert not model[0].weight[3].any() and error(model, dense, torch.randn(64, 16)) < 0.01


def test_without_an_offset_a_constant_unit_stays():
    dense = nn.Sequential(nn.Linear(16, 8), nn.Linear(8, 4, bias=False))
    with torch.no_grad():
        dense[0].weight[3] *= 1e-4
        dense[0].bias[3] = 50
    assert pruned(dense, torch.randn(256, 16))[0].bias[3] == 50


def test_a_global_budget_takes_units_from_where_the_output_does_not_feel_it():
    def branch():
        return nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 4))

    dense = Net(lambda m, x: torch.cat([m.strong(x), 0.01 * m.faint(x)], 1), strong=branch(), faint=branch())
    model = pruned(dense, torch.randn(512, 16), sparsity=0.4, distribution="global")
    assert [int(one[0].weight.any(1).sum()) for one in (model.strong, model.faint)] == [16, 3]


def test_single_weights_that_are_zero_stay_zero():
    dense, _ = make("mlp")
    batches = batches_for("mlp", 8)
    prune(dense, 0.5)
    model = pruned(dense, batches)
    assert not any(new[old == 0].any() for new, old in zip(model.parameters(), dense.parameters(), strict=True))
    by_magnitude = pruned(dense, None, method="magnitude", example=batches[0])
    assert error(model, dense, batches[0]) < error(by_magnitude, dense, batches[0])


def test_the_result_holds_an_example_and_fine_tunes():
    model, _ = make("bert")
    batches = ({"input_ids": ids} for ids in batches_for("bert"))
    config = pickle.loads(pickle.dumps(prune(model, UNITS, batches, progress=False)))
    assert config["example"]["input_ids"].shape == (2, 6)
    before = copy.deepcopy(model.state_dict())
    report = sparsify(model, torch.optim.Adam(model.parameters()), config).report()
    assert all(2 * after == size for _, size, after in report.units.values())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_padding_changes_nothing():
    dense, _ = make("bert")
    batches = batches_for("bert")
    mask = torch.tensor([1] * 6 + [0] * 3).expand(32, -1)
    padded = [{"input_ids": torch.cat([ids, ids[:, :3]], 1), "attention_mask": mask} for ids in batches]
    torch.testing.assert_close(pruned(dense, padded).state_dict(), pruned(dense, batches).state_dict())


def test_units_whose_reader_has_too_few_samples_stay_and_are_named():
    dense, _ = make("cnn")
    with pytest.warns(SparsityWarning, match="'fc1.weight' stay: 'head.weight', which reads them, gets 8 samples"):
        model = pruned(dense, torch.randn(8, 3, 8, 8))
    assert model.fc1.weight.all() and int(model.conv1.weight.flatten(1).any(1).sum()) == 3
    with pytest.raises(ValueError, match="No units can be ranked.*\n.*gets 2 samples and needs 16"):
        pruned(make("mlp")[0], torch.randn(2, 3, 8, 8))


def test_a_table_that_is_also_the_head_is_not_refitted():
    table, layers = nn.Embedding(20, 8), nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8))
    dense = Net(lambda m, x: m.head(m.layers(m.table(x))), table=table, layers=layers, head=nn.Linear(8, 20))
    dense.head.weight = table.weight
    with warnings.catch_warnings(action="ignore"):
        model = pruned(dense, torch.randint(20, (256,)))
    assert torch.equal(model.table.weight, table.weight) and int(model.layers[0].weight.any(1).sum()) == 8


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_other_dtypes_and_a_model_without_gradients(dtype):
    layers = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 4))
    dense, x = Net(lambda m, x: m.layers(x).detach(), layers=layers).to(dtype), torch.randn(512, 4).to(dtype)
    model = pruned(dense, x)
    assert model.layers[2].weight.dtype == dtype and error(model, dense, x) < 0.1


def test_a_failure_after_the_first_refit_leaves_the_model_as_it_was():
    model, _ = make("mlp")
    before = copy.deepcopy(model.state_dict())

    def fail_once_refitted(layer, args):
        is_refitted = layer is model.fc2 and not layer.weight.all()
        if is_refitted and torch.equal(model.fc1.weight, before["fc1.weight"]):
            raise OSError("no room")

    model.fc2.register_forward_pre_hook(fail_once_refitted)
    with pytest.raises(OSError, match="no room"):
        prune(model, UNITS, batches_for("mlp"), progress=False)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_rows_of_one_length_are_joined_across_batches_up_to_the_size_of_a_batch():
    lengths = torch.tensor([[3, 1], [3, 2], [1, 2], [2, 1], [2, 3]])
    masks = (torch.arange(3) < lengths[..., None]).long()
    given = [Inputs((), {"ids": mask * number, "attention_mask": mask}) for number, mask in enumerate(masks, 1)]
    given[3].kwargs["scale"] = 2
    parts = regrouped_without_padding(nn.Identity(), given, lambda part: None)
    assert [part.inputs.kwargs["ids"].tolist() for part in parts] == [
        *([[1, 1, 1]], [[1], [3]], [[2, 2, 2]], [[2, 2], [3, 3]]),
        *([[4, 4]], [[4]], [[5, 5]], [[5, 5, 5]]),
    ]
