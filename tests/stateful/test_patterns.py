import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from regrow import pure
from regrow.stateful import Adam, Static, sparsify
from tests.helpers import CONFIGS, build, counts, inputs_at, train

TWO_OF_FOUR = [{**config, "sparsity": None, "pattern": "2:4"} for config in CONFIGS.values()]


@pytest.mark.parametrize("config", TWO_OF_FOUR, ids=CONFIGS)
@pytest.mark.parametrize(
    ("make", "shape", "inputs"),
    [
        (lambda: nn.Linear(8, 6), (5, 8), 1),
        (lambda: nn.Conv2d(8, 6, 3).to(memory_format=torch.channels_last), (2, 8, 5, 5), 1),
        (lambda: nn.ConvTranspose1d(8, 6, 3), (2, 8, 5), 0),
        (lambda: Conv1D(nf=6, nx=8), (5, 8), 0),
    ],
)
def test_n_of_m_follows_the_inputs(config, make, shape, inputs):
    layer = make()
    optimizer = sparsify(layer, Adam(layer.parameters()), config)
    for _ in range(4):
        optimizer.zero_grad()
        layer(torch.randn(shape)).square().sum().backward()
        optimizer.step()
    mask = optimizer.masks()["weight"]
    assert (mask.movedim(inputs, -1).reshape(-1, 4).sum(1) == 2).all()
    assert not layer.weight[~mask].any()


def test_a_layer_whose_inputs_do_not_divide_is_named():
    model = nn.Sequential(nn.Linear(8, 6), nn.Linear(6, 4))
    with pytest.raises(ValueError, match=r"'1.weight', whose shape is \(4, 6\).*exclude"):
        Static(model, 0.5, pattern="2:4")
    assert list(Static(model, 0.5, pattern="2:4", exclude="1.weight").masks()) == ["0.weight"]


@pytest.mark.parametrize("config", TWO_OF_FOUR, ids=CONFIGS)
def test_two_of_four_survives_torchs_semi_structured_format(config):
    """The kernels need a GPU, but the compression that feeds them runs anywhere, and loses any other layout."""
    from torch.sparse import _semi_structured_conversions as cutlass

    model, optimizer = build(config, sizes=(64, 32, 32))
    train(model, optimizer, 7)
    x = inputs_at(0, model)
    weight = model[0].weight.detach().half()
    values, meta = cutlass.sparse_semi_structured_from_dense_cutlass(weight)
    assert values.numel() == weight.numel() // 2
    restored = cutlass.sparse_semi_structured_to_dense_cutlass(values, meta)
    assert torch.equal(x @ restored.float().T, x @ weight.float().T)


def test_units_rank_by_their_mean_and_counts_round_to_units():
    layer = nn.Linear(4, 4)
    layer.weight.data = torch.tensor([[9.0, 1, 4, 4], [1, 1, 4, 4], [2, 2, 1, 1], [2, 2, 1, 1]])
    assert Static(layer, 0.7, pattern="2x2", init_method="topk").masks()["weight"].nonzero().tolist() == [
        [0, 2],
        [0, 3],
        [1, 2],
        [1, 3],
    ]


def test_a_global_budget_over_channels_counts_weights():
    model = nn.Sequential(nn.Linear(10, 4), nn.Linear(4, 5))
    model[0].weight.data = torch.tensor([9.0, 7, 2, 1])[:, None].repeat(1, 10)
    model[1].weight.data = torch.tensor([8.0, 6, 5, 4, 3])[:, None].repeat(1, 4)
    sparsity = Static(
        model,
        0.45,
        pattern="channels",
        distribution="global",
        init_method="topk",
        param_filter=["0.weight", "1.weight"],
    )
    assert counts(sparsity) == {"0.weight": 20, "1.weight": 12}  # the nearest whole channels to 33 of 60


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"pattern": {"0.weight": "2/4"}}, "must be one of"),
        ({"pattern": {"0.weight": pure.Units()}}, "needs a whole model"),
        ({"names": "0.weight"}, r"must be a list of names: \['0.weight'\]"),
    ],
)
def test_a_recipe_refuses_bad_patterns_and_names(settings, message):
    with pytest.raises(ValueError, match=message):
        pure.Recipe(pure.SGD, **settings)
