import gzip
import struct

import pytest
import torch

from regrow.stateful.cli.loaders import make_loaders
from regrow.stateful.training.datasets import digits, idx

from .runs import assert_equal

IMAGES = torch.arange(6 * 3 * 5, dtype=torch.uint8).view(6, 3, 5)
LABELS = torch.tensor([0, 1, 2, 0, 1, 2], dtype=torch.uint8)


def encode(tensor):
    return struct.pack(f">4B{tensor.ndim}I", 0, 0, 8, tensor.ndim, *tensor.shape) + tensor.numpy().tobytes()


def write_idx(folder, name="{}-{}-idx{}-ubyte", pack=bytes):
    for split, rows in (("train", slice(4)), ("t10k", slice(4, 6))):
        for kind, tensor in (("images", IMAGES), ("labels", LABELS)):
            (folder / name.format(split, kind, tensor.ndim)).write_bytes(pack(encode(tensor[rows])))


@pytest.mark.parametrize(
    ("name", "pack"),
    [("{}-{}-idx{}-ubyte", bytes), ("{}-{}-idx{}-ubyte.gz", gzip.compress), ("emnist-{}-{}.idx{}-ubyte.gz", bytes)],
)
def test_idx_files_are_standardized_by_the_training_set(tmp_path, name, pack):
    write_idx(tmp_path, name, pack)
    train, test = idx(path=str(tmp_path))
    expected = (IMAGES.float() - 29.5) / IMAGES[:4].float().std(correction=0)
    torch.testing.assert_close(torch.cat([train.tensors[0], test.tensors[0]]), expected[:, None])
    assert_equal(torch.cat([train.tensors[1], test.tensors[1]]), LABELS.long())


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("train-images-idx3-ubyte", encode(IMAGES[:4])[:-1], "train-images-idx3-ubyte is truncated"),
        ("train-images-idx3-ubyte", gzip.compress(encode(IMAGES[:4]))[:-9], "damaged gzip"),
        ("train-images-idx3-ubyte", b"<html>", "not an IDX file"),
        ("train-labels-idx1-ubyte", encode(LABELS), "there are 4 images"),
        ("t10k-images-idx3-ubyte", encode(IMAGES[4:, :2]), "must have one size"),
        ("other-train-images-idx3-ubyte", b"", "must hold one data set"),
        ("t10k-labels-idx1-ubyte", None, "no file like t10k-labels-idx1-ubyte"),
    ],
    ids=range(7),
)
def test_a_bad_idx_folder_is_refused(tmp_path, name, data, message):
    write_idx(tmp_path)
    (tmp_path / name).unlink() if data is None else (tmp_path / name).write_bytes(data)
    with pytest.raises(ValueError, match=message):
        idx(path=str(tmp_path))


def test_a_cnn_trains_on_an_idx_folder_beside_the_config(regrow, project, no_picture):
    write_idx(project)
    (project / "run.yaml").write_text("model: cnn\ndata: {type: idx, path: .}\nbatch_size: 2\nepochs: 1")
    assert "conv2.weight" in regrow("train", project / "run.yaml").out


def test_no_test_digit_is_trained_on():
    train, test = ({tuple(image.flatten().tolist()) for image in part.tensors[0]} for part in digits())
    assert (len(train), len(test), len(train & test)) == (1437, 360, 0)


def test_each_epoch_has_its_own_order_and_validation_sees_everything():
    pairs = [(index, 0) for index in range(23)]
    train, val = make_loaders(pairs, pairs, batch_size=5, seed=0, workers=0)
    orders = []
    for epoch in (0, 1, 0):
        train.batch_sampler.set_epoch(epoch)
        orders.append(torch.cat([inputs for inputs, _ in train]).tolist())
    assert orders[0] == orders[2] != orders[1]
    assert len(set(orders[0])) == len(orders[0]) == 20
    assert torch.cat([inputs for inputs, _ in val]).tolist() == list(range(23))
