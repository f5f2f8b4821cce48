"""A shrunk model computes the same on inputs that its example does not show, whatever the precision settings."""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

from regrow.stateful import load_shrunk, shrink
from tests.unit_networks import Net, assert_same, make, mask_units


def attention(embed, scaled_by_width=True, fused=False, **layers):
    """``embed`` makes tokens of the input. If the scale depends on the width, the heads cannot go."""

    def forward(m, x):
        tokens = embed(m, x)
        q, k, v = (layer(tokens).unflatten(-1, (-1, 2)).transpose(1, 2) for layer in (m.q, m.k, m.v))
        scale = 8 / m.q.out_features if scaled_by_width else 1.0
        if fused:
            mixed = functional.scaled_dot_product_attention(q, k, v, scale=scale)
        else:
            mixed = (q @ k.mT * scale).softmax(-1) @ v
        return m.head(m.hidden(m.out(mixed.transpose(1, 2).flatten(2)) + tokens).relu())

    torch.manual_seed(0)
    return Net(forward, **{name: nn.Linear(8, 8) for name in ("q", "k", "v", "out", "hidden", "head")}, **layers)


TOKENS = torch.ones(1, 4, dtype=torch.int64)
DUMMIES = {
    "a constant": (lambda m, x: x, torch.full((2, 4, 8), 0.5)),
    "one position": (lambda m, x: x, torch.randn(1, 1, 8)),
    "positive values only": (lambda m, x: x.log(), torch.ones(2, 4, 8)),
    "bytes": (lambda m, x: x / 64, torch.zeros(1, 4, 8, dtype=torch.uint8)),
    "equal tokens": (lambda m, x: functional.layer_norm(m.table(x), [8]), TOKENS),
    "one token": (lambda m, x: functional.layer_norm(m.table(x), [8]), TOKENS[:, :1]),
    "a bare table": (lambda m, x: 4 * m.table.weight[x], TOKENS),
    "one-hot tokens": (lambda m, x: 3.0 * functional.one_hot(x, 8), TOKENS),
    "axes that grow together": (lambda m, x: x["a"] + x["b"].view_as(x["a"]), dict.fromkeys("ab", torch.ones(1, 1, 8))),
}


@pytest.mark.parametrize("case", DUMMIES)
def test_a_dummy_example_finds_what_a_real_one_does(case):
    embed, example = DUMMIES[case]
    for scaled_by_width in (True, False):
        layers = {"table": nn.Embedding(5, 8)} if "table" in embed.__code__.co_names else {}
        report = mask_units(attention(embed, scaled_by_width, **layers), example).report()
        assert ("q" in report.units) != scaled_by_width
        assert ("not the same as masking" in report.staying.get("q.weight", "")) == scaled_by_width


@pytest.mark.parametrize("fused", [False, True])
def test_heads_stay_if_the_example_is_too_small_to_give_two_keys(fused):
    model = attention(lambda m, x: x.unflatten(1, (-1, 8)), fused=fused)
    assert "only one key" in mask_units(model, torch.randn(2, 8)).report().staying["q.weight"]
    assert_same(model, shrink(model, torch.randn(2, 8)), torch.randn(2, 32))


def test_a_loop_of_one_step_is_followed_further():
    def forward(m, x):
        state = None
        for step in x:
            state = (m.read(step) if state is None else m.read(step) + m.again(state)).tanh()
        return m.head(state)

    model = Net(forward, read=nn.Linear(3, 8), again=nn.Linear(8, 8), head=nn.Linear(8, 2))
    mask_units(model, torch.zeros(1, 2, 3))
    small = shrink(model, torch.zeros(1, 2, 3))
    assert small.again.weight.shape == (4, 4)
    assert_same(model, small, torch.randn(4, 2, 3))


def block():
    """Its hidden neurons are its own, and can always go."""
    return Net(lambda m, x: m.b(m.a(x).relu()), a=nn.Linear(4, 10), b=nn.Linear(10, 6))


def stash(module, args, output):
    module.stashed = output


def hooked():
    inner = Net(lambda m, x: m.b(m.a(x)), a=nn.Linear(6, 8), b=nn.Linear(8, 6))
    inner.a.register_forward_hook(stash)
    return inner


UNREACHED = {
    "a reader": (lambda m, h: m.extra(h), lambda: nn.Linear(6, 2)),
    "a reader of a concatenation": (lambda m, h: m.extra(torch.cat([h, h.square()], 1)), lambda: nn.Linear(12, 2)),
    "a producer": (lambda m, h: m.head(h + m.extra(h.new_ones(3))), lambda: nn.Linear(3, 6)),
    "a norm": (lambda m, h: m.head(m.extra(h)), lambda: nn.BatchNorm1d(6, affine=False)),
    "a reader behind a hook": (lambda m, h: m.extra(m.inner.a.stashed), lambda: nn.Linear(8, 2)),
}


@pytest.mark.parametrize("case", UNREACHED)
def test_a_layer_that_no_example_reaches_keeps_its_partners_units(case):
    branch, extra = UNREACHED[case]

    def forward(m, x):
        h = m.inner(m.body(x))
        return branch(m, h) if len(x) > 4 else m.head(h)

    model, x = Net(forward, body=block(), inner=hooked(), head=nn.Linear(6, 2), extra=extra()).eval(), torch.ones(2, 4)
    assert "does not reach 'extra." in mask_units(model, x).report().staying["inner.b.weight"]
    small = shrink(model, x)
    assert small.body.a.out_features == 5
    assert_same(model, small, torch.randn(5, 4))


def test_an_unused_token_holds_no_units_of_other_modules():
    embeddings = Net(lambda m, x: x, mask_token=nn.Parameter(torch.ones(1, 10)))
    assert list(mask_units(nn.Sequential(embeddings, block()), torch.ones(2, 4)).report().units) == ["1.a"]


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.parametrize("kind", ["buffer", "parameter", "attribute", "input"])
def test_a_model_may_use_a_sparse_tensor(kind, layout):
    def graph(edges):
        model = Net(lambda m, x: m.body((x[1] if kind == "input" else m.edges) @ x[0]), body=block())
        edges = edges.to_sparse(layout=layout)
        if kind == "buffer":
            model.register_buffer("edges", edges)
        elif kind != "input":
            model.edges = nn.Parameter(edges, requires_grad=False) if kind == "parameter" else edges
        return model, [torch.randn(3, 4), edges]

    model, x = graph(torch.ones(3, 3).tril())
    mask_units(model, x, param_filter="body.a.weight")
    small = shrink(model, x)
    assert small.body.a.out_features == 5
    fresh = graph(torch.ones(3, 3).tril() if kind == "attribute" else torch.eye(3))[0]
    assert_same(model, load_shrunk(fresh, small.state_dict()), x)


BACKENDS = torch.backends
OPERATORS = (BACKENDS.cuda.matmul, BACKENDS.cudnn.conv, BACKENDS.mkldnn.matmul, BACKENDS.mkldnn.conv)


@pytest.mark.parametrize(
    "settings",
    [
        [],
        [(BACKENDS.cuda.matmul, "allow_tf32", True)],
        [(BACKENDS, "fp32_precision", "tf32")],
        [(BACKENDS.mkldnn.conv, "fp32_precision", "bf16"), (BACKENDS.cudnn.rnn, "fp32_precision", "ieee")],
    ],
)
def test_reduced_precision_is_off_during_the_checks_and_then_as_it_was(settings):
    def precisions():
        return [operator.fp32_precision for operator in OPERATORS]

    model, x = make("mlp")
    seen, at_start = set(), precisions()
    model.head.register_forward_hook(lambda *_: seen.update(precisions()))
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, BACKENDS.cuda.matmul, "fp32_precision", BACKENDS.cuda.matmul.fp32_precision)
        for owner, name, value in settings:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        before = precisions()
        mask_units(model, x)
        shrink(model, x)
        assert seen == {"ieee"} and precisions() == before
    assert precisions() == at_start and BACKENDS.cudnn.allow_tf32


@pytest.mark.parametrize("case", ["autocast outside", "autocast inside", "bfloat16 weights"])
def test_sixteen_bits_round_nothing_in_the_checks(case):
    seen = set()

    def forward(m, x):
        with torch.autocast("cpu", enabled=case == "autocast inside" or torch.is_autocast_enabled("cpu")):
            seen.add((output := m.body(x)).dtype)
        return output.float()

    dtype = torch.bfloat16 if case == "bfloat16 weights" else torch.float32
    model, x = Net(forward, body=block()).to(dtype), torch.randn(2, 4, dtype=dtype)
    with torch.autocast("cpu", enabled=case == "autocast outside"):
        mask_units(model, x)
        small = shrink(model, x)
        assert seen == {torch.float32} and small.body.a.weight.dtype == dtype
        small(x)
    assert torch.bfloat16 in seen


@pytest.mark.parametrize(("kind", "layer"), [("mlp", "head"), ("cnn", "fc1"), ("unet", "up1"), ("llama", "up_proj")])
def test_layers_of_two_different_models_are_refused(kind, layer):
    model, x = make(kind)
    dense, text = copy.deepcopy(model), repr(model)
    mask_units(model, x)
    mixed = shrink(model, x).state_dict() | {name: one for name, one in dense.state_dict().items() if layer in name}
    with pytest.raises(ValueError, match="layers do not fit each other"):
        load_shrunk(dense, mixed)
    assert repr(dense) == text


def test_an_example_checks_a_model_whose_input_cannot_be_made_up():
    model, x = Net(lambda m, x: m.body(x["a"]), body=block()), {"a": torch.ones(4)}
    saved = model.state_dict() | {"body.b.weight": torch.ones(6, 7)}
    with pytest.raises(ValueError, match="layers do not fit each other"):
        load_shrunk(model, saved, x)
    with pytest.raises(ValueError, match="does not run on example. KeyError"):
        load_shrunk(model, model.state_dict(), {"b": 1})


def test_load_shrunk_leaves_a_shared_config_alone():
    model, x = make("llama")
    mask_units(model, x)
    loaded = load_shrunk(type(model)(model.config), shrink(model, x).state_dict())
    assert (model.config.num_key_value_heads, loaded.config.num_key_value_heads) == (4, 2)
    assert all(getattr(module, "config", loaded.config) is loaded.config for module in loaded.modules())
