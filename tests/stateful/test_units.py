"""The pattern "units": counts, scores, training and checkpoints."""

import copy
import io
import pickle
import pickletools
import re
import warnings
from itertools import pairwise

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from regrow.pure import Algorithm, SparsityWarning
from regrow.stateful import (
    GMP,
    Adam,
    SparsityWrapperOptimizer,
    Static,
    prune,
    sensitivity,
    shrink,
    sparsify,
    to_sparse_layers,
)
from tests.unit_networks import Net, assert_same, make, mask_units


def widths(optimizer):
    return {name: after for name, (_, _, after) in optimizer.report().units.items()}


def chain(*sizes):
    torch.manual_seed(0)
    layers = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.Sigmoid())]
    return nn.Sequential(*layers[:-1]), torch.randn(3, sizes[0])


def kept_rows(layer):
    return layer.weight.any(1).nonzero().flatten().tolist()


def train(model, optimizer, steps, first=0):
    for step in range(first, first + steps):
        x = torch.randn(4, 3, 8, 8, generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        (model.train()(x) - 1).square().mean().backward()
        optimizer.step()


def gradual(x, **settings):
    schedule = {"type": "polynomial", "init": 0, "final": 0.5, "stop": 6}
    config = {"algorithm": "gmp", "sparsity": schedule, "update": {"freq": 2, "stop": 6}}
    return {**config, "pattern": "units", "example": x, **settings}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"sparsity": 0.3}, [14, 28, 4]),
        ({"sparsity": 1.0}, [1, 1, 1]),
        ({"sparsity": 0.3, "multiple_of": 8}, [16, 32, 6]),
        ({"sparsity": 0.3, "pattern": {"type": "units", "multiple_of": 8}}, [16, 32, 6]),
        ({"sparsity": 0.05, "multiple_of": 8}, [20, 40, 6]),
        ({"sparsity": 0.99, "multiple_of": 8}, [8, 8, 6]),
        ({"sparsity": 0.55, "multiple_of": 8, "max_sparsity": 0.55}, [16, 24, 6]),
        ({"distribution": {"2.*": 0.75}, "sparsity": 0.5}, [10, 10, 3]),
        ({"distribution": {"2.*": 0.75}, "sparsity": None}, [20, 10, 6]),
        ({"sparsity": 0.5, "init_method": "random"}, [10, 20, 3]),
    ],
)
def test_counts(settings, expected):
    model, x = chain(5, 20, 40, 6, 2)
    assert list(widths(mask_units(model, x, **settings)).values()) == expected
    assert [len(kept_rows(model[index])) for index in (0, 2, 4, 6)] == [*expected, 2]


def test_a_unit_ranks_by_the_weights_that_put_it_out_and_those_that_read_it():
    model, x = chain(4, 4, 4)
    with torch.no_grad():
        model[0].weight.copy_(torch.tensor([1.0, -4, 3, 2])[:, None])
        model[2].weight.copy_(torch.tensor([-5.0, 1, 1, 1]))
        model[0].bias[3] = 100
    mask_units(model, x)
    assert kept_rows(model[0]) == [0, 1]
    assert model[0].bias[2:].tolist() == [0, 0] and not model[2].weight[:, 2:].any() and model[2].bias.all()


def by_layer(layer):
    """The first hidden layer's units come before the second's."""
    return layer.weight.abs() + 100 * (layer.name == "0.weight")


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({}, [19, 1]), ({"max_sparsity": 0.75}, [15, 5]), ({"multiple_of": 4}, [16, 4]), ({"sparsity": 0.25}, [20, 10])],
)
def test_a_global_budget_counts_all_units_and_takes_a_score_as_it_is(settings, expected):
    model, x = chain(5, 20, 20, 2)
    assert list(widths(mask_units(model, x, distribution="global", score=by_layer, **settings)).values()) == expected


def test_global_magnitudes_are_relative_to_their_group():
    def forward(m, x):
        return m.a2(m.a1(x).relu()) + m.b2(m.b1(x).relu())

    model = Net(forward, a1=nn.Linear(2, 8), a2=nn.Linear(8, 2), b1=nn.Linear(2, 8), b2=nn.Linear(8, 2))
    with torch.no_grad():
        for layer, values in ((model.a1, [100.0] * 7 + [1]), (model.b1, [1.0] * 5 + [0.01] * 3)):
            layer.weight.copy_(torch.tensor(values)[:, None])
        model.a2.weight.fill_(1e-3), model.b2.weight.fill_(1e-3)
    assert widths(mask_units(model, torch.randn(1, 2), sparsity=0.25, distribution="global")) == {"a1": 7, "b1": 5}


def test_a_score_may_read_the_gradient_and_a_frozen_layer_goes_along():
    model, x = make("mlp")
    model.head.requires_grad_(False)
    optimizer = Adam([param for param in model.parameters() if param.requires_grad])
    optimizer = sparsify(model, optimizer, gradual(x, score=lambda layer: (layer.weight * layer.grad).abs()))
    train(model, optimizer, 6)
    assert widths(optimizer) == {"fc1": 8, "fc2": 6} and int(model.head.weight.any(0).sum()) == 6


def test_each_group_of_a_convolution_keeps_its_own_best():
    model, x = make("grouped")
    best = [0, 1, 6, 7, 8, 10, 13, 15]
    with torch.no_grad():
        model[0][0].weight[best] *= 1000
        model[0][0].weight[:4] *= 1e6
    assert widths(mask_units(model, x)) == {"0.0": 8, "1.0": 12, "2.0": 4}
    assert model[0][0].weight.flatten(1).any(1).nonzero().flatten().tolist() == best
    small = shrink(model, x)
    assert (small[1][0].in_channels, small[1][0].out_channels, small[1][0].groups) == (8, 12, 4)


def test_a_head_is_a_multiple_by_itself():
    model, x = make("bert")
    report = mask_units(model, x, sparsity=0.25, multiple_of=8, exclude="*pooler*").report()
    assert list(report.units.values()) == [("heads", 4, 3), ("neurons", 48, 40)] * 2
    assert report.staying["bert.pooler.dense.weight"] == "the config does not select it"


def test_filters_choose_the_layers_whose_outputs_are_pruned():
    model, x = make("resnet")
    report = mask_units(model, x, exclude=["stage2.*.conv1.weight", "stage1.1.conv2.weight"]).report()
    assert list(report.units) == ["stage1.0.conv1", "stage1.1.conv1", "stage2.0.conv2"]
    assert "'stage1.1.conv2.weight', which the config does not select" in report.staying["stem.weight"]
    assert model.stem.weight.all()


def test_entries_of_a_list_have_their_own_budgets_and_patterns():
    model, x = make("llama")
    units = {"pattern": "units", "example": x}
    config = [
        {**units, "sparsity": 0.25, "param_filter": "*.0.self_attn.*"},
        {**units, "sparsity": 0.5, "param_filter": "*mlp*"},
        {"pattern": "2:4", "param_filter": "*.1.self_attn.*"},
    ]
    report = sparsify(model, Adam(model.parameters()), config).report()
    assert [after for _, _, after in report.units.values()] == [6, 24, 24]
    assert report["model.layers.1.self_attn.q_proj.weight"].sparsity == 0.5
    assert not any("gate_proj" in name or "0.self_attn.q_proj" in name for name in report.staying)


@pytest.mark.parametrize("kind", ["resnet", "mobile", "unet", "grouped", "cnn"])
def test_the_report_foretells_the_shrunk_model(kind):
    model, x = make(kind)
    before = sum(param.numel() for param in model.parameters())
    report = mask_units(model, x).report(x)
    small = shrink(model, x)
    assert (report.model.size, report.model.kept) == (before, sum(param.numel() for param in small.parameters()))
    for one, adds in ((model, report.model.dense_multiply_adds), (small, report.model.multiply_adds)):
        with FlopCounterMode(display=False) as counter:
            one(x)
        assert counter.get_total_flops() == 2 * adds
    rows = [line.split() for line in str(report).splitlines()]
    assert ["parameters", f"{before:,}", f"{report.model.kept:,}", f"{report.model.kept / before:.3f}x"] in rows
    assert "stay: they are outputs of the model." in str(report)


@pytest.mark.parametrize(
    ("kind", "make_optimizer", "settings"),
    [
        ("mobile", lambda params: torch.optim.AdamW(params, lr=0.05), {}),
        ("resnet", lambda params: torch.optim.SGD(params, lr=0.05, momentum=0.9), {"distribution": "global"}),
        ("unet", lambda params: Adam(params, lr=0.05), {"packed": True}),
    ],
)
def test_gradual_pruning_keeps_units_dead_and_resumes_bit_for_bit(kind, make_optimizer, settings):
    def start():
        model, x = make(kind)
        return model, x, sparsify(model, make_optimizer(model.parameters()), gradual(x, **settings))

    model, x, optimizer = start()
    train(model, optimizer, 3)
    early, file = optimizer.masks(), io.BytesIO()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, file)
    train(model, optimizer, 5, first=3)
    report = optimizer.report()
    assert 2 * sum(after for *_, after in report.units.values()) == sum(size for _, size, _ in report.units.values())
    assert all(not (mask & ~early[name]).any() for name, mask in optimizer.masks().items())
    assert all(row.outside_mask == 0 and row.target == row.sparsity for row in report.layers)
    small = shrink(model, x)
    assert sum(param.numel() for param in small.parameters()) == report.model.kept

    resumed, _, second = start()
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    resumed.load_state_dict(saved["model"]), second.load_state_dict(saved["optimizer"])
    train(resumed, second, 5, first=3)
    torch.testing.assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)
    for training in (False, True):
        assert_same(model.train(training), small.train(training), torch.randn(3, 3, 8, 8))


def test_a_pickle_goes_on_and_names_only_public_classes():
    model, x = make("cnn")
    optimizer = SparsityWrapperOptimizer(Adam(model.parameters()), GMP(model, **without(gradual(x), "algorithm")))
    train(model, optimizer, 3)
    stored = pickle.dumps((model, optimizer))
    modules = {text for _, text, _ in pickletools.genops(stored) if str(text).startswith("regrow.")}
    assert modules <= {"regrow.pure", "regrow.stateful", "regrow.stateful.schedules"}
    for twin, its_optimizer in (pickle.loads(stored), copy.deepcopy((model, optimizer))):
        train(twin, its_optimizer, 3, first=3)
        assert widths(its_optimizer) == {"conv1": 3, "conv2": 4, "fc1": 6}


def without(config, key):
    return {name: value for name, value in config.items() if name != key}


def test_masks_and_zeros_are_adopted_as_units():
    model, x = make("resnet")
    first = mask_units(model, x, distribution="global")
    masks, counts = first.masks(), widths(first)
    for settings in (
        {"init_method": "from_zeros"},
        {"init_method": masks, "param_filter": list(masks)},
        {"sparsity": 0.5, "distribution": "global", "init_method": "random"},
    ):
        with warnings.catch_warnings(action="error"):
            again = mask_units(model, x, **{"sparsity": None, **settings})
        assert widths(again) == counts
        torch.testing.assert_close(again.masks(), masks)
    model, x = chain(4, 4, 4)
    with pytest.raises(ValueError, match="'0.weight' prunes more or less than whole units"):
        mask_units(model, x, sparsity=None, init_method={"0.weight": torch.eye(4)})
    assert model[0].weight.all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        *(
            ({"algorithm": name, "update": {"freq": 1}}, "brings pruned weights back")
            for name in ("set", "rigl", "ste", "movement", "granet")
        ),
        ({"algorithm": "acdc", "total_steps": 100}, "brings pruned weights back"),
        ({"algorithm": Algorithm(by_layer, by_layer), "update": {"freq": 1}}, "brings pruned weights back"),
        ({"distribution": "erk"}, "distribution is 'erk'"),
        ({"distribution": "lamp"}, "distribution is 'lamp'"),
        ({"distribution": lambda weights, sparsity: {}}, "shares out single weights"),
        ({"init_method": "checkerboard"}, "init_method is 'checkerboard'"),
        ({"rescale": True}, "rescale is set"),
        ({"scale_lr": True}, "scale_lr is set"),
        ({"multiple_of": 0}, "multiple_of is 0"),
        ({"example": None}, "needs example"),
        ({"example": torch.ones(1, 7)}, "does not run on example. RuntimeError"),
        ({"pattern": "channels"}, "example is set, but only the pattern 'units'"),
        (
            {"param_filter": "2.weight"},
            r"No layer that the config selects has units.*\n.*'2.weight' stay: they are outputs",
        ),
        ({"score": lambda layer: layer.weight.sum()}, "The score of '0.weight' has shape"),
    ],
)
def test_what_makes_no_sense_is_refused_and_nothing_changes(settings, message):
    model, x = chain(4, 6, 2)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=message):
        sparsify(model, Adam(model.parameters()), {"sparsity": 0.5, "pattern": "units", "example": x, **settings})
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(("kind", "settings"), [("unet", {"distribution": "global"}), ("gpt2", {"exclude": "*attn*"})])
def test_prune_gives_the_config_that_keeps_its_units(kind, settings):
    (model, x), (twin, _) = make(kind), make(kind)
    config = prune(model, {"sparsity": 0.5, "pattern": "units", "example": x, "method": "magnitude", **settings})
    expected = widths(mask_units(twin, x, **settings))
    with warnings.catch_warnings(action="error", category=SparsityWarning):
        assert widths(sparsify(model, Adam(model.parameters()), config)) == expected
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    with pytest.raises(ValueError, match="'admm' does not prune the pattern 'units'"):
        prune(model, {"sparsity": 0.5, "pattern": "units", "example": x, "method": "admm"}, [x])


def test_the_reason_for_staying_survives_prune_and_other_entries_of_a_list():
    def forward(m, x):
        return m.d(m.c(m.b(m.a(x).view(-1, 6)).relu()).relu())

    model = Net(forward, a=nn.Linear(3, 6), b=nn.Linear(6, 4), c=chain(4, 4, 8)[0], d=nn.Linear(8, 2))
    units = {"sparsity": 0.5, "pattern": "units", "example": torch.ones(1, 3)}
    entries = [{**units, "param_filter": ["a.weight", "b.weight"]}, {**units, "param_filter": "c.2.weight"}]
    first = sparsify(model, Adam(model.parameters()), entries).report()
    again = sparsify(model, Adam(model.parameters()), prune(model, {**units, "method": "magnitude"})).report()
    for report in (first, again):
        assert re.search("code depends on their number|not the same as masking", report.staying["a.weight"])


def test_units_need_a_whole_model_and_stay_the_groups_pattern():
    model, x = chain(4, 6, 2)
    with pytest.raises(ValueError, match="'units' needs a whole model"):
        sensitivity(model, lambda _: 0.0, pattern="units")
    with pytest.raises(ValueError, match="pass the model"):
        Static(model.parameters(), 0.5, pattern="units", example=x)
    with pytest.raises(ValueError, match="'0.weight' is on the meta device"):
        mask_units(copy.deepcopy(model).to("meta"), x)
    conversion = to_sparse_layers(model, {"sparsity": 0.5, "pattern": "units", "example": x}, force=True)
    assert not conversion.converted and "shrink" in conversion.masked["0.weight"]
    optimizer = mask_units(model, x)
    optimizer.add_param_group({"params": [nn.Parameter(torch.ones(4, 4))]})
    assert list(optimizer.masks()) == ["0.weight", "0.bias", "2.weight"]
    optimizer.sparsity_optimizer.param_groups[0]["pattern"] = "2:4"
    with pytest.raises(ValueError, match="but the group prunes units"):
        optimizer.step()
    optimizer = sparsify(model, Adam(model.parameters()), {"init_method": "from_zeros"})
    optimizer.sparsity_optimizer.param_groups[0]["pattern"] = "units"
    with pytest.raises(ValueError, match="'units' needs a whole model"):
        optimizer.step()
