"""The built-in data sets. Each gives a training and a test set of standardized images with class labels."""

import gzip
import math
import re
import struct
import zlib
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from ..host.extras import require

_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def digits() -> tuple[TensorDataset, TensorDataset]:
    """scikit-learn's 1,797 digits of 8×8 pixels, with every fifth held out."""
    require("The digits data set", "sklearn")
    from sklearn.datasets import load_digits

    bundle = load_digits()
    images, labels = torch.tensor(bundle.images), torch.tensor(bundle.target)
    held_out = torch.arange(len(labels)) % 5 == 0
    return _standardized(images[~held_out], labels[~held_out], images[held_out], labels[held_out])


def idx(*, path: str) -> tuple[TensorDataset, TensorDataset]:
    """A folder with the four files of MNIST, Fashion-MNIST or their like, gzipped or not."""
    folder = Path(path)
    if not folder.is_dir():
        raise ValueError(f"data.path is {path!r}, but must be a folder of IDX files.")
    train_images, train_labels = _read_split(folder, "train")
    test_images, test_labels = _read_split(folder, "t10k|test")
    if train_images.shape[1:] != test_images.shape[1:]:
        sizes = f"{tuple(train_images.shape[1:])} and {tuple(test_images.shape[1:])}"
        raise ValueError(f"The training and test images in {path} must have one size, but are {sizes}.")
    return _standardized(train_images, train_labels, test_images, test_labels)


def _read_split(folder: Path, split: str) -> tuple[Tensor, Tensor]:
    image_file, label_file = _find(folder, split, "images"), _find(folder, split, "labels")
    images, labels = _read_idx(image_file), _read_idx(label_file)
    if images.ndim != 3 or not images.numel():
        raise ValueError(f"{image_file} has the shape {tuple(images.shape)}, but must be (count, height, width).")
    if labels.shape != images.shape[:1]:
        raise ValueError(f"{label_file} has the shape {tuple(labels.shape)}, but there are {len(images)} images.")
    if labels.is_floating_point() or labels.min() < 0:
        raise ValueError(f"{label_file} must hold whole numbers from 0.")
    return images, labels


def _standardized(
    train_images: Tensor, train_labels: Tensor, test_images: Tensor, test_labels: Tensor
) -> tuple[TensorDataset, TensorDataset]:
    import numpy

    # NumPy sums on one thread, so the pixels do not depend on how many torch uses.
    pixels = train_images.numpy()
    mean = float(pixels.mean(dtype=numpy.float64))
    deviation = float(pixels.std(dtype=numpy.float64)) or 1.0
    return (
        TensorDataset(train_images.float().sub_(mean).div_(deviation).unsqueeze(1), train_labels.long()),
        TensorDataset(test_images.float().sub_(mean).div_(deviation).unsqueeze(1), test_labels.long()),
    )


def _find(folder: Path, split: str, kind: str) -> Path:
    form = re.compile(rf"(?!\.)(.*[-_])?({split})[-_]{kind}[-_.]idx\d[-_.]\w+(\.gz)?", re.IGNORECASE)
    found = sorted(file for file in folder.iterdir() if form.fullmatch(file.name) and file.is_file())
    if not found:
        example = f"{split.split('|')[0]}-{kind}-idx{3 if kind == 'images' else 1}-ubyte"
        raise ValueError(f"data.path is '{folder}', which has no file like {example} or {example}.gz.")
    if len({file.name.removesuffix(".gz") for file in found}) > 1:
        raise ValueError(f"data.path is '{folder}', which must hold one data set: {', '.join(f.name for f in found)}.")
    return found[0]


def _read_idx(path: Path) -> Tensor:
    import numpy

    data = path.read_bytes()
    if data[:2] == b"\x1f\x8b":
        try:
            data = gzip.decompress(data)
        except (EOFError, OSError, zlib.error):
            raise ValueError(f"{path} is a truncated or damaged gzip file.") from None
    if len(data) < 4 or data[:2] != b"\0\0" or data[2] not in _IDX_TYPES or len(data) < 4 + 4 * data[3]:
        raise ValueError(f"{path} is not an IDX file.")
    dtype = numpy.dtype(_IDX_TYPES[data[2]])
    start = 4 + 4 * data[3]  # the fourth byte counts the dimensions, whose sizes come before the values
    shape = struct.unpack(f">{data[3]}I", data[4:start])
    if len(data) - start != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"{path} is truncated or damaged: it declares the shape {shape}, in {len(data)} bytes.")
    return torch.from_numpy(numpy.frombuffer(data, dtype, offset=start).astype(dtype.newbyteorder("="))).view(shape)


DATASETS: dict[str, Callable[..., tuple[TensorDataset, TensorDataset]]] = {"digits": digits, "idx": idx}
