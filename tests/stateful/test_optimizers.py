import copy
import inspect
import itertools
import pickle
from functools import partial

import pytest
import torch

from regrow import pure, stateful
from regrow.stateful import SGD, Adagrad, Adam, Lamb, Lion, Optimizer, RuleOptimizer, make_optimizer
from regrow.stateful.inplace.tensors import TILE
from tests.helpers import CONFIGS, assert_invariant, assert_same, build, through_file, train

DECOUPLED = {"weight_decay": 0.1, "decoupled_weight_decay": True}
OPTIONS = {
    "SGD": [{"momentum": 0.9}, {"momentum": 0.8, "dampening": 0.3}, {"momentum": 0.9, "nesterov": True}],
    "Adagrad": [{"lr_decay": 0.1}, {"initial_accumulator_value": 0.2}],
    "Adam": [{"betas": (0.3, 0.9)}, {"amsgrad": True}, DECOUPLED],
    "AdamW": [{"betas": (0.3, 0.9)}, {"amsgrad": True}],
    "RMSprop": [{"alpha": 0.9}, {"momentum": 0.5}, {"centered": True}, {"centered": True, "momentum": 0.5}],
    "NAdam": [{"betas": (0.3, 0.9), "eps": 0.1, "momentum_decay": 0.5}, DECOUPLED],
    "RAdam": [{"betas": (0.3, 0.9), "eps": 0.1}, {"betas": (0.9, 0.5)}, DECOUPLED],
    "Adamax": [{"betas": (0.3, 0.9), "eps": 0.1}],
    "Adadelta": [{"rho": 0.5, "eps": 1e-3}],
    "ASGD": [{"lambd": 0.5, "alpha": 0.3, "t0": 2}, {"t0": torch.inf, "lr": torch.tensor([0.1])}],
    "Rprop": [{"etas": (0.8, 1.5), "step_sizes": (0.005, 0.03)}, {"lr": torch.tensor([0.1])}],
    "Adafactor": [{"beta2_decay": -0.3, "d": 1.1, "lr": 0.2}, {"eps": (0.9, 2.0)}],
    "Muon": [
        {"momentum": 0.5, "nesterov": False, "adjust_lr_fn": "match_rms_adamw"},
        {"ns_coefficients": (1.5, -0.5, 0.1), "ns_steps": 3, "eps": 10.0, "adjust_lr_fn": "original"},
    ],
}
TORCH_ONLY = ("foreach", "fused", "capturable", "differentiable")


def arguments_of(name):
    return inspect.signature(getattr(stateful, name)).parameters


def shared_options(name):
    shared = {"weight_decay": 0.2, "maximize": True, "lr": 0.003}
    return {key: value for key, value in shared.items() if key in arguments_of(name)}


CASES = [
    pytest.param(name, {**own, **shared}, id=f"{name}-{'-'.join({**own, **shared})}")
    for name, options in OPTIONS.items()
    for own, shared in itertools.product([{}, *options], [{}, shared_options(name)])
]


def twins(dtype=torch.float32, name=None):
    shapes = {"Muon": [(5, 3), (4, 6), (1, 1)], "Adafactor": [(5, 3), (4,), (), (3, 1), (2, 3, 2, 4)]}
    weights = [torch.randn(shape, dtype=dtype) for shape in shapes.get(name, [(5, 3), (4,), ()])]
    return [[torch.nn.Parameter(weight.clone()) for weight in weights] for _ in range(2)]


def namesakes(name, options, ours, theirs):
    options = {"eps": 1e-7, **options} if name == "Adagrad" else options
    return getattr(stateful, name)(ours, **options), getattr(torch.optim, name)(theirs, **options)


def step_both(ours, theirs, optimizers, steps):
    for step in range(steps):
        for position, (one, other) in enumerate(zip(ours, theirs, strict=True)):
            one.grad = None if (step, position) in [(0, 1), (7, 0)] else torch.randn_like(one)
            other.grad = copy.deepcopy(one.grad)
        for optimizer in optimizers:
            optimizer.step()


@pytest.mark.parametrize(("name", "options"), CASES)
def test_matches_its_namesake_over_100_steps(name, options):
    ours, theirs = twins(name=name)
    optimizers = namesakes(name, options, ours, theirs)
    step_both(ours, theirs, optimizers, 100)
    torch.testing.assert_close(ours, theirs)
    for one, other in zip(ours, theirs, strict=True):
        assert optimizers[0].state[one].keys() == {*optimizers[1].state[other], *(["step"] if name == "SGD" else [])}
        for key, value in optimizers[1].state[other].items():
            torch.testing.assert_close(optimizers[0].state[one][key], value)


@pytest.mark.parametrize(("name", "options"), CASES)
@pytest.mark.parametrize("before", [0, 3])
def test_either_loads_the_others_state(name, options, before):
    if "dampening" in options:  # torch takes a buffer that exists as proof of a first step, which is not damped
        before += 2
    ours, theirs = twins(name=name)
    first = namesakes(name, options, ours, theirs)
    step_both(ours, theirs, first, before)
    second = namesakes(name, {}, ours, theirs)
    second[0].load_state_dict(through_file(first[1].state_dict()))
    second[1].load_state_dict(through_file(first[0].state_dict()))
    step_both(ours, theirs, second, 4)
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("name", OPTIONS)
def test_the_arguments_are_its_namesakes(name):
    ours, theirs = arguments_of(name), inspect.signature(getattr(torch.optim, name)).parameters
    defaults = {key: one.default for key, one in theirs.items() if key not in TORCH_ONLY}
    assert {key: one.default for key, one in ours.items()} == defaults | ({"eps": 1e-6} if name == "Adagrad" else {})
    by_position = [key for key, one in ours.items() if one.kind is one.POSITIONAL_OR_KEYWORD and key != "maximize"]
    assert by_position == list(theirs)[: len(by_position)]
    update = inspect.signature(getattr(pure, f"{name.lower()}_update")).parameters
    assert all(update[key].default == ours[key].default for key in list(update)[3:])


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.complex64])
def test_other_dtypes(name, dtype):
    ours, theirs = twins(dtype, name)
    if dtype.is_complex and name in ("Adafactor", "Muon"):
        with pytest.raises(RuntimeError, match=f"{name} cannot step a torch.complex64"):
            getattr(stateful, name)(ours)
        return
    step_both(ours, theirs, namesakes(name, {}, ours, theirs), 100 if dtype.is_complex else 10)
    # torch 2.11 rounds one step otherwise, and that difference stays when the weight later comes near zero.
    tolerance = {"rtol": 1.6e-2, "atol": 5e-4} if (name, dtype) == ("Adafactor", torch.bfloat16) else {}
    torch.testing.assert_close(ours, theirs, **tolerance)


@pytest.mark.parametrize("name", ["ASGD", "Rprop"])
def test_the_first_rate_is_the_one_in_force_at_the_first_step(name):
    ours, theirs = twins()
    optimizers = namesakes(name, {}, ours, theirs)
    for optimizer in optimizers:
        optimizer.param_groups[0]["lr"] = 0.5
    step_both(ours, theirs, optimizers, 3)
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("name", ["NAdam", "ASGD"])
def test_a_load_does_not_round_rankless_state_to_the_parameters_dtype(name):
    ours, theirs = twins(torch.bfloat16)
    first, second = (getattr(stateful, name)(params) for params in (ours, theirs))
    step_both(ours, theirs, [first], 3)
    second.load_state_dict(first.state_dict())
    assert_same(second.state_dict(), first.state_dict())
    second.step()
    assert first.state[ours[0]]["step"] == 3


@pytest.mark.parametrize("name", ["Adafactor", "Muon", "Rprop", "NAdam"])
def test_state_follows_a_model_to_another_dtype(name):
    models = [torch.nn.ParameterList(params) for params in twins(name=name)]
    optimizer = getattr(stateful, name)(models[0].parameters())
    ours, theirs = (list(model.double()) for model in models)
    step_both(ours, theirs, [optimizer, getattr(torch.optim, name)(theirs)], 3)
    torch.testing.assert_close(ours, theirs)


def test_muon_refuses_a_vector_and_stays_as_it_was():
    (matrix, vector, _), (other, *_) = twins()
    optimizer = stateful.Muon([matrix])
    before = through_file(optimizer.state_dict())
    with pytest.raises(ValueError, match=r"matrices only, but a parameter has shape \(4,\)"):
        optimizer.add_param_group({"params": [other, vector]})
    assert_same(optimizer.state_dict(), before)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("NAdam", {"momentum_decay": -1}),
        ("RAdam", {"betas": (0.9, 1)}),
        ("Adamax", {"eps": -1}),
        ("Adadelta", {"rho": 1.5}),
        ("ASGD", {"lr": torch.ones(2)}),
        ("Rprop", {"etas": (0.5, 1.0)}),
        ("Adafactor", {"beta2_decay": 0.8}),
        ("Adafactor", {"eps": (-1, 0)}),
        ("Adafactor", {"d": 0.5}),
        ("Muon", {"adjust_lr_fn": "adamw"}),
        ("Muon", {"ns_steps": 100}),
        ("Muon", {"ns_coefficients": (1, 2)}),
    ],
)
def test_what_its_namesake_refuses(name, options):
    param = torch.nn.Parameter(torch.ones(2, 2))
    param.grad = torch.ones(2, 2)
    with pytest.raises(ValueError):
        getattr(torch.optim, name)([param], **options).step()
    with pytest.raises(ValueError, match=rf"^{next(iter(options))}\S* is "):
        getattr(stateful, name)([param], **options)


@pytest.mark.parametrize("layout", [lambda x: x, lambda x: x.transpose(0, 1), lambda x: x[:, ::2]])
def test_a_tensor_of_many_tiles_in_any_layout(layout):
    weight = torch.randn(TILE // 200, 500)
    ours, theirs = ([torch.nn.Parameter(layout(weight.clone()))] for _ in range(2))
    step_both(ours, theirs, namesakes("AdamW", {}, ours, theirs), 3)
    torch.testing.assert_close(ours, theirs)


def stepped(make, weights, *grads):
    param = torch.nn.Parameter(torch.tensor(weights, dtype=torch.float64))
    optimizer = make([param])
    for grad in grads:
        param.grad = torch.tensor(grad, dtype=torch.float64)
        optimizer.step()
    return param.tolist()


def test_lion_by_the_papers_equations():
    # Step 1: p = 0.95 p - 0.1 sign(g) = (0.85, -1.8), m = (0.01, -0.01).
    # Step 2: 0.9 m + 0.1 g = (0.004, 0.001), so both move down although the first gradient is negative.
    make = partial(Lion, lr=0.1, weight_decay=0.5)
    assert stepped(make, [1, -2], [1, -1], [-0.05, 0.1]) == pytest.approx([0.7075, -1.81])


def test_lamb_by_the_papers_equations():
    # Step 1: r = sign(g), u = r + 0.5 p = (2.5, 1), and p moves by 0.1 |p| u / |u|, with |p| = 5.
    make = partial(Lamb, lr=0.1, betas=(0.5, 0.5), eps=0, weight_decay=0.5)
    first = [3 - 0.5 * 2.5 / 7.25**0.5, 4 - 0.5 / 7.25**0.5]
    assert stepped(make, [3, 4], [2, -1]) == pytest.approx(first)
    # Step 2: m = (2.5, 0.25) / 0.75 and v = (9, 0.75) / 0.75.
    u = [2.5 / 0.75 / 12**0.5 + 0.5 * first[0], 0.25 / 0.75 + 0.5 * first[1]]
    rate = 0.1 * ((first[0] ** 2 + first[1] ** 2) / (u[0] ** 2 + u[1] ** 2)) ** 0.5
    assert stepped(make, [3, 4], [2, -1], [4, 1]) == pytest.approx([first[0] - rate * u[0], first[1] - rate * u[1]])
    assert stepped(make, [0, 0], [2, -1]) == pytest.approx([-0.1, 0.1])


@pytest.mark.parametrize("name", [*OPTIONS, "Lamb", "Lion"])
def test_state_exists_from_the_start_and_keeps_its_identity(name):
    (weight, late, *_), _ = twins(name=name)
    optimizer = getattr(stateful, name)([weight])
    optimizer.add_param_group({"params": [late]})
    before = {(id(param), key): value for param, state in optimizer.state.items() for key, value in state.items()}
    assert len(optimizer.state) == 2
    weight.grad, late.grad = torch.ones_like(weight), torch.ones_like(late)
    optimizer.step()
    after = {(id(param), key): value for param, state in optimizer.state.items() for key, value in state.items()}
    assert before.keys() == after.keys()
    assert all(before[key] is after[key] for key in before)
    assert (weight.grad == 1).all()


def test_momentum_that_a_scheduler_turns_on():
    ours, theirs = twins()
    optimizers = namesakes("SGD", {}, ours, theirs)
    step_both(ours, theirs, optimizers, 2)
    for optimizer in optimizers:
        optimizer.param_groups[0]["momentum"] = 0.9
    step_both(ours, theirs, optimizers, 3)
    torch.testing.assert_close(ours, theirs)


def test_masks_change_under_an_optimizer_without_moments():
    model, optimizer = build(CONFIGS["set"], SGD)
    train(model, optimizer, 3)
    assert optimizer.sparsity_optimizer.updates == 1
    assert_invariant(model, optimizer)


def test_a_closure_may_call_backward():
    param = torch.nn.Parameter(torch.ones(2))

    def closure():
        loss = param.sum()
        loss.backward()
        return loss

    with torch.no_grad():
        assert Adagrad([param], lr=0.5).step(closure) == 2
    assert param.tolist() == pytest.approx([0.5, 0.5], abs=1e-5)


def test_a_sparse_gradient_is_refused_before_anything_changes():
    first, second = torch.nn.Parameter(torch.ones(2)), torch.nn.Parameter(torch.ones(2))
    first.grad, second.grad = torch.ones(2), torch.ones(2).to_sparse()
    optimizer = Adagrad([{"params": [first]}, {"params": [second]}])
    with pytest.raises(RuntimeError, match="sparse gradients"):
        optimizer.step()
    assert first.tolist() == [1, 1]
    assert optimizer.state[first]["step"] == 0


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"type": "adagrad", "lr_decay": -1}, "lr_decay is -1"),
        ({"type": "adam", "betas": [0.9, 1.0]}, r"betas\[1\] is 1.0"),
        ({"type": "adam", "lr": "1e-3"}, "lr is '1e-3'"),
        ({"type": "adam", "weight_decy": 1}, "Did you mean 'weight_decay'"),
        ({"type": "adamm"}, "Did you mean 'Adam'"),
        ({"type": "sgd", "nesterov": True}, "nesterov needs a momentum"),
        ({"type": "radam", "lr": "fast"}, "lr is 'fast'"),
        ({"type": "regrow.lbfgs"}, "must be one of: regrow.SGD"),
        ({"type": "nadam", "foreach": True}, "unknown key 'foreach'.*use the type 'torch.nadam'"),
    ],
)
def test_bad_arguments(config, message):
    with pytest.raises(ValueError, match=message):
        make_optimizer(twins()[0], config)


def test_a_group_is_checked_too():
    with pytest.raises(ValueError, match="lr is -1"):
        Adam([{"params": twins()[0], "lr": -1}])


def test_which_class_a_name_gives():
    assert type(make_optimizer(twins()[0], "SGD")) is SGD
    assert type(make_optimizer(twins()[0], {"type": "nadam", "betas": [0.5, 0.6]})) is stateful.NAdam
    assert type(make_optimizer(twins()[0], "lbfgs")) is torch.optim.LBFGS
    assert type(make_optimizer(twins()[0], {"type": "torch.adamw", "fused": True})) is torch.optim.AdamW


@pytest.mark.parametrize("name", list(OPTIONS)[5:])
def test_a_bare_name_gives_our_class_and_a_prefix_asks_for_torchs(name):
    params = twins(name=name)[0]
    arguments = inspect.signature(getattr(torch.optim, name)).parameters
    config = {key: one.default for key, one in arguments.items() if key != "params"} | {"lr": torch.tensor(0.1)}
    assert type(make_optimizer(params, {"type": f"torch.{name}", **config})) is getattr(torch.optim, name)
    config = {key: value for key, value in config.items() if key not in TORCH_ONLY}
    for asking in ({"type": f"Regrow.{name}", **config}, {"type": name.lower(), **config}):
        assert type(make_optimizer(params, asking)) is getattr(stateful, name)


@pytest.mark.parametrize(
    ("saver", "loader", "message"),
    [
        (Adam, stateful.NAdam, "lack 'momentum_decay'"),
        (Adam, stateful.Adamax, "has 'exp_avg_sq' where Adamax keeps 'exp_inf'"),
        (lambda _: stateful.Adafactor([torch.ones(3, 5)]), stateful.Adafactor, r"\(3, 1\), but Adafactor needs \(5, 1"),
    ],
)
def test_state_that_is_only_similar_is_refused(saver, loader, message):
    params = twins()[0][:1]
    optimizer = loader(params)
    before = through_file(optimizer.state_dict())
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saver(params).state_dict())
    assert_same(optimizer.state_dict(), before)


def test_another_optimizers_state_is_refused():
    params = twins()[0]
    optimizer = Adam(params)
    before = through_file(optimizer.state_dict())
    with pytest.raises(ValueError, match="not from a"):
        optimizer.load_state_dict(SGD(params, momentum=0.9).state_dict())
    with pytest.raises(ValueError, match=r"has shape \(\)"):
        optimizer.load_state_dict(Adam(params[::-1]).state_dict())
    assert_same(optimizer.state_dict(), before)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_steps_alone(duplicate):
    ours = twins()[0]
    optimizer = Adam(ours)
    torch.optim.lr_scheduler.StepLR(optimizer, 5)
    theirs, other = duplicate((ours, optimizer))
    step_both(ours, theirs, [optimizer, other], 3)
    assert_same(ours, theirs)


def swap_update(param, grad, state, lr):
    return param - lr * state["a"], {"a": state["b"] + grad, "b": state["a"]}


def clipped_update(param, grad, state, lr):
    return param - lr * grad.clamp(-0.5, 0.5) / (1 + param * param), {"a": grad, "b": param}


def rewritten_update(param, grad, state, lr):
    return param - lr / (grad**2 + 1), {"a": 0.3 - grad.clip(max=0.1), "b": (0.7 - param).square()}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("update", [swap_update, clipped_update, rewritten_update])
def test_a_users_rule_gives_the_same_in_place(update, dtype):
    rule = pure.Rule(lambda param: {"a": torch.ones_like(param), "b": torch.zeros_like(param)}, update, ("a", "b"))
    param = torch.nn.Parameter(torch.randn(200, 300, dtype=dtype))
    expected, state = param.detach().clone(), rule.init(param.detach())
    optimizer = RuleOptimizer([param], rule, lr=0.1)
    for _ in range(3):
        param.grad = torch.randn_like(param)
        expected, state = update(expected, param.grad, state, 0.1)
        optimizer.step()
    assert_same((param.detach(), optimizer.state[param]), (expected, state))


class Counting(Optimizer):
    def preinitialize(self):
        for group in self.param_groups:
            for param in group["params"]:
                self.state[param]["seen"] = torch.zeros_like(param)

    def state_names_to_sparsify(self):
        return ["seen"]

    def step(self, closure=None):
        return [self.increment_global_step(param) for group in self.param_groups for param in group["params"]]


def test_the_base_class():
    (weight, late, _), _ = twins()
    with pytest.raises(TypeError, match="abstract"):
        Optimizer([weight], {})
    with pytest.raises(RuntimeError, match="enable_global_step"):
        Counting([weight], {}).step()
    optimizer = Counting([weight], {}, enable_global_step=True)
    optimizer.step()
    optimizer.visit_state(lambda value: value + 5 if value.dim() else None)
    optimizer.add_param_group({"params": [late]})
    assert_same(optimizer.step(), [torch.tensor(2.0), torch.tensor(1.0)])
    assert (optimizer.state[weight]["seen"] == 5).all()
