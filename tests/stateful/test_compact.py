import json
import os
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

from regrow.stateful import load_compact, save_compact, sparsify

VERSION_1 = Path(__file__).parents[1] / "training" / "data" / "compact_v1.safetensors"
DTYPES = [
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2fnuz),
    *(torch.complex64, torch.complex128, torch.int64, torch.int32, torch.int16, torch.int8),
    *(torch.uint8, torch.uint16, torch.uint32, torch.uint64, torch.bool),
]


def bits(tensor):
    plain = tensor.resolve_conj().resolve_neg().reshape(-1).clone(memory_format=torch.contiguous_format)
    return tensor.dtype, tensor.shape, plain.view(torch.uint8).tolist() if tensor.numel() else []


def assert_round_trip(state, path):
    save_compact(state, path)
    loaded = load_compact(path)
    assert list(loaded) == list(state)
    for name, tensor in state.items():
        assert bits(loaded[name]) == bits(tensor), name
    return loaded


def mostly_zero(*shape):
    generator = torch.Generator().manual_seed(0)
    return torch.randn(shape, generator=generator).masked_fill(torch.rand(shape, generator=generator) < 0.9, 0)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("zeros", [0.0, 0.9, 1.0])
def test_any_bit_pattern_of_any_dtype_comes_back(tmp_path, dtype, zeros):
    generator = torch.Generator().manual_seed(0)
    raw = torch.randint(2 if dtype is torch.bool else 256, (2001, dtype.itemsize), generator=generator).byte()
    pruned = torch.rand(len(raw), generator=generator) < zeros
    raw[pruned] = 0
    if dtype is not torch.bool:
        raw[5:50:3, -1] |= 0x80  # -0.0, or the least integer
        raw[1] = 0xFF  # a NaN with a payload
    tensor = raw.view(dtype).view(69, 29)
    state = {"z": tensor, "transposed": tensor.T, "rankless": tensor[0, 1], "empty": tensor[:0], "one": tensor[3:4, 2]}
    assert_round_trip(state, tmp_path / "a")
    if zeros:
        save_compact({"z": tensor}, tmp_path / "b")
        assert (tmp_path / "b").stat().st_size < tensor.nbytes / 2


def test_signalling_nans_keep_their_payloads(tmp_path):
    words = torch.zeros(500, dtype=torch.int32)
    words[:3] = torch.tensor([0x7F800001, 0x7FC12345, -0x7FFFFF])
    assert_round_trip({"w": words.view(torch.float32)}, tmp_path / "a")


def test_views_and_odd_names_come_back(tmp_path):
    base = mostly_zero(8, 6, 5, 5)
    spectrum = torch.complex(base, -base)
    state = {
        "mask/w": base.to(memory_format=torch.channels_last),
        "w": base[::2],
        "__metadata__": base[0, 0, :1].expand(40, 5),
        "": spectrum,
        "größe": spectrum.conj(),
        "negated": spectrum.conj().imag,
        "parameter": nn.Parameter(base + 1),
    }
    save_compact(state, tmp_path / "a")
    loaded = load_compact(tmp_path / "a")
    assert [(name, bits(value)) for name, value in loaded.items()] == [(n, bits(v.detach())) for n, v in state.items()]
    assert assert_round_trip({}, tmp_path / "b") == {}


def test_a_tied_weight_is_stored_once_and_stays_tied(tmp_path):
    model = nn.Sequential(nn.Embedding(100, 50), nn.Linear(50, 100, bias=False))
    model[1].weight = model[0].weight
    loaded = assert_round_trip(model.state_dict(), tmp_path / "a")
    assert loaded["0.weight"] is loaded["1.weight"]
    assert (tmp_path / "a").stat().st_size < 1.1 * model[0].weight.nbytes


def test_weights_pruned_by_multiplying_shrink_and_keep_their_signs(tmp_path):
    weight = torch.randn(300, 300) * (mostly_zero(300, 300) != 0)
    assert (weight.signbit() & (weight == 0)).sum() > 30_000
    assert_round_trip({"weight": weight}, tmp_path / "a")
    assert (tmp_path / "a").stat().st_size < 0.17 * weight.nbytes


@pytest.mark.parametrize("algorithm", ["static", "gmp", "set", "rigl"])
def test_a_trained_sparse_model_is_smaller_and_comes_back_equal(tmp_path, algorithm):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(784, 300), nn.ReLU(), nn.Linear(300, 100), nn.ReLU(), nn.Linear(100, 10))
    config = {"algorithm": algorithm, "sparsity": 0.9} | ({} if algorithm == "static" else {"update": {"freq": 2}})
    optimizer = sparsify(model, torch.optim.AdamW(model.parameters()), config)
    for _ in range(5):
        optimizer.zero_grad()
        model(torch.randn(8, 784)).square().mean().backward()
        optimizer.step()
    save_compact(model, tmp_path / "compact")
    safetensors.torch.save_file(model.state_dict(), tmp_path / "dense")
    assert (tmp_path / "compact").stat().st_size <= 0.15 * (tmp_path / "dense").stat().st_size
    loaded = load_compact(tmp_path / "compact")
    assert {name: bits(v) for name, v in loaded.items()} == {name: bits(v) for name, v in model.state_dict().items()}


def test_loaded_tensors_outlive_their_file(tmp_path):
    loaded = assert_round_trip({"w": torch.ones(5000)}, tmp_path / "a")
    with (tmp_path / "a").open("r+b") as file:
        file.write(bytes((tmp_path / "a").stat().st_size))
    assert loaded["w"].eq(1).all()


@pytest.mark.parametrize("value", [3, torch.eye(2).to_sparse(), torch.empty(2, device="meta")], ids=type)
def test_what_cannot_be_stored_is_named_and_the_old_file_stays(tmp_path, value):
    (tmp_path / "a").write_text("old")
    with pytest.raises(ValueError, match="'odd' is a"):
        save_compact({"w": torch.ones(2), "odd": value}, tmp_path / "a")
    assert (tmp_path / "a").read_text() == "old"


def test_a_full_disk_leaves_the_old_file_and_no_other(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    (tmp_path / "a").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space") as caught:
        save_compact({"w": torch.ones(2)}, tmp_path / "a")
    assert caught.value.filename == str(tmp_path / "a")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a": "old"}


def test_every_truncation_is_refused_by_name(tmp_path):
    save_compact({"w": mostly_zero(20, 20)}, tmp_path / "whole")
    data = (tmp_path / "whole").read_bytes()
    for length in range(len(data)):
        (tmp_path / "cut").write_bytes(data[:length])
        with pytest.raises(ValueError, match="cut: it is truncated"):
            load_compact(tmp_path / "cut")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda index, parts: index.update(version=3), "version 3, and this regrow reads up to 2"),
        (lambda index, parts: index.pop("tensors"), "index is damaged"),
        (lambda index, parts: index["tensors"][0].update(shape=[10**8, 10**8]), r"'mask/w' is U8 \[56\], but must"),
        (lambda index, parts: index["tensors"][1].update(shape=[10**8, 10**8]), r"'values/b' is F32 \[3\], but must"),
        (lambda index, parts: index["tensors"][0].update(shape=[0, 2**70]), "invalid entry"),
        (lambda index, parts: index["tensors"][0].update(shape=[-21, -21]), "invalid entry"),
        (lambda index, parts: index["tensors"][0].update(dtype="load"), "invalid entry"),
        (lambda index, parts: index["tensors"][0].update(dtype="float64"), "'values/w' is F32 .* must be F64"),
        (lambda index, parts: index["tensors"].append({"name": "c", "same_as": "c"}), "invalid entry"),
        (lambda index, parts: index["tensors"].append(index["tensors"][0]), "invalid entry"),
        (lambda index, parts: index["tensors"].pop(), "'values/b', which its index does not list"),
        (lambda index, parts: parts.pop("values/w"), "lacks the tensor 'values/w'"),
        (lambda index, parts: parts["mask/w"][0].bitwise_xor_(1), "'values/w' is F32"),
        (lambda index, parts: parts["mask/w"][-1].bitwise_or_(128), "beyond its shape"),
        (lambda index, parts: parts.update({"signs/w": torch.zeros(1, dtype=torch.uint8)}), "'signs/w' is U8"),
    ],
)
def test_an_inconsistent_file_is_refused_before_a_tensor_is_made(tmp_path, monkeypatch, damage, message):
    path = tmp_path / "bad.safetensors"
    save_compact({"w": mostly_zero(21, 21), "b": torch.ones(3)}, path)
    with safetensors.safe_open(path, "pt") as file:
        index = json.loads(file.metadata()["regrow.compact"])
    parts = safetensors.torch.load(path.read_bytes())
    damage(index, parts)
    safetensors.torch.save_file(parts, path, {"regrow.compact": json.dumps(index)})
    monkeypatch.setattr(torch, "empty", lambda *args, **kwargs: pytest.fail("memory was taken"))
    with pytest.raises(ValueError, match=f"bad.safetensors: .*{message}"):
        load_compact(path)


def test_foreign_and_missing_files_are_named(tmp_path):
    safetensors.torch.save_file({"w": torch.ones(2)}, tmp_path / "plain")
    with pytest.raises(ValueError, match="plain: it is a safetensors file, but not one of regrow's"):
        load_compact(tmp_path / "plain")
    with pytest.raises(FileNotFoundError, match="absent"):
        load_compact(tmp_path / "absent")


def test_a_version_1_file_still_opens():
    weight = torch.zeros(10, 20)
    weight[0, 1], weight[4, 7], weight[9, 19] = 1.5, -0.0, -2.0
    expected = {"weight": weight, "tied": weight, "count": torch.tensor(7), "phase": torch.tensor([1 + 2j])}
    loaded = load_compact(VERSION_1)
    assert [(name, bits(v)) for name, v in loaded.items()] == [(name, bits(v)) for name, v in expected.items()]


@pytest.mark.skipif(os.name != "posix", reason="has no modes, and cannot sync a folder")
@pytest.mark.parametrize("mode", [0o600, 0o664, 0o400])
def test_a_replaced_file_keeps_its_mode_and_its_folder_is_synced(tmp_path, monkeypatch, mode):
    path, synced = tmp_path / "file", []
    path.touch()
    path.chmod(mode)
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor)))
    save_compact({"w": torch.ones(2)}, path)
    assert path.stat().st_mode & 0o777 == mode
    assert synced[0].st_mode & 0o077 == 0  # while it was written
    assert [one.st_ino for one in synced] == [path.stat().st_ino, tmp_path.stat().st_ino]
