"""LAMP, sparsities by glob, and a user's function."""

import pytest
import torch
from torch import nn

from regrow import pure
from regrow.stateful import Adam, sparsify, to_sparse_layers
from tests.helpers import CONFIGS, RAMP, assert_same, build, counts, mlp, train


def test_lamp_ranks_each_weight_against_the_larger_ones_of_its_layer():
    # The scores are 1, 9/25, 4/29, 1/30 and 1, 1/2, 1/3, 1/4. By magnitude, "b" would keep nothing.
    weights = {"a": torch.tensor([[4.0, -3.0, 2.0, 1.0]]), "b": torch.full((1, 4), 0.01)}
    recipe = pure.Recipe(pure.SGD, pure.GMP, "lamp", names=["a", "b"])
    masks = [pure.sparse_init(weights, recipe, sparsity=1 - kept / 8)[1]["masks"] for kept in range(2, 8)]
    assert [[int(mask.sum()) for mask in one.values()] for one in masks] == [
        [1, 1],
        [1, 2],
        [2, 2],
        [2, 3],
        [2, 4],
        [3, 4],
    ]


def test_lamp_moves_no_count_at_a_constant_sparsity():
    model, optimizer = build({**CONFIGS["set"], "distribution": "lamp"}, lambda params: Adam(params, lr=0.0))
    before = counts(optimizer)
    train(model, optimizer, 9)  # what grows stays zero
    assert counts(optimizer) == before
    assert sum(before.values()) == 58


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"distribution": {"2.*": 0.25, "*": 0.5}}, [64, 48]),
        ({"distribution": {"2.weight": 0.25}}, [128, 48]),
        ({"distribution": {"2.weight": 0.25}, "sparsity": 0.75}, [32, 48]),
        (
            {
                "distribution": lambda weights, s: {"0.weight": s, "2.weight": 1.0},
                "sparsity": 0.5,
                "max_sparsity": 0.75,
            },
            [64, 16],
        ),
    ],
)
def test_each_layer_has_its_own_sparsity(config, expected):
    report = build(config)[1].report()
    assert [report[name].kept for name in ("0.weight", "2.weight")] == expected
    assert [report[name].target for name in ("0.weight", "2.weight")] == [1 - expected[0] / 128, 1 - expected[1] / 64]


def test_a_glob_may_have_a_schedule():
    model, optimizer = build({"algorithm": "gmp", "distribution": {"0.*": RAMP, "2.*": {**RAMP, "final": 0.5}}})
    assert list(counts(optimizer).values()) == [115, 58]
    train(model, optimizer, 10)
    assert list(counts(optimizer).values()) == [26, 32]


def test_a_glob_is_not_missed_among_weights_that_join_later():
    model = mlp()
    optimizer = sparsify(model, Adam(model[0].parameters()), {"sparsity": 0.5, "distribution": {"0.weight": 0.75}})
    optimizer.add_param_group({"params": model[2].parameters()})
    assert counts(optimizer) == {"0.weight": 32, "2.weight": 32}


def by_width(weights, sparsity):
    return {name: sparsity if weight.shape[1] > 8 else sparsity / 2 for name, weight in weights.items()}


@pytest.mark.parametrize(
    ("distribution", "reason"),
    [
        ("lamp", "a lamp budget"),
        (by_width, "a distribution function"),
        ({"*": RAMP}, "scheduled"),
        ({"0.*": 0.5}, None),
    ],
)
def test_sparse_layers_need_counts_that_stay(distribution, reason):
    conversion = to_sparse_layers(mlp(), {**CONFIGS["rigl"], "distribution": distribution}, force=True)
    assert conversion.masked == {} if reason is None else reason in conversion.masked["0.weight"]
    if reason == "scheduled":
        return
    model, config = mlp(), {"sparsity": 0.7, "distribution": distribution}
    expected = counts(build(config)[1])
    assert len(to_sparse_layers(model, config, force=True).converted) == 2
    assert counts(sparsify(model, Adam(model.parameters()), config)) == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"distribution": "lump"}, "Did you mean 'lamp'"),
        ({"distribution": {}}, "must hold sparsities by glob"),
        (
            {"distribution": {"0.bias": 0.5}},
            "'0.bias', which matches none of the sparse weights: '0.weight', '2.weight'",
        ),
        ({"distribution": {"0.*": 50}}, r"distribution\['0.\*'\] is 50"),
        ({"distribution": {"0.*": "half"}}, r"distribution\['0.\*'\]: 'half' is no schedule"),
        ({"distribution": {"0.*": [0.1, 0.2]}}, "a schedule with state"),
        ({"distribution": {"0.*": 0.9}, "max_sparsity": 0.8}, "max_sparsity lets no layer pass 0.8"),
        ({"distribution": lambda weights, s: {"0.weight": s}}, "has none for '2.weight'"),
        ({"distribution": lambda weights, s: s}, "must return a dict"),
        ({"distribution": lambda weights, s: dict.fromkeys(weights, torch.tensor(torch.nan))}, "gives '0.weight'"),
        ({"distribution": "lamp", "pattern": "2:4"}, "allows only 'uniform'"),
    ],
)
def test_a_bad_budget_changes_nothing(settings, message):
    model = mlp()
    with pytest.raises(ValueError, match=message):
        sparsify(model, Adam(model.parameters()), {"sparsity": 0.5, **settings})
    assert_same(model.state_dict(), mlp().state_dict())


def test_sparse_layers_keep_the_counts_that_lamp_gave_the_dense_weights():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(4, 4, 3), nn.Linear(16, 40), nn.Linear(40, 4))  # large blocks round the total
    config = {"sparsity": 0.25, "distribution": "lamp", "pattern": "2x4", "init_method": "topk"}
    assert to_sparse_layers(model, config, force=True).converted == ("1.weight", "2.weight")
    kept = [int(model[0].weight.count_nonzero()), len(model[1].values), len(model[2].values)]
    assert list(counts(sparsify(model, Adam(model.parameters()), config)).values()) == kept


def test_lamp_takes_a_layer_of_zeros_and_one_of_no_weights():
    model = nn.ParameterDict({"a": torch.zeros(2, 4), "b": torch.zeros(0, 4), "c": torch.ones(2, 4)})
    config = {"sparsity": 0.25, "distribution": "lamp", "param_filter": "*", "init_method": "topk"}
    assert counts(sparsify(model, Adam(model.parameters()), config)) == {"a": 4, "b": 0, "c": 8}


@pytest.mark.parametrize("algorithm", ["gmp", "rigl", "granet"])
def test_an_update_works_out_its_budget_once(algorithm):
    calls = []

    def distribution(weights, sparsity):
        calls.append(sparsity)
        return dict.fromkeys(weights, len(calls) / 8)

    config = {"algorithm": algorithm, "sparsity": 0.7, "update": {"freq": 3}, "distribution": distribution}
    model, optimizer = build(config)
    model[2].weight.requires_grad_(False)  # a frozen layer follows the same budget
    calls.clear()
    train(model, optimizer, 6)
    assert len(calls) == optimizer.sparsity_optimizer.updates == 2
    assert counts(optimizer) == {"0.weight": 96, "2.weight": 48}
    assert optimizer.report().selected.target == 0.25
