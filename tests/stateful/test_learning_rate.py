"""``scale_lr``: the same steps as with parameter groups made by hand, and no trace of it in the user's groups."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

from regrow import pure
from regrow.stateful import SGD, Adam, Lamb, Static, sparsify, to_sparse_layers
from tests.helpers import CONFIGS, assert_same, build, counts, inputs_at, loss_at, mlp, snapshot, train
from tests.interrupts import interrupted
from tests.stateful.test_third_party import Delegating, EightBit, SharpnessAware

RIGL = {**CONFIGS["rigl"], "distribution": "erk", "seed": 0, "scale_lr": 0.5}
GMP = {**CONFIGS["gmp"], "distribution": "global", "scale_lr": 0.5}
OPTIMIZERS = {
    "SGD": partial(SGD, lr=0.05, momentum=0.9, weight_decay=0.01),
    "Adam": partial(Adam, lr=0.01),
    "Lamb": Lamb,
    "torch AdamW": torch.optim.AdamW,
    "torch fused": partial(torch.optim.Adam, fused=True),
    "torch ASGD": torch.optim.ASGD,
    "torch Adafactor": torch.optim.Adafactor,
    "tensor lr": lambda params: torch.optim.Adam(params, lr=torch.tensor(0.01)),
    "without hooks": Delegating,
}


def start(config, make, sparse_layers=False, seed=0, by_hand=False):
    model = mlp(seed)
    if sparse_layers:
        to_sparse_layers(model, config, force=True)
    params = [{"params": [param]} for param in model.parameters()] if by_hand else model.parameters()
    return model, sparsify(model, make(params), {**config, "scale_lr": False} if by_hand else config)


def train_by_hand(model, optimizer, steps, power=0.5):
    """The weights are the first and the third of four groups."""
    rate = optimizer.defaults["lr"]
    for step in range(steps):
        for group, mask in zip(optimizer.param_groups[::2], optimizer.masks().values(), strict=True):
            group["lr"] = rate * (int(mask.sum()) / mask.numel()) ** -power
        train(model, optimizer, step + 1, step)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize(
    ("config", "sparse_layers"),
    [(RIGL, False), (RIGL, True), (GMP, False), ({**GMP, "algorithm": "ste"}, False)],
    ids=["masked", "sparse layers", "GMP", "latent"],
)
def test_steps_are_those_of_groups_made_by_hand_and_resume(name, config, sparse_layers):
    run, resumed = (start(config, OPTIMIZERS[name], sparse_layers, seed) for seed in (0, 1))
    by_hand = start(config, OPTIMIZERS[name], sparse_layers, by_hand=True)
    groups = [dict(group) for group in run[1].param_groups]
    train(*run, 4)
    saved = snapshot(*run)
    resumed[0].load_state_dict(saved["model"])
    resumed[1].load_state_dict(saved["optimizer"])
    for one in (run, resumed):
        train(*one, 8, start=4)
    train_by_hand(*by_hand, 8)
    assert_same(run[0].state_dict(), by_hand[0].state_dict())
    assert_same(snapshot(*resumed), snapshot(*run))
    assert_same(run[1].param_groups, groups)


@pytest.mark.parametrize(("setting", "factor"), [(False, 1), (0, 1), (True, 4), (0.25, 2), (1, 16)])
@pytest.mark.parametrize("make", [SGD, torch.optim.SGD])
def test_the_factor_is_a_power_of_the_density(make, setting, factor):
    model = nn.Linear(8, 4).double()
    optimizer = sparsify(model, make(model.parameters(), lr=0.5), {"sparsity": 15 / 16, "scale_lr": setting})
    before = copy.deepcopy(model)
    model(torch.ones(8).double()).sum().backward()
    optimizer.step()
    torch.testing.assert_close(before.weight - model.weight, 0.5 * factor * optimizer.masks()["weight"].double())
    torch.testing.assert_close(before.bias - model.bias, torch.full((4,), 0.5).double())


def test_the_factor_follows_each_group_an_edited_setting_and_an_edited_mask():
    model = mlp(dtype=torch.float64)
    config = [{"sparsity": 0.75, "param_filter": "0.weight", "scale_lr": 1}, {"sparsity": 0.5}]
    optimizer = sparsify(model, SGD(model.parameters(), lr=1), config)

    def factors():
        before = [layer.weight.detach().clone() for layer in model[::2]]
        for param in model.parameters():
            param.grad = torch.ones_like(param)
        optimizer.step()
        pairs = zip(before, model[::2], optimizer.masks().values(), strict=True)
        return [round((old - layer.weight)[mask].mean().item(), 9) for old, layer, mask in pairs]

    assert factors() == [4, 1]
    optimizer.sparsity_optimizer.param_groups[1]["scale_lr"] = 1
    assert factors() == [4, 2]
    mask = optimizer.state[model[0].weight]["mask"].view(-1)
    mask[mask.nonzero()[:16]] = False
    assert factors() == [8, 2]


@pytest.mark.filterwarnings("ignore::regrow.pure.SparsityWarning")
def test_a_layer_that_keeps_nothing_has_a_finite_rate():
    model, optimizer = build({"sparsity": 1.0, "scale_lr": 1})
    train(model, optimizer, 2)
    assert all(param.isfinite().all() for param in model.parameters())


@pytest.mark.parametrize("make", [Adam, torch.optim.Adam])
def test_hooks_closures_and_schedulers_see_and_set_the_users_rate(make):
    """Each of them halves the rate."""
    model, optimizer = build(RIGL, partial(make, lr=0.64))
    inner, seen = optimizer.optimizer, []
    scheduler = torch.optim.lr_scheduler.ExponentialLR(inner, 0.5)

    def halve(*_):
        (group,) = inner.param_groups
        seen.append(group["lr"])
        group["lr"] /= 2

    def closure():
        halve()
        loss_at(0, model).backward()

    inner.register_step_pre_hook(halve)
    inner.register_step_post_hook(lambda *_: (seen.append(len(inner.state_dict()["param_groups"])), scheduler.step()))
    optimizer.step(closure)
    twin = build(RIGL, partial(make, lr=0.16))
    train(*twin, 1)
    assert_same(model.state_dict(), twin[0].state_dict())
    assert (seen, scheduler.get_last_lr()) == ([0.64, 0.32, 1], [0.08])


class Counting(torch.optim.SGD):
    """Keeps two counts in its groups, as Apex's optimizers keep one, and goes on after its parent's step."""

    @torch.no_grad()
    def step(self, closure=None):
        super().step(closure)
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
            group.setdefault("in_place", torch.zeros(())).add_(1)
            for param in group["params"]:
                param.mul_(1 - group["lr"] / (group["count"] + group["in_place"]))


def test_what_an_optimizer_stores_in_its_groups_is_kept():
    torch.optim.SGD(mlp().parameters())  # from now on the parent's step runs the hooks too
    run, by_hand = (start(RIGL, partial(Counting, lr=0.1), by_hand=flag) for flag in (False, True))
    train(*run, 3)
    train_by_hand(*by_hand, 3)
    assert_same(run[0].state_dict(), by_hand[0].state_dict())
    assert [(group["count"], group["in_place"]) for group in run[1].param_groups] == [(3, 3)]


def test_named_parameters_keep_their_names():
    class Noting(torch.optim.SGD):
        def step(self):
            rates.update({name: group["lr"] for group in self.param_groups for name in group["param_names"]})

    model, rates = mlp(), {}
    sparsify(model, Noting(model.named_parameters(), lr=1), {"sparsity": 0.75, "scale_lr": 1}).step()
    assert rates == {"0.weight": 4, "0.bias": 1, "2.weight": 4, "2.bias": 1}


def test_of_an_optimizer_around_another_the_inner_one_is_scaled():
    model, optimizer = build({"sparsity": 0.75, "scale_lr": 1, "seed": 0}, partial(SharpnessAware, make=SGD))
    twin, plain = build({"sparsity": 0.75, "seed": 0}, partial(SharpnessAware, make=SGD))
    before = copy.deepcopy(model.state_dict())
    for one, its in ((model, optimizer), (twin, plain)):
        loss_at(0, one).backward()
        its.step(lambda one=one: loss_at(0, one).backward())
    for name, old in before.items():
        factor = 4 if "weight" in name else 1
        torch.testing.assert_close(model.state_dict()[name] - old, factor * (twin.state_dict()[name] - old))


class OnCopies(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})
        self.inside = torch.optim.SGD([param.detach().double() for param in self.param_groups[0]["params"]])


class Chained(torch.optim.Optimizer):
    def __init__(self, params):
        self.inside, self.defaults, self.state = [torch.optim.SGD([param]) for param in params], {}, {}

    param_groups = property(lambda self: [group for one in self.inside for group in one.param_groups])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (torch.optim.LBFGS, "LBFGS has one learning rate"),
        (EightBit, "EightBit has no 'lr'"),
        (OnCopies, "OnCopies is built around"),
        (Chained, "Chained makes its param_groups anew"),
    ],
)
def test_an_optimizer_that_cannot_be_scaled_is_refused_before_pruning(make, message):
    model = mlp()
    with pytest.raises(ValueError, match=message):
        sparsify(model, make(model.parameters()), RIGL)
    assert model[0].weight.all()


@pytest.mark.parametrize("key", ["lr", "lr_max"])
def test_an_optimizer_that_stores_what_depends_on_the_rate_is_refused(key):
    class Storing(torch.optim.SGD):
        def step(self):
            for group in self.param_groups:
                group[key] = 2 * group["lr"]

    model, optimizer = build(RIGL, partial(Storing, lr=0.1))
    with pytest.raises(ValueError, match=f"Storing writes its own '{key}'"):
        train(model, optimizer, 1)
    assert [(group["lr"], "lr_max" in group) for group in optimizer.param_groups] == [(0.1, False)]


@pytest.mark.parametrize("setting", [-0.5, 2, "yes", float("nan")])
def test_a_wrong_setting_is_named(setting):
    with pytest.raises(ValueError, match="scale_lr is .* a power in"):
        build({"sparsity": 0.5, "scale_lr": setting})
    with pytest.raises(ValueError, match="scale_lr is .* a power in"):
        pure.Recipe(pure.SGD, scale_lr=setting)


def test_without_the_wrapper_it_is_refused():
    with pytest.raises(RuntimeError, match="scale_lr .* needs the wrapper: use sparsify"):
        Static(mlp(), 0.5, scale_lr=True).step()


def test_an_interrupt_anywhere_leaves_the_groups_whole():
    model, optimizer = build({"sparsity": 0.5, "scale_lr": True}, partial(torch.optim.SGD, lr=0.01))
    step, (group,) = partial(optimizer.step, lambda: None), optimizer.param_groups
    before = dict(group)
    train(model, optimizer, 1)
    for place in range(1, interrupted(step) + 1):
        interrupted(step, place)
        assert len(optimizer.param_groups) == 1
        assert optimizer.param_groups[0] is group
    assert_same(group, before)
    before = model[0].weight.detach().clone()
    step()
    torch.testing.assert_close(before - model[0].weight, 0.01 * 2**0.5 * model[0].weight.grad)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Adam", "torch AdamW", "tensor lr"])
def test_a_compiled_step_matches_eager_and_does_not_recompile(name):
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    config = GMP if name != "torch AdamW" else RIGL  # torch's compiles again for each new rate that is no tensor
    eager, (model, optimizer) = (start(config, OPTIMIZERS[name]) for _ in range(2))
    train(*eager, 8)
    step = torch.compile(optimizer.step, backend="aot_eager")
    for number in range(8):
        with torch.compiler.set_stance("default" if number < 2 else "fail_on_recompile"):
            optimizer.zero_grad()
            loss_at(number, model).backward()
            step()
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] >= 1
    torch.testing.assert_close(model.state_dict(), eager[0].state_dict())


@pytest.mark.slow
def test_the_functional_step_agrees_also_compiled_and_in_a_sweep():
    config = {"algorithm": "gmp", "sparsity": CONFIGS["gmp"]["sparsity"], "distribution": "global", "scale_lr": True}
    model, optimizer = build(config, partial(Adam, lr=0.01), dtype=torch.float64)
    first = {name: param.detach().clone() for name, param in model.named_parameters()}
    recipe, schedule = pure.Recipe(pure.ADAM, pure.GMP, "global", scale_lr=True), optimizer.sparsity_optimizer
    params, state = pure.sparse_init(first, recipe, masks=optimizer.masks())

    def update(params, grads, state, sparsity, lr):
        return pure.sparse_update(params, grads, state, recipe, sparsity=sparsity, lr=lr)

    def loss(params, x):
        return (torch.func.functional_call(model, params, x) - x[:, :1].sin()).square().mean()

    rates = torch.tensor([0.01, 0.1], dtype=torch.float64)
    for step in range(4):
        grads = torch.func.grad(loss)(params, inputs_at(step, model))
        arguments = params, grads, state, torch.tensor(float(schedule.param_groups[0]["sparsity"](step + 1))).double()
        params, state = update(*arguments, 0.01)
    train(model, optimizer, 4)
    assert counts(optimizer)["0.weight"] < 64
    torch.testing.assert_close(params, model.state_dict())
    compiled = torch.compile(update, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(*arguments, rates[0])[0], params)
    swept = torch.func.vmap(lambda lr: update(*arguments, lr)[0])(rates)
    torch.testing.assert_close({name: both[0] for name, both in swept.items()}, params)
    with pytest.raises(ValueError, match="needs the lr"):
        pure.sparse_update(params, grads, state, recipe)
