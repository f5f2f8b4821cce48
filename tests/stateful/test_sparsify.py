"""What gets a mask, which mask, and what a config may say."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import prune

from regrow import pure
from regrow.stateful import GMP, SET, Adam, RigL, SparsityOptimizer, Static, adopt_pruned, sparsify
from tests.helpers import CONFIGS, assert_invariant, assert_same, build, counts, loss_at, mlp, train


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(8, 10, bias=False)
        self.wte = nn.Embedding(10, 8)
        self.head.weight = self.wte.weight
        self.pos_embed = nn.Parameter(torch.randn(1, 4, 8))
        self.scale = nn.LayerNorm((4, 8))
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)
        self.second.weight = self.first.weight
        self.embed_projection = nn.Linear(8, 8)


@pytest.mark.parametrize(
    ("settings", "names"),
    [
        ({}, ["first.weight", "embed_projection.weight"]),
        ({"exclude": "second.*"}, ["embed_projection.weight"]),
        ({"param_filter": ["wte.*", "*.bias"], "exclude": ["s*", "e*"]}, ["head.weight", "first.bias"]),
        ({"param_filter": lambda name, param: param.dim() == 3}, ["pos_embed"]),
    ],
)
def test_selection(settings, names):
    assert list(Static(Language(), 0.5, **settings).masks()) == names


def test_names():
    model = mlp()
    model[0] = checkpoint_wrapper(model[0])
    wrapped = torch.compile(nn.DataParallel(model))
    assert list(Static(wrapped, 0.5).masks()) == ["0.weight", "2.weight"]
    assert list(Static(wrapped.named_parameters(), 0.5).masks()) == ["0.weight", "2.weight"]
    assert list(Static(model.parameters(), 0.5).masks()) == ["0", "2"]


def test_groups_have_their_own_settings():
    model = mlp()
    groups = [{"params": model[0].parameters()}, {"params": model[2].parameters(), "sparsity": 0.25}]
    assert counts(Static(groups, 0.75)) == {"0": 32, "2": 48}


def test_in_a_list_the_first_match_wins():
    model, optimizer = build(
        [{**CONFIGS["gmp"], "param_filter": "2.*t"}, {**CONFIGS["rigl"], "param_filter": "*.weight"}]
    )
    train(model, optimizer, 10)
    assert counts(optimizer) == {"2.weight": 13, "0.weight": 38}


def test_the_seed():
    first, second = mlp(), mlp()
    torch.manual_seed(1)
    drawn = Static(first, 0.5).masks()
    torch.manual_seed(1)
    assert_same(Static(second, 0.5).masks(), drawn)
    model = mlp()
    generator = torch.get_rng_state()
    optimizer = sparsify(model, Adam(model.parameters()), {**CONFIGS["set"], "seed": 2**64 - 1})
    train(model, optimizer, 4)
    assert torch.equal(torch.get_rng_state(), generator)


def test_checkerboard():
    masks = Static(nn.Linear(4, 3), 0.5, init_method="checkerboard").masks()
    assert masks["weight"].int().tolist() == [[1, 0, 1, 0], [0, 1, 0, 1], [1, 0, 1, 0]]
    mask = Static(nn.Linear(30, 30), 0.9, init_method="checkerboard").masks()["weight"]
    assert set(mask.sum(0).tolist()) == set(mask.sum(1).tolist()) == {3}


def test_a_function_makes_the_first_mask():
    def first_columns(param, sparsity):
        return (torch.arange(param.shape[1]) >= sparsity * param.shape[1]).expand(param.shape)

    assert Static(nn.Linear(4, 1), 0.75, init_method=first_columns).masks()["weight"].tolist() == [[0, 0, 0, 1]]


def test_rescaling_restores_the_dense_variance():
    layer = nn.Linear(100, 100)
    dense = layer.weight.square().mean()
    Static(layer, 0.9, rescale=True)
    assert layer.weight.count_nonzero() == 1000
    torch.testing.assert_close(layer.weight.square().mean(), dense)


def snip(layer):
    return (layer.weight * layer.grad).abs()


def test_a_users_score():
    model = mlp()
    with pytest.raises(ValueError, match="reads the gradient of '0.weight'"):
        Static(model, 0.5, score=snip)
    loss_at(0, model).backward()
    expected = pure.make_mask_topk_sparsity((model[0].weight * model[0].weight.grad).abs(), 0.5)
    assert torch.equal(Static(model, 0.5, score=snip).masks()["0.weight"], expected)

    model, optimizer = build({"algorithm": "gmp", "sparsity": [0, 0.5], "score": snip})
    train(model, optimizer, 1)
    assert counts(optimizer)["0.weight"] == 64
    assert not torch.equal(optimizer.masks()["0.weight"], pure.make_mask_gmp(mlp()[0].weight, 0.5))


def test_a_users_algorithm_alone():
    layer = nn.Linear(4, 1, bias=False)
    layer.weight.data = torch.tensor([[1.0, 2.0, 0.0, 0.0]])
    rightmost = pure.Algorithm(grow=lambda layer: torch.arange(4)[None], reads_grad=False)
    sparsity = SparsityOptimizer(layer, None, rightmost, {"freq": 1}, 0.5, init_method="from_zeros")
    sparsity.step()
    assert sparsity.masks()["weight"].tolist() == [[0, 1, 0, 1]]


@pytest.mark.parametrize("cls", [GMP, SET, RigL])
def test_without_a_wrapper(cls):
    settings = {key: value for key, value in CONFIGS[cls.__name__.lower()].items() if key != "algorithm"}
    wrapped_model, wrapper = build({**settings, "algorithm": cls.__name__, "seed": 3})
    train(wrapped_model, wrapper, 7)
    model = mlp()
    optimizer, sparsity = Adam(model.parameters()), cls(model, seed=3, **settings)
    sparsity.manage_optimizer_state_sparsity(optimizer, optimizer.state_names_to_sparsify())
    for step in range(7):
        train(model, optimizer, step + 1, step)
        sparsity.step()
    assert_same(
        (model.state_dict(), sparsity.state_dict()), (wrapped_model.state_dict(), wrapper.state_dict()["sparsity"])
    )


def test_cycling_moves_once_an_update_for_all_layers():
    model, optimizer = build({"algorithm": "gmp", "sparsity": [0.25, 0.5, 0.75], "update": {"freq": 2}})
    seen = []
    for step in range(7):
        seen.append(list(counts(optimizer).values()))
        train(model, optimizer, step + 1, step)
    assert seen == [[96, 48]] * 2 + [[64, 32]] * 2 + [[32, 16]] * 2 + [[96, 48]]


def test_adopting_torch_prune():
    model = mlp()
    inner = torch.optim.Adam(model.parameters())
    prune.l1_unstructured(model[0], "weight", 0.5)
    prune.random_unstructured(model[2], "bias", 0.5)
    masks, loss = {"0.weight": model[0].weight_mask.bool(), "2.bias": model[2].bias_mask.bool()}, loss_at(0, model)
    with pytest.raises(ValueError, match="adopt_pruned"):
        sparsify(model, inner, 0.5)
    optimizer = sparsify(model, inner, adopt_pruned(model))
    assert_same((optimizer.masks(), loss_at(0, model)), (masks, loss))
    assert model.state_dict().keys() == mlp().state_dict().keys()
    train(model, optimizer, 3)
    assert_invariant(model, optimizer)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"type": "GMP", "schedule": [0.1, 0.5]}, {"algorithm": "gmp", "sparsity": [0.1, 0.5]}),
        ({**CONFIGS["rigl"], "balance_in_groups": 2}, {**CONFIGS["rigl"], "pattern": pure.InputGroups(2)}),
        (
            {**CONFIGS["rigl"], "balance_out_groups": 4, "balance_in_groups": None},
            {**CONFIGS["rigl"], "pattern": {"type": "output_groups", "num_groups": 4}},
        ),
        ({"groups": [{"sparsity": 0.3, "param_filter": ["[02].weight"]}]}, 0.3),
    ],
)
def test_cerebras_spellings(theirs, ours):
    before, runs = copy.deepcopy(theirs), []
    for config in (theirs, ours):
        model, optimizer = build(config)
        train(model, optimizer, 4)
        runs.append(model.state_dict())
    assert_same(*runs)
    assert theirs == before


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (90, r"sparsity is 90.0, but must be a number in \[0, 1\]"),
        ("0.9", "has '0.9', but must be a number, a dict"),
        ({}, "sparsity is None"),
        ({"sparsty": 0.5}, "Did you mean 'sparsity'"),
        ({"sparsity": 0.5, "algorithm": "rigle"}, "Did you mean 'rigl'"),
        ({"sparsity": 0.5, "algorithm": "set"}, "update is missing"),
        ({"sparsity": 0.5, "update": {"freq": 5}}, "update is set, but the algorithm 'static'"),
        ({"sparsity": 0.5, "schedule": 0.5}, "both 'sparsity' and 'schedule'"),
        ({**CONFIGS["rigl"], "drop_fraction": [0.1, -0.1]}, "drop_fraction is -0.1"),
        ({"sparsity": 0.5, "distribution": "erq"}, "Did you mean 'erk'"),
        ({"sparsity": 0.5, "init_method": "top_k"}, "Did you mean 'topk'"),
        ({"sparsity": 0.5, "exclude": "2.wieght"}, "Did you mean '2.weight'"),
        ({"sparsity": 0.5, "exclude": "*"}, "leaves no parameter"),
        ({"sparsity": 0.5, "seed": 0.5}, "seed is 0.5"),
        ({"init_method": {"0.weight": torch.ones(16, 8)}}, "no mask for '2.weight'"),
        ({"init_method": {"0.weight": torch.ones(8), "2.weight": torch.ones(8)}}, r"'0.weight'.*\(8,\).*\(16, 8\)"),
        ({"init_method": {"fc": torch.ones(8)}}, "'fc', which matches no parameter"),
        ([{"sparsity": 0.5, "param_filter": "0.w*"}, {"pattern": "2:3"}], r"'2.weight', whose shape is \(4, 16\)"),
        ({"sparsity": 0.5, "pattern": "8x8"}, r"'2.weight'.*exclude=\['2.weight'\]"),
        ({"sparsity": 0.9, "pattern": "2:4"}, "sparsity comes to 0.9"),
        ({**CONFIGS["gmp"], "pattern": "2:4"}, "sparsity comes to 0.8"),
        ({"pattern": "2:4", "distribution": "erk"}, "distribution is 'erk'"),
        ({"sparsity": 0.5, "pattern": "output_groups", "distribution": "global"}, "distribution is 'global'"),
        ({"sparsity": 0.5, "pattern": "chanels"}, "Did you mean 'channels'"),
    ],
)
def test_a_bad_config_changes_nothing(config, message):
    model = mlp()
    with pytest.raises(ValueError, match=message):
        sparsify(model, Adam(model.parameters()), config)
    assert_same(model.state_dict(), mlp().state_dict())
