"""What is sparse by default, along which axes, and what is refused."""

import copy
import pickle
import warnings

import pytest
import torch
from torch import nn

from regrow import pure
from regrow.pure import Axes, SparsityWarning
from regrow.stateful import Adam, Static, prune, sparsify, to_functional_state
from regrow.stateful.model.catalog import describe
from tests.helpers import CONFIGS, assert_invariant, assert_same, mlp, snapshot, train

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


def test_a_pattern_on_unknown_axes_is_refused():
    Static(holding(a=(2, 8, 8), b=(8, 8)), 0.5)
    Static(holding(b=(8, 8)), 0.5, pattern="2x2")  # the same along either axis
    model = holding(a=(2, 8, 8), b=(8, 8), weight=(8, 8))
    with pytest.raises(ValueError, match="of 'a', 'b' are inputs.*sparsity_axes = {'a': regrow.pure.Axes"):
        Static(model, None, pattern="2:4")
    assert model.weight.all()


class HalfRows(pure.Pattern):
    def arrange(self, tensor):
        return tensor.reshape(1, 2 * len(tensor), -1), lambda arranged: arranged.reshape(tensor.shape)


@pytest.mark.parametrize("given", [lambda model: model, nn.Module.named_parameters, nn.Module.parameters])
@pytest.mark.parametrize("pattern", ["channels", "1x64", "2x8", HalfRows()])
def test_the_output_layer_keeps_its_classes(pattern, given):
    model = mlp(sizes=(64, 64, 4))
    Static(given(model), 0.75, pattern=pattern)
    assert [int(model[index].weight.count_nonzero()) for index in (0, 2)] == [1024, 256]


@pytest.mark.parametrize("pattern", [None, "2:4", "2x4", "4x1", "output_groups"])
def test_a_fine_pattern_prunes_the_output_layer(pattern):
    assert "2.weight" in Static(mlp(sizes=(64, 64, 4)), 0.5, pattern=pattern).masks()


def test_which_layer_gives_the_outputs():
    def sparse(model):
        return list(Static(model, 0.5, pattern="channels").masks())

    named = nn.ModuleDict({"classifier": mlp(), "body": mlp()})
    assert sparse(named) == ["classifier.0.weight", "body.0.weight", "body.2.weight"]
    tied = nn.Sequential(nn.Embedding(4, 8), nn.Linear(8, 8), nn.Linear(8, 4))
    tied[2].weight = tied[0].weight
    assert sparse(tied) == ["1.weight"]
    assert sparse(nn.Linear(8, 4)) == ["weight"]
    with pytest.raises(ValueError, match="No parameter is left but '0.weight'.*full name"):
        sparse(nn.Sequential(nn.Linear(8, 4)))


def test_only_its_full_name_takes_classes_from_the_output_layer():
    model, config = mlp(), {"sparsity": 0.5, "pattern": "channels"}
    with pytest.raises(ValueError, match=r"whole classes.*exclude=\['2.weight'\]"):
        prune(model, {**config, "param_filter": "*.weight"})
    assert model[0].weight.all()
    prune(model, {**config, "param_filter": ["0.w*", "2.weight"]})
    assert model[2].weight.any(1).sum() == 2
    assert "2.weight" in Static(model, None, pattern="channels", init_method="from_zeros").masks()


def frozen(values):
    layer = nn.Linear(1, 1, bias=False) if values.dim() == 2 else nn.Conv2d(1, 1, 1, bias=False)
    layer.weight = nn.Parameter(values, requires_grad=False)
    return layer


BELL = torch.exp(-torch.arange(-3.0, 4).square() / 5)
CONSTANTS = {
    "bins": torch.linspace(0, 3, 33).view(1, 33, 1, 1),
    "blur": BELL.outer(BELL).repeat(6, 1, 1, 1),
    "edges": torch.tensor([[1.0, 0, -1], [2, 0, -2], [1, 0, -1]]).repeat(2, 3, 1, 1),
    "mean": torch.full((8, 1, 3, 3), 1 / 9),
    "colours": torch.tensor([[0.299, 0.587, 0.114], [-0.147, -0.289, 0.436], [0.615, -0.515, -0.1]]),
}


@pytest.mark.parametrize("all_frozen", [False, True])
def test_frozen_constants_stay_dense_and_a_frozen_backbone_does_not(all_frozen):
    model = nn.ModuleDict({name: frozen(values.clone()) for name, values in CONSTANTS.items()})
    model.body = mlp().requires_grad_(not all_frozen)
    model.body[0].requires_grad_(False)
    assert prune(model, 0.5)["param_filter"] == ["body.0.weight", "body.2.weight"]
    assert_same({name: model[name].weight.data for name in CONSTANTS}, CONSTANTS)
    model.sparsity_axes = {"blur.weight": Axes()}
    assert "blur.weight" in prune(model, 0.5)["param_filter"]
    assert prune(model, {"sparsity": 0.5, "param_filter": "bins.*"})["param_filter"] == ["bins.weight"]


def test_frozen_weights_in_16_bits_are_no_constants_however_sparse():
    model = mlp(sizes=(128, 128, 8), dtype=torch.bfloat16).requires_grad_(False)
    for sparsity in (0.5, 0.9, 0.97, 0.98):
        assert len(prune(model, sparsity)["param_filter"]) == 2


@pytest.mark.parametrize(
    "make",
    [
        lambda: frozen(torch.cos(torch.arange(65.0).outer(torch.arange(128.0)) / 128) * torch.hann_window(128)),
        lambda: frozen(torch.randint(-1, 2, (8, 128)) * 0.03),
        lambda: holding(features=(8, 16)).requires_grad_(False),
    ],
    ids=["waves", "ternary", "random projection"],
)
def test_a_frozen_weight_that_may_be_a_constant_is_refused(make):
    model = nn.ModuleDict({"front": make(), "body": mlp()})
    with pytest.raises(ValueError, match=r"The frozen 'front\.\w+' may hold"):
        prune(model, 0.5)
    assert model.body[0].weight.all()
    assert len(sparsify(model, Adam(model.body.parameters()), 0.5).masks()) == 2
    assert len(prune(model, {"sparsity": 0.5, "exclude": "front.*"})["init_method"]) == 2
    assert len(prune(model, {"sparsity": 0.5, "param_filter": "front.*"})["init_method"]) == 1


def test_a_checkpoint_with_masks_on_a_constant_and_the_output_layer_trains_on():
    def start(**more):
        model = mlp()
        model[1].bins = frozen(torch.arange(128.0).view(8, 16))
        return model, sparsify(model, Adam(model.parameters()), {**CONFIGS["gmp"], "pattern": "channels", **more})

    model, optimizer = start(param_filter=["0.weight", "1.bins.weight", "2.weight"])
    train(model, optimizer, 4)
    fresh, resumed = start()
    assert list(resumed.masks()) == ["0.weight"]
    fresh.load_state_dict(model.state_dict())
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    for run in ((model, optimizer), (fresh, resumed)):
        train(*run, 8, 4)
    assert_same(snapshot(fresh, resumed), snapshot(model, optimizer))


class Offset(torch.Tensor):
    """Stands for ``codes + 1``, as a quantized tensor with a zero point does."""

    def __new__(cls, codes):
        tensor = torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)
        tensor.codes = codes
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        assert operator is torch.ops.aten.detach.default
        return cls(args[0].codes)


@pytest.mark.parametrize("settings", [{}, {"param_filter": "0.weight"}])
@pytest.mark.parametrize("kind", [torch.int8, torch.int32, torch.float8_e4m3fn, "subclass", "packed into floats"])
def test_quantized_weights_are_refused(kind, settings):
    model, codes = mlp(), torch.randint(1, 9, (16, 8), dtype=torch.uint8)
    values = Offset(codes) if kind == "subclass" else codes.to(torch.bfloat16 if isinstance(kind, str) else kind)
    model[0].weight = nn.Parameter(values, requires_grad=False)
    if kind == "packed into floats":
        model[0].weight.quant_state = object()
    with pytest.raises(ValueError, match="'0.weight' are quantized"):
        prune(model, {"sparsity": 0.5, **settings})
    assert model[2].weight.all()
    assert prune(model, {"sparsity": 0.5, "exclude": "0.*"})["param_filter"] == ["2.weight"]


def test_a_filter_that_names_a_weight_outside_the_optimizer():
    model = mlp()
    for config in ({"param_filter": "2.w*"}, {"param_filter": lambda name, _: name == "2.weight"}, {"exclude": "0.*"}):
        with pytest.raises(ValueError, match="only '2.weight', outside the optimizer"):
            sparsify(model, Adam(model[0].parameters()), {"sparsity": 0.5, **config})
    sparsify(model, Adam(model[0].parameters()), {"sparsity": 0.5, "param_filter": "*.weight"})
    config = {"sparsity": 0.5, "param_filter": ["0.weight", "2.weight"]}
    with pytest.raises(ValueError, match="names '2.weight', outside the optimizer"):
        sparsify(model, Adam(model[0].parameters()), config)
    config = prune(mlp(), 0.5)
    with pytest.raises(ValueError, match="names '2.weight', outside the optimizer"):
        sparsify(model, Adam(model[0].parameters()), config)
    model = mlp()
    config = prune(model, 0.5)  # what is pruned already need not be trained
    assert list(sparsify(model, Adam(model[0].parameters()), config).masks()) == ["0.weight"]
