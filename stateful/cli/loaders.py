"""Batches for ``regrow train``: the same ones on any number of ranks, split between them."""

import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy
import torch
from torch.utils.data import DataLoader, IterableDataset, Sampler, TensorDataset, default_collate

from ...pure.checks import a_type
from ..training import distributed


class _Batches(Sampler[list[int]]):
    """This rank's part of each batch. With a seed, each epoch has its own order, and no short last batch."""

    def __init__(self, size: int, batch_size: int, seed: int | None) -> None:
        self.size = size
        self.batch_size = batch_size
        self.seed = seed
        self.epoch = 0
        self.starts = range(0, size if seed is None else size - batch_size + 1, batch_size)
        self.rank, self.ranks = distributed.rank(), distributed.world_size()

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return len(self.starts)

    def __iter__(self) -> Iterator[list[int]]:
        order = torch.arange(self.size)
        if self.seed is not None:
            generator = torch.Generator().manual_seed(random.Random(f"{self.seed}/{self.epoch}").getrandbits(63))
            order = torch.randperm(self.size, generator=generator)
        for start in self.starts:
            if part := order[start + self.rank : start + self.batch_size : self.ranks].tolist():
                yield part


def as_datasets(data: Any) -> tuple[Any, Any]:
    """Check what a data target returned: two data sets, each of which may be a pair of arrays."""
    if not isinstance(data, list | tuple) or len(data) != 2:
        raise ValueError(f"data.target returned {data!r:.60}, but must return a training set and a validation set.")
    return _as_dataset("training", data[0]), _as_dataset("validation", data[1])


def make_loaders(train: Any, val: Any, batch_size: int, seed: int, workers: int) -> tuple[DataLoader, DataLoader]:
    if batch_size > len(train):
        raise ValueError(f"batch_size is {batch_size}, but must be at most the training set's size, {len(train)}.")
    if batch_size % distributed.world_size():
        raise ValueError(f"batch_size is {batch_size}, but must divide evenly among {distributed.world_size()} ranks.")
    return (
        _loader(train, _Batches(len(train), batch_size, seed), workers),
        _loader(val, _Batches(len(val), batch_size, None), workers),
    )


def _loader(dataset: Any, batches: _Batches, workers: int) -> DataLoader:
    if type(dataset) is TensorDataset:  # takes a whole batch of indices at once
        return DataLoader(dataset, batch_size=None, sampler=batches)
    return DataLoader(dataset, batch_sampler=batches, num_workers=workers, collate_fn=collate)


def collate(examples: list[Any]) -> Any:
    """Stack examples. In a dict, a list of numbers such as a tokenizer's ``input_ids`` is one row of a tensor."""
    if not isinstance(examples[0], Mapping):
        return default_collate(examples)
    return {key: _stacked(key, [example[key] for example in examples]) for key in examples[0]}


def _stacked(key: str, values: list[Any]) -> Any:
    first = values[0]
    while isinstance(first, list) and first:
        first = first[0]
    if isinstance(first, int | float):
        values = [torch.tensor(value) for value in values]
    if len(shapes := {tuple(value.shape) for value in values if hasattr(value, "shape")}) > 1:
        raise ValueError(f"The examples' {key!r} have different shapes, {min(shapes)} and {max(shapes)}. Pad them.")
    return collate(values)


def _as_dataset(role: str, data: Any) -> Any:
    if isinstance(data, list | tuple) and len(data) == 2 and all(getattr(part, "ndim", 0) for part in data):
        if len(data[0]) != len(data[1]):
            raise ValueError(f"The {role} set has {len(data[0])} inputs, but {len(data[1])} targets.")
        data = TensorDataset(*map(_as_tensor, data))
    is_sequence = hasattr(data, "__len__") and hasattr(data, "__getitem__")
    if not is_sequence or isinstance(data, IterableDataset | Mapping | str):
        raise ValueError(f"The {role} set is {a_type(data)}, but must be a sequence of examples that has a length.")
    if not len(data):
        raise ValueError(f"The {role} set is empty.")
    example = data[0]
    if not (isinstance(example, Mapping) or (isinstance(example, list | tuple) and len(example) == 2)):
        raise ValueError(f"The {role} set holds {example!r:.60}, but must hold pairs of (input, target), or dicts.")
    return data


def _as_tensor(values: Any) -> torch.Tensor:
    """Convert an array. Floats get torch's default dtype, since NumPy's is float64."""
    if isinstance(values, torch.Tensor):
        return values
    tensor = torch.from_numpy(numpy.array(values, order="C"))
    return tensor.to(torch.get_default_dtype()) if tensor.is_floating_point() else tensor
