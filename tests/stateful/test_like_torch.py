"""Our optimizers and the wrapper work wherever torch's do."""

import contextlib
from functools import partial

import pytest
import torch
from torch import nn

from regrow import pure, stateful
from regrow.stateful import Adam, RuleOptimizer, load_compact, save_compact, sparsify, to_dense_layers
from tests.helpers import assert_invariant, assert_same, build, loss_at, mlp, snapshot, train
from tests.stateful.test_state import RIGL, STORAGES, start


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("sizes", [(8, 16, 4), (300, 300, 4)], ids=["small", "large"])
@pytest.mark.parametrize("storage", STORAGES)
def test_deterministic_mode(storage, sizes, tmp_path):
    def everything():
        model, optimizer = start(storage, {**RIGL, "sparsity": 0.9}, sizes=sizes)
        train(model, optimizer, 4)
        optimizer.load_state_dict(optimizer.state_dict())
        train(model, optimizer, 7, start=4)
        model[0].weight.square().sum().backward()
        save_compact(model, tmp_path / "model.safetensors")
        results = snapshot(model, optimizer), str(optimizer.report()), load_compact(tmp_path / "model.safetensors")
        optimizer.remove()
        to_dense_layers(model)
        return results, model.state_dict()

    expected = everything()
    with deterministic():
        assert_same(everything(), expected)


@pytest.mark.parametrize("steps", [range(7), [2, 3]], ids=["always", "at an update"])
@pytest.mark.parametrize("sizes", [(8, 16, 4), (300, 300, 4)], ids=["small", "large"])
@pytest.mark.parametrize("storage", STORAGES)
def test_a_step_under_inference_mode(storage, sizes, steps):
    expected, (model, optimizer) = (start(storage, {**RIGL, "sparsity": 0.9}, sizes=sizes) for _ in range(2))
    train(*expected, 7)
    for step in range(7):
        optimizer.zero_grad()
        loss_at(step, model).backward()
        with torch.inference_mode(step in steps):
            optimizer.step()
    assert_same(snapshot(model, optimizer), snapshot(*expected))


@pytest.mark.parametrize("storage", ["masked", "packed", "torch"])
def test_sparsify_and_a_load_under_inference_mode(storage):
    expected = start(storage)
    train(*expected, 4)
    model = mlp()
    inner = type(expected[1].optimizer)(model.parameters())
    with torch.inference_mode():
        optimizer = sparsify(model, inner, {**RIGL, "packed": storage == "packed"})
        optimizer.sparsity_optimizer.load_state_dict(optimizer.sparsity_optimizer.state_dict())
    train(model, optimizer, 4)
    assert_same(snapshot(model, optimizer), snapshot(*expected))


@pytest.mark.parametrize(("name", "key"), [("AdamW", "exp_avg_sq"), ("Adagrad", "sum"), ("RMSprop", "square_avg")])
def test_step_hooks_see_true_state(name, key):
    model, optimizer = build(0.9, getattr(torch.optim, name), sizes=(300, 300))
    train(model, optimizer, 1)
    pruned, seen = ~optimizer.masks()["0.weight"], []
    for register in (optimizer.optimizer.register_step_pre_hook, optimizer.optimizer.register_step_post_hook):
        register(lambda inner, *_: seen.append(float(inner.state[model[0].weight][key][pruned].abs().max())))
    train(model, optimizer, 2, start=1)
    assert seen == [0, 0]


@pytest.mark.parametrize("hooked", ["ours alone", "ours inside", "torch inside", "wrapper"])
def test_a_load_hook_adapts_the_dict_before_it_is_checked(hooked):
    def make():
        model = mlp()
        inner = (torch.optim.Adam if "torch" in hooked else Adam)(model.parameters())
        return model, inner if hooked == "ours alone" else sparsify(model, inner, RIGL)

    def adapt(_, state_dict):
        return {**{key: value for key, value in state_dict.items() if key != "moments"}, "state": state_dict["moments"]}

    source, (_, optimizer), seen = make(), make(), []
    train(*source, 4)
    saved = source[1].state_dict()
    saved["moments"] = saved.pop("state")
    target = optimizer.optimizer if "inside" in hooked else optimizer
    with pytest.raises(ValueError, match="lacks 'state'"):
        optimizer.load_state_dict(saved)
    target.register_load_state_dict_pre_hook(adapt)
    target.register_load_state_dict_post_hook(lambda loaded: seen.append(len(loaded.state)))
    optimizer.load_state_dict(saved)
    assert_same(optimizer.state_dict(), source[1].state_dict())
    assert seen == [4]


@pytest.mark.parametrize("through", ["wrapper", "inner"])
@pytest.mark.parametrize("name", ["AdamW", "SGD", "Adagrad"])
def test_a_fused_step_that_overflows_does_not_count(name, through):
    model, optimizer = build({**RIGL, "update": {"freq": 1}}, partial(getattr(torch.optim, name), fused=True))
    scaler = torch.amp.GradScaler("cpu")
    for step, factor in enumerate([1, torch.inf, 1]):
        optimizer.zero_grad()
        scaler.scale(loss_at(step, model) * factor).backward()
        scaler.step(optimizer if through == "wrapper" else optimizer.optimizer)
        scaler.update()
    assert (optimizer.state_dict()["sparsity"]["step"], optimizer.sparsity_optimizer.updates) == (2, 2)
    assert_invariant(model, optimizer)
    untouched = getattr(torch.optim, name)(model.parameters(), fused=True)
    assert len({vars(one).get("_step_supports_amp_scaling") for one in (optimizer.remove(), untouched)}) == 1


@pytest.mark.parametrize("name", ["Adam", "AdamW", "Adagrad", "RMSprop", "Lamb"])
def test_float16_with_a_small_eps_and_a_zero_gradient(name):
    classes = [getattr(stateful, name), getattr(torch.optim, name, stateful.Lamb)]
    params = [nn.Parameter(torch.ones(2, dtype=torch.float16)) for _ in classes]
    for param, cls in zip(params, classes, strict=True):
        optimizer = cls([param], eps=1e-7, lr=0.01)
        for _ in range(3):
            param.grad = torch.tensor([0.0, 0.5], dtype=torch.float16)
            optimizer.step()
    assert params[0].isfinite().all() and params[0][1] < 1
    torch.testing.assert_close(*params)


def test_complex_adagrad_with_an_initial_accumulator():
    weight, grad = torch.randn(2, 3, 4, dtype=torch.complex64)
    options = {"initial_accumulator_value": 0.5, "eps": 1e-8}
    ours, theirs = nn.Parameter(weight.clone()), nn.Parameter(weight.clone())
    optimizers = stateful.Adagrad([ours], **options), torch.optim.Adagrad([theirs], **options)
    ours.grad, theirs.grad = grad, grad
    for optimizer in optimizers:
        optimizer.step()
    torch.testing.assert_close((ours, optimizers[0].state[ours]), (theirs, optimizers[1].state[theirs]))
    recipe = pure.Recipe(pure.ADAGRAD)
    params, state = pure.sparse_init({"w": weight}, recipe, sparsity=0, **options)
    torch.testing.assert_close(pure.sparse_update(params, {"w": grad}, state, recipe, **options)[0]["w"], theirs)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    "scale",
    [
        lambda grad: 1 / grad.norm(),
        lambda grad: 1 / grad.square().mean().sqrt(),
        lambda grad: 1 / grad.max().item(),
        lambda grad: grad.shape[-1] ** -0.5,
        lambda grad: 1 / torch.stack([grad]).abs().sum(),
    ],
    ids=["norm", "mean", "max", "shape", "list"],
)
def test_a_rule_that_mixes_entries_without_saying_so(scale, packed):
    rule = pure.Rule(lambda param: {}, lambda param, grad, state: (param - scale(grad) * grad, state), ())
    model, optimizer = build({"sparsity": 0.5, "packed": packed}, partial(RuleOptimizer, rule=rule))
    loss_at(0, model).backward()
    expected = [rule.update(param.detach(), param.grad, {})[0] for param in model.parameters()]
    optimizer.step()
    torch.testing.assert_close(list(model.parameters()), expected)


def test_a_rule_whose_state_depends_on_the_shape():
    def init(param):
        return {"rows": param.new_zeros(param.shape[0], 1)} if param.dim() > 1 else {"all": torch.zeros_like(param)}

    def update(param, grad, state):
        total = {"rows": state["rows"] + grad.abs().sum(1, True)} if "rows" in state else {"all": state["all"] + 1}
        return param - grad / (1 + next(iter(total.values()))), total

    rule = pure.Rule(init, update, ("all",), elementwise=False, packable=False)
    model, optimizer = build(0.5, partial(RuleOptimizer, rule=rule))
    train(model, optimizer, 2)
    assert [list(state) for state in optimizer.optimizer.state.values()] == [["rows"], ["all"]] * 2
    assert optimizer.state[model[0].bias]["all"].tolist() == [2] * 16


def test_erk_takes_memory_in_proportion_to_the_layers():
    with torch.profiler.profile(profile_memory=True) as profile:
        budget = pure.erk_budget({str(layer): (8 + layer % 50, 8 + layer % 31) for layer in range(5000)}, 0.5)
    assert len(budget) == 5000
    assert 5000 * 8 <= max(event.cpu_memory_usage for event in profile.events()) < 5000 * 100
