import pytest
import torch
from torch.func import functional_call, grad, vmap
from torch.utils._pytree import tree_map

from regrow import pure
from regrow.pure import ADAGRAD, RIGL, STATE_DIMS, Recipe, sparse_init, sparse_update
from regrow.stateful import SGD, sparsify
from tests.helpers import assert_same, count_selections, counts, inputs_at, mlp, train
from tests.pure.calls import HYPERPARAMETERS, assert_agree

MODEL = mlp()
PARAMS = {name: param.detach() for name, param in MODEL.named_parameters()}


def loss(params, x):
    return (functional_call(MODEL, params, (x,)) - x[:, :1].sin()).square().mean()


def make_step(recipe, freq):
    def step(params, state, x, sparsity, lr):
        return sparse_update(
            params,
            grad(loss)(params, x),
            state,
            recipe,
            sparsity=sparsity,
            update=lambda t: pure.is_freq_update_step(t, freq),
            drop_fraction=lambda t: pure.cosine_schedule(t, 0.3, 400),
            lr=lr,
        )

    return step


def f64(value):
    return torch.tensor(value, dtype=torch.float64)


@pytest.mark.slow
def test_200_compiled_steps_compile_once_and_select_only_at_updates():
    torch._dynamo.reset()
    recipe = Recipe(ADAGRAD, RIGL, "erk")
    step = make_step(recipe, 50)
    compiled = torch.compile(step, fullgraph=True)
    ours = theirs = sparse_init(PARAMS, recipe, sparsity=0.8)
    for t in range(1, 201):
        arguments = inputs_at(t, MODEL), f64(0.7 + t / 1000), f64(0.1 / t**0.5)
        with torch.compiler.set_stance("default" if t == 1 else "fail_on_recompile"):
            if t in (49, 50):
                ours, selections = count_selections(compiled, *ours, *arguments)
                assert (selections > 0) == (t == 50)
            else:
                ours = compiled(*ours, *arguments)
        theirs = step(*theirs, *arguments)
    assert ours[1]["updates"] == 4
    assert_agree(ours, theirs)


@pytest.mark.parametrize(
    ("distribution", "compiled"),
    [("uniform", False), ("erk", False), ("global", False), pytest.param("global", True, marks=pytest.mark.slow)],
)
def test_each_member_of_a_sweep_matches_its_own_run(distribution, compiled):
    torch._dynamo.reset()
    recipe = Recipe(ADAGRAD, RIGL, distribution, init_method="random")
    step = make_step(recipe, 4)
    sparsities, rates, seeds = f64([0.5, 0.9, 0.9]), f64([0.1, 0.1, 0.02]), torch.tensor([0, 1, 2])

    def init(sparsity, seed):
        return sparse_init(PARAMS, recipe, sparsity=sparsity, seed=seed)

    sweep_step = vmap(step, in_dims=(0, STATE_DIMS, None, 0, 0), out_dims=(0, STATE_DIMS))
    sweep_step = torch.compile(sweep_step, fullgraph=True) if compiled else sweep_step
    sweep = vmap(init, out_dims=(0, STATE_DIMS))(sparsities, seeds)
    for t in range(1, 10):
        if t in (7, 8):
            with torch.compiler.set_stance("fail_on_recompile"):
                sweep, selections = count_selections(sweep_step, *sweep, inputs_at(t, MODEL), sparsities, rates)
            assert (selections > 0) == (t == 8)
        else:
            sweep = sweep_step(*sweep, inputs_at(t, MODEL), sparsities, rates)
    for member in range(3):
        alone = init(sparsities[member].item(), member)
        for t in range(1, 10):
            alone = step(*alone, inputs_at(t, MODEL), sparsities[member].item(), rates[member].item())
        assert_agree(tree_map(lambda leaf, member=member: leaf[member] if leaf.dim() else leaf, sweep), alone)


@pytest.mark.slow
def test_python_numbers_that_change_under_compile():
    torch._dynamo.reset()
    recipe = Recipe(pure.ADAM, pure.GMP)
    step = make_step(recipe, 1)
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    ours = theirs = sparse_init(PARAMS, recipe, sparsity=0.1)
    for t in range(1, 4):
        arguments = inputs_at(t, MODEL), 0.2 * t, 0.01 * t
        ours, theirs = compiled(*ours, *arguments), step(*theirs, *arguments)
    assert_agree(ours, theirs)


def test_muons_gradient_with_respect_to_the_learning_rate():
    """For one step: later ones pass through bfloat16, whose rounding a finite difference would measure."""
    param, gradient = torch.randn(2, 4, 6, dtype=torch.float64)

    def stepped(lr):
        return pure.muon_update(param, gradient, pure.muon_init(param), lr=lr)[0].sum()

    assert float(grad(stepped)(f64(0.01))) == pytest.approx(float(stepped(f64(1.0)) - stepped(f64(0.0))))


@pytest.mark.parametrize("rule", [name for name in HYPERPARAMETERS if name != "muon"])
@pytest.mark.parametrize("batched", [False, True])
def test_the_gradient_with_respect_to_the_learning_rate(rule, batched):
    recipe = Recipe(getattr(pure, rule.upper()), RIGL)
    params = tree_map(torch.Tensor.double, PARAMS)
    x = inputs_at(0, MODEL).double()
    x[:, 3] = 0  # so that some kept weights have no gradient

    def final_loss(lr):
        run = sparse_init(params, recipe, sparsity=0.6)
        for _ in range(5):
            run = make_step(recipe, 3)(*run, x, 0.6, lr)
        return loss(run[0], x)

    lr, tiny = f64(0.01), 1e-4 if rule == "asgd" else 1e-8  # ASGD keeps its rate in float32, as torch does
    slope = grad(lambda rates: vmap(final_loss)(rates).sum())(lr[None])[0] if batched else grad(final_loss)(lr)
    assert float(slope) == pytest.approx(float(final_loss(lr + tiny) - final_loss(lr - tiny)) / (2 * tiny), rel=1e-4)
    assert slope != 0


def test_an_update_with_a_gradient_that_is_not_finite_is_skipped():
    recipe = Recipe(pure.SGD, RIGL)
    params, state = sparse_init(PARAMS, recipe, sparsity=0.5)
    grads = tree_map(torch.randn_like, params)
    grads["2.weight"][~state["masks"]["2.weight"]] = torch.inf
    params, after = sparse_update(params, grads, state, recipe, update=True)
    assert_same(after["masks"], state["masks"])
    assert (after["step"], after["updates"]) == (1, 0)
    assert params["2.weight"].isfinite().all()


def test_snip_at_the_start():
    grads = grad(loss)(PARAMS, inputs_at(0, MODEL))
    recipe = Recipe(pure.SGD, pure.Algorithm(lambda layer: (layer.weight * layer.grad).abs()))
    masks = sparse_init(PARAMS, recipe, sparsity=0.75, grads=grads)[1]["masks"]
    expected = pure.make_mask_topk_sparsity((PARAMS["0.weight"] * grads["0.weight"]).abs(), 0.75)
    assert torch.equal(masks["0.weight"], expected)
    with pytest.raises(ValueError, match="reads the gradient of '0.weight'"):
        sparse_init(PARAMS, recipe, sparsity=0.75)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda call: call["grads"].pop("2.bias"), "grads lacks '2.bias'"),
        (lambda call: call["grads"].update(extra=torch.ones(1)), "grads has 'extra'"),
        (lambda call: call["grads"].update({"0.bias": torch.ones(1)}), r"grads\['0.bias'\] has shape \(1,\).*\(16,\)"),
        (lambda call: call["state"].pop("seed"), "state lacks 'seed'"),
        (lambda call: call["state"]["optimizer"].pop("0.bias"), r"state\['optimizer'\] lacks '0.bias'"),
        (lambda call: call["state"]["optimizer"]["0.bias"].update(sum=torch.ones(1)), r"'0.bias'.*'sum'.*\(1,\)"),
        (lambda call: call["state"]["masks"].update({"2.weight": torch.ones(2, 2) > 0}), r"\(2, 2\).*'2.weight'"),
        (lambda call: call.update(recipe=Recipe(pure.ADAM)), "no 'exp_avg'"),
        (lambda call: call.update(recipe=Recipe(ADAGRAD, pattern=pure.NOfM(2, 4)), sparsity=0.9), "means a sparsity"),
        (lambda call: call.update(update=None), "update is missing"),
        (lambda call: call.update(sparsity=1.5), "sparsity is 1.5"),
        (lambda call: call.update(drop_fraction=-0.1), "drop_fraction is -0.1"),
    ],
)
def test_arguments_that_disagree(spoil, message):
    recipe = Recipe(ADAGRAD, RIGL)
    params, state = sparse_init(PARAMS, recipe, sparsity=0.5)
    call = {"params": params, "grads": dict(params), "state": state, "recipe": recipe, "update": False}
    spoil(call)
    with pytest.raises(ValueError, match=message):
        sparse_update(**call)


def wrapped(config):
    model = mlp()
    return model, sparsify(model, SGD(model.parameters()), config)


@pytest.mark.parametrize(("algorithm", "distribution"), [("rigl", "global"), ("set", "global"), ("gmp", "uniform")])
def test_without_a_sparsity_both_drivers_keep_each_layers_count(algorithm, distribution):
    recipe = Recipe(pure.SGD, getattr(pure, algorithm.upper()), distribution)
    params, state = sparse_init(PARAMS, recipe, sparsity=0.6)
    config = {"algorithm": algorithm, "distribution": distribution, "update": {"freq": 1}, "seed": 0}
    model, optimizer = wrapped({**config, "init_method": state["masks"]})
    before = counts(optimizer)
    train(model, optimizer, 1)
    state = sparse_update(params, grad(loss)(params, inputs_at(0, MODEL)), state, recipe, update=True)[1]
    assert_same(optimizer.masks(), state["masks"])
    assert counts(optimizer) == before


def test_both_drivers_refuse_a_mask_that_breaks_its_pattern():
    masks = {name: torch.arange(param.numel()).view(param.shape) % 3 > 0 for name, param in PARAMS.items()}
    del masks["0.bias"], masks["2.bias"]
    with pytest.raises(ValueError, match="'0.weight' does not have the pattern"):
        sparse_init(PARAMS, Recipe(pure.SGD, pattern="2:4"), masks=masks)
    with pytest.raises(ValueError, match="'0.weight' does not have the pattern"):
        wrapped({"pattern": "2:4", "init_method": masks})
    with pytest.raises(ValueError, match="in the state_dict does not have the pattern"):
        wrapped({"pattern": "2:4"})[1].load_state_dict(wrapped({"init_method": masks})[1].state_dict())


def test_both_drivers_take_the_sparsity_from_n_of_m():
    state = sparse_init(PARAMS, Recipe(pure.SGD, pattern=pure.NOfM(1, 4)), seed=4)[1]
    assert_same(state["masks"], wrapped({"pattern": "1:4", "seed": 4})[1].masks())
    with pytest.raises(ValueError, match="sparsity is None"):
        sparse_init(PARAMS, Recipe(pure.SGD))


def test_a_dense_start_needs_no_gradient():
    recipe = Recipe(pure.SGD, pure.Algorithm(pure.gradient_score))
    assert sparse_init(PARAMS, recipe, sparsity=0)[1]["masks"]["0.weight"].all()


def test_a_schedule_that_only_sparse_init_gets_is_refused():
    recipe = Recipe(pure.SGD, "gmp")
    params, state = sparse_init(PARAMS, recipe, sparsity=lambda step: pure.polynomial_schedule(step, 0, 0.9, 10))
    with pytest.raises(ValueError, match="sparse_update has no sparsity"):
        sparse_update(params, params, state, recipe)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="this torch cannot trace the frozen dataclasses of sparse_init")
def test_a_recipe_made_inside_a_compiled_function_selects_the_same_weights():
    torch._dynamo.reset()
    params = {**PARAMS, "embedding.weight": torch.randn(4, 8)}

    def masks(params):
        return sparse_init(params, Recipe(pure.SGD, pure.GMP, pattern=pure.Channels()), sparsity=0.5)[1]["masks"]

    assert list(masks(params)) == ["0.weight"]
    assert_same(torch.compile(masks, fullgraph=True, backend="eager")(params), masks(params))


def test_a_config_with_schedules_compiles_once():
    torch._dynamo.reset()
    ramp = {"type": "polynomial", "init": 0.2, "final": 0.8, "stop": 3}
    config = pure.SparsityConfig(ramp, algorithm="granet", update={"freq": 2, "stop": 3}, drop_fraction=[0.2, 0.5])
    recipe = Recipe(pure.SGD, config)

    def step(params, state):
        return sparse_update(params, params, state, recipe, lr=0.1)

    compiled = torch.compile(step, fullgraph=True, backend="eager")
    ours = theirs = sparse_init(PARAMS, recipe)
    for t in range(4):
        with torch.compiler.set_stance("fail_on_recompile" if t else "default"):
            ours, theirs = compiled(*ours), step(*theirs)
    assert (ours[1]["updates"], ours[1]["masks"]["0.weight"].sum()) == (2, 26)
    assert_agree(ours, theirs)
