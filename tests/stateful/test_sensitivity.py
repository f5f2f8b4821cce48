"""``sensitivity``, and the way from its table to a budget."""

import copy
import math
from functools import partial

import pytest
import torch
from torch import nn

from regrow.stateful import Sensitivity, Static, prune, sensitivity, to_sparse_layers
from tests.helpers import CONFIGS, assert_same, build, counts, loss_at, mlp, snapshot, train
from tests.interrupts import interrupted

LOSS = partial(loss_at, 0)
SIZES = {"0.weight": 128, "2.weight": 64}
TABLE = Sensitivity(
    10.0,
    (0.5, 0.8),
    {"large": (9.0, 7.0), "small": (9.5, 9.0), "lucky": (14.0, 10.0), "broken": (10.0, math.nan)},
    {"large": 1000, "small": 100, "lucky": 100, "broken": 800},
)


@pytest.mark.parametrize(("pattern", "sparsities"), [(None, [0.9, 0.5]), ("2x2", 0.75), ("2:4", None)])
def test_each_value_is_that_of_a_copy_with_the_one_layer_pruned(pattern, sparsities):
    model = mlp()
    table = sensitivity(model, LOSS, sparsities, pattern=pattern)
    assert table.sparsities == {None: (0.5, 0.9), "2x2": (0.75,), "2:4": (0.5,)}[pattern]
    assert (table.baseline, table.sizes) == (LOSS(model).item(), SIZES)
    for name, values in table.values.items():
        for sparsity, value in zip(table.sparsities, values, strict=True):
            Static(twin := mlp(), sparsity, init_method="topk", pattern=pattern, param_filter=name)
            assert value == LOSS(twin).item() != table.baseline
    assert table.interpolates == (pattern != "2:4")
    assert_same(model.state_dict(), mlp().state_dict())


def test_the_weights_are_chosen_as_for_prune():
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 4), nn.Linear(4, 4))
    model[4].weight = model[1].weight

    def names(**filters):
        return list(sensitivity(model, lambda _: 0, **filters).values)

    assert names() == ["1.weight", "3.weight"]
    assert names(exclude="4.*") == ["3.weight"]
    assert names(param_filter="0.*") == ["0.weight"]


def test_a_language_models_head_is_measured_only_if_it_is_named():
    model = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 8), nn.Linear(8, 20))
    assert list(sensitivity(model, lambda _: 0, param_filter="2.weight").values) == ["2.weight"]
    budget = sensitivity(model, lambda _: 0).distribution(0.5)
    assert list(budget) == prune(model, {"distribution": budget})["param_filter"] == ["1.weight"]


def test_evaluations_share_their_random_numbers_and_leave_no_trace():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout().eval())
    before, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    table = sensitivity(model, lambda model: model(torch.randn(4, 8)).sum(), [0.0, 0.5])
    assert table.values["0.weight"][0] == table.baseline != table.values["0.weight"][1]
    assert_same([model.state_dict(), torch.get_rng_state()], [before, generator])
    assert [module.training for module in model] == [True, True, False]


def test_a_sparse_run_goes_on_as_if_nothing_had_happened():
    runs = [build({**CONFIGS["rigl"], "seed": 0}) for _ in range(2)]
    for run in runs:
        train(*run, 2)
    table = sensitivity(runs[0][0], LOSS, [0.5, 0.9])
    assert table.values["0.weight"][0] == table.baseline != table.values["0.weight"][1]
    for run in runs:
        train(*run, 7, start=2)
    assert_same(snapshot(*runs[0]), snapshot(*runs[1]))


@pytest.mark.parametrize(
    "context", [partial(torch.autocast, "cpu"), torch.inference_mode], ids=["autocast", "inference"]
)
def test_inside_a_context_of_the_callers(context):
    expected = sensitivity(mlp(), context()(LOSS), [0.5, 0.9])
    for model in (mlp(), None):
        with context():
            assert sensitivity(model or mlp(), LOSS, [0.5, 0.9]) == expected


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("normalize", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
def test_weight_normalization_gives_no_nan_for_an_emptied_row(normalize):
    model = mlp()
    weight = normalize(model[0]).weight.detach().clone()
    table = sensitivity(model, LOSS, [0.5], pattern="channels", exclude="2.*")
    assert [math.isfinite(value) and value != table.baseline for (value,) in table.values.values()] == [True]
    torch.testing.assert_close(model[0].weight, weight)


def test_an_error_or_an_interrupt_anywhere_restores_the_model():
    model = nn.Linear(4, 2)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ZeroDivisionError):
        sensitivity(model, lambda model: 1 / int(model.weight.all()), [0.5])
    assert_same(model.state_dict(), before)
    run = partial(sensitivity, model, lambda model: model.weight.sum(), [0.5])
    for place in range(1, interrupted(run) + 1):
        interrupted(run, place)
        assert torch.equal(model.weight, before["weight"]), place


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sparsities": []}, "sparsities is empty"),
        ({"sparsities": [50, 90]}, "Each of sparsities is 50"),
        ({"sparsities": "0.5"}, "Each of sparsities is '0.5'"),
        ({"sparsities": [0.5, 0.9], "pattern": "2:4"}, "means a sparsity of 0.5"),
        ({"pattern": "8x8"}, "does not fit '2.weight'"),
        ({"param_filter": "1.weight"}, "matches no parameter"),
        ({"exclude": "head.*"}, "matches no parameter"),
        ({"model": mlp().state_dict()}, "must be a torch.nn.Module"),
        ({"model": mlp().to("meta")}, "'0.weight' is on the meta device"),
        ({"evaluate": 0.5}, "must be a function"),
        ({"evaluate": lambda _: None}, "evaluate returned None"),
        ({"evaluate": lambda _: torch.ones(2)}, "must return one number"),
        ({"evaluate": lambda _: math.nan}, "unpruned model is nan"),
    ],
)
def test_bad_input_is_refused_before_a_layer_is_evaluated(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sensitivity(**{"model": mlp(), "evaluate": lambda _: pytest.fail("evaluated"), **arguments})


def test_sparse_layers_are_refused():
    to_sparse_layers(model := mlp(), 0.5, force=True)
    with pytest.raises(ValueError, match="'0.weight' is a sparse layer.*to_dense_layers"):
        sensitivity(model, LOSS)


def test_a_tolerance_holds_for_every_lower_sparsity_too():
    assert TABLE.distribution(tolerance=1) == {"large": 0.5, "small": 0.8, "lucky": 0, "broken": 0.5}


def test_a_total_is_met_where_it_harms_least_for_each_weight():
    assert TABLE.distribution(0.3) == {"large": 0.2, "small": 0, "lucky": 0, "broken": 0.5}
    assert TABLE.distribution(0.61) == pytest.approx({"large": 0.8, "small": 0.2, "lucky": 0, "broken": 0.5})
    assert TABLE.distribution(0.68) == pytest.approx({"large": 0.8, "small": 0.8, "lucky": 0.8, "broken": 0.5})
    whole_steps = Sensitivity(**{**vars(TABLE), "interpolates": False})
    assert whole_steps.distribution(0.3) == {"large": 0.5, "small": 0, "lucky": 0, "broken": 0.5}
    with pytest.raises(ValueError, match="reach only 0.68"):
        TABLE.distribution(0.7)
    with pytest.raises(TypeError, match="either"):
        TABLE.distribution(0.5, tolerance=1)


def test_the_distribution_goes_into_a_config():
    distribution = sensitivity(mlp(), LOSS).distribution(0.625)
    optimizer = build({"distribution": distribution, "init_method": "topk"})[1]
    assert counts(optimizer) == {name: round((1 - distribution[name]) * size) for name, size in SIZES.items()}
    assert sum(counts(optimizer).values()) == 72
    assert len(set(distribution.values())) == 2


def test_the_table_prints():
    assert str(TABLE).splitlines()[::2] == [
        "layer   weights  50%  80%",
        "large     1,000    9    7",
        "lucky       100   14   10",
        "-------------------------",
    ]
    assert str(TABLE).endswith("unpruned: 10")


def test_names_stay_text_in_the_picture(tmp_path):
    names = [r"$\notacommand{$", "_private"]
    table = Sensitivity(
        1.0, (0.5, 0.995), dict(zip(names, [(1, 2), (1, math.inf)], strict=True)), dict.fromkeys(names, 4)
    )
    figure = table.plot(tmp_path / "table.png")
    assert (tmp_path / "table.png").read_bytes().startswith(b"\x89PNG")
    figure.savefig(tmp_path / "later.svg")
    (axes,) = figure.axes
    assert [label.get_text() for label in axes.get_yticklabels() + axes.get_xticklabels()] == [*names, "50%", "99.5%"]
    assert [text.get_text() for text in axes.texts] == ["1", "2", "1", "inf"]
    assert axes.images[0].get_array().tolist() == [[0, 1], [0, 1]]
