"""``prune`` gives each layer the statistics that whole passes through the partly pruned model would."""

import copy
import gc
import itertools
from collections import Counter

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import rnn

from regrow import pure
from regrow.pure import Solver
from regrow.pure.one_shot.solvers import SOLVERS
from regrow.stateful import prune
from regrow.stateful.host.replicas import Replicas
from regrow.stateful.model.catalog import Catalog
from regrow.stateful.pruning import calibration, replay, sums
from regrow.stateful.pruning.batches import read_batches
from regrow.stateful.pruning.weight_store import WeightStore
from tests.helpers import assert_same

pytestmark = pytest.mark.filterwarnings("error::regrow.pure.SparsityWarning")
ADMM = {"sparsity": 0.5, "method": "admm"}


def by_whole_passes(model, batches, stages, sparsity=0.5):
    """The oracle: for each stage, a list of linear layers, run the whole model with hooks and then solve them."""
    for stage in stages:
        seen = {layer: [] for layer in stage}
        hooks = [
            one.register_forward_pre_hook(lambda one, x, seen=seen: seen[one].append(x[0].clone())) for one in stage
        ]
        with torch.no_grad():
            for batch in batches:
                model(batch.clone())
            for layer, hook in zip(stage, hooks, strict=True):
                hook.remove()
                statistics = sum(map(pure.input_statistics, seen[layer]))
                layer.weight.copy_(pure.prune_admm(layer.weight, statistics, sparsity)[0])


def linears(module):
    return [one for one in module.modules() if isinstance(one, nn.Linear)]


def rows(count=3):
    return [torch.randn(24, 8, dtype=torch.float64) for _ in range(count)]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 8))

    def forward(self, x, *, scale=1.0, cache=None):
        if cache is not None:
            cache.append(x)
            x = sum(cache[-2:]) / 2
        return x + scale * self.mlp(x)


class Net(nn.Module):
    def __init__(self, between, depth=4):
        super().__init__()
        self.stem, self.blocks, self.head = (
            nn.Linear(8, 8),
            nn.ModuleList(Block() for _ in range(depth)),
            nn.Linear(8, 4),
        )
        self.between = between

    def forward(self, x):
        return self.head(self.between(self.blocks, self.stem(x.mul_(2))))


def chain(blocks, x):
    for block in blocks:
        x = block(x)
    return x


def with_keywords(blocks, x):
    scale = x.abs().mean()
    for block in blocks:
        x = block(x=x, scale=scale)
    return x


def with_a_cache(blocks, x):
    cache = []
    for block in blocks:
        x = block(x, cache=cache)
    return x + cache[0]


def in_place(blocks, x):
    for block in blocks:
        y = block(x)
        y += x
        x = y.mul_(0.5)
    return x


def with_long_skips(blocks, x):
    first = blocks[0](x)
    return blocks[3](blocks[2](blocks[1](first)) + first) * x


def backwards(blocks, x):
    return chain(blocks[::-1], x)


def with_a_branch(blocks, x):
    x = blocks[0](x)
    return chain(blocks[2:], blocks[1](x) if len(x) > 24 else x)


@pytest.mark.parametrize(
    "between", [chain, with_keywords, with_a_cache, in_place, with_long_skips, backwards, with_a_branch]
)
def test_each_block_is_fed_by_the_pruned_ones_before_it(between):
    model, batches = Net(between).double(), [*rows(), torch.randn(30, 8).double()]
    expected, untouched = copy.deepcopy(model), copy.deepcopy(batches)
    blocks = expected.blocks[:: -1 if between is backwards else 1]
    by_whole_passes(expected, batches, map(linears, [expected.stem, *blocks, expected.head]))
    prune(model, ADMM, iter(batches))
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
    assert_same(batches, untouched)


def test_blocks_that_talk_behind_the_models_back_are_run_again():
    class Counting(Block):
        def forward(self, x):
            passed.append(x)
            return super().forward(x * len(passed))

    def between(blocks, x):
        passed.clear()
        return chain(blocks, x)

    passed, model, batches = [], Net(between, 0), rows()
    model.blocks.extend(Counting() for _ in range(3))
    expected = copy.deepcopy(model.double())
    by_whole_passes(expected, batches, map(linears, [expected.stem, *expected.blocks, expected.head]))
    with pytest.warns(pure.SparsityWarning, match="running all earlier ones again"):
        prune(model, ADMM, batches)
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


@pytest.mark.parametrize("has_run", [False, True])
def test_a_value_that_a_block_leaves_behind_is_that_of_the_same_batch(has_run):
    class Leaving(Block):
        def forward(self, x):
            self.input = left["input"] = x
            return super().forward(x)

    left, batches = {}, [torch.randn(4000, 8).double() for _ in range(2)]  # so large that their sizes are alike
    for read in (lambda blocks: blocks[0].input, lambda _: left["input"]):
        model = Net(lambda blocks, x, read=read: chain(blocks, x) + read(blocks), 0)
        model.blocks.append(Leaving())
        expected = copy.deepcopy(model.double())
        by_whole_passes(expected, batches, map(linears, [expected.stem, *expected.blocks, expected.head]))
        if has_run:
            model(batches[0].clone())
        with pytest.warns(pure.SparsityWarning, match="running all earlier ones again"):
            prune(model, ADMM, [batches[0], batches[1]])
        torch.testing.assert_close(model.state_dict(), expected.state_dict())


class Cache:
    def __init__(self):
        self.layers = [[]]


class Remembering(nn.Linear):
    """Adds to its input what it has kept of earlier ones, in four ways."""

    def __init__(self):
        super().__init__(8, 8)
        self.last, self.history, self.cache = 0, [], Cache()
        self.register_buffer("total", torch.zeros(8), persistent=False)

    def forward(self, x):
        output = super().forward(x + self.last + self.total + sum(self.history) + sum(self.cache.layers[0]))
        self.last = x
        self.history.append(x)
        self.cache.layers[0].append(x)
        self.total.add_(x[0])
        return output


def test_each_batch_meets_the_model_as_it_was_given():
    model, expected = (
        nn.Sequential(cls(), nn.Tanh(), cls()).double() for cls in (Remembering, lambda: nn.Linear(8, 8))
    )
    expected.load_state_dict(model.state_dict())
    batches = rows()
    for one in (model, expected):
        prune(one, ADMM, batches)
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
    assert (model[0].last, model[0].history, model[0].cache.layers, model[0].total.any()) == (0, [], [[]], False)


def test_a_state_that_cannot_be_reset_is_refused():
    calls = []
    model = Net(lambda blocks, x: calls.append(0) or chain(blocks, x + len(calls)), 1).double()
    with pytest.raises(ValueError, match="other values when it gets the same batch again"):
        prune(model, 0.5, rows())


def test_a_loader_may_reuse_its_memory():
    def loader():
        batch = {"input": torch.empty(24, 8).double()}
        for values in batches:
            batch["input"].copy_(values)
            yield batch

    model, batches = nn.Linear(8, 8).double(), rows()
    expected = pure.prune_admm(model.weight, pure.input_statistics(torch.cat(batches)), 0.5)[0]
    prune(model, ADMM, loader())
    torch.testing.assert_close(model.weight, expected)


def test_a_packed_sequence_is_one_argument():
    class Packed(nn.Linear):
        def forward(self, packed):
            return super().forward(packed.data)

    model, packed = Packed(8, 8), rnn.pack_sequence([torch.randn(9, 8), torch.randn(12, 8)], enforce_sorted=False)
    for batches in (packed, [packed], [(packed,)]):
        torch.testing.assert_close(statistics_of(model, batches)["weight"], pure.input_statistics(packed.data))


def test_a_dict_is_one_argument_if_its_keys_are_not_the_models():
    class Whole(nn.Linear):
        def forward(self, batch):
            return super().forward(batch["x"])

    (x,) = rows(1)
    torch.testing.assert_close(statistics_of(Whole(8, 8).double(), {"x": x})["weight"], pure.input_statistics(x))
    with pytest.raises(TypeError, match="keys do not fit forward is passed as one argument"):
        prune(nn.Linear(8, 8).double(), 0.5, {"input": x, "label": x})


def test_a_shared_or_tied_weight_is_solved_once_from_all_its_uses():
    shared, tied, last = (nn.Linear(8, 8) for _ in range(3))
    tied.weight = shared.weight
    model, batches = nn.Sequential(shared, nn.Tanh(), shared, nn.Tanh(), tied, nn.ReLU(True), last).double(), rows()
    x = torch.cat(batches)
    statistics = sum(pure.input_statistics(model[:stop](x)) for stop in (0, 2, 4))
    expected = copy.deepcopy(model)
    expected[0].weight.data = pure.prune_admm(shared.weight, statistics, 0.5)[0]
    by_whole_passes(expected, batches, [[expected[-1]]])
    assert prune(model, ADMM, batches)["param_filter"] == ["0.weight", "6.weight"]
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


@pytest.mark.parametrize(
    "product",
    [
        lambda x, weight: functional.linear(input=x, weight=weight),
        lambda x, weight: x @ weight.T,
        lambda x, weight: torch.mm(x.float(), weight.t().to(torch.float32)),
    ],
)
def test_a_product_may_be_written_by_hand(product):
    class ByHand(nn.Linear):
        def forward(self, x):
            return product(x, self.weight)

    model, (batch,) = ByHand(8, 6).double(), rows(1)
    expected = pure.prune_admm(model.weight, batch.T @ batch, 0.5)[0]
    prune(model, ADMM, batch)
    torch.testing.assert_close(model.weight, expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("make", "size"),
    [
        (lambda: nn.Conv1d(4, 6, 3, stride=2, padding=2, padding_mode="circular"), (20, 4, 9)),
        (lambda: nn.Conv1d(4, 6, 3), (4, 40)),
        (lambda: nn.Conv2d(8, 6, (3, 2), padding="same", dilation=2, groups=2), (4, 8, 5, 6)),
        (lambda: nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect", groups=4), (4, 4, 5, 6)),
        (lambda: nn.Conv3d(2, 4, 2, stride=(1, 2, 1), padding=(1, 0, 1)), (4, 2, 3, 4, 3)),
        (lambda: nn.ConvTranspose1d(4, 6, 2, stride=3, padding=2), (5, 4, 9)),
        (lambda: nn.ConvTranspose2d(4, 6, (3, 2), 2, (1, 0), (1, 0), groups=2, dilation=(1, 2)), (4, 4, 5, 6)),
    ],
)
def test_the_statistics_of_a_convolution_give_the_size_of_its_outputs(make, size, monkeypatch):
    monkeypatch.setattr("regrow.stateful.model.products._PATCH_ENTRIES", 1000)
    layer, images = make().double(), torch.randn(size).double()
    nn.init.zeros_(layer.bias)
    (statistics,) = statistics_of(layer, [images]).values()
    weight = layer.weight.unflatten(0, (layer.groups, -1))
    weight = (weight.transpose(1, 2) if layer.transposed else weight).flatten(2)
    torch.testing.assert_close((weight @ statistics * weight).sum(), layer(images).square().sum())


def statistics_of(model, batches):
    found, infos = {}, [info for info in Catalog.of(model).infos.values() if info.by_default]
    note = lambda info, statistics: found.update({info.name: statistics})  # noqa: E731
    calibrated = calibration.Calibration(
        model, read_batches(model, batches), infos, [], WeightStore(model), Replicas(False)
    )
    calibrated.run(dict.fromkeys(infos, SOLVERS["admm"]), note, None)
    return found


@pytest.mark.parametrize("width", [8, 4])
def test_each_projection_of_torchs_attention_has_its_own_inputs(width):
    layer = nn.MultiheadAttention(8, 2, kdim=width, vdim=width, batch_first=True).double()
    inputs = torch.randn(3, 5, 8).double(), torch.randn(3, 7, width).double(), torch.randn(3, 7, width).double()
    found = statistics_of(layer, [inputs])
    projections = found["in_proj_weight"] if width == 8 else [found[f"{letter}_proj_weight"] for letter in "qkv"]
    torch.testing.assert_close(list(projections), list(map(pure.input_statistics, inputs)))
    heads = layer(*inputs)[0] @ torch.linalg.inv(layer.out_proj.weight.T)
    torch.testing.assert_close(found["out_proj.weight"], pure.input_statistics(heads))


@pytest.mark.parametrize("between", [chain, with_keywords, with_a_cache, in_place])
def test_a_block_runs_as_often_at_any_depth(between):
    def most_calls(depth):
        model, calls = Net(between, depth).double(), Counter()
        for module in model.modules():
            module.register_forward_hook(lambda module, *_: calls.update([module]))
        prune(model, {"sparsity": 0.5, "method": "wanda"}, rows(4))
        return max(calls.values())

    assert most_calls(2) == most_calls(10) == 2 * 4 + 3 * 2


def test_a_model_whose_very_first_call_differs_is_calibrated():
    calls, batches = itertools.count(), rows(2)
    model = nn.Sequential(Block(), Block()).double()
    expected = copy.deepcopy(model)
    model[0].register_forward_hook(lambda block, inputs, output: output * (1 if next(calls) else 1.1))
    prune(model, 0.5, batches)
    prune(expected, 0.5, batches)
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


def test_only_one_blocks_statistics_and_a_few_activations_are_held():
    held = []

    def solver(weight, statistics, *arguments):
        saved = [leaf for one in gc.get_objects() if type(one) is replay.SavedCall for leaf in one._leaves]
        matrices = [one for one in gc.get_objects() if type(one) is sums.InputSums and one.totals]
        held.append((len(matrices), sum(any(leaf.stride()) for leaf in saved)))
        return pure.prune_wanda(weight, statistics, *arguments)

    gc.collect()
    gc.freeze()
    try:
        model = nn.Sequential(nn.Sequential(*(Block() for _ in range(8)))).double()
        prune(model, {"sparsity": 0.5, "method": Solver(solver)}, rows(1))
    finally:
        gc.unfreeze()
    assert tuple(map(max, zip(*held, strict=True))) == (2, 1)
