"""What is sparse by default, along which axes, and what gets a warning."""

import copy
import pickle
import warnings

import pytest
import torch
from torch import nn

from regrow import pure
from regrow.pure import Axes, SparsityWarning
from regrow.stateful import Adam, Static, sparsify, to_functional_state
from regrow.stateful.model.catalog import describe
from tests.helpers import CONFIGS, assert_invariant, assert_same, counts, mlp, snapshot, train

pytestmark = pytest.mark.filterwarnings("error::regrow.pure.SparsityWarning")


def holding(**shapes):
    torch.manual_seed(0)
    module = nn.Module()
    for name, shape in shapes.items():
        module.register_parameter(name, nn.Parameter(torch.randn(shape)))
    return module


def the_warning(make):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        make()
    assert [(one.category, one.filename) for one in caught] == [(SparsityWarning, __file__)]
    return str(caught[0].message)


WEIGHTS = {
    "w": (4, 8),
    "query": (8, 8),
    "lora_A": (2, 8),
    "kernel": (4, 2, 3, 3),
    "w_pos": (4, 4),
    "token_proj": (4, 4),
}
OTHERS = {"g": (1, 20, 1, 1), "h": (20, 1, 1), "row": (1, 4), "cls": (1, 1, 8), "slots": (1, 5, 8), "A_log": (8, 4)}
OTHERS |= {"relative_position_bias_table": (9, 2), "rel_pos_h": (7, 4), "register_tokens": (4, 8), "u_bias": (2, 4)}


@pytest.mark.parametrize("given", [lambda model: model, nn.Module.named_parameters], ids=["module", "names"])
def test_only_weights_are_sparse_by_default(given):
    model = holding(**WEIGHTS, **OTHERS)
    model.narrow = nn.Sequential(nn.Linear(8, 1), nn.Conv2d(20, 1, 1), nn.Conv1d(1, 4, 1))
    model.tokens, model.ws = (nn.ParameterList([torch.ones(4, 4)]) for _ in range(2))
    expected = [*WEIGHTS, "narrow.0.weight", "narrow.1.weight", "narrow.2.weight", "ws.0"]
    assert list(Static(given(model), 0.5).masks()) == expected
    assert all(model.get_parameter(name).all() for name in OTHERS)


def test_torchs_layers_are_known():
    layers = [nn.LSTM(4, 8, proj_size=4, bidirectional=True), nn.GRUCell(4, 4), nn.Bilinear(4, 4, 4)]
    model = nn.ModuleList([*layers, nn.MultiheadAttention(4, 2, kdim=8, add_bias_kv=True)])
    weights = [name for name, _ in model.named_parameters() if "weight" in name]
    assert list(Static(model, None, pattern="2:4").masks()) == weights


def test_names_alone_tell_lookups():
    names = ["shared.weight", "a.relative_attention_bias.weight", "a.shared.weight", "a.q.weight"]
    assert [info.by_default for info in describe({name: torch.ones(4, 4) for name in names})] == [0, 0, 1, 1]


class Gained(nn.Sequential):
    def __init__(self, seed=0):
        super().__init__(*mlp(seed))
        self.gain = nn.Parameter(torch.linspace(1, 2, 4)[None])

    def forward(self, x):
        return super().forward(x) * self.gain


@pytest.mark.parametrize("extra", [{}, {"distribution": "erk"}, {"distribution": "global"}, {"packed": True}])
@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
def test_a_checkpoint_with_a_mask_on_a_gain_trains_on_with_it(config, extra):
    warnings.filterwarnings("ignore", "No weight is left")  # the global budget empties the head
    config, model = {**config, **extra, "init_method": "topk"}, Gained()
    optimizer = sparsify(model, Adam(model.parameters()), {**config, "param_filter": ["gain", "*.weight"]})
    train(model, optimizer, 4)
    saved = snapshot(model, optimizer)
    train(model, optimizer, 10, 4)

    fresh = Gained(1)
    resumed = sparsify(fresh, Adam(fresh.parameters()), config)
    assert "gain" not in resumed.masks()
    assert "gain" in to_functional_state(saved["optimizer"], resumed)["masks"]
    for _ in range(2):
        fresh.load_state_dict(saved["model"])
        resumed.load_state_dict(saved["optimizer"])
    fresh, resumed = copy.deepcopy((fresh, resumed)) if extra.get("packed") else (fresh, resumed)
    train(fresh, resumed, 10, 4)
    assert_same(snapshot(fresh, resumed), snapshot(model, optimizer))
    assert_invariant(fresh, resumed)


@pytest.mark.parametrize(("name", "settings"), [("gain", {"exclude": "gain"}), ("0.bias", {})])
def test_other_saved_masks_are_still_refused(name, settings):
    saved = Static(Gained(), 0.5, param_filter=[name, "*.weight"]).state_dict()
    sparsity = Static(Gained(), 0.5, **settings)
    with pytest.raises(ValueError, match=f"has a mask for '{name}'"):
        sparsity.load_state_dict(saved)
    assert list(sparsity.masks()) == ["0.weight", "2.weight"]


def experts(axes):
    model = holding(up=(2, 8, 16))
    model.sparsity_axes = {"up": axes}
    return model


def test_a_checkpoint_along_the_former_axes_opens_and_is_put_right():
    config = {"algorithm": "set", "pattern": "2:4", "update": {"freq": 1}}
    old, new = experts(Axes()), experts(Axes(stack=0, outputs=1, inputs=2))
    saved = sparsify(old, Adam(old.parameters()), config).state_dict()
    optimizer = sparsify(new, Adam(new.parameters()), config)
    new.load_state_dict(old.state_dict())
    assert "'up'" in the_warning(lambda: optimizer.load_state_dict(saved))
    assert_same(optimizer.masks(), saved["sparsity"]["masks"])
    new.up.sum().backward()
    optimizer.step()
    assert (optimizer.masks()["up"].reshape(-1, 4).sum(1) == 2).all()

    saved["sparsity"]["masks"]["up"][0, 0] = True
    with pytest.raises(ValueError, match="does not have the pattern"):
        optimizer.load_state_dict(saved)


def test_a_grouped_transposed_convolution_has_constant_fan_in():
    layer = nn.ConvTranspose2d(16, 16, 3, groups=4, bias=False)
    Static(layer, 0.5, pattern="output_groups")
    layer.weight.data = (layer.weight != 0).float()
    assert layer(torch.ones(16, 1, 1)).sum((1, 2)).tolist() == [18] * 16


def test_every_misfit_is_named():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 3, groups=8), nn.Linear(6, 4))
    model.append(nn.ConvTranspose1d(8, 8, 1, groups=4))
    with pytest.raises(ValueError, match=r"exclude=\['0.weight', '2.weight', '3.weight', '4.weight'\]"):
        Static(model, None, pattern="2:4")


def test_a_users_pattern_is_applied_to_each_layer_of_a_stack():
    class Columns(pure.Pattern):
        def arrange(self, tensor):
            return tensor.T[None], lambda arranged: arranged[0].T

    mask = Static(experts(Axes(stack=0, outputs=2, inputs=1)), 0.75, pattern=Columns()).masks()["up"]
    assert mask.all(2).sum(1).tolist() == mask.any(2).sum(1).tolist() == [2, 2]


def test_a_stack_spans_as_its_layers_do():
    model = nn.Sequential(experts(Axes(stack=0, outputs=1, inputs=2)), nn.ConvTranspose1d(8, 8, 3, groups=2))
    assert [info.span for info in describe(model)[:2]] == [2 * (8 + 16), 8 + 4 + 3]


def test_a_module_teaches_what_its_parameters_are():
    model = nn.Sequential(holding(table=(8, 4), mix=(4, 4), w=(8, 4)))
    model[0].sparsity_axes = {"table": Axes(inputs=0, outputs=1), "mix": None, "w": None}
    model.sparsity_axes = {"*.w": Axes()}
    sparsity = pickle.loads(pickle.dumps(Static(model, None, pattern="2:4")))
    masks = sparsity.masks()
    assert list(masks) == ["0.table", "0.w"]
    assert (masks["0.table"].T.reshape(-1, 4).sum(1) == 2).all()
    assert (masks["0.w"].sum(1) == 2).all()
    sparsity.load_state_dict(sparsity.state_dict())


@pytest.mark.parametrize(
    ("taught", "message"),
    [
        ({"upp": Axes()}, "'upp', which matches no parameter"),
        ({"up": (0, 1)}, "must map parameter names to a regrow.pure.Axes"),
        (Axes(), "must map parameter names"),
        ({"up": Axes(inputs=3)}, "does not fit 'up'.*does not have"),
        ({"up": Axes(groups=3)}, "does not fit 'up'.*groups"),
    ],
)
def test_bad_teaching_is_refused(taught, message):
    model = holding(up=(2, 8, 16))
    model.sparsity_axes = taught
    with pytest.raises(ValueError, match=message):
        Static(model, 0.5)
    assert model.up.all()


@pytest.mark.parametrize("arguments", [{"inputs": 0}, {"stack": -1}, {"outputs": ()}, {"inputs": [1]}, {"groups": 0}])
def test_bad_axes_are_refused(arguments):
    with pytest.raises(ValueError, match="must"):
        Axes(**arguments)


@pytest.mark.parametrize(("shape", "inputs"), [((3, 8, 4), 1), ((3, 4, 8), 2), ((8, 4), 0)])
def test_in_features_shows_the_axes(shape, inputs):
    model = holding(weight=shape)
    model.in_features, model.out_features = 8, 4
    assert (Static(model, None, pattern="1:8").masks()["weight"].sum(inputs) == 1).all()


def test_a_pattern_on_unknown_axes_warns():
    Static(holding(a=(2, 8, 8), b=(8, 8)), 0.5)
    message = the_warning(lambda: Static(holding(a=(2, 8, 8), b=(8, 8), weight=(8, 8)), None, pattern="2:4"))
    assert "of 'a', 'b' are inputs" in message
    assert "sparsity_axes" in message


def test_a_layer_left_empty_warns_before_anything_changes():
    model = mlp(sizes=(64, 256, 1024, 10))
    config = {"sparsity": 0.8, "distribution": "global", "init_method": "topk"}
    with pytest.raises(SparsityWarning, match="No weight is left in '4.weight'.*max_sparsity"):
        sparsify(model, Adam(model.parameters()), config)
    assert model[4].weight.all()
    assert "'0.weight', '2.weight'" in the_warning(lambda: Static(mlp(), 0.999))
    assert set(counts(Static(mlp(), 1.0)).values()) == {0}  # as was asked for


def test_channels_on_the_output_layer_warns():
    assert "exclude=['2.weight']" in the_warning(lambda: Static(mlp(), 0.5, pattern="channels"))
    Static(mlp(), 0.5, pattern="channels", exclude="2.weight")
    model = nn.ModuleDict({"classifier": mlp(), "body": mlp()})
    assert "exclude=['classifier.2.weight']" in the_warning(lambda: Static(model, 0.5, pattern="channels"))
    tied = nn.Sequential(nn.Embedding(4, 8), nn.Linear(8, 8), nn.Linear(8, 4))
    tied[2].weight = tied[0].weight
    Static(tied, 0.5, pattern="channels")


def test_a_filter_that_names_a_weight_outside_the_optimizer():
    model = mlp()
    for config in ({"param_filter": "2.w*"}, {"param_filter": lambda name, _: name == "2.weight"}, {"exclude": "0.*"}):
        with pytest.raises(ValueError, match="only '2.weight', outside the optimizer"):
            sparsify(model, Adam(model[0].parameters()), {"sparsity": 0.5, **config})
    sparsify(model, Adam(model[0].parameters()), {"sparsity": 0.5, "param_filter": "*.weight"})
    config = {"sparsity": 0.5, "param_filter": ["0.weight", "2.weight"]}
    assert "'2.weight', which will stay dense" in the_warning(
        lambda: sparsify(model, Adam(model[0].parameters()), config)
    )
