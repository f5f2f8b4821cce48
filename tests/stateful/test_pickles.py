"""What a release pickled opens and trains on, and what is pickled now names nothing that may move."""

import copy
import importlib
import io
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from regrow import pure
from regrow.stateful import SGD, Adam, RigL, dense_state_dict, sparsify, to_sparse_layers
from tests.helpers import CONFIGS, LATER_CONFIGS, assert_invariant, assert_same, build, mlp, snapshot, train

# Made by regrow 0.1.0: a pickle of (model, wrapper, report) at "step", and the masks and weights after step 10.
SAMPLES = Path(__file__).parent / "data" / "pickles_0.1.0.pt"
PUBLIC = ("regrow.pure", "regrow.stateful", "regrow.stateful.schedules", "regrow.stateful.training")


def unpickled(sample):
    return torch.load(io.BytesIO(bytes(sample["pickle"].tolist())), weights_only=False)


def names_in(value):
    """The classes and functions of regrow that a pickle of ``value`` names."""
    names = set()

    class Noting(pickle.Unpickler):
        def find_class(self, module, name):
            names.add((module, name))
            return super().find_class(module, name)

    Noting(io.BytesIO(pickle.dumps(value))).load()
    return {(module, name) for module, name in names if module.startswith("regrow")}


def assert_names_are_public(value):
    names = names_in(value)
    assert names
    assert [one for one in names if one[0] not in PUBLIC or one[1] not in importlib.import_module(one[0]).__all__] == []


@pytest.mark.parametrize("name", ["masked", "packed", "sparse layers", "not yet stepped"])
def test_a_pickle_of_the_first_release_trains_on(name):
    sample = torch.load(SAMPLES)[name]
    model, optimizer, report = unpickled(sample)
    assert optimizer.report().layers == report.layers
    assert_names_are_public((model, optimizer, report))
    train(model, optimizer, 10, sample["step"])
    assert_same(optimizer.masks(), sample["masks"])
    torch.testing.assert_close(dict(dense_state_dict(model)), sample["weights"], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("pure.masks.patterns", "NOfM"),
        ("pure.masks.shapers", "ScoreFlattener"),
        ("pure.masks.budgets", "erk_budget"),
        ("pure.predicates", "is_freq_update_step"),
        ("pure.schedules", "cosine_schedule"),
        ("stateful.scheduler", "HyperParameterScheduler"),
    ],
)
def test_a_public_name_is_found_in_the_module_that_the_first_release_pickled(module, name):
    public = importlib.import_module(f"regrow.{module.partition('.')[0]}")
    assert pickle.loads(f"cregrow.{module}\n{name}\n.".encode()) is getattr(public, name)


def test_it_still_checks_its_first_step():
    model, optimizer, _ = unpickled(torch.load(SAMPLES)["not yet stepped"])
    model.load_state_dict(mlp(seed=1).state_dict())
    with pytest.raises(RuntimeError, match="not zero where its mask prunes"):
        train(model, optimizer, 1)


@pytest.mark.slow
def test_it_opens_in_a_process_that_has_not_imported_regrow():
    script = """
import io, sys, torch
data = bytes(torch.load(sys.argv[1])["sparse layers"]["pickle"].tolist())
print(type(torch.load(io.BytesIO(data), weights_only=False)[0][0]))
"""
    done = subprocess.run([sys.executable, "-c", script, SAMPLES], capture_output=True, text=True)
    assert done.stdout == "<class 'regrow.stateful.SparseLinear'>\n", done.stderr


@pytest.mark.parametrize("steps", [0, 2, 4])
@pytest.mark.parametrize(
    "config",
    [
        *CONFIGS.values(),
        *LATER_CONFIGS.values(),
        {**CONFIGS["set"], "packed": True, "update": bool},
        {"pattern": pure.Transposed(pure.NOfM(2, 4)), "score": pure.magnitude_score},
    ],
)
def test_a_pickle_names_only_public_classes(config, steps):
    model = mlp()
    conversion = to_sparse_layers(model, config, force=True)
    optimizer = sparsify(model, Adam(model.parameters()), config)
    train(model, optimizer, steps)
    assert_names_are_public((model, optimizer, optimizer.report(), conversion, pure.Recipe(pure.LAMB, pure.SET)))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_without_a_wrapper_keeps_masking_the_moments(duplicate):
    model = mlp()
    optimizer, sparsity = SGD(model.parameters(), momentum=0.9), RigL(model, 0.5, {"freq": 2})
    sparsity.manage_optimizer_state_sparsity(optimizer, None)
    model, optimizer, sparsity = duplicate((model, optimizer, sparsity))
    train(model, optimizer, 1)
    sparsity.step()
    pruned = ~sparsity.masks()["0.weight"]
    assert pruned.any()
    assert not optimizer.state[model[0].weight]["momentum_buffer"][pruned].any()


def test_a_copy_of_a_removed_wrapper_trains_dense():
    model, optimizer = build(CONFIGS["rigl"])
    train(model, optimizer, 2)
    assert_invariant(model, optimizer)
    optimizer.remove()
    twin, twins_optimizer = copy.deepcopy((model, optimizer))
    assert_same(snapshot(twin, twins_optimizer), snapshot(model, optimizer))
    train(twin, twins_optimizer.optimizer, 2)
    assert twin[0].weight.all()
