"""Weights that a layer computes from its parameters."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

from regrow.pure import make_mask_topk_sparsity
from regrow.stateful import Adam, Report, Static, prune, sparsify
from regrow.stateful.model.catalog import describe
from tests.helpers import CONFIGS, assert_invariant, assert_same, mlp, snapshot, train
from tests.stateful.test_pickles import assert_names_are_public

pytestmark = pytest.mark.filterwarnings("error::regrow.pure.SparsityWarning", "ignore:.*weight_norm. is deprecated")
FORMS = {"parametrization": parametrizations.weight_norm, "hook": nn.utils.weight_norm}
both_forms = pytest.mark.parametrize("weight_norm", FORMS.values(), ids=FORMS)


def used_weight(layer):
    layer(torch.zeros(1, layer.in_channels, 3))
    return layer.weight.detach()


def gain_of(layer):
    return layer.weight_g if hasattr(layer, "weight_g") else layer.parametrizations.weight.original0


@both_forms
@pytest.mark.parametrize("dim", [0, 1, 2, None])
def test_the_effective_weight_has_the_sparsity(weight_norm, dim):
    torch.manual_seed(0)
    layer = weight_norm(nn.Conv1d(32, 32, 3), dim=dim)
    names, dense = list(layer.state_dict()), used_weight(layer)
    Static(layer, 0.0)
    torch.testing.assert_close(used_weight(layer), dense)
    optimizer = sparsify(layer, Adam(layer.parameters()), 0.9)
    assert used_weight(layer).count_nonzero() == 307
    assert gain_of(layer).all()
    assert list(layer.state_dict()) == names
    report = optimizer.report(torch.ones(1, 32, 7))
    assert report.selected.zeros == report.selected.sparsity == pytest.approx(0.9, abs=1e-3)
    assert report.model.multiply_adds == 307 * 5


@both_forms
def test_scores_rank_the_effective_weight(weight_norm):
    torch.manual_seed(0)
    layer = weight_norm(nn.Conv1d(8, 8, 3))
    gain_of(layer).data = torch.logspace(-1, 1, 8).reshape(8, 1, 1)
    expected = make_mask_topk_sparsity(used_weight(layer).abs(), 0.5)
    assert not expected[0].any()
    Static(layer, 0.5, init_method="topk")
    assert torch.equal(used_weight(layer) != 0, expected)


def normalized(weight_norm, config, seed=0):
    model = mlp(seed)
    weight_norm(model[0])
    return model, sparsify(model, Adam(model.parameters()), config)


@both_forms
@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
def test_an_emptied_row_gives_no_nan(weight_norm, config):
    config = {**config, "sparsity": 0.9}
    model, optimizer = normalized(weight_norm, config)
    assert not next(iter(optimizer.masks().values())).any(1).all()
    train(model, optimizer, 4)
    saved = snapshot(model, optimizer)
    train(model, optimizer, 8, 4)
    assert all(param.isfinite().all() for param in model.parameters())
    assert_invariant(model, optimizer)

    fresh, resumed = normalized(weight_norm, config, seed=1)
    fresh.load_state_dict(saved["model"])
    resumed.load_state_dict(saved["optimizer"])
    train(fresh, resumed, 8, 4)
    assert_same(snapshot(fresh, resumed), snapshot(model, optimizer))

    before = model(torch.ones(8))
    if weight_norm is nn.utils.weight_norm:
        assert_names_are_public((model, optimizer))
        assert_same(pickle.loads(pickle.dumps(model))(torch.ones(8)), before)
        nn.utils.remove_weight_norm(model[0])
    else:
        assert_same(copy.deepcopy(model)(torch.ones(8)), before)
        parametrize.remove_parametrizations(model[0], "weight")
    assert_same(model(torch.ones(8)), before)


@both_forms
def test_weights_grow_back_into_an_emptied_row(weight_norm):
    layer = weight_norm(nn.Linear(2, 2, bias=False))
    name = [name for name, _ in layer.named_parameters()][1]
    masks = {name: torch.tensor([[True, True], [False, False]])}
    config = {"algorithm": "rigl", "init_method": masks, "update": {"steps": [1]}, "drop_fraction": 0.5}
    optimizer = sparsify(layer, Adam(layer.parameters()), config)
    for _ in range(2):
        optimizer.zero_grad()
        layer(torch.tensor([1.0, 2.0]))[1].backward()
        optimizer.step()
    assert optimizer.masks()[name][1].tolist() == [False, True]
    assert layer(torch.ones(2))[1] < 0


@both_forms
def test_a_pruned_copy_gives_no_nan(weight_norm):
    _, optimizer = normalized(weight_norm, 0.9)
    average = mlp(1)
    weight_norm(average[0])
    optimizer.apply_masks(average)
    assert average(torch.ones(8)).isfinite().all()


@both_forms
def test_names_alone_are_refused(weight_norm):
    layer = weight_norm(nn.Conv1d(8, 8, 3))
    with pytest.raises(ValueError, match="NaN.*Pass the model"):
        Static(layer.named_parameters(), 0.5)
    assert used_weight(layer).all()


def with_empty_rows(weight_norm, dim=0, seed=0, **config):
    """A convolution that has lost its first output, its first input, and the first place of its kernel."""
    torch.manual_seed(seed)
    layer = weight_norm(nn.Conv1d(4, 5, 3), dim=dim)
    mask = torch.ones(5, 4, 3, dtype=torch.bool)
    mask[0] = mask[:, 0] = mask[:, :, 0] = False
    name = [name for name, _ in layer.named_parameters()][-1]
    return layer, sparsify(layer, Adam(layer.parameters()), {"init_method": {name: mask}, "seed": seed, **config})


def without_regrow(weight_norm, state, dim=0):
    plain = weight_norm(nn.Conv1d(4, 5, 3), dim=dim)
    plain.load_state_dict(state)
    return used_weight(plain)


@both_forms
@pytest.mark.parametrize("dim", [0, 1, 2, None])
def test_torchs_own_formula_reads_saved_empty_rows(weight_norm, dim):
    layer, optimizer = with_empty_rows(weight_norm, dim)
    before = [param.clone() for param in layer.parameters()]
    state = layer.state_dict()
    torch.testing.assert_close(without_regrow(weight_norm, state, dim), used_weight(layer))
    assert Report.from_tensors(state, optimizer.masks()).selected.outside_mask == 0
    assert_same(list(layer.parameters()), before)
    assert list(map(id, layer.state_dict(keep_vars=True).values())) == list(map(id, layer.parameters()))

    other, _ = with_empty_rows(weight_norm, dim, seed=1)
    other.load_state_dict(state)
    assert_same(list(other.parameters()), before)


@both_forms
def test_a_row_that_regrows_after_a_resume_has_its_gain(weight_norm):
    config = {"algorithm": "set", "update": {"freq": 1}, "drop_fraction": 0.5}
    runs = [with_empty_rows(weight_norm, seed=seed, **config) for seed in (0, 1)]
    for ours, theirs in zip(*runs, strict=True):
        theirs.load_state_dict(ours.state_dict())
    for layer, optimizer in runs:
        for _ in range(3):
            optimizer.zero_grad()
            layer(torch.arange(12.0).view(4, 3)).square().sum().backward()
            optimizer.step()
    assert used_weight(runs[0][0])[0].any()
    assert_same(*(used_weight(layer) for layer, _ in runs))


def test_copies_and_pickles_save_empty_rows_safely_too():
    layer, _ = with_empty_rows(parametrizations.weight_norm)
    assert without_regrow(parametrizations.weight_norm, copy.deepcopy(layer).state_dict()).isfinite().all()
    layer, _ = with_empty_rows(nn.utils.weight_norm)
    assert without_regrow(nn.utils.weight_norm, pickle.loads(pickle.dumps(layer)).state_dict()).isfinite().all()
    nn.utils.remove_weight_norm(layer)
    assert b"regrow" not in pickle.dumps(layer)
    assert_same(layer.state_dict()["weight"], layer.weight.detach())


@both_forms
def test_masks_applied_to_a_state_dict_leave_it_readable(weight_norm):
    layer, optimizer = with_empty_rows(weight_norm)
    own, average = layer.state_dict(), weight_norm(nn.Conv1d(4, 5, 3)).state_dict()
    optimizer.apply_masks(own)
    optimizer.apply_masks(average)
    assert_same(own, layer.state_dict())
    assert torch.equal(without_regrow(weight_norm, average) != 0, used_weight(layer) != 0)


@both_forms
def test_empty_rows_that_were_loaded_without_regrow_come_back(weight_norm):
    layer, _ = with_empty_rows(weight_norm)
    plain = weight_norm(nn.Conv1d(4, 5, 3))
    plain.load_state_dict(layer.state_dict())
    for info in describe(plain):
        info.restore_empty_rows()
    assert_same(list(plain.parameters()), list(layer.parameters()))


@pytest.mark.parametrize("wrap", [*FORMS.values(), parametrizations.spectral_norm, nn.utils.spectral_norm])
def test_a_pattern_follows_the_layer_under_its_parametrization(wrap):
    layer = wrap(nn.ConvTranspose1d(8, 6, 3))
    Static(layer, None, pattern="1:8")
    assert (used_weight(layer).count_nonzero(0) == 1).all()
    with pytest.raises(ValueError, match="No parameter is left"):
        Static(wrap(nn.Embedding(8, 8)), 0.5)


def test_a_global_budget_ranks_a_spectrally_normalized_weight_as_it_is_used():
    model = mlp()
    model[0].weight.data *= 100
    parametrizations.spectral_norm(model[0]).eval()
    weights = torch.cat([model[index].weight.flatten() for index in (0, 2)])
    buffers = copy.deepcopy(dict(model.named_buffers()))
    masks = Static(model.train(), 0.5, distribution="global", init_method="topk").masks()
    assert torch.equal(
        torch.cat([one.flatten() for one in masks.values()]), make_mask_topk_sparsity(weights.abs(), 0.5)
    )
    assert_same(dict(model.named_buffers()), buffers)


class Shifted(nn.Module):
    """It starts as the identity, as a low-rank adapter does."""

    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(()))

    def forward(self, weight):
        return weight + self.shift


@pytest.mark.parametrize(
    ("wrap", "kind"),
    [
        (parametrizations.orthogonal, "Orthogonal"),
        (lambda layer: parametrize.register_parametrization(layer, "weight", nn.Softplus()), "Softplus"),
        (lambda layer: parametrize.register_parametrization(layer, "weight", Shifted()), "Shifted"),
    ],
)
def test_a_parametrization_that_does_not_keep_zeros_is_refused(wrap, kind):
    model, name = mlp(), "2.parametrizations.weight.original"
    wrap(model[2])
    Static(copy.deepcopy(model), 0.5, exclude=name)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=rf"'{name}' \({kind}\) does not keep zeros.*exclude"):
        prune(model, 0.5)
    assert_same(model.state_dict(), before)
