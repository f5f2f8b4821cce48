"""What the compiled step takes, and what it refuses. Its numbers are checked in ``property_tests``."""

import math
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from regrow import pure, stateful
from regrow.stateful import RuleOptimizer, sparsify
from regrow.stateful.inplace import tensors
from regrow.stateful.optimizers.adapter import kept_entries_of
from regrow.stateful.optimizers.backends import PortableBackend
from tests.helpers import assert_invariant, assert_same, build, loss_at, snapshot, train

formula = pytest.importorskip("regrow.stateful.inplace.compiled.formula", exc_type=ImportError)

STORAGES = {"masked": 0.5, "packed": {"sparsity": 0.5, "packed": True}}


@pytest.fixture(autouse=True)
def compiled(monkeypatch):
    monkeypatch.setenv("REGROW_KERNELS", "compiled")


def without_portable():
    return mock.patch.object(PortableBackend, "run", side_effect=AssertionError("not compiled"))


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("name", ["SGD", "Adagrad", "Adam", "AdamW", "RMSprop", "Lion"])
def test_every_elementwise_rule_is_compiled_once(name, storage):
    model, optimizer = build(STORAGES[storage], getattr(stateful, name))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    loops = []
    for step in range(3):
        with without_portable():
            train(model, optimizer, step + 1, step)
        scheduler.step()
        loops.append(len(formula._libraries))
    assert loops[0] == loops[-1]


@pytest.mark.parametrize("make", [stateful.AdamW, torch.optim.AdamW])
def test_channels_last_is_compiled(make):
    model = nn.Conv2d(4, 6, 3).to(memory_format=torch.channels_last)
    optimizer = sparsify(model, make(model.parameters()), 0.5)
    with without_portable(), mock.patch.object(tensors, "mask_", side_effect=AssertionError("not compiled")):
        model(torch.randn(2, 4, 5, 5)).sum().backward()
        optimizer.step()
    assert_invariant(model, optimizer)


OPERATIONS = {
    "add": lambda x, y: torch.add(x, y, alpha=0.3) + 0.1,
    "sub": lambda x, y: torch.sub(x, y, alpha=0.3) - 0.1,
    "mul": lambda x, y: 0.3 * x * y,
    "div": lambda x, y: x / y / 0.3,
    "maximum": torch.maximum,
    "minimum": torch.minimum,
    "lerp": lambda x, y: torch.lerp(torch.lerp(x, y, weight=0.7), y, -0.2),
    "lerp by a tensor": lambda x, y: torch.lerp(x, x * x, y),
    "addcmul": lambda x, y: torch.addcmul(x, y, x, value=0.3),
    "addcdiv": lambda x, y: torch.addcdiv(x, y, x, value=0.3),
    "rsqrt": lambda x, y: x.abs().rsqrt() + y.neg().reciprocal(),
    "sign": lambda x, y: x.sign(),
    "clamp": lambda x, y: x.clamp(-0.3, 0.4) + torch.clip(y, min=0.1) + x.clamp_max(max=0.2),
    "clamp by a tensor": torch.clamp_min,
    "square": lambda x, y: x**2 + y.square() + torch.pow(x, 2.0),
    "a number first": lambda x, y: (0.3 - x) + 0.7 / y,
    "sqrt": lambda x, y: x.sqrt(),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation_rounds_as_torchs_does(name):
    special = torch.tensor([math.nan, math.inf, -math.inf, 0.0, 1e-42, 0.5, -1.0])
    x, y = torch.cat([torch.randn(1000, 2), torch.cartesian_prod(special, special)]).T.contiguous()
    param = nn.Parameter(x.clone())
    param.grad = y
    rule = pure.Rule(lambda _: {}, lambda param, grad, state: (OPERATIONS[name](param, grad), state), ())
    with without_portable():
        RuleOptimizer([param], rule).step()
    last_bit = 2**-23 if name == "sqrt" else 0  # MKL's square root is not always the nearest
    torch.testing.assert_close(param, OPERATIONS[name](x, y), rtol=last_bit, atol=0, equal_nan=True)


@pytest.mark.parametrize("storage", STORAGES)
def test_autograd_notices_what_a_step_writes(storage):
    model, optimizer = build(STORAGES[storage])
    loss = loss_at(0, model)
    loss.backward(retain_graph=True)
    moments = [state["exp_avg"] for state in optimizer.optimizer.state.values()]
    before = [moment._version for moment in moments]
    optimizer.step()
    assert all(moment._version > version for moment, version in zip(moments, before, strict=True))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def lazily_negated(tensor):
    return torch._neg_view(-tensor)


@pytest.mark.parametrize("kernels", ["compiled", "portable"])
@pytest.mark.parametrize("packed", [False, True, None], ids=["masked", "packed", "torch's"])
@pytest.mark.parametrize("lazy", ["weight", "gradient", "moment", "zero gradient"])
def test_a_step_reads_lazy_tensors_by_their_values(lazy, packed, kernels, monkeypatch):
    def run(negated, zeros):
        torch.manual_seed(0)
        model = nn.Linear(6, 5)
        if lazy == "weight":
            model.weight = nn.Parameter(negated(model.weight.detach()))
        inner = (torch.optim if packed is None else stateful).Adam(model.parameters(), lr=0.1)
        config = {"algorithm": "rigl", "sparsity": 0.5, "update": {"freq": 2}, "packed": bool(packed)}
        optimizer = sparsify(model, inner, config)
        for step in range(3):
            for param in model.parameters():
                grad = torch.randn(param.shape)
                param.grad = {"gradient": negated(grad), "zero gradient": zeros(grad.shape)}.get(lazy, grad)
                if lazy == "moment" and step:
                    inner.state[param]["exp_avg"] = negated(inner.state[param]["exp_avg"].resolve_neg())
            optimizer.step()
        return [param.detach().resolve_neg() for param in model.parameters()]

    monkeypatch.setenv("REGROW_KERNELS", kernels)
    torch.testing.assert_close(run(lazily_negated, torch._efficientzerotensor), run(torch.clone, torch.zeros))


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_a_lazy_conjugate_is_masked(dtype):
    for mask_it in (tensors.mask_one_, lambda values, mask: tensors.mask_([values], mask)):
        values = torch.tensor([1 + 2j, 3 + 4j], dtype=dtype).conj()
        mask_it(values, torch.tensor([True, False]))
        assert values.resolve_conj().tolist() == [1 - 2j, 0]


def test_autograd_notices_masking():
    first, second, mask = torch.ones(3), torch.ones(3), torch.tensor([True, False, True])
    tensors.mask_one_(first, mask)
    tensors.mask_each_([[second]], [mask])
    assert (first._version, second._version) == (1, 1)


@pytest.mark.parametrize("kernels", ["compiled", "portable"])
@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("corrupt", [lambda x: x[1:], lambda x: torch.cat([x, x]), lambda x: x.new_zeros(())])
def test_a_moment_of_a_wrong_shape_is_refused_before_anything_changes(kernels, storage, corrupt, monkeypatch):
    monkeypatch.setenv("REGROW_KERNELS", kernels)
    model, optimizer = build(STORAGES[storage])
    train(model, optimizer, 1)
    before, state = snapshot(model, optimizer), optimizer.optimizer.state[model[2].weight]
    with mock.patch.dict(state, exp_avg_sq=corrupt(state["exp_avg_sq"])), pytest.raises(ValueError, match="has shape"):
        optimizer.step()
    assert_same(snapshot(model, optimizer), before)


@pytest.mark.parametrize(("index", "value"), [(0, -1), (-1, 64), (5, 2**31 - 1), (5, 0)])
def test_corrupt_positions_are_refused(index, value):
    model, optimizer = build(STORAGES["packed"])
    train(model, optimizer, 1)
    before = [model[layer].weight.clone() for layer in (0, 2)]
    kept_entries_of(optimizer.optimizer).packed_at[id(model[2].weight)][index] = value
    with pytest.raises(ValueError, match="positions of packed moments"):
        optimizer.step()
    assert_same([model[layer].weight for layer in (0, 2)], before)


@pytest.mark.parametrize("shorter", [0, 1])
def test_a_mask_of_another_size_is_refused(shorter):
    values, mask = torch.ones(100 - shorter), torch.zeros(99 + shorter, dtype=torch.bool)
    for call in (partial(tensors.mask_one_, values, mask), partial(tensors.mask_each_, [[values]], [mask])):
        with pytest.raises(RuntimeError, match="must match"):
            call()
    assert values.all()


def test_a_moment_of_another_dtype_is_left_to_torch(monkeypatch):
    def run():
        model, optimizer = build(0.5)
        state = optimizer.optimizer.state[model[0].bias]
        state["exp_avg_sq"] = state["exp_avg_sq"].half()
        train(model, optimizer, 2)
        return snapshot(model, optimizer)

    result = run()
    monkeypatch.setenv("REGROW_KERNELS", "portable")
    assert_same(result, run())


def test_parameters_that_share_memory_step_in_turn():
    weight = torch.zeros(1 << 18)
    params = [nn.Parameter(weight), nn.Parameter(weight)]
    for param in params:
        param.grad = torch.ones_like(weight)
    optimizer = stateful.SGD(params, lr=1)
    torch.set_num_threads(2)
    try:
        for _ in range(50):
            optimizer.step()
    finally:
        torch.set_num_threads(1)
    assert (weight == -100).all()


def test_a_mode_that_watches_torchs_operations_sees_masking():
    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            written.extend(args[:1] if function.__name__.startswith("mul_.") else ())
            return function(*args, **kwargs or {})

    written = []
    with Watching():
        tensors.mask_one_(torch.ones(2), torch.tensor([True, False]))
    assert len(written) == 1
