"""What a run saved resumes with any other layers sparse. Step 6 has just grown weights, which are kept but zero."""

import copy
import itertools
import pickle
from functools import partial
from pathlib import Path

import pytest
import torch
import yaml
from torch import nn

from regrow import stateful
from regrow.pure import ADAFACTOR, Rule
from regrow.stateful import dense_state_dict, load_compact, sparsify, to_functional_state
from regrow.stateful.training import OptimizerCallback, Trainer
from regrow.stateful.training.models import mlp
from tests.helpers import assert_same, snapshot

from .runs import checkpoint, weights, write_config
from .small_runs import BATCHES, layer, make_trainer, trained

DATA = Path(__file__).parent / "data"
SAMPLES = {"checkpoint_v1_converted.pt": 1, "checkpoint_v2.pt": 2, "checkpoint_v3.pt": 3}


def assert_ends_alike(resumed, unbroken, batches=BATCHES):
    resumed.fit(batches, steps=10)
    unbroken.fit(batches, steps=10)
    assert_same(resumed.optimizer.masks(), unbroken.optimizer.masks())
    torch.testing.assert_close(dense_state_dict(resumed.model), dense_state_dict(unbroken.model))


def load_pair(trainer, saved, order=("model", "optimizer")):
    for key in order:
        getattr(trainer, key).load_state_dict(saved[key])
    trainer.step = 6
    return trainer


@pytest.mark.parametrize(("then", "now"), list(itertools.product(["mm", "mc", "cs", "sm"], ["mm", "cm", "sc"])))
def test_a_checkpoint_and_a_pair_in_either_order(then, now):
    unbroken = trained(6, then)
    assert not all(unbroken.model[0].weight[unbroken.optimizer.masks()["0.weight"]])
    unbroken.save_checkpoint("run.pt")
    saved = snapshot(unbroken.model, unbroken.optimizer)
    resumed = make_trainer(now, shift=1)
    resumed.load_checkpoint("run.pt")
    assert_ends_alike(resumed, unbroken)
    for order in itertools.permutations(saved):
        assert_ends_alike(load_pair(make_trainer(now, shift=1), saved, order), unbroken)


@pytest.mark.parametrize(
    "make",
    [stateful.AdamW, stateful.Adagrad, partial(torch.optim.SGD, momentum=0.9), torch.optim.NAdam, torch.optim.RMSprop],
)
@pytest.mark.parametrize(("then", "now"), [("mc", "cm")])
def test_moments_follow(make, then, now):
    unbroken = trained(6, then, make)
    assert_ends_alike(load_pair(make_trainer(now, make, 1), snapshot(unbroken.model, unbroken.optimizer)), unbroken)


@pytest.mark.parametrize("make", [torch.optim.Rprop, torch.optim.Adafactor, partial(torch.optim.LBFGS, max_iter=2)])
def test_state_that_is_no_moment_trains_on(make):
    first = trained(7, "mc", make)
    saved = snapshot(first.model, first.optimizer)
    resumed = load_pair(make_trainer("cm", make, 1), saved)
    old, new = saved["optimizer"]["state"], resumed.optimizer.state_dict()["state"]
    if make is torch.optim.Rprop:
        assert new[2]["step_size"].all()
        assert_same(new[0]["step_size"], old[0]["step_size"][first.optimizer.masks()["0.weight"]])
    if make is torch.optim.Adafactor:
        torch.testing.assert_close(new[2]["row_var"].sum() * 6, old[2]["variance"].sum())
    resumed.fit(BATCHES, steps=12)
    assert resumed.metrics["loss"] < first.metrics["loss"]


def factored_init(param):
    return {"rows": param.new_zeros(len(param), 1)} if param.dim() == 2 else {"entries": torch.zeros_like(param)}


def factored_update(param, grad, state, lr):
    squares = {"rows": grad.square().mean(1, keepdim=True)} if param.dim() == 2 else {"entries": grad.square()}
    return param - lr * grad, squares


FACTORED = Rule(
    factored_init,
    factored_update,
    sparsified=("entries",),
    elementwise=False,
    packable=False,
    unfactor=lambda state, shape: {"entries": state["rows"].expand(shape)},
    factor=lambda state: {"rows": state["entries"].mean(1, keepdim=True)},
)


def converted_states(rule):
    """Each weight's state before and after a load in the other form, and its mask. The first was masked."""
    make = partial(stateful.RuleOptimizer, rule=rule, lr=0.01)
    first = trained(7, "mc", make)
    saved = snapshot(first.model, first.optimizer)
    resumed = load_pair(make_trainer("cm", make, 1), saved)
    old, new = saved["optimizer"]["state"], resumed.optimizer.state_dict()["state"]
    return zip((old[0], old[2]), (new[0], new[2]), first.optimizer.masks().values(), strict=True)


def test_a_users_rule_converts_its_factored_state():
    to_sparse, to_masked = converted_states(FACTORED)
    old, new, mask = to_sparse
    assert_same(new, {"entries": old["rows"].expand(mask.shape)[mask]})
    old, new, mask = to_masked
    dense = old["entries"].new_zeros(mask.shape).masked_scatter(mask, old["entries"])
    assert_same(new, {"rows": dense.mean(1, keepdim=True)})


def test_a_users_state_that_is_no_moment_is_not_zero_at_pruned_weights():
    def update(param, grad, state, lr):
        return param - lr * state["gain"] * grad, state

    _, (_, new, mask) = converted_states(Rule(lambda param: {"gain": torch.ones_like(param)}, update, ()))
    assert new["gain"].shape == mask.shape and (new["gain"] == 1).all()


def test_a_pickled_adafactor_gets_the_fields_that_its_rule_lacked():
    optimizer = stateful.Adafactor(nn.Linear(2, 2).parameters())
    optimizer.rule = copy.copy(optimizer.rule)
    del vars(optimizer.rule)["factor"], vars(optimizer.rule)["unfactor"]
    assert pickle.loads(pickle.dumps(optimizer)).rule == ADAFACTOR


@pytest.mark.parametrize("then", [False, True])
def test_convolutions_and_transposed_layers(regrow, then):
    conv1d = pytest.importorskip("transformers.pytorch_utils").Conv1D
    config = {"algorithm": "rigl", "sparsity": 0.7, "update": {"freq": 3}}
    x = torch.randn(4, 2, 4, 4, dtype=torch.float64)

    def start(convert):
        model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.Tanh(), nn.Flatten(), conv1d(5, 16)).double()
        if convert:
            assert len(stateful.to_sparse_layers(model, config, example=x, force=True).converted) == 2
        optimizer = sparsify(model, stateful.Adam(model.parameters()), config)
        return Trainer(model, nn.functional.mse_loss, [OptimizerCallback(optimizer)])

    batches, first = [(x, x[:, 0].flatten(1)[:, :5])], start(then)
    first.fit(batches, steps=6)
    first.save_checkpoint("run.pt")
    torch.save(first.model.state_dict(), "model.pt")
    assert all(shape in regrow("inspect", "model.pt").out for shape in (" 4x2x3x3 ", " 16x5 "))
    from_pair, from_file = load_pair(start(not then), snapshot(first.model, first.optimizer)), start(not then)
    from_file.load_checkpoint("run.pt")
    for resumed in (from_pair, from_file):
        assert_ends_alike(resumed, first, batches)


def test_the_functional_state_takes_a_sparse_layers_moments():
    masked, converted = trained(6, "mm").optimizer, trained(6, "cs").optimizer
    states = [to_functional_state(one.state_dict(), masked) for one in (masked, converted)]
    for state in states:  # only a masked layer saves a limit
        for entry in state["optimizer"].values():
            entry.pop("mask_updates", None)
    torch.testing.assert_close(*states)


@pytest.mark.parametrize("now", ["mm", "cm", "ss"])
@pytest.mark.parametrize(("name", "version"), SAMPLES.items())
def test_stored_samples_resume(name, version, now):
    """Regrow 0.1.0 wrote the first, of the forms "mc". The others are of "cs"."""
    assert torch.load(DATA / name, weights_only=True)["version"] == version
    resumed = make_trainer(now, shift=1)
    resumed.load_checkpoint(DATA / name)
    assert_ends_alike(resumed, trained(6, "mm"))


@pytest.mark.parametrize("now", ["mm", "cs"])
def test_a_stored_version_2_compact_file_opens(now):
    model = make_trainer(now, shift=1).model
    model.load_state_dict(load_compact(DATA / "compact_v2.safetensors"))
    torch.testing.assert_close(dense_state_dict(model), dense_state_dict(trained(6, "mm").model))


def test_a_converted_layer_is_saved_once_and_its_kept_zeros_come_back_without_masks():
    saved, loaded = (Trainer(layer(8, 6, "c", shift)) for shift in (0, 1))
    saved.model.values.data[::3] = 0
    saved.save_checkpoint("run.pt")
    contents = torch.load("run.pt", weights_only=True)
    assert set(contents["model"]) == {"weight", "bias"} and "sparse_layers" not in contents
    loaded.load_checkpoint("run.pt")
    assert_same(loaded.model.state_dict(), saved.model.state_dict())
    torch.save(contents | {"kept_zeros": {"": torch.tensor([48])}}, "run.pt")
    with pytest.raises(ValueError, match="run.pt.*'kept_zeros' of 'weight' are damaged"):
        loaded.load_checkpoint("run.pt")


def test_a_checkpoint_that_a_sparse_layer_has_no_room_for_changes_nothing():
    trained(6, "mm").save_checkpoint("run.pt")
    saved = torch.load("run.pt", weights_only=True)
    saved["model"]["2.weight"] += 1
    torch.save(saved, "run.pt")
    trainer = make_trainer("cc", shift=1)
    before = snapshot(trainer.model, trainer.optimizer)
    with pytest.raises(ValueError, match="run.pt does not fit.*'2.weight' has 24 nonzero weights"):
        trainer.load_checkpoint("run.pt")
    assert_same(snapshot(trainer.model, trainer.optimizer), before)


def test_the_load_hook_is_in_copies_but_not_in_pickles():
    model, calls = nn.Linear(8, 6, dtype=torch.float64), []
    handle = model.register_load_state_dict_pre_hook(lambda *_: calls.append(1))
    for _ in range(2):
        sparsify(model, torch.optim.SGD(model.parameters()), 0)
    handle.remove()
    twin, sparse = copy.deepcopy(model), make_trainer("ss").model[0]
    assert b"regrow" not in pickle.dumps((model, twin))
    unpickled = pickle.loads(pickle.dumps(model))
    unpickled.load_state_dict(dense_state_dict(sparse))
    assert_same(dict(unpickled.state_dict()), dict(dense_state_dict(sparse)))
    for module in (model, twin):
        module.load_state_dict(sparse.state_dict())
        assert_same(dict(module.state_dict()), dict(dense_state_dict(sparse)))
    assert not calls


@pytest.mark.usefixtures("no_picture")
@pytest.mark.parametrize("from_weights", [False, True])
@pytest.mark.parametrize("then", [False, True])
def test_regrow_train_resumes_with_other_layers_sparse(regrow, monkeypatch, then, from_weights):
    settings = {"model": {"hidden": [512, 512]}, "data": "digits", "schedules": None, "epochs": None, "steps": 5}
    settings |= {"sparsity": {"algorithm": "set", "sparsity": 0.98, "update": {"freq": 4}}, "sparse_layers": then}
    if from_weights:
        torch.save(mlp((1, 8, 8), 10, hidden=[512, 512]).state_dict(), "start.pt")
    config = write_config(Path(), **settings, weights="start.pt" if from_weights else None)
    regrow("train", config, "--out", "unbroken")

    def interrupt(self, trainer):
        if trainer.step == 5:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("regrow.stateful.training.LogSparsity.on_step_end", interrupt)
        regrow("train", config, "--out", "broken", status=130)
    assert bool(checkpoint("broken")["kept_zeros"]) == then
    config.write_text(yaml.safe_dump(yaml.safe_load(config.read_text()) | {"sparse_layers": not then}))
    regrow("train", config, "--resume", "--out", "broken")
    assert bool(checkpoint("broken")["kept_zeros"]) != then
    assert_same(*(checkpoint(run)["optimizer"]["sparsity"]["masks"] for run in ("broken", "unbroken")))
    torch.testing.assert_close(weights("broken"), weights("unbroken"), atol=1e-4, rtol=1e-3)
