"""The default method: what it gathers, against whole passes with hooks, and what it gains."""

import copy
import errno

import pytest
import torch
from torch import nn
from torch.nn import functional

from regrow import pure
from regrow.pure import Solver
from regrow.pure.one_shot import guidance
from regrow.stateful import prune
from regrow.stateful.pruning import importance, tensor_file
from tests.helpers import assert_same

pytestmark = pytest.mark.filterwarnings("error::regrow.pure.SparsityWarning")


def statistics_of(model, batches, **config):
    """Prune, and return each layer's statistics, in the order in which they were solved."""
    found = []

    def solver(weight, statistics, *arguments):
        found.append(statistics)
        return pure.prune_guided(weight, statistics, *arguments)

    prune(model, {"sparsity": 0.5, "method": Solver(solver, guided=True), **config}, batches, progress=False)
    return found


class Block(nn.Module):
    def __init__(self, add):
        super().__init__()
        self.up, self.down, self.add = nn.Linear(8, 12), nn.Linear(12, 8), add

    def forward(self, x):
        return self.add(x, self.down(self.up(x).tanh()))


class Classifier(nn.Module):
    def __init__(self, add):
        super().__init__()
        self.blocks, self.head = nn.Sequential(Block(add), Block(add)), nn.Linear(8, 5)

    def forward(self, x):
        return {"logits": self.head(self.blocks(x))}


def seen_by(model, name, x, residual):
    """A layer's inputs, its outputs or their block's, and the gradient of its outputs."""
    seen, layer = {}, model.get_submodule(name)
    whole = model.get_submodule(name.removesuffix(".down")) if residual else layer

    def note(_, args, output):
        seen["inputs"] = args[0].detach().clone()
        output = output.clone()  # a hook on a view is lost if the view is written to
        output.register_hook(lambda gradient: seen.update(gradient=gradient))
        return output

    with layer.register_forward_hook(note), whole.register_forward_hook(lambda *call: seen.update(out=call[2].clone())):
        logits = model(x)["logits"]
    logits.backward(guidance.output_direction(logits.detach().flatten(0, 1), True).view_as(logits))
    return [seen[key].detach().flatten(0, 1) for key in ("inputs", "out", "gradient")]


ADDS = {
    "plain": lambda x, y: x + y,
    "in place": lambda x, y: y.add_(x),
    "after views": lambda x, y: (functional.dropout(y.transpose(0, 1), 0.5, False) + x.transpose(0, 1)).transpose(0, 1),
    "no sum": lambda x, y: x + y.tanh(),
}


@pytest.mark.parametrize("add", ADDS)
@pytest.mark.parametrize("frozen", [False, True])
def test_each_layer_is_aimed_at_the_dense_outputs_with_weighted_samples(add, frozen):
    dense, x = Classifier(ADDS[add]).double(), torch.randn(10, 4, 8).double()
    model, expected = copy.deepcopy(dense).requires_grad_(not frozen), copy.deepcopy(dense)
    names = [name for name, module in dense.named_modules() if isinstance(module, nn.Linear)]
    for name, found in zip(names, statistics_of(model, x.split(4)), strict=True):
        _, target, gradient = seen_by(dense, name, x, add != "no sum")
        inputs, outputs, _ = seen_by(expected, name, x, add != "no sum")
        norms = gradient.norm(dim=1, keepdim=True)
        weighted = inputs * (0.25 + 0.75 * norms / norms.mean())
        errors = guidance.errors_to_make_up(target, outputs, target.mean(0))
        sums = inputs.T @ weighted, errors.T @ weighted, inputs[30:].T @ weighted[30:], errors[30:].T @ weighted[30:]
        torch.testing.assert_close(tuple(found), (*sums, gradient.square().sum(0) * (name != "head")))
        assert errors.any() == (name != "blocks.0.up")
        expected.get_submodule(name).weight.data = model.get_submodule(name).weight.data
    assert all(param.grad is None for param in model.parameters())


def test_a_sum_between_the_blocks_counts_too():
    class Outside(nn.Sequential):
        def forward(self, x):
            for layer in self:
                x = x + layer(x)
            return x

    class Inside(nn.Linear):
        def forward(self, x):
            return x + super().forward(x)

    model, expected = Outside(nn.Linear(8, 8), nn.Linear(8, 8)), nn.Sequential(Inside(8, 8), Inside(8, 8))
    expected.load_state_dict(model.state_dict())
    x = torch.randn(40, 8)
    torch.testing.assert_close(statistics_of(model, x), statistics_of(expected, x))


@pytest.mark.parametrize(
    ("make", "size"),
    [
        (lambda: nn.Conv1d(4, 6, 3, stride=2, padding=2), (12, 4, 9)),
        (lambda: nn.Conv1d(4, 6, 3), (4, 80)),
        (lambda: nn.Conv2d(4, 6, (3, 2), padding="same", dilation=2, groups=2), (4, 4, 5, 6)),
        (lambda: nn.ConvTranspose2d(4, 6, (3, 2), 2, (1, 0), (1, 0), groups=2, dilation=(1, 2)), (4, 4, 5, 6)),
    ],
)
def test_the_errors_of_a_convolution_belong_to_its_patches(make, size, monkeypatch):
    """If earlier pruning scales the inputs by 0.9, the errors are a ninth of the outputs."""
    monkeypatch.setattr("regrow.stateful.model.products._PATCH_ENTRIES", 1000)
    monkeypatch.setattr("regrow.stateful.pruning.sums.errors_to_make_up", lambda dense, present, mean: dense - present)
    layer = make()
    model = nn.Sequential((nn.Conv1d, nn.Conv2d)[layer.weight.dim() - 3](4, 4, 1, bias=False), layer).double()
    weight = layer.weight.detach().clone().unflatten(0, (layer.groups, -1))
    weight = (weight.transpose(1, 2) if layer.transposed else weight).flatten(2).squeeze(0)
    scaling = Solver(lambda weight, *_: (0.9 * weight, weight != 0))
    found = []
    recording = Solver(lambda weight, statistics, *_: found.append(statistics) or (weight, weight != 0), guided=True)
    config = [{"sparsity": 0.5, "method": scaling, "param_filter": "0.weight"}, {"sparsity": 0.5, "method": recording}]
    prune(model, config, torch.randn(size).double())
    torch.testing.assert_close(9 * found[0].errors, weight @ found[0].inputs)
    torch.testing.assert_close(9 * found[0].held_out_errors, weight @ found[0].held_out_inputs)


def test_layers_that_read_one_input_share_a_pass_and_a_block_runs_as_often_at_any_depth():
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.up, self.down = (nn.Linear(8, 8) for _ in range(3))

        def forward(self, x):
            calls.append(self)
            return x + self.down(self.gate(x).sigmoid() * self.up(x))

    for depth in (2, 6):
        calls, model = [], nn.Sequential(*(Gated() for _ in range(depth)))
        prune(model, 0.5, torch.randn(4, 16, 8).unbind())
        assert max(map(calls.count, model)) == 4 * (1 + 1 + 2 + 1) + 3 * 2  # backward, dense, two stages, and onward


class Tail(nn.Sequential):
    def __init__(self, end):
        torch.manual_seed(0)
        super().__init__(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
        self.end = end

    def forward(self, x):
        return self.end(super().forward(x))


@pytest.mark.parametrize(
    "end",
    [torch.Tensor.detach, lambda y: y.argmax(1), lambda y: None, lambda y: y.numpy(), lambda y: y * 0],
    ids=["detached", "classes", "nothing", "NumPy", "zero"],
)
def test_an_output_without_a_gradient_makes_all_samples_count_alike(end):
    x = torch.randn(40, 8)
    first, second = statistics_of(Tail(end), x)
    torch.testing.assert_close(first.inputs, x.T @ x)
    assert second.errors.any() and not first.gradients.any()


def test_an_added_mask_of_minus_infinity_is_no_error():
    mask = torch.where(torch.eye(40, 8) > 0, -torch.inf, 0)
    model = Tail(lambda y: {"logits": y + mask})
    second = statistics_of(model, torch.randn(40, 8))[1]
    assert second.errors.any() and all(param.isfinite().all() for param in model.parameters())


def test_the_callers_mode_and_the_place_of_saved_activations_change_nothing(monkeypatch):
    x = torch.randn(40, 8)
    expected = statistics_of(Tail(torch.sin), x)
    assert expected[0].gradients.all()
    model = Tail(torch.sin)
    with torch.inference_mode():
        assert_same(statistics_of(model, x), expected)
    monkeypatch.setattr(importance, "_SAVED_IN_MEMORY", 0)
    assert_same(statistics_of(Tail(lambda y: y.T.sin().T), x), expected)


def test_a_buffer_that_the_backward_pass_has_seen_keeps_no_graph():
    model = Tail(lambda y: model.total.add_(y[0]) + y)
    model.register_buffer("total", torch.zeros(8))
    prune(model, 0.5, torch.randn(40, 8))
    assert not model.total.requires_grad and not model.total.any()


def test_a_disk_that_is_too_full_for_the_dense_outputs_changes_nothing(monkeypatch):
    def put(self, tensor):
        if tensor.shape == (40, 8) and not model[0].weight.all():
            raise OSError(errno.ENOSPC, "No space left on device")
        return original(self, tensor)

    original, model = tensor_file.TensorFile.put, Tail(torch.sin)
    monkeypatch.setattr(tensor_file.TensorFile, "put", put)
    with pytest.raises(OSError, match="No space"):
        prune(model, 0.5, torch.randn(40, 8))
    assert_same(model.state_dict(), Tail(torch.sin).state_dict())


def test_batch_norms_give_their_dense_mean_and_deviation_again():
    def stage(inputs):
        return nn.Conv2d(inputs, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(True)

    dense, x = nn.Sequential(nn.BatchNorm2d(3), *stage(3), nn.Sequential(*stage(8))), torch.randn(16, 3, 8, 8) + 1
    dense(x)
    model = copy.deepcopy(dense.eval())
    prune(model, 0.8, x.split(6))
    assert_same(model[0].state_dict(), dense[0].state_dict())
    for part in (lambda one: one[:3], lambda one: nn.Sequential(one[:4], one[4][:2])):
        found, expected = (torch.std_mean(part(one)(x), (0, 2, 3)) for one in (model, dense))
        torch.testing.assert_close(found, expected, atol=2e-3, rtol=2e-3)


def test_samples_that_a_router_has_exchanged_count_as_no_error():
    dense = torch.randn(6, 64) + 5
    present = dense[[0, 1, 3, 2, 4, 5]] + 0.1
    errors = guidance.errors_to_make_up(dense, present, torch.full((64,), 5.0))
    torch.testing.assert_close(errors.mean(1), torch.tensor([-0.1, -0.1, 0, 0, -0.1, -0.1]))


def test_the_direction_for_logits_has_length_one_and_moves_the_likely_classes():
    logits = torch.tensor([9.0, 1.0, -5.0, -torch.inf]) + 0.1 * torch.randn(500, 4)
    direction = guidance.output_direction(logits, True)
    torch.testing.assert_close(direction.norm(dim=1), torch.ones(500))
    torch.testing.assert_close(direction.sum(1), torch.zeros(500), atol=0.02, rtol=0)
    first, second, third, impossible = direction.abs().mean(0)
    assert min(first, second) > 4 * third > impossible == 0
    assert 0.4 < (direction[:, 1] > 0).float().mean() < 0.6


def test_an_input_that_the_samples_hardly_show_gets_no_huge_weight():
    weight, x, e = torch.randn(4, 16), torch.randn(40, 16), torch.randn(40, 4)
    x[:, 0] = 1e-3 * e.sum(1)
    statistics = pure.GuidedStatistics(x.T @ x, e.T @ x, x[30:].T @ x[30:], e[30:].T @ x[30:], torch.zeros(4))
    assert pure.prune_guided(weight, statistics, 0.2)[0].abs().max() < 2 * weight.abs().max()


@pytest.mark.parametrize(("noise", "samples"), [(0.0, 400), (3.0, 48)])
def test_errors_are_made_up_only_as_far_as_held_out_samples_bear_that_out(noise, samples):
    """With no noise the errors are a linear function of the inputs. Mere noise, on few samples, must be ignored."""
    weight, x, test = torch.randn(16, 32), torch.randn(samples, 32), torch.randn(500, 32)
    wanted = weight if noise else 1.3 * weight

    def error(e):
        held = slice(-samples // 4, None)
        statistics = pure.GuidedStatistics(x.T @ x, e.T @ x, x[held].T @ x[held], e[held].T @ x[held], torch.zeros(16))
        return (test @ (pure.prune_guided(weight, statistics, 0.3)[0] - wanted).T).norm()

    errors = x @ (wanted - weight).T + noise * torch.randn(samples, 16)
    assert error(errors) < (1.1 if noise else 0.6) * error(0 * errors)


def test_rows_whose_outputs_matter_keep_more_weights():
    weight, x = torch.randn(2, 200), torch.randn(300, 200)
    none = torch.zeros(2, 200)
    statistics = pure.GuidedStatistics(x.T @ x, none, 0 * x.T @ x, none, torch.tensor([1.0, 0.0]))
    first, second = pure.prune_guided(weight, statistics, 0.5)[1].sum(1)
    assert first > 120 and second > 50


def test_statistics_of_another_kind_or_shape_are_refused():
    weight, inputs = torch.randn(4, 8), torch.eye(8)
    with pytest.raises(TypeError, match="GuidedStatistics"):
        pure.prune_guided(weight, inputs, 0.5)
    with pytest.raises(ValueError, match=r"statistics.errors has shape \(8, 4\), but this weight needs \(4, 8\)"):
        pure.prune_guided(weight, pure.GuidedStatistics(inputs, weight.T, inputs, weight, torch.ones(4)), 0.5)
    with pytest.raises(ValueError, match="both diagonal and guided"):
        Solver(pure.prune_guided, diagonal=True, guided=True)
