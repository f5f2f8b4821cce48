"""Over drawn networks and configs: padding changes no mask, and a ``prune`` that raises has changed nothing."""

import copy
import warnings

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn

from property_tests.strategies import seeds
from regrow.pure import SparsityWarning
from regrow.stateful import prune

WIDTH = 4
FEWER = settings(max_examples=settings().max_examples // 3)  # since each example runs a model many times


class Attention(nn.MultiheadAttention):
    def __init__(self):
        super().__init__(WIDTH, 2, batch_first=True)

    def forward(self, x, real):
        return x + super().forward(x, x, x, key_padding_mask=~real)[0]


class Flat(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)

    def forward(self, x, real):
        return super().forward(x.flatten(0, 1)).tanh().view_as(x)


class Convolution(nn.Conv1d):
    def __init__(self):
        super().__init__(WIDTH, WIDTH, 3, padding=1)

    def forward(self, x, real):
        return super().forward((x * real[..., None]).mT).mT


class Expert(Flat):
    def forward(self, x, real):
        chosen = x[..., 0] >= x[..., 0].masked_fill(~real, torch.nan).nanmedian(1, keepdim=True).values
        return x.index_put((chosen,), nn.Linear.forward(self, x[chosen]))


class Network(nn.Module):
    def __init__(self, kinds, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.layers = nn.ModuleList(kind() for kind in kinds)
        self.double()

    def forward(self, x, attention_mask):
        for layer in self.layers:
            x = layer(x, attention_mask.bool())
        return x


networks = st.builds(
    Network, st.lists(st.sampled_from([Attention, Flat, Convolution, Expert]), min_size=2, max_size=3), seeds
)
budgets = st.sampled_from(
    [
        {"sparsity": 0.3},
        {"sparsity": 0.6, "distribution": "global"},
        {"pattern": "2:4"},
        {"sparsity": 0.5, "pattern": "2x2"},
    ]
)


@st.composite
def configs(draw):
    """The first layer may have a config of its own, which may be one of magnitude."""
    solvers = ["wanda", "sparsegpt", "admm", "guided"]
    entries = [{**draw(budgets), "method": draw(st.sampled_from(solvers))}]
    if draw(st.booleans()):
        method = draw(st.sampled_from(["magnitude", *solvers]))
        entries.insert(0, {**draw(budgets), "method": method, "param_filter": "layers.0.*weight"})
    return entries


@FEWER
@given(
    model=networks,
    config=configs(),
    lengths=st.lists(st.integers(6, 9), min_size=2, max_size=3).map(sorted),  # as prune orders the rows
    extra=st.integers(0, 3),
    on_the_left=st.booleans(),
    by_name=st.booleans(),
)
def test_adding_padding_changes_no_mask(model, config, lengths, extra, on_the_left, by_name):
    real = torch.arange(max(lengths) + extra) < torch.tensor(lengths)[:, None]
    real = real.flip(1) if on_the_left else real
    x = torch.randn(*real.shape, WIDTH).double()
    x[~real] = 100
    without = [(row[mask][None], mask[mask][None]) for row, mask in zip(x, real, strict=True)]
    batch = {"x": x, "attention_mask": real.long()} if by_name else (x, real)

    expected = copy.deepcopy(model)
    prune(expected, config, without, progress=False)
    prune(model, config, [batch], progress=False)

    for param, other in zip(model.parameters(), expected.parameters(), strict=True):
        assert torch.equal(param != 0, other != 0)


@FEWER
@given(
    model=networks,
    config=configs(),
    failure=st.sampled_from([RuntimeError, KeyboardInterrupt, MemoryError, SparsityWarning, "NaN"]),
    data=st.data(),
)
def test_a_prune_that_raises_has_changed_nothing(model, config, failure, data):
    def fail_once_pruned(module, args):
        if all(param.all() for param in trigger.parameters() if param.dim() > 1):
            return args
        if failure == "NaN":
            return args[0] * torch.nan, args[1]
        if failure is SparsityWarning:
            warnings.warn("This is made an error.", failure, stacklevel=1)
        raise failure

    assume("2x2" not in str(config))  # blocks leave the last layer dense, and then nothing runs it again
    trigger = data.draw(st.sampled_from(list(model.layers[:-1])))
    model.layers[-1].register_forward_pre_hook(fail_once_pruned)
    model.layers.append(Flat().double())  # an output layer may stay dense, and is then not run after pruning
    before = copy.deepcopy(model.state_dict())
    batches = [(x, torch.ones(2, 8)) for x in torch.randn(2, 2, 8, WIDTH).double()]

    with warnings.catch_warnings(action="error"), pytest.raises(BaseException, match="left the model as it was"):
        prune(model, config, batches, progress=False)

    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(module.training for module in model.modules())
