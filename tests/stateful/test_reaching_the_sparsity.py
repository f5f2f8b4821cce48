"""A run reaches the sparsity that its config names, or is refused."""

import pickle
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.func import vmap

from regrow import pure
from regrow.stateful import Adam, Static, sparsify, to_functional_state
from tests.helpers import CONFIGS, RAMP, assert_same, build, count_selections, counts, loss_at, mlp, snapshot, train

PARAMS = {"w": torch.arange(1.0, 101.0).view(10, 10)}
STEPS = {"type": "sequential", "schedules": [0.2, 0.8], "milestones": [50]}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"sparsity": RAMP}, "without an algorithm.*'gmp'"),
        ({"sparsity": [0.5, 0.9]}, "without an algorithm"),
        ({"sparsity": lambda step: 0.9 if step > 3000 else 0.0}, "without an algorithm"),
        ({"distribution": {"0.*": RAMP}}, r"distribution\['0.\*'\] is a schedule"),
        ({"algorithm": "gmp", "sparsity": STEPS, "update": {"stop": 49}}, "last time at step 49, where it is only 0.2"),
        ({"algorithm": "gmp", "sparsity": STEPS, "update": {"steps": [10, 40]}}, "last time at step 40"),
        ({"algorithm": "set", "sparsity": STEPS, "update": {"freq": 10, "stop": 50}}, "last time at step 40"),
        ({"algorithm": "acdc", "sparsity": STEPS, "total_steps": 50}, "last time at step 43"),
        ({"algorithm": "gmp", "sparsity": RAMP, "max_sparsity": 0.5}, "rises to 0.8, but max_sparsity"),
        (
            {"sparsity": 0.9, "init_method": "from_zeros"},
            "sparsity is 0.9, but the masks that init_method adopts have 0",
        ),
    ],
)
def test_a_sparsity_that_would_not_be_reached_is_refused(config, message):
    model = mlp()
    with pytest.raises(ValueError, match=message):
        sparsify(model, Adam(model.parameters()), config)
    assert_same(model.state_dict(), mlp().state_dict())


def test_the_classes_and_the_functional_step_refuse_it_too():
    def ramp(step):
        return pure.polynomial_schedule(step, 0.0, 0.9, 100)

    with pytest.raises(ValueError, match="without an algorithm"):
        Static(mlp(), ramp)
    with pytest.raises(ValueError, match="without an algorithm"):
        pure.sparse_init(PARAMS, pure.Recipe(pure.SGD), sparsity=ramp)
    params, state = pure.sparse_init(PARAMS, pure.Recipe(pure.SGD), sparsity=0.0)
    with pytest.raises(ValueError, match="without an algorithm"):
        pure.sparse_update(params, PARAMS, state, pure.Recipe(pure.SGD), sparsity=ramp)
    with pytest.raises(ValueError, match="last time at step 17"):
        pure.sparse_init(PARAMS, pure.Recipe(pure.SGD, pure.ACDC, total_steps=20), sparsity=ramp)


@pytest.mark.parametrize(
    "config",
    [
        {"sparsity": lambda step: 0.5},
        {"algorithm": "gmp", "sparsity": {"type": "linear", "init": 0, "slope": 0.01}, "update": {"stop": 50}},
        {"algorithm": "gmp", "sparsity": lambda step: [0.0, 0.25, 0.5][step], "update": {"stop": 2}},
        {"algorithm": "rigl", "sparsity": STEPS, "update": {"freq": 10, "stop": 51}},
    ],
)
def test_a_schedule_that_is_followed_or_names_no_end_is_accepted(config):
    assert counts(build(config)[1])["0.weight"] >= 64


def test_a_percentage_in_a_tensor_is_refused():
    recipe, percent = pure.Recipe(pure.SGD, pure.GMP), torch.tensor(90.0)
    params, state = pure.sparse_init(PARAMS, recipe, sparsity=0.5)
    for call in (
        lambda: pure.sparse_init(PARAMS, recipe, sparsity=percent),
        lambda: pure.sparse_init(PARAMS, recipe, sparsity=lambda step: 90.0),
        lambda: pure.sparse_update(params, PARAMS, state, recipe, sparsity=percent, update=False),
        lambda: pure.make_mask_gmp(PARAMS["w"], percent),
        lambda: pure.make_mask_drop_minimum(PARAMS["w"], PARAMS["w"] > 0, percent),
    ):
        with pytest.raises(ValueError, match=r"is 90, but must be a number in \[0, 1\]"):
            call()
    with pytest.raises(ValueError, match="above 1 in a member of the sweep"):
        vmap(lambda sparsity: pure.sparse_init(PARAMS, recipe, sparsity=sparsity)[0])(torch.tensor([0.5, 90.0]))


def skipped_at_the_last_update(config):
    model, optimizer = build(config, torch.optim.Rprop)  # whose step survives an infinite gradient
    train(model, optimizer, 9)
    optimizer.zero_grad()
    loss_at(9, model).backward()
    model[0].weight.grad.view(-1)[model[0].weight.abs().argmax()] = torch.inf
    optimizer.step()
    return model, optimizer


@pytest.mark.parametrize("resume", ["no", "state_dict", "pickle"])
@pytest.mark.parametrize("algorithm", ["gmp", "granet"])
def test_a_skipped_update_is_made_at_the_next_step(algorithm, resume):
    config = {"algorithm": algorithm, "sparsity": {**RAMP, "power": 1}, "update": {"freq": 5, "stop": 10}}
    model, optimizer = skipped_at_the_last_update(config)
    assert counts(optimizer)["0.weight"] == 70
    assert to_functional_state(optimizer.state_dict(), optimizer)["optimizer"]["0.weight"]["mask_updates"]["overdue"]
    if resume == "pickle":
        model, optimizer = pickle.loads(pickle.dumps((model, optimizer)))
    elif resume == "state_dict":
        saved = snapshot(model, optimizer)
        model, optimizer = build(config, torch.optim.Rprop, seed=1)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
    train(model, optimizer, 13, 10)
    assert (counts(optimizer)["0.weight"], optimizer.sparsity_optimizer.updates) == (26, 2)


def test_one_member_of_a_sweep_makes_up_its_update_and_a_diverged_one_costs_nothing():
    recipe = pure.Recipe(pure.SGD, pure.RIGL)
    dims = (0, pure.STATE_DIMS)
    sweep = vmap(lambda weight: pure.sparse_init({"w": weight}, recipe, sparsity=0.5), out_dims=dims)(
        torch.randn(3, 4, 4)
    )

    def step(params, state, factor):
        grads = {"w": factor * torch.arange(16.0).view(4, 4)}
        return pure.sparse_update(params, grads, state, recipe, update=lambda t: t == 1, lr=0.0)

    history = []
    for factors in ([1, torch.nan, torch.nan], [1, 1, torch.nan], [1, 1, torch.nan]):
        sweep, selections = count_selections(vmap(step, (*dims, 0), dims), *sweep, torch.tensor(factors))
        history.append((sweep[1]["updates"].tolist(), selections > 0))
    assert history == [([1, 0, 0], True), ([1, 1, 0], True), ([1, 1, 0], False)]


def test_a_functional_state_that_was_stored_without_mask_updates_goes_on():
    recipe = pure.Recipe(pure.SGD, pure.GMP)
    params, state = pure.sparse_init(PARAMS, recipe, sparsity=0.5)
    del state["optimizer"]["w"]["mask_updates"]
    assert pure.sparse_update(params, PARAMS, state, recipe, sparsity=0.8)[1]["masks"]["w"].sum() == 20


def test_frozen_layers_follow_a_rising_global_budget():
    model = mlp(sizes=(64, 16, 4))
    model[0].requires_grad_(False)
    config = {**CONFIGS["gmp"], "algorithm": "granet", "distribution": "global"}
    optimizer = sparsify(model, Adam(model.parameters()), config)
    train(model, optimizer, 10)
    assert sum(counts(optimizer).values()) == 218 and counts(optimizer)["2.weight"] > 10


def pruned_run_with_an_update_overdue(seed):
    """The first layer comes sparser than the config asks, and the update of step 3 meets an infinite gradient."""
    model = mlp(seed)
    if not seed:
        model[0].weight.data *= pure.make_mask_gmp(model[0].weight, 0.9)
    optimizer = sparsify(model, torch.optim.Rprop(model.parameters()), {**CONFIGS["set"], "seed": 0})
    if not seed:
        train(model, optimizer, 2)
        (loss_at(2, model) * torch.inf).backward()
        optimizer.step()
    return model, optimizer


def test_the_stored_sample_of_version_4_keeps_its_limit_and_its_overdue_update():
    sample = torch.load(Path(__file__).parent / "data" / "optimizer_state_v4.pt", weights_only=True)
    assert sample["optimizer"]["sparsity"]["version"] == 4
    model, optimizer = pruned_run_with_an_update_overdue(1)
    model.load_state_dict(sample["model"])
    optimizer.load_state_dict(sample["optimizer"])
    train(model, optimizer, 4, 3)
    assert (optimizer.sparsity_optimizer.updates, counts(optimizer)["0.weight"]) == (1, 13)
    assert_same(optimizer.masks(), sample["masks after step 4"])


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_keeps_the_limit_and_the_overdue_update(tmp_path):
    run, resumed = map(pruned_run_with_an_update_overdue, (0, 1))
    dcp.save(dict(zip("mo", get_state_dict(*run), strict=True)), checkpoint_id=tmp_path)
    state = dict(zip("mo", get_state_dict(*resumed), strict=True))
    dcp.load(state, checkpoint_id=tmp_path)
    set_state_dict(*resumed, model_state_dict=state["m"], optim_state_dict=state["o"])
    assert_same(resumed[1].state_dict()["sparsity"], run[1].state_dict()["sparsity"])
    assert resumed[1].state_dict()["sparsity"]["version"] == 4
