"""The layer solvers against the papers' formulas, written out in plain float64 torch."""

import pytest
import torch
from torch.nn import functional

from regrow import pure

SOLVERS = [pure.prune_wanda, pure.prune_sparsegpt, pure.prune_admm]


def layer(outputs=6, inputs=16):
    """A weight, and correlated inputs of unequal sizes."""
    mix = torch.eye(inputs) + torch.randn(inputs, inputs) / inputs**0.5
    return torch.randn(outputs, inputs).double(), (
        torch.randn(4 * inputs, inputs) @ mix * (0.2 + torch.rand(inputs))
    ).double()


def smallest(score, count):
    return torch.zeros_like(score, dtype=torch.bool).scatter(-1, score.argsort(-1)[..., :count], True)


def test_wanda_ranks_within_each_row():
    weight, inputs = layer()
    expected = ~smallest(weight.abs() * inputs.norm(dim=0), 12)
    for diagonal in (False, True):
        pruned, mask = pure.prune_wanda(weight, pure.input_statistics(inputs, diagonal=diagonal), 0.75)
        assert torch.equal(mask, expected)
        assert torch.equal(pruned, weight * expected)


def test_wanda_gives_the_remainder_to_the_best_rows():
    mask = pure.prune_wanda(torch.tensor([[9.0, 1, 0], [3, 2, 0]]), torch.eye(3), 0.5)[1]
    assert mask.tolist() == [[True, False, False], [True, True, False]]


@pytest.mark.parametrize(("pattern", "run"), [(None, 128), (pure.NOfM(2, 4), 4), (pure.NOfM(5, 10), 10)])
def test_sparsegpt_is_one_optimal_correction_after_another(pattern, run):
    weight, inputs = layer(4, 160)
    statistics = inputs.T @ inputs
    damped, expected = statistics + 0.01 * statistics.diag().mean() * torch.eye(160), weight.clone()
    rows = [torch.linalg.inv(damped[column:, column:])[0] for column in range(160)]
    pivots = torch.stack([row[0] for row in rows])
    for column, row in enumerate(rows):
        if column % run == 0:
            score = (expected.square() / pivots)[:, column : column + run]
            drop = smallest(score, run // 2) if pattern else smallest(score.flatten(), score.numel() // 2).view(4, -1)
        expected[:, column:] -= (expected[:, column] * drop[:, column % run])[:, None] * (row / row[0])
    pruned, mask = pure.prune_sparsegpt(weight, statistics, 0.5, pattern)
    torch.testing.assert_close(pruned, expected)
    assert torch.equal(mask, expected != 0)


@pytest.mark.parametrize("pattern", [None, pure.NOfM(2, 4)])
def test_admm_follows_its_formula(pattern):
    weight, inputs = layer()
    norms, identity = inputs.norm(dim=0), torch.eye(16).double()
    statistics, dense = (inputs / norms).T @ (inputs / norms) + 0.1 * identity, weight * norms
    x, u = dense, torch.zeros_like(dense)
    for number in range(1, 21):
        if number <= 15:
            score = (x + u).abs()
            if pattern:
                score[~smallest(score.view(-1, 4), 2).view_as(score)] = torch.inf
            mask = ~smallest(score.flatten(), round(48 * (1 - (1 - number / 15) ** 3))).view_as(score)
        z = mask * (x + u)
        u = u + x - z
        x = (dense @ statistics + z - u) @ torch.linalg.inv(statistics + identity)
    found = pure.prune_admm(weight, inputs.T @ inputs, 0.5, pattern)
    torch.testing.assert_close(found, (mask * (x + u) / norms, mask))


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_transposed_or_grouped_weight_is_solved_along_its_true_axes(solver):
    (weight, first), (_, second), pattern = layer(), layer(), pure.NOfM(2, 4)
    statistics = pure.input_statistics(torch.cat([first, second], 1), groups=2)
    halves = [solver(half, own, None, pattern)[0] for half, own in zip(weight.chunk(2), statistics, strict=True)]
    transposed = solver(weight[:3].T, first.T @ first, None, pure.Transposed(pattern))[0]
    torch.testing.assert_close(transposed.T, halves[0])
    if solver is not pure.prune_admm:  # whose early rounds rank across the groups
        torch.testing.assert_close(solver(weight, statistics, None, pattern)[0], torch.cat(halves))


@pytest.mark.parametrize("solver", SOLVERS)
def test_dead_inputs_go_first_and_no_inputs_leave_magnitude(solver):
    weight, inputs = layer()
    weight[:, :4] *= 1000
    inputs[:, :4] = 0
    pruned, mask = solver(weight, inputs.T @ inputs, 0.25)
    assert not mask[:, :4].any()
    torch.testing.assert_close(pruned[:, 4:], weight[:, 4:])
    pruned, mask = solver(weight, torch.zeros(16, 16), None, pure.NOfM(2, 4))
    assert torch.equal(mask, pure.make_mask_n_of_m(weight.abs(), 2, 4))
    torch.testing.assert_close(pruned, weight * mask, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("solver", SOLVERS)
def test_zeros_go_first_and_stay_zero_however_unevenly_they_lie(solver):
    weight, inputs = layer(4, 160)
    weight[0], weight[:, 130:] = 0, 0  # which leaves 390 of 640
    statistics = inputs.T @ inputs
    pruned, mask = solver(weight, statistics, 0.5)
    assert mask.sum() == pruned.count_nonzero() == 320
    assert not mask[weight == 0].any()
    for sparsity in (250 / 640, 0.1):
        torch.testing.assert_close(solver(weight, statistics, sparsity)[0], weight)
    for pattern in (pure.NOfM(2, 4), pure.Blocks(2, 2)):
        assert not solver(weight, statistics, 0.5, pattern)[0][weight == 0].any()
    assert not solver(weight * 0, statistics, 0.5)[0].any()


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_changes_neither_statistics_nor_solutions(solver, dtype):
    weight, inputs = (tensor.float() for tensor in layer(6, 160))
    expected = solver(weight, pure.input_statistics(100 * inputs), 0.5)
    with torch.autocast("cpu", dtype):
        found = solver(weight, pure.input_statistics(100 * inputs), 0.5)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("kernel", [(3,), (2, 3), (2, 1, 3)])
@pytest.mark.parametrize(
    "options",
    [{}, {"stride": 2, "padding": 2}, {"padding": "same", "dilation": 3}, {"padding": "valid", "stride": [2]}],
)
def test_a_convolution_is_its_patches_times_its_weight(kernel, options):
    images, weight = torch.randn(2, 4, *[7] * len(kernel)), torch.randn(5, 4, *kernel)
    expected = getattr(functional, f"conv{len(kernel)}d")(images, weight, **options).movedim(1, -1)
    torch.testing.assert_close(pure.convolution_inputs(images, kernel, **options) @ weight.flatten(1).T, expected)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.ones(4), torch.eye(4), 0.5), "must be a floating-point matrix"),
        ((torch.ones(2, 4), torch.eye(2), 0.5), r"statistics has shape \(2, 2\), but .* needs \(4, 4\)"),
        ((torch.ones(2, 4), torch.ones(3, 4, 4), 0.5), "each group of its 2 outputs"),
        ((torch.ones(2, 4), torch.eye(4) / 0, 0.5), "statistics has NaN"),
        ((torch.ones(2, 4), torch.eye(4)), "sparsity is None"),
        ((torch.ones(2, 4), torch.eye(4), 1.5), "sparsity is 1.5"),
        ((torch.ones(2, 4), torch.eye(4), 0.7, pure.NOfM(2, 4)), "means 0.5"),
        ((torch.ones(2, 4), torch.eye(4), None, pure.NOfM(1, 3)), "do not divide"),
    ],
)
def test_bad_arguments_are_named(solver, arguments, message):
    with pytest.raises(ValueError, match=message):
        solver(*arguments)
