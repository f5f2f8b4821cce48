"""``prune`` on models that Accelerate has offloaded."""

import copy
import errno
import io
import tempfile

import accelerate
import pytest
import torch
import transformers
from accelerate.utils.modeling import get_state_dict_offloaded_model
from torch import nn
from torch.nn.utils import parametrizations

from regrow.pure import Solver, prune_wanda
from regrow.pure.masks.bits import packed, unpacked
from regrow.pure.one_shot.solvers import SOLVERS
from regrow.stateful import prune, sparsify
from regrow.stateful.pruning.weight_store import WeightStore
from tests.helpers import assert_same, mlp
from tests.interrupts import interrupted
from tests.pruning.test_prune import CONFIGS, rows
from tests.stacks.gpt2 import tiny_gpt2

CPU = torch.device("cpu")


def on_disk(model, folder):
    return accelerate.disk_offload(model, folder / "weights", CPU, offload_buffers=True)


def in_memory(model, folder):
    return accelerate.cpu_offload(model, CPU)


def weights_of(model):
    """What the model computes with. The keys are put in order, since Accelerate lists them in another."""
    state = get_state_dict_offloaded_model(model)
    return {name: state[name].clone() for name in model.state_dict()}


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_pruned_alike(model, expected, config, batches=None):
    result = prune(model, config, batches, progress=False)
    wanted = prune(expected, config, batches, progress=False)
    assert_same(dict(result["init_method"]), wanted["init_method"])
    torch.testing.assert_close(weights_of(model), dict(expected.state_dict()))
    assert all(param.is_meta for param in model.parameters())
    return result


OTHER_RANKINGS = [{"sparsity": 0.6, "init_method": name} for name in ("random", "checkerboard")]


@pytest.mark.parametrize("config", [*CONFIGS, *OTHER_RANKINGS, {"sparsity": 0.5, "rescale": True}])
def test_every_budget_gives_the_masks_of_a_model_in_memory(config, tmp_path):
    assert_pruned_alike(on_disk(mlp(), tmp_path), mlp(), config)


@pytest.mark.parametrize("offload", [on_disk, in_memory])
@pytest.mark.parametrize("method", SOLVERS)
def test_every_method_gives_the_weights_of_a_model_in_memory(method, offload, tmp_path):
    def make():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 4)).eval()

    model, expected, batches = offload(make(), tmp_path), make(), rows()
    before = files_in(tmp_path)
    for sparsity in (0.4, 0.7):
        assert_pruned_alike(model, expected, {"sparsity": sparsity, "distribution": "lamp", "method": method}, batches)
    torch.testing.assert_close(model(batches[0]), expected(batches[0]))
    assert files_in(tmp_path) == before


def test_frozen_normalized_and_tied_weights_are_treated_as_in_memory(tmp_path):
    def make():
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(4)))
        model[0].requires_grad_(False).weight.copy_(torch.eye(8) + 1)  # a constant, which stays as it is
        parametrizations.weight_norm(model[1])
        model[3].weight = model[2].weight
        return model

    model = in_memory(make(), tmp_path)
    model(torch.ones(8))  # which gives each name of the tied weight its own meta tensor
    result = assert_pruned_alike(model, make(), {"sparsity": 0.5, "distribution": "global"})
    assert result["param_filter"] == ["1.parametrizations.weight.original1", "2.weight"]


def test_the_result_goes_to_sparsify_and_to_a_file(tmp_path):
    model, loaded, file = on_disk(mlp(), tmp_path), mlp(), io.BytesIO()
    config = prune(model, {"pattern": "2:4"})
    torch.save(config, file)
    for given in (config, copy.deepcopy(config), torch.load(io.BytesIO(file.getvalue()))):
        loaded.load_state_dict(weights_of(model))
        optimizer = sparsify(loaded, torch.optim.SGD(loaded.parameters()), given)
        assert_same(optimizer.masks(), {name: loaded.get_parameter(name) != 0 for name in ("0.weight", "2.weight")})


@pytest.mark.filterwarnings("ignore:Attempting to save a model with offloaded modules")
def test_a_partly_offloaded_transformer_saves_with_its_zeros(tmp_path):
    expected, batches = tiny_gpt2().eval(), torch.randint(32, (8, 16))
    expected.save_pretrained(tmp_path / "dense")
    before = files_in(tmp_path / "dense")
    places = {f"transformer.{name}": "cpu" for name in ("wte", "wpe", "h.0", "ln_f")}
    places |= {"lm_head": "cpu", "transformer.h.1": "disk"}
    model = transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "dense", device_map=places)
    for one in (model, expected):
        prune(one, {"sparsity": 0.5, "method": "wanda"}, batches, progress=False)
    model.save_pretrained(tmp_path / "pruned")
    assert_same(transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "pruned").state_dict(), expected.state_dict())
    assert files_in(tmp_path / "dense") == before


def test_only_the_block_that_is_being_solved_is_in_memory(tmp_path):
    def solve(weight, *arguments):
        loaded.append([not layer.weight.isnan().any() for layer in model])
        return prune_wanda(weight, *arguments)

    model, loaded = on_disk(nn.Sequential(*(nn.Linear(8, 8) for _ in range(3))), tmp_path), []
    prune(model, {"sparsity": 0.5, "method": Solver(solve, diagonal=True)}, rows(), progress=False)
    assert loaded == torch.eye(3, dtype=torch.bool).tolist()


def test_a_model_that_writes_to_its_weights_is_refused(tmp_path):
    def halve(layer, inputs):
        layer.weight.div_(2)

    model = on_disk(mlp(), tmp_path)
    model[2].register_forward_pre_hook(halve)
    with pytest.raises(ValueError, match=r"writes to '2\.weight' as it runs"):
        prune(model, 0.5, rows())


def test_loading_nests_and_views_find_their_weight(tmp_path):
    model = on_disk(mlp(), tmp_path)
    store = WeightStore(model)
    store.open()
    weight = model[0].weight
    assert store.away == {weight, model[2].weight}
    with store.loaded([weight]):
        with store.loaded(model.parameters()):
            assert store.owner_of(weight.detach().T) is weight
            assert store.owner_of(weight + 0) is store.owner_of(model[0].bias) is None
        assert torch.equal(weight, mlp()[0].weight)
    assert weight.isnan().all() and weight.untyped_storage().nbytes() == 4


@pytest.mark.parametrize("shape", [(0,), (1,), (3, 5), (2, 8, 3)])
def test_a_mask_takes_a_bit_for_each_weight(shape):
    mask = torch.rand(shape) < 0.5
    assert packed(mask).nbytes == -(-mask.numel() // 8)
    assert torch.equal(unpacked(packed(mask), mask.shape), mask)


@pytest.mark.parametrize("offload", [on_disk, in_memory])
def test_a_full_disk_changes_nothing(offload, monkeypatch, tmp_path):
    class Small(io.FileIO):
        def write(self, data):
            if self.tell() + len(data) > 600:  # room for the first weight
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().write(data)

    model = offload(mlp(), tmp_path)
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: Small(tempfile.mkstemp(dir=tmp_path)[0], "w+"))
    with pytest.raises(OSError, match="TMPDIR"):
        prune(model, 0.5)
    assert_same(weights_of(model), dict(mlp().state_dict()))


def test_an_interrupt_anywhere_changes_nothing(tmp_path):
    def run():
        results.append(prune(model, 0.5))

    model, results, x = on_disk(mlp(), tmp_path), [], torch.randn(3, 8)
    places = interrupted(run)
    pruned = model(x)
    for at in [*range(1, places, places // 25), *range(places - 30, places, 5)]:
        model, results = accelerate.disk_offload(mlp(), tmp_path / "weights", CPU), []
        with torch.enable_grad():
            interrupted(run, at)
        assert all(param.is_meta for param in model.parameters())
        assert torch.equal(model(x), pruned if results else mlp()(x))


@pytest.mark.parametrize(
    ("config", "device", "message"),
    [
        (0.5, "abacus", "device is 'abacus', which cannot be used"),
        (0.5, "meta", "must be one that holds values"),
        ({"sparsity": 0.5, "pattern": "units", "method": "magnitude", "example": torch.ones(8)}, None, "one device"),
    ],
)
def test_bad_input_changes_nothing(config, device, message, tmp_path):
    model = on_disk(mlp(), tmp_path)
    with pytest.raises(ValueError, match=message):
        prune(model, config, device=device)
    assert_same(weights_of(model), dict(mlp().state_dict()))
