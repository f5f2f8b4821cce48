"""``prune``: its configs, its result, what it leaves alone, and bad input."""

import copy
import errno
import io
import sys
import tempfile

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

from regrow.pure import SparsityWarning
from regrow.pure.one_shot.solvers import SOLVERS
from regrow.stateful import prune, sparsify
from regrow.stateful.training import models
from tests.helpers import assert_same, counts, mlp, train
from tests.interrupts import interrupted

pytestmark = pytest.mark.filterwarnings("error::regrow.pure.SparsityWarning")


def rows():
    return list(torch.randn(2, 64, 8) @ torch.randn(8, 8))


def masks_of(config):
    return {
        name: mask
        for one in (config if isinstance(config, list) else [config])
        for name, mask in one["init_method"].items()
    }


def assert_pruned_as(model, config):
    for name, mask in masks_of(config).items():
        assert torch.equal(model.get_parameter(name) != 0, mask), name
    assert all(param.isfinite().all() for param in model.parameters())


CONFIGS = [
    {"sparsity": 0.7},
    {"sparsity": 0.7, "distribution": "erk"},
    {"sparsity": 0.7, "distribution": "global", "max_sparsity": 0.75},
    {"sparsity": 0.7, "distribution": "lamp"},
    {"distribution": {"0.*": 0.8}},
    {"sparsity": 0.4, "distribution": lambda weights, sparsity: {"0.weight": 2 * sparsity, "2.weight": sparsity}},
    {"pattern": "2:4"},
    {"sparsity": 0.5, "pattern": "2x2", "distribution": "global"},
    {"sparsity": 0.6, "pattern": "output_groups", "distribution": "erk"},
    {"sparsity": 0.5, "pattern": "channels", "exclude": "2.*"},
]


@pytest.mark.parametrize("method", SOLVERS)
@pytest.mark.parametrize("config", CONFIGS)
def test_the_counts_are_those_of_sparsify_which_keeps_the_masks(config, method):
    model, other = mlp(), mlp()
    expected = sparsify(other, torch.optim.SGD(other.parameters()), {**config, "init_method": "topk"})
    result = prune(model, {**config, "method": method}, rows())
    assert_pruned_as(model, result)
    if method == "magnitude":
        assert_same(model.state_dict(), other.state_dict())

    pruned = copy.deepcopy(model.state_dict())
    optimizer = sparsify(model, torch.optim.AdamW(model.parameters()), result)
    assert_same(model.state_dict(), pruned)
    assert counts(optimizer) == counts(expected)
    train(model, optimizer, 2)
    assert_pruned_as(model, result)


@pytest.mark.parametrize("seed", [0, 7, -1, -(1 << 63), (1 << 63) - 1, 1 << 63, (1 << 64) - 1])
def test_a_seed_gives_the_random_masks_of_sparsify(seed):
    config, model = {"sparsity": 0.5, "init_method": "random", "seed": seed}, mlp()
    expected = sparsify(model, torch.optim.SGD(model.parameters()), config).masks()
    assert_same(masks_of(prune(mlp(), config)), expected)


def test_the_default_method_depends_on_calibration():
    batches = rows()
    for calibration, method in [(None, "magnitude"), (batches, "guided")]:
        model, expected = mlp(), mlp()
        prune(model, 0.5, calibration)
        prune(expected, {"sparsity": 0.5, "method": method}, batches)
        assert_same(model.state_dict(), expected.state_dict())


def test_each_entry_of_a_list_has_its_own_method_and_hands_on_its_algorithm():
    model, dense = mlp(), mlp()
    rigl = {"algorithm": "rigl", "update": {"freq": 1}, "pattern": "2:4"}
    config = [{"param_filter": "2.weight", **rigl}, {"sparsity": 0.75, "method": "magnitude"}]
    given, result = copy.deepcopy(config), prune(model, config, rows())
    masks = masks_of(result)
    assert config == given
    assert torch.equal(model[0].weight, dense[0].weight * masks["0.weight"])
    assert not torch.equal(model[2].weight, dense[2].weight * masks["2.weight"])
    optimizer = sparsify(model, torch.optim.AdamW(model.parameters()), result)
    train(model, optimizer, 3)
    assert optimizer.sparsity_optimizer.updates == 3
    assert (optimizer.masks()["2.weight"].view(-1, 4).sum(1) == 2).all()


@pytest.mark.parametrize("method", ["magnitude", "admm"])
def test_an_algorithm_with_latent_weights_starts_from_the_pruned_ones(method):
    model, expected, batches = mlp(), mlp(), rows()
    prune(expected, {"sparsity": 0.5, "method": method}, batches)
    result = prune(model, {"sparsity": 0.5, "method": method, "algorithm": "ste"}, batches)
    sparsify(model, torch.optim.AdamW(model.parameters()), result)
    assert_same(model.state_dict(), expected.state_dict())


@pytest.mark.parametrize("method", SOLVERS)
def test_nothing_but_the_weights_changes(method):
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.Flatten(), nn.Linear(16, 3))
    model[2].eval()
    model[4].requires_grad_(False)
    batches = torch.utils.data.DataLoader(torch.randn(32, 2, 4, 4), 8, shuffle=True)

    def rest():
        changing = ["0.weight", "4.weight", *(["1.running_mean", "1.running_var"] if method == "guided" else [])]
        others = {name: value for name, value in model.state_dict().items() if name not in changing}
        flags = [(one.training, sorted(vars(one))) for one in model.modules()]
        return (
            others,
            flags,
            [(id(one), one.requires_grad, one.grad) for one in model.parameters()],
            torch.get_rng_state(),
        )

    before = copy.deepcopy(rest())
    assert_pruned_as(model, prune(model, {"sparsity": 0.5, "method": method}, batches))
    assert_same(rest(), before)


def resnet():
    return models.resnet((3, 8, 8), 5, channels=[4, 8], blocks=2), torch.randn(32, 3, 8, 8)


def transformer():
    model = nn.Transformer(8, 2, 2, 2, 16, batch_first=True)
    padding = torch.arange(6) >= torch.randint(3, 7, (16, 1))
    return model, {"src": torch.randn(16, 6, 8), "tgt": torch.randn(16, 5, 8), "src_key_padding_mask": padding}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("make", [resnet, transformer])
def test_the_solvers_stay_closer_to_the_dense_model_than_magnitude(make, dtype):
    dense, batch = make()
    dense.to(dtype).eval()
    batch = torch.utils._pytree.tree_map(lambda x: x.to(dtype) if x.is_floating_point() else x, batch)
    errors = {}
    for method in ("magnitude", "sparsegpt", "admm"):
        model = copy.deepcopy(dense)
        assert_pruned_as(model, prune(model, {"sparsity": 0.5, "method": method}, batch))
        first, second = (one(**batch) if isinstance(batch, dict) else one(batch) for one in (model, dense))
        errors[method] = (first - second).detach().float().norm()
        assert first.dtype == dtype
    assert max(errors["sparsegpt"], errors["admm"]) < errors["magnitude"]


def test_autocast_and_compile_are_no_obstacle():
    model, batch = transformer()
    with torch.autocast("cpu"):
        assert_pruned_as(model, prune(torch.compile(model, backend="eager"), 0.5, batch))


def test_a_language_models_head_stays_dense_unless_it_is_named():
    def make():
        return nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 8), nn.Linear(8, 20))

    assert prune(make(), 0.5)["param_filter"] == ["1.weight"]
    assert prune(make(), {"sparsity": 0.5, "param_filter": "2.weight"}, torch.arange(20))["param_filter"] == [
        "2.weight"
    ]


def test_the_progress_bar(capsys, monkeypatch):
    prune(mlp(), 0.5, rows())
    assert "2/2" in capsys.readouterr().err
    prune(mlp(), 0.5, rows(), progress=False)
    monkeypatch.setitem(sys.modules, "tqdm", None)
    prune(mlp(), 0.5, rows())
    assert capsys.readouterr() == ("", "")


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.side = nn.Linear(6, 8)  # which the pattern 2:4 does not fit
        self.main = mlp()

    def forward(self, x, side=None):
        return self.main(x.to(self.side.weight.dtype) if side is None else x + self.side(side))


@pytest.mark.parametrize("method", ["magnitude", "admm"])
@pytest.mark.parametrize("config", [{"sparsity": 0.6, "distribution": "global"}, {"pattern": "2:4"}])
def test_a_layer_that_no_batch_reaches_stays_dense_and_takes_no_share(config, method):
    model, expected, batches = Towers(), mlp(), rows()
    prune(expected, {**config, "method": method}, batches)
    with pytest.warns(SparsityWarning, match="No calibration batch reaches 'side.weight', which stay dense"):
        result = prune(model, {**config, "method": method}, batches)
    sparsify(model, torch.optim.SGD(model.parameters()), result)
    assert model.side.weight.all()
    assert_same(model.main.state_dict(), expected.state_dict())


def test_a_layer_is_pruned_if_a_late_batch_reaches_it_or_magnitude_is_asked_for_it():
    assert "side.weight" in masks_of(prune(Towers(), 0.5, [*rows(), (torch.randn(9, 8), torch.randn(9, 6))]))
    named = {"sparsity": 0.5, "param_filter": "side.weight"}
    assert "side.weight" in masks_of(prune(Towers(), [{**named, "method": "magnitude"}, {"sparsity": 0.5}], rows()))
    with pytest.warns(SparsityWarning, match="stay dense"):
        assert len(prune(Towers(), [named, {"sparsity": 0.5}], rows())) == 1
    with pytest.raises(ValueError, match="reaches any of the selected weights"):
        prune(Towers(), named, rows())


def normalized():
    torch.manual_seed(0)
    return nn.Sequential(parametrizations.weight_norm(nn.Linear(8, 8)), nn.Linear(8, 8))


def test_a_layer_that_cannot_be_calibrated_is_pruned_by_magnitude_and_later_ones_adapt_to_it():
    model, expected, batches = normalized(), normalized(), rows()
    prune(expected, [{"sparsity": 0.5, "param_filter": "1.weight"}, {"sparsity": 0.5, "method": "magnitude"}], batches)
    with pytest.warns(SparsityWarning, match=r"^'0.param[\w.]+' cannot be calibrated"):
        assert_pruned_as(model, prune(model, 0.5, batches))
    assert_same(model.state_dict(), expected.state_dict())


@pytest.mark.parametrize("method", ["wanda", "sparsegpt", "admm"])
def test_a_layer_needs_as_many_samples_as_features_or_64(method):
    config, narrow, wide = {"sparsity": 0.5, "method": method}, mlp(), nn.Linear(200, 4)
    for model, width, needed in [(narrow, 8, 16), (wide, 200, 64)]:
        samples = torch.randn(needed, width)
        with pytest.raises(ValueError, match=f"gets {needed - 1} samples, and needs at least {needed}"):
            prune(model, config, samples[1:].split(7))
        assert_pruned_as(model, prune(model, config, samples.split(7)))


@pytest.mark.parametrize("method", SOLVERS)
@pytest.mark.parametrize("config", [{"sparsity": 0.5}, {"sparsity": 0.9}, {"pattern": "2:4"}])
def test_the_zeros_of_a_pruned_model_stay(config, method):
    model = mlp()
    before = masks_of(prune(model, 0.8))
    result = prune(model, {**config, "method": method}, rows())
    assert not any(model.get_parameter(name)[~mask].any() for name, mask in before.items())
    if "pattern" not in config:
        assert_pruned_as(model, result)
    sparsify(model, torch.optim.SGD(model.parameters()), result)


@pytest.mark.parametrize("method", SOLVERS)
@pytest.mark.parametrize("config", [{"sparsity": 0.5}, {"pattern": "2:4"}])
def test_a_layer_that_is_all_zero_stays_dense_and_the_next_keeps_its_largest_weights(config, method):
    model = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Linear(8, 1))
    nn.init.zeros_(model[0].weight)
    expected = copy.deepcopy(model)
    prune(expected, config)
    optimizer = sparsify(model, torch.optim.SGD(model.parameters()), prune(model, {**config, "method": method}, rows()))
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=1e-3, atol=1e-3)
    assert list(optimizer.masks()) == ["1.weight"]
    with pytest.raises(ValueError, match="nothing to prune"):
        prune(model[0], 0.5)


def test_a_layer_that_is_sparser_than_its_pattern_is_left_alone():
    model = mlp()
    prune(model, {"pattern": "1:4"})
    before = copy.deepcopy(model.state_dict())
    prune(model, {"pattern": "2:4"}, rows())
    assert_same(model.state_dict(), before)


def test_a_budget_may_name_a_layer_that_no_batch_reaches():
    with pytest.warns(SparsityWarning, match="stay dense"):
        result = prune(Towers(), {"distribution": {"side.weight": 0.9, "main.*": 0.5}}, rows())
    assert [int(mask.sum()) for mask in masks_of(result).values()] == [64, 32]


UNITS = {"sparsity": 0.5, "pattern": "units", "example": torch.ones(1, 8)}
RAMP = {
    "algorithm": "gmp",
    "sparsity": {"type": "polynomial", "init": 0, "final": 0.5, "stop": 9},
    "update": {"freq": 1},
}


@pytest.mark.parametrize(
    "ranking", [{"method": "magnitude"}, {"init_method": "topk"}, {"score": lambda x: x.weight.abs()}]
)
def test_units_are_pruned_once_the_config_says_how_to_rank_them(ranking):
    model = mlp()
    prune(model, {**UNITS, **ranking})
    assert model[0].weight.any(1).sum() == 8


@pytest.mark.parametrize(
    ("config", "calibration", "error", "message"),
    [
        ({"sparsity": 0.5, "method": "wanda"}, None, ValueError, "needs calibration"),
        ({"sparsity": 0.5, "method": "sparsgpt"}, rows, ValueError, "Did you mean 'sparsegpt'"),
        ({"sparsity": 0.5, "metod": "admm"}, rows, ValueError, "Did you mean 'method'"),
        ({"sparsity": 0.5, "init_method": "random"}, rows, ValueError, "init_method is set"),
        ({"pattern": "1:3"}, rows, ValueError, "does not fit '0.weight'"),
        (RAMP, rows, ValueError, "would remove nothing"),
        (RAMP, None, ValueError, "would remove nothing"),
        (UNITS, None, ValueError, "ranked by data.*calibration.*'score'.*'method'"),
        (UNITS, list, ValueError, "no batches"),
        ({**UNITS, "method": "admm"}, rows, ValueError, "'admm' does not prune the pattern 'units'"),
        ({**UNITS, "init_method": "random"}, rows, ValueError, "init_method is set"),
        (0.5, list, ValueError, "no batches"),
        (0.5, lambda: [torch.empty(0, 8)], ValueError, "no batches"),
        (0.5, lambda: "text", TypeError, "calibration is a str"),
        (0.5, lambda: ["text"], TypeError, "batch 0 is a str"),
        (0.5, lambda: [(torch.randn(9, 8), torch.ones(9))], TypeError, "without targets"),
        (0.5, lambda: [*rows(), torch.randn(9, 7)], RuntimeError, "left the model as it was"),
        (0.5, lambda: [*rows(), torch.randn(9, 8) / 0], ValueError, "inputs of '0.weight' are NaN"),
    ],
)
def test_bad_input_changes_nothing(config, calibration, error, message):
    model = mlp()
    with pytest.raises(error, match=message):
        prune(model, config, calibration and calibration())
    assert_same(model.state_dict(), mlp().state_dict())


@pytest.mark.parametrize(
    ("broken", "message"), [("bias", "inputs of '2.weight' are NaN"), ("weight", "'0.weight' has")]
)
def test_nan_in_the_model_is_named_before_anything_changes(broken, message):
    model = mlp()
    getattr(model[0], broken).data[0] = torch.nan
    with pytest.raises(ValueError, match=message):
        prune(model, 0.5, rows())
    assert all(param.all() for param in model.parameters())


MIXED = [{"sparsity": 0.5, "param_filter": "0.weight", "method": "magnitude", "rescale": True}, {"sparsity": 0.5}]


@pytest.mark.parametrize("config", [0.5, MIXED])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_that_fails_halfway_is_as_it_was(config, dtype):
    def fail(*_):
        if not model[0].weight.all():
            raise RuntimeError("out of memory")

    model = mlp().to(dtype)
    model[0].weight.data = model[0].weight.data.T.contiguous().T
    with model[2].register_forward_hook(fail), pytest.raises(RuntimeError, match="left the model as it was"):
        prune(model, config, [batch.to(dtype) for batch in rows()])
    assert_same(model.state_dict(), mlp().to(dtype).state_dict())
    assert [(one.training, set(vars(one))) for one in model.modules()] == [
        (True, set(vars(one))) for one in mlp().modules()
    ]


def test_a_warning_that_is_made_an_error_changes_nothing():
    model = normalized()
    with pytest.raises(SparsityWarning, match="cannot be calibrated"):
        prune(model, 0.5, rows())
    assert_same(model.state_dict(), normalized().state_dict())


def test_a_full_disk_changes_nothing(monkeypatch, tmp_path):
    class Small(io.FileIO):
        def write(self, data):
            if self.tell() > 600:
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().write(data[:100])

    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: Small(tmp_path / "file", "w+"))
    model = mlp()
    with pytest.raises(OSError, match="TMPDIR"):
        prune(model, 0.5, rows())
    assert_same(model.state_dict(), mlp().state_dict())


@pytest.mark.parametrize("config", [{"sparsity": 0.5, "method": "wanda"}, MIXED[0]])
def test_an_interrupt_anywhere_changes_nothing(config):
    batches, results = rows()[:1], []

    def run():
        results.append(prune(model, config, batches, progress=False))  # an interrupt in a finalizer is lost

    model = mlp()
    run()
    whole, model = model.state_dict(), mlp()
    places = interrupted(run)
    for at in [*range(1, places, places // 15), *range(places - 30, places, 5)]:
        model = mlp()
        results.clear()
        with torch.enable_grad():
            interrupted(run, at)
        assert_same(model.state_dict(), whole if results else mlp().state_dict())
