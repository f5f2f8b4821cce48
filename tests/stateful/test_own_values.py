"""A user's own algorithm, score or solver can do all that a built-in one can."""

import pytest
import torch

from regrow import (
    SparseLinear,
    SparsityConfig,
    SparsityWarning,
    dense_state_dict,
    prune,
    pure,
    sparsify,
    to_sparse_layers,
)
from regrow.pure import Algorithm, ScoreTraits, Solver
from regrow.pure.masks.compressed import CompressedLayer
from regrow.pure.masks.selection import tiled
from regrow.stateful import Adam
from tests.helpers import assert_same, build, mlp, train


def snip(layer):
    return (layer.weight * layer.grad).abs()


def within_its_row(layer):
    return layer.weight.abs() / layer.weight.abs().sum(1, keepdim=True).clamp(min=1e-9)


def by_moment(layer):
    return layer.moments["exp_avg"].abs()


def where_rows_are_thin(layer):
    return layer.grad.abs() / (1 + layer.mask.sum(1, keepdim=True))


def trained(settings, converted):
    config = SparsityConfig(0.7, update={"freq": 2}, seed=0, **settings)
    model = mlp(dtype=torch.float64)
    if converted:
        to_sparse_layers(model, config, force=True)
        assert isinstance(model[0], SparseLinear)
    optimizer = sparsify(model, Adam(model.parameters(), lr=0.05), config)
    first = optimizer.masks()["0.weight"]
    train(model, optimizer, 7)
    assert not torch.equal(first, optimizer.masks()["0.weight"])
    return optimizer.masks(), dict(dense_state_dict(model))


@pytest.mark.parametrize(
    "settings",
    [
        {"algorithm": "rigl", "score": within_its_row},
        {"algorithm": "rigl", "score": snip, "init_method": "random"},
        {"algorithm": "set", "score": by_moment, "init_method": "random"},
        {"algorithm": Algorithm(pure.magnitude_score, where_rows_are_thin)},
    ],
)
def test_a_sparse_layer_trains_by_any_score_as_a_masked_one_does(settings):
    torch.testing.assert_close(trained(settings, converted=True), trained(settings, converted=False))


def test_declared_scores_update_a_sparse_layer_without_its_dense_weight(monkeypatch):
    drop = ScoreTraits(reads=("weight", "grad"))(snip)
    grow = ScoreTraits(reads=("grad",))(lambda layer: layer.grad.square())
    expected = trained({"algorithm": Algorithm(snip, pure.gradient_score)}, converted=False)
    monkeypatch.delattr(CompressedLayer, "dense_weight")
    torch.testing.assert_close(trained({"algorithm": Algorithm(drop, grow)}, converted=True), expected)


def test_a_declared_score_sees_a_large_weight_in_parts(monkeypatch):
    monkeypatch.setattr(tiled, "_TILED_FROM", 0)
    monkeypatch.setattr(tiled, "_TILE", 16)
    shapes = set()

    @ScoreTraits(reads=("weight",))
    def square(layer):
        shapes.add(layer.weight.dim())
        return layer.weight.square()

    assert_same(build({"sparsity": 0.6, "score": square})[1].masks(), build(0.6)[1].masks())
    assert shapes == {1}


def test_a_relative_score_ranks_units_as_the_magnitude_does():
    def masks(**settings):
        model = mlp(sizes=(8, 16, 16, 4))
        model[4].weight.data *= 100
        config = SparsityConfig(0.5, pattern="units", example=torch.ones(2, 8), distribution="global", **settings)
        return prune(model, config)["init_method"]

    relative = masks(score=ScoreTraits(relative=True)(lambda layer: layer.weight.abs()))
    assert_same(relative, masks(method="magnitude"))
    assert not torch.equal(relative["0.weight"], masks(score=lambda layer: layer.weight.abs())["0.weight"])


def test_an_algorithm_says_which_updates_are_too_rare():
    with pytest.warns(SparsityWarning, match="every 5 steps"):
        build({"algorithm": Algorithm(fails_from_freq=5), "sparsity": 0, "update": {"freq": 5}})


@pytest.mark.parametrize("diagonal", [False, True])
def test_a_solver_gets_the_statistics_that_it_asks_for(diagonal):
    shapes = []

    def solve(weight, statistics, sparsity, pattern):
        shapes.append(tuple(statistics.shape[-2:]))
        return pure.prune_wanda(weight, statistics, sparsity, pattern)

    ours, theirs, batch = mlp(), mlp(), torch.randn(64, 8)
    prune(ours, SparsityConfig(0.5, method=Solver(solve, diagonal)), batch, progress=False)
    prune(theirs, SparsityConfig(0.5, method="wanda"), batch, progress=False)
    assert shapes == ([(1, 8), (1, 16)] if diagonal else [(8, 8), (16, 16)])
    assert_same(dict(ours.state_dict()), dict(theirs.state_dict()))


def test_a_solvers_wrong_result_is_refused_and_undone():
    model = mlp()
    with pytest.raises(ValueError, match="mask of '2.weight' in the solver's result has shape"):
        solver = Solver(lambda weight, *_: (weight, torch.eye(16, 8) == 0))
        prune(model, SparsityConfig(0.5, method=solver), torch.randn(64, 8), progress=False)
    assert_same(dict(model.state_dict()), dict(mlp().state_dict()))
