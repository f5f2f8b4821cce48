"""``recover``: distillation that keeps zeros, and never ends worse than it began."""

import copy
import itertools
import math

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from regrow import SparsityWarning, prune, recover, shrink, sparsify, to_sparse_layers
from regrow.pure.recovery import schedule
from regrow.pure.recovery.loss import output_error, relative_error, target_size
from tests.interrupts import interrupted
from tests.stacks.ranks import on_ranks, rank

pytestmark = pytest.mark.filterwarnings("error::regrow.pure.SparsityWarning")


def pair(config=0.6, outputs=4, dtype=torch.float32):
    """A pruned model, and its teacher."""
    torch.manual_seed(0)
    layers = [nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(), nn.Linear(32, outputs)]
    teacher = nn.Sequential(*layers).to(dtype)
    model = copy.deepcopy(teacher)
    prune(model, config)
    return model, teacher


def data(count=10, dtype=torch.float32):
    return list(torch.randn(count, 32, 8).to(dtype))


def run(model, teacher, batches=None, steps=10, **options):
    return recover(model, teacher, data() if batches is None else batches, steps, progress=False, **options)


def snapshot(model):
    return copy.deepcopy(model.state_dict())


def changed(model, before):
    return [name for name, value in model.state_dict().items() if not value.equal(before[name])]


@torch.no_grad()
def error_of(model, teacher, inputs):
    output, target = copy.deepcopy(model).eval()(inputs), copy.deepcopy(teacher).eval()(inputs)
    return float((output - target).square().sum() / target.square().sum())


class Then(nn.Module):
    """A model whose output goes through ``function``."""

    def __init__(self, model, function):
        super().__init__()
        self.model, self.function = model, function

    def forward(self, x):
        return self.function(self.model(x))


@pytest.mark.parametrize("outputs", [1, 4])
@pytest.mark.parametrize("config", [0.6, {"pattern": "2:4"}])
def test_the_loss_falls_and_only_kept_weights_change(config, outputs):
    model, teacher = pair(config, outputs)
    model[4].bias.requires_grad_(False)
    model[0].weight.grad = torch.ones(32, 8)
    model[3].eval()
    batches = data()
    held_out = torch.cat([batches[4], batches[9]])
    before, of_teacher, generator = snapshot(model), snapshot(teacher), torch.get_rng_state()
    loss_before = error_of(model, teacher, held_out)
    result = run(model, teacher, batches, 30)
    assert result == pytest.approx((loss_before, error_of(model, teacher, held_out), 30), rel=1e-4)
    assert result.loss_after < 0.95 * result.loss_before
    assert changed(model, before) == ["0.weight", "0.bias", "1.weight", "4.weight"]
    assert all((value == 0).equal(before[name] == 0) for name, value in model.state_dict().items())
    assert changed(teacher, of_teacher) == []
    assert [layer.training for layer in (*model, *teacher)] == [True] * 3 + [False] + [True] * 6
    assert [param.grad is None for param in model.parameters()] == [False] + [True] * 5
    assert model[0].weight.grad.eq(1).all()
    assert torch.get_rng_state().equal(generator)


@pytest.mark.parametrize(("held_out_input", "is_unchanged"), [([1.0, 0.0], True), ([1.0, 0.01], False)])
def test_it_ends_with_the_best_weights_that_it_saw(held_out_input, is_unchanged):
    """Training raises the kept weight without end. On the held-out batch it should fall, or rise only a little."""
    model, teacher = nn.Linear(2, 1, bias=False), nn.Linear(2, 1, bias=False)
    model.weight.data, teacher.weight.data = torch.tensor([[1.0, 0.0]]), torch.tensor([[0.999, 1.0]])
    batches = [torch.ones(1, 2), torch.tensor([held_out_input])]
    result = run(model, teacher, batches, 32)
    assert result.step == (0 if is_unchanged else 8)
    assert (model.weight[0, 0] == 1) == is_unchanged
    assert result.loss_after == pytest.approx(error_of(model, teacher, batches[1]))


def test_pruned_units_stay_removable_and_the_shrunk_model_recovers_too():
    example = torch.randn(2, 8)
    model, teacher = pair({"sparsity": 0.5, "pattern": "units", "example": example, "method": "magnitude"})
    small = shrink(model, example)
    assert [run(one, teacher).step for one in (model, small)] == [10, 10]
    assert shrink(model, example)[0].out_features == 16


def test_sparse_layers_learn_what_masked_ones_do():
    (masked, teacher), (sparse, _), batches = pair(), pair(), data()
    to_sparse_layers(sparse, force=True)
    assert sparse[0].values.numel() < 128
    assert run(sparse, teacher, batches) == pytest.approx(run(masked, teacher, batches), rel=1e-4)


@pytest.mark.parametrize("config", [{}, {"algorithm": "rigl", "update": {"freq": 1}}, {"algorithm": "ste"}])
def test_a_model_under_sparsify_trains_on_from_the_recovered_weights(config):
    _, teacher = pair()
    model = copy.deepcopy(teacher)
    optimizer = sparsify(model, torch.optim.SGD(model.parameters(), lr=1e-9), {"sparsity": 0.6, **config})
    assert run(model, teacher).step == 10
    recovered = model[0].weight.detach().clone()
    assert (recovered != 0).equal(optimizer.masks()["0.weight"])
    model(torch.randn(4, 8)).sum().backward()
    optimizer.step()
    kept = (recovered != 0) & optimizer.masks()["0.weight"]
    torch.testing.assert_close(model[0].weight[kept], recovered[kept])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_small_updates_add_up_in_narrow_weights(dtype):
    batches = data()
    expected = run(*pair(), batches, 40)
    model, teacher = pair(dtype=dtype)
    found = run(model, teacher, [batch.to(dtype) for batch in batches], 40)
    assert found == pytest.approx(expected, rel=0.02)
    assert {param.dtype for param in model.parameters()} == {dtype}


def test_the_size_of_the_outputs_does_not_matter():
    batches = data()
    expected = run(*pair(), batches)
    found = run(*(Then(one, lambda y: y + 1000) for one in pair()), batches)
    assert found.loss_after / found.loss_before == pytest.approx(expected.loss_after / expected.loss_before, rel=0.01)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_mode_does_not_matter(context):
    batches = data()
    expected = run(*pair(), batches)
    model, teacher = pair()
    with context():
        assert run(model, teacher, [batch.clone() for batch in batches]) == pytest.approx(expected, rel=0.02)


def test_checkpointed_activations_give_the_same_result():
    batches, (model, teacher) = data(), pair()
    layer = model[0].forward
    model[0].forward = lambda x: checkpoint(layer, x, use_reentrant=False)
    assert run(model, teacher, batches) == run(*pair(), batches)


def test_a_recurrent_layer_trains_without_its_dropout_and_keeps_it():
    batches, results = data(3), []
    for dropout in (0.0, 0.9):
        torch.manual_seed(0)
        teacher = nn.LSTM(8, 4, 2, dropout=dropout)
        model = copy.deepcopy(teacher)
        prune(model, 0.5)
        results.append(run(model, teacher, batches, 3))
        assert model.dropout == dropout
    assert results[0] == results[1]
    assert results[0].step == 3


def test_a_layer_that_the_teacher_shares_stays():
    model, teacher = pair()
    model[4] = teacher[4]
    before = snapshot(model)
    run(model, teacher)
    assert changed(model, before) == ["0.weight", "0.bias", "1.weight"]


class OneLength(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.layer, self.positions = nn.Linear(8, outputs), nn.Parameter(torch.randn(5, 8))

    def forward(self, x, attention_mask):
        return self.layer(x + self.positions).squeeze(-1)


@pytest.mark.parametrize("outputs", [1, 3])
def test_padding_that_cannot_be_cut_out_counts_for_nothing(outputs):
    teacher, inputs, mask = OneLength(outputs), torch.randn(4, 2, 5, 8), torch.arange(5) < torch.tensor([[5], [3]])
    results = []
    for filler in (0.0, 9.0):
        model = copy.deepcopy(teacher)
        model.layer.weight.data[:, :4] = 0
        results.append(run(model, teacher, [(x.masked_fill(~mask[..., None], filler), mask) for x in inputs]))
    assert results[0] == results[1]


class AnyLength(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 3)

    def forward(self, x, attention_mask):
        return self.layer(x)


def test_padded_batches_exchange_rows_so_that_a_step_takes_few_calls_and_none_is_held_out():
    teacher, inputs, mask = AnyLength(), torch.randn(10, 8, 8, 8), torch.ones(8, 8).tril()
    model, trained_on = copy.deepcopy(teacher), []
    model.layer.weight.data[:, :4] = 0
    model.layer.register_forward_pre_hook(lambda _, args: trained_on.extend(args if torch.is_grad_enabled() else ()))
    run(model, teacher, [(x, mask) for x in inputs], 8)
    assert len(trained_on) <= 16  # not one call for each of the 8 lengths in each step
    seen = torch.cat([x.flatten() for x in trained_on])
    expected = inputs[[0, 1, 2, 3, 5, 6, 7, 8]][:, mask.bool()].flatten()
    assert torch.equal(seen.sort().values, expected.sort().values)


@pytest.mark.parametrize(
    ("sizes", "batches", "shares"),
    [([3, 9, 0], 3, [[0], [1], [2]]), ([1, 5, 2, 2], 2, [[1], [2, 3, 0]]), ([4], 3, [[0]]), ([], 2, [])],
)
def test_parts_are_shared_out_evenly(sizes, batches, shares):
    assert schedule.shared_out(sizes, batches) == shares


def test_an_endless_iterator_is_read_as_far_as_needed():
    counter = itertools.count()
    run(*pair(), (torch.randn(4, 8) for _ in counter), 3)
    assert next(counter) == 40


def test_no_steps_only_measure_and_the_bar_counts_steps(capsys):
    model, teacher = pair()
    before, batches = snapshot(model), data()
    result = run(model, teacher, batches, 0)
    assert (result.loss_after, result.step, changed(model, before)) == (result.loss_before, 0, [])
    assert capsys.readouterr().err == ""
    recover(model, teacher, batches, 3)
    assert "3/3" in capsys.readouterr().err


def test_a_teacher_that_was_pruned_too_is_noticed():
    model, _ = pair()
    with pytest.warns(SparsityWarning, match="gives the teacher's outputs already"):
        assert run(model, copy.deepcopy(model)) == (0, 0, 0)


def with_nan(index):
    batches = data()
    batches[index][0, 0] = math.nan
    return batches


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model, teacher: run(model, teacher, torch.randn(64, 8)), "at least 2 batches.* has 1"),
        (lambda model, teacher: run(model, teacher, []), "at least 2 batches.* has 0"),
        (lambda model, teacher: run(model, teacher, steps=-1), "steps is -1"),
        (lambda model, teacher: run(model, data()), "teacher is a list"),
        (lambda model, teacher: run(model, model), "teacher is the model itself"),
        (lambda model, teacher: run(model, pair(outputs=1)[1]), r"shapes \[\(32, 1\)\], .* have \[\(32, 4\)\]"),
        (lambda model, teacher: run(Then(model, torch.detach), teacher), "has no gradient"),
        (lambda model, teacher: run(Then(model, torch.argmax), teacher), "no floating-point tensor"),
        (lambda model, teacher: run(model.requires_grad_(False), teacher), "no parameter to train"),
        (lambda model, teacher: run(teacher.to("meta"), model), "offloaded"),
        (lambda model, teacher: run(torch.inference_mode()(copy.deepcopy)(model), teacher), "under inference_mode"),
        (lambda model, teacher: run(model, teacher, with_nan(4)), "held-out batches is NaN"),
        (lambda model, teacher: run(model, teacher, with_nan(1)), "gradient is NaN or infinite in step [2-8]"),
        (lambda model, teacher: run(model, teacher, [(x, x) for x in data()]), "inputs without targets"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(call, message):
    model, teacher = pair()
    before = snapshot(model)
    with pytest.raises((ValueError, TypeError), match=message):
        call(model, teacher)
    assert changed(model, before) == []
    assert all(module.training for module in model.modules())


def test_ctrl_c_leaves_the_model_as_it_was():
    batches, (model, teacher) = data(2), pair()
    before = snapshot(model)
    run(copy.deepcopy(model), teacher, batches, 2)  # the first call passes more places
    trial, finished = copy.deepcopy(model), []
    places = interrupted(lambda: run(trial, teacher, batches, 2))
    for at in range(1, places, places // 25)[:25]:
        model.load_state_dict(before)
        finished.clear()
        interrupted(lambda: finished.append(run(model, teacher, batches, 2)), at)  # one in a finalizer is lost
        assert changed(model, snapshot(trial) if finished else before) == []
        assert all(module.training for module in (*model.modules(), *teacher.modules()))
        assert torch.is_grad_enabled()


def recover_on_a_rank():
    model, teacher = pair()
    torch.manual_seed(rank())
    batches = data(5 + 5 * rank())
    alone = run(copy.deepcopy(model), teacher, batches, process_group=False)
    with pytest.raises(ValueError, match="at least 2 batches"):
        run(model, teacher, batches[: 1 + rank()])
    with pytest.raises(ValueError, match="different weights in '0.weight'"):
        run(pair({"sparsity": 0.5 + 0.1 * rank(), "process_group": False})[0], teacher, batches)
    return alone, run(nn.parallel.DistributedDataParallel(model), teacher, batches), model.state_dict()


@pytest.mark.slow
def test_ranks_end_with_one_model():
    first, second = on_ranks(2, recover_on_a_rank)
    assert first[0] != second[0]
    assert first[1] == second[1]
    assert first[1].step == 10
    torch.testing.assert_close(first[2], second[2], rtol=0, atol=0)


def test_the_loss_of_logits_is_their_kl_divergence_without_masked_classes():
    output, target = torch.randn(2, 3, 5, 7)
    expected = functional.kl_div(output.log_softmax(-1), target.softmax(-1), reduction="sum") / 15
    output, target = (functional.pad(one, (0, 1), value=-math.inf).requires_grad_() for one in (output, target))
    loss = relative_error(output_error(output, target, True), target_size(target, True))
    torch.testing.assert_close(loss, expected)
    assert torch.autograd.grad(loss, output)[0].isfinite().all()


@pytest.mark.parametrize("is_logits", [False, True])
def test_the_loss_works_under_compile_and_vmap(is_logits):
    def loss(output, target):
        return relative_error(output_error(output, target, is_logits), target_size(target, is_logits))

    outputs, targets = torch.randn(2, 3, 5, 7)
    compiled = torch.compile(torch.vmap(loss), backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(outputs, targets), torch.stack(list(map(loss, outputs, targets))))


def test_the_rate_rises_and_falls_and_each_pass_takes_each_batch():
    rates = [schedule.rate_factor(step, 150) for step in (1, 10, 11, 150)]
    assert rates == pytest.approx([0.1, 1, 140 / 141, 1 / 141])
    assert schedule.rate_factor(1, 1) == 1
    order = schedule.training_order(5, 12)
    assert (len(order), sorted(order[:5]), sorted(order[5:10])) == (12, [*range(5)], [*range(5)])
