"""Sparse layers that are made without a dense weight, and what their ``state_dict`` records."""

import copy

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

from regrow.pure.masks.selection.sampling import random_positions
from regrow.stateful import SparseLinear
from tests.helpers import assert_same
from tests.stateful.test_sparse_linear import Largest

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* tensor support is in beta", "ignore:torch.distributed is dis")
WEIGHT = torch.tensor([[0.0, 1, 0, 0], [2, 0, 3, 0]])


@pytest.mark.parametrize(("sparsity", "kept"), [(0, 35), (0.3, 24), (0.5, 17), (0.9, 3), (1, 0)])
def test_a_random_layer_has_the_exact_count(sparsity, kept):
    layer = SparseLinear.random(7, 5, sparsity, seed=0, bias=False, dtype=torch.float64)
    assert (layer.mask.shape, int(layer.mask.sum()), len(layer.values)) == ((5, 7), kept, kept)
    assert layer.values.dtype == torch.float64
    assert layer.bias is None


def test_a_random_layer_needs_memory_only_for_its_kept_weights():
    with Largest() as largest:
        layer = SparseLinear.random(50_000, 200_000, 1 - 1e-5, seed=0)
    positions = layer.positions()
    assert len(positions) == 100_000
    assert largest.entries < 300_000
    assert (positions.diff() > 0).all()
    assert torch.bincount(positions // 10**9).tolist() == pytest.approx([10_000] * 10, rel=0.05)


@pytest.mark.parametrize("count", [5, 20], ids=["drawn", "shuffled"])
def test_every_position_is_equally_likely(count):
    generator = torch.Generator().manual_seed(0)
    drawn = torch.stack([random_positions(40, count, generator) for _ in range(2000)])
    assert (drawn.diff() > 0).all()
    assert torch.bincount(drawn.flatten()).tolist() == pytest.approx([50 * count] * 40, rel=0.2)


def test_a_seed_decides_everything_and_leaves_the_global_generator_alone():
    before = torch.get_rng_state()
    first, again, other = (SparseLinear.random(30, 20, 0.9, seed=seed) for seed in (1, 1, 2))
    assert torch.equal(torch.get_rng_state(), before)
    assert_same(first.state_dict(), again.state_dict())
    assert not torch.equal(first.mask, other.mask)
    unseeded = SparseLinear.random(30, 20, 0.9)
    assert not torch.equal(unseeded.mask, SparseLinear.random(30, 20, 0.9).mask)
    torch.set_rng_state(before)
    assert_same(unseeded.state_dict(), SparseLinear.random(30, 20, 0.9).state_dict())


def test_a_random_layers_outputs_are_as_large_as_a_dense_ones():
    x = torch.randn(16, 2000)
    assert SparseLinear.random(2000, 500, 0.98, seed=0)(x).std().item() == pytest.approx(3**-0.5, rel=0.05)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"in_features": 0}, "in_features"),
        ({"out_features": 2**31}, "out_features"),
        ({"sparsity": 90}, "sparsity"),
        ({"in_features": 10**6, "out_features": 10**6}, "too many"),
        ({"seed": "a"}, "seed"),
        ({"dtype": torch.bfloat16}, "dtype"),
    ],
)
def test_random_refuses(change, message):
    with pytest.raises(ValueError, match=message):
        SparseLinear.random(**{"in_features": 4, "out_features": 4, "sparsity": 0.5, **change})


@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "bsr", "bsc"])
def test_it_takes_each_of_torchs_sparse_layouts(layout):
    blocks = (1, 2) if layout[0] == "b" else None
    sparse = WEIGHT.to_sparse(layout=getattr(torch, f"sparse_{layout}"), blocksize=blocks)
    layer = SparseLinear(sparse, bias=torch.ones(2))
    assert torch.equal(layer.weight, WEIGHT)
    assert len(layer.values) == sparse.values().numel()
    layer.values.data.zero_()
    assert torch.equal(sparse.to_dense(), WEIGHT)


def coo(rows, columns, shape=(2, 4)):
    return torch.sparse_coo_tensor([rows, columns], torch.arange(float(len(rows))), shape, check_invariants=False)


def csr(starts, columns):
    return torch.sparse_csr_tensor(starts, columns, torch.ones(len(columns)), (2, 4), check_invariants=False)


def test_coo_entries_are_sorted_and_summed_and_stored_zeros_are_kept():
    layer = SparseLinear(coo([99_999, 0, 1, 0], [99_999, 3, 0, 3], (100_000, 100_000)))
    assert layer.positions().tolist() == [3, 100_000, 10**10 - 1]
    assert layer.values.tolist() == [4, 2, 0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda: [coo([1, 0], [0, 4])], "corrupt"),  # the same flat position twice
        (lambda: [coo([0, -1], [0, 0])], "corrupt"),
        (lambda: [csr([0, 1, 2], [0, 4])], "corrupt"),
        (lambda: [csr([0, 3, 2], [0, 1])], "corrupt"),
        (lambda: [csr([0, 1, 10**9], [0, 1])], "corrupt"),
        (lambda: [csr([0, 2], [0, 1])], "corrupt"),
        (lambda: [csr([0, 2, 2], [1, 1])], "corrupt"),
        (lambda: [coo([0], [0], (2, 2**31))], "int32"),
        (lambda: [WEIGHT.to_sparse(1)], "dense dimensions"),
        (lambda: [WEIGHT.to_sparse(), WEIGHT != 0], "leave mask out"),
        (lambda: [WEIGHT.half().to_sparse()], "float16"),
        (lambda: [WEIGHT, None, torch.ones(4)], "2 outputs"),
    ],
)
def test_the_constructor_refuses(arguments, message):
    with pytest.raises(ValueError, match=message):
        SparseLinear(*arguments())


def test_the_shape_is_saved_and_checked(tmp_path):
    def make(seed):
        return nn.Sequential(SparseLinear.random(9, 5, 0.8, seed=seed))

    model, from_file, from_folder = make(0), make(1), make(2)
    safetensors.torch.save_model(model, tmp_path / "file")
    assert safetensors.torch.load_file(tmp_path / "file")["0.dense_shape"].tolist() == [5, 9]
    safetensors.torch.load_model(from_file, tmp_path / "file")
    dcp.save(get_model_state_dict(model), checkpoint_id=tmp_path / "folder")
    state = get_model_state_dict(from_folder)
    dcp.load(state, checkpoint_id=tmp_path / "folder")
    set_model_state_dict(from_folder, state)
    for loaded in (from_file, from_folder):
        assert_same(dict(loaded.named_buffers()), dict(model.named_buffers()))
    with pytest.raises(ValueError, match=r"'0.weight' is saved with shape \(5, 9\), not \(5, 18\)"):
        nn.Sequential(SparseLinear.random(18, 5, 0.9)).load_state_dict(model.state_dict())


def test_a_layer_from_a_dense_weight_keeps_the_keys_of_the_first_release_and_either_loads_the_other():
    old, new = SparseLinear(WEIGHT), SparseLinear(WEIGHT.flip(0).to_sparse())
    saved = [copy.deepcopy(layer.state_dict()) for layer in (old, new)]
    assert list(saved[0]) == ["values", "row_starts", "columns"]
    old.load_state_dict(saved[1])
    new.load_state_dict(saved[0])
    assert_same([new.weight, old.weight], [WEIGHT, WEIGHT.flip(0)])
