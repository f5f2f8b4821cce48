"""``compress`` meets its goal, reports truly, and refuses what it cannot do. Time is made up here."""

import copy
import itertools
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from regrow import SparsityWarning, compress, load_shrunk
from regrow.pure.compression import goals
from regrow.pure.compression.agreement import agreement_of, output_sums
from regrow.pure.compression.sharing import Plan
from regrow.stateful import CompressionError
from regrow.stateful.model.inputs import Inputs
from regrow.stateful.pruning.timing import seconds_of
from regrow.stateful.pruning.units import UnitCalibration
from tests.pruning import families
from tests.unit_networks import Net, assert_same, make

pytestmark = pytest.mark.usefixtures("time_by_work")
QUICK = {"steps": 0, "progress": False}


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 128), nn.Tanh(), nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 3))


def rows(features=4):
    return torch.randn(640, features, generator=torch.Generator().manual_seed(1)).split(128)


def multiply_adds(model, x):
    with FlopCounterMode(display=False) as counter:
        model(x)
    return counter.get_total_flops() // 2


class Block(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.up, self.down = nn.Linear(16, 16), nn.Linear(16, 16)
        self.down.weight.data *= gain
        self.down.bias.data *= gain

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


def stack(*gains):
    torch.manual_seed(0)
    return nn.Sequential(*map(Block, gains))


@pytest.mark.parametrize("share", [0.6, 0.2])
def test_multiply_adds_are_met_and_the_report_is_true(share):
    model, batches = mlp().train(), rows()
    state = torch.get_rng_state()
    small, report = compress(model, batches, multiply_adds=share, **QUICK)
    assert torch.equal(torch.get_rng_state(), state) and model.training and small.training
    torch.testing.assert_close(model.state_dict(), mlp().state_dict(), rtol=0, atol=0)
    assert report.multiply_adds == (multiply_adds(model, batches[0]), multiply_adds(small, batches[0]))
    assert share - 0.1 < report.multiply_adds[1] / report.multiply_adds[0] <= share
    assert report.parameters == tuple(sum(map(torch.numel, one.parameters())) for one in (model, small))
    assert report.units == {"0": ("neurons", 128, small[0].out_features), "2": ("neurons", 128, small[4].in_features)}
    assert small[0].out_features % 16 == small[2].out_features % 16 == 0
    with torch.no_grad():
        expected = model(batches[-1])
        unexplained = (small(batches[-1]) - expected).square().sum() / (expected - expected.mean(0)).square().sum()
    assert report.agreement == pytest.approx(1 - float(unexplained), abs=1e-5) and report.agreement > 0.95
    lines = [line.split() for line in str(report).splitlines()]
    assert ["multiply-adds", *(f"{count:,}" for count in report.multiply_adds)] in [line[:3] for line in lines]
    assert "The units of '4.weight' stay: they are outputs of the model." in str(report)


@pytest.mark.parametrize("speedup", [1.5, 4])
def test_a_speedup_is_met_as_measured_although_time_does_not_follow_the_work(speedup, monkeypatch):
    def seconds(model, small, batch):
        return [10 + multiply_adds(one, torch.ones(1, 4)) ** 0.5 for one in (model, small)]

    monkeypatch.setattr("regrow.stateful.pruning.timing.seconds_of", seconds)
    small, report = compress(mlp(), rows(), speedup=speedup, multiple_of=1, **QUICK)
    before, after = seconds(mlp(), small, None)
    assert report.speedup == before / after == pytest.approx(speedup, rel=0.04)


def test_the_search_ends_on_the_fast_side_of_a_gap():
    path = [Plan({}, (), work, 0.0) for work in (1, 0.9, 0.56, 0.3, 0.2)]
    assert goals.by_measuring(path, goals.Estimate(0.5), 0.5, lambda plan: plan.work).work == 0.3


def test_timing_goes_on_while_the_ratio_is_uncertain_but_not_for_long():
    drifting = [(0.01 * speed, 0.005 * speed) for speed in (9, 1, 2, 3, 1)]
    assert goals.is_timed_enough(drifting) and not goals.is_timed_enough(drifting[:4])
    assert goals.typical_seconds(drifting) == (0.02, 0.01)
    noisy = [(0.01, 0.004), (0.01, 0.006)] * 10
    assert not goals.is_timed_enough(noisy) and goals.is_timed_enough(noisy * 10)
    assert goals.is_timed_enough([(3, 1), (3, 2), (3, 1)]) and not goals.is_timed_enough([(30, 10)] * 2)


def test_a_group_that_is_rated_far_too_cheap_is_not_ruined(monkeypatch):
    rank = UnitCalibration.rank

    def misjudge(self, progress):
        costs = rank(self, progress)
        costs.of_units["2"] *= 1e-9
        return costs

    monkeypatch.setattr(UnitCalibration, "rank", misjudge)
    _, report = compress(mlp(), rows(), multiply_adds=0.1, multiple_of=1, **QUICK)
    assert report.units["2"][2] > 20 and report.agreement > 0.99  # by those costs it keeps 9 neurons, for 0.979


def test_timing_leaves_the_models_as_they_were(monkeypatch):
    ticks = itertools.count()
    monkeypatch.setattr("regrow.stateful.pruning.timing.time.perf_counter", lambda: next(ticks))
    slow = Net(lambda m, x: (m.calls.append(next(ticks)), x.add_(1)), calls=[], norm=nn.BatchNorm1d(2))
    x = torch.zeros(2, 2)
    assert seconds_of(slow, nn.Identity(), Inputs((x,))) == (2, 1)
    assert slow.training and slow.calls == [] and not x.any()


def test_the_block_that_does_least_goes_when_widths_cannot_meet_the_goal():
    model = stack(1, 1, 0.001, 1)
    small, report = compress(model, rows(16), multiply_adds=0.75, multiple_of=16, **QUICK)
    assert report.blocks == ("2",) and len(small) == 3 and report.units["2.up"] == ("neurons", 16, 0)
    assert report.agreement > 0.999 and "Whole blocks were removed: 2." in str(report)
    assert_same(small, load_shrunk(stack(1, 1, 1, 1), small.state_dict()), torch.randn(3, 16))


def test_blocks_stay_where_narrowing_is_better_and_where_they_are_excluded():
    model = stack(1, 1, 1)
    for block in model:
        block.down.weight.data[:, 8:] *= 0.001
    _, report = compress(model, rows(16), multiply_adds=0.5, **QUICK)
    assert report.blocks == () and report.agreement > 0.999
    _, report = compress(stack(1, 1, 0.001), rows(16), multiply_adds=0.7, multiple_of=16, exclude="2.up.*", **QUICK)
    assert report.blocks == ("1",) and report.staying["2.up.weight"] == "the config does not select it"


def test_the_next_block_makes_up_for_one_that_is_removed():
    model = stack(1, 0.1, 1)
    model[2].up.load_state_dict(model[1].up.state_dict())
    small, report = compress(model, rows(16), multiply_adds=0.7, multiple_of=16, **QUICK)
    x = torch.randn(256, 16)
    assert report.blocks == ("1",)
    assert (small(x) - model(x)).norm() < 0.5 * (model[2](model[0](x)) - model(x)).norm()


@pytest.mark.parametrize("portable", [True, False])
def test_a_language_model_loads_again(portable, tmp_path):
    model, x = make("llama", initializer_range=0.1)
    batches = [{"input_ids": torch.randint(1, 50, (16, 8)), "use_cache": False} for _ in range(3)]
    with warnings.catch_warnings(action="error", category=SparsityWarning):
        small, report = compress(model, batches, multiply_adds=0.7, portable=portable, **QUICK)
    assert report.is_portable == portable and report.agrees_on == "top class" and report.agreement > 3 * report.chance
    small.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path) if portable else load_shrunk(make("llama")[0], tmp_path)
    assert_same(small, loaded, x)


def test_a_width_that_the_config_has_as_a_ratio_is_narrowed_too(tmp_path):
    model, example = families.family("dinov2", num_hidden_layers=1)
    batches = [{"pixel_values": pictures} for pictures in torch.randn(3, 64, 3, 8, 8)]
    small, report = compress(model, batches, multiply_adds=0.7, portable=True, multiple_of=2, **QUICK)
    assert report.is_portable and small.config.mlp_ratio in (1, 2)
    small.save_pretrained(tmp_path)
    families.assert_same(small, type(model).from_pretrained(tmp_path), example)


def test_recovery_helps_a_frozen_model_too_and_an_endless_loader_is_read_in_part():
    model = mlp().requires_grad_(False)
    settings = {"multiply_adds": 0.02, "multiple_of": 1, "progress": False}
    with torch.inference_mode():
        _, before = compress(model, itertools.cycle(rows()), steps=0, **settings)
        small, after = compress(model, itertools.cycle(rows()), steps=30, **settings)
    assert after.agreement > before.agreement and not any(param.requires_grad for param in small.parameters())


def test_a_model_that_cannot_be_trained_is_returned_without_recovery():
    with pytest.warns(SparsityWarning, match="has had no recovery.*no gradient"):
        _, report = compress(Net(lambda m, x: m.mlp(x).detach(), mlp=mlp()), rows(), multiply_adds=0.5, progress=False)
    assert report.agreement > 0.95


def test_a_result_near_chance_is_an_error_that_carries_it():
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
    with pytest.raises(CompressionError, match=r"at only \d+\.\d% \(variance\), where chance gives 0.0%") as caught:
        compress(model, rows(64), multiply_adds=0.02, multiple_of=1, **QUICK)
    error = pickle.loads(pickle.dumps(caught.value))
    assert error.model[0].out_features == 1 and error.report.agreement < 0.2


def test_agreement_discounts_a_class_that_nearly_all_samples_have():
    target = torch.tensor([[4.0, 0]] * 95 + [[0, 4.0]] * 5)

    def agreement(output):
        return agreement_of([output_sums(*pair, True) for pair in zip(output.split(30), target.split(30), strict=True)])

    constant, faint = agreement(target[:1].expand(100, -1)), agreement(target / 100)
    assert (constant.value, constant.chance, constant.is_near_chance) == (0.95, 0.95, True)
    assert (faint.value, faint.is_near_chance) == (1, False)
    assert agreement(target * torch.nan).is_near_chance


def test_a_goal_out_of_reach_is_refused_before_the_ranking(monkeypatch):
    monkeypatch.setattr("regrow.stateful.pruning.units.UnitCalibration.rank", None)
    model = nn.Sequential(nn.Linear(4, 256), nn.LayerNorm(256), nn.Linear(256, 4), nn.Linear(4, 4))
    message = (
        r"cannot reach 0.2 of the multiply-adds. At its smallest it has 0.622 .*\n50% .* in '0.weight'.*\n.*layer_norm"
    )
    with pytest.raises(ValueError, match=message):
        compress(model, rows(), multiply_adds=0.2, **QUICK)
    with pytest.raises(ValueError, match="cannot reach a speed-up of 5. At its smallest it has a speed-up of 1.6"):
        compress(model, rows(), speedup=5, **QUICK)
    with pytest.raises(ValueError, match="cannot reach(.|\n)*gets 2 samples and needs 64"):
        compress(mlp(), torch.randn(4, 4).split(2), speedup=2, **QUICK)


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"multiply_adds": None}, ValueError, "exactly one goal"),
        ({"speedup": 2}, ValueError, "exactly one goal"),
        ({"multiply_adds": None, "speedup": 0.5}, ValueError, "must be above 1"),
        ({"multiply_adds": None, "speedup": float("nan")}, ValueError, "speedup is nan"),
        ({"multiply_adds": 2}, ValueError, "between 0 and 1"),
        ({"steps": -1}, ValueError, "steps is -1"),
        ({"multiple_of": 0}, ValueError, "multiple_of is 0"),
        ({"exclude": "7.weight"}, ValueError, "7.weight"),
        ({"portable": True}, ValueError, "Transformers"),
        ({"batches": torch.ones(64, 4)}, ValueError, "at least 2 batches"),
        ({"batches": [(x, x[:, 0]) for x in rows()]}, ValueError, "without targets"),
        ({"batches": [*rows()[:4], rows()[4] / 0]}, ValueError, "NaN or infinite"),
        ({"batches": ["some text"] * 2}, TypeError, "batch 0 is a str"),
    ],
)
def test_bad_input_is_named(settings, error, message):
    model = mlp()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(error, match=message):
        compress(model, **{"batches": rows(), "multiply_adds": 0.5, **QUICK, **settings})
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(("last", "message"), [(torch.log, "gives NaN"), (torch.argmax, "no floating-point tensor")])
def test_a_model_without_a_usable_output_is_refused_before_the_ranking(last, message, monkeypatch):
    monkeypatch.setattr("regrow.stateful.pruning.units.UnitCalibration.rank", None)
    with pytest.raises(ValueError, match=message):
        compress(Net(lambda self, x: last(self.mlp(x) - 9), mlp=mlp()), rows(), multiply_adds=0.5, **QUICK)
