"""Read the unlabelled batches that a user gives, and take their padding out."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import DataLoader, IterableDataset

from ...pure.checks import a_type
from ..host import random_state
from ..model.inputs import Inputs
from ..model.padding import Padding
from .model_state import ModelState

NO_BATCHES = "calibration has no batches, or only padding. Give some inputs of the model."
WHAT_A_BATCH_IS = (
    "A batch holds the model's inputs without targets: a tensor, a tuple of arguments, or a dict of keyword arguments. "
    "A dict whose keys do not fit forward is passed as one argument."
)


class Batch(NamedTuple):
    """The inputs of one call, and the padding that is still in them since the model does not run without it."""

    inputs: Inputs
    padding: Padding | None = None

    def real_rows(self, rows: Tensor) -> Tensor:
        """``rows``, of shape ``(..., features)``, without those that their shape shows to be padding."""
        return rows if self.padding is None else self.padding.real_rows(rows)


def first_of_a_loader(given: Any, count: int) -> Any:
    """At most ``count`` batches of a loader or an iterator, which may be endless. Anything else is left as it is."""
    return islice(given, count) if isinstance(given, Iterator | DataLoader | IterableDataset) else given


def read_batches(model: nn.Module, given: Any, name: str = "calibration") -> list[Inputs]:
    """Copy an iterable of batches, or one batch, that came as the argument ``name``. Empty batches are left out."""
    if isinstance(given, Tensor | Mapping | PackedSequence):
        given = [given]
    if isinstance(given, str) or not (isinstance(given, Iterable) or hasattr(given, "__getitem__")):
        raise TypeError(f"{name} is {a_type(given)}, but must be a list or a loader of batches.")
    batches = []
    with random_state.preserved(torch.device("cpu")):  # a loader draws its seed
        for number, batch in enumerate(given):
            if isinstance(batch, Inputs):  # it has been read before
                batches.append(batch)
                continue
            if isinstance(batch, list):  # what a loader makes of a tuple
                batch = tuple(batch)
            if not isinstance(batch, Tensor | Mapping | tuple):
                raise TypeError(f"In {name}, batch {number} is {a_type(batch)}. {WHAT_A_BATCH_IS}")
            inputs = Inputs.of(batch, model).copy()
            if any(not isinstance(leaf, Tensor) or leaf.numel() for leaf in inputs.leaves()):
                batches.append(inputs)
    return batches


def without_padding(model: nn.Module, inputs: Inputs, run: Callable[[Batch], object]) -> list[Batch]:
    """The parts of a batch without padding. If ``run`` raises on the smallest, the batch with its padding."""
    padding = inputs.padding(model)
    if padding is None:
        return [Batch(inputs)]
    try:
        parts = [Batch(Inputs(args, kwargs)) for args, kwargs in padding.parts()]
        if parts:
            run(min(parts, key=_entries))
    except Exception:  # such as that of a model which takes only one length
        return [Batch(inputs, padding)]
    return parts


def regrouped_without_padding(model: nn.Module, given: list[Inputs], run: Callable[[Batch], object]) -> list[Batch]:
    """The parts of all batches, joined by :func:`joined_by_length`."""
    return joined_by_length(model, [(inputs, without_padding(model, inputs, run)) for inputs in given])


def joined_by_length(model: nn.Module, divided: list[tuple[Inputs, list[Batch]]]) -> list[Batch]:
    """Of batches with their parts, join the parts of one length, up to a batch's size, since a few rows run slowly."""
    most = max((sum(map(_entries, parts)) for _, parts in divided), default=0)
    groups: list[list[Batch]] = []
    filling: dict[str, list[Batch]] = {}  # the last group of each form
    for inputs, parts in divided:
        padding = inputs.padding(model)
        if padding is None or len(parts) == 1 or not padding.has_only_rows():
            groups += [[part] for part in parts]
            continue
        for part in parts:
            form = repr(
                part.inputs.map(lambda leaf: (leaf.shape[1:], leaf.dtype) if isinstance(leaf, Tensor) else leaf)
            )
            if form not in filling or sum(map(_entries, [*filling[form], part])) > most:
                filling[form] = []
                groups.append(filling[form])
            filling[form].append(part)
    return [group[0] if len(group) == 1 else _joined(group) for group in groups]


def _joined(parts: list[Batch]) -> Batch:
    leaves = zip(*(part.inputs.leaves() for part in parts), strict=True)
    values = (torch.cat(alike) if isinstance(alike[0], Tensor) else alike[0] for alike in leaves)
    return Batch(parts[0].inputs.map(lambda _: next(values)))


def _entries(part: Batch) -> int:
    return part.inputs.entries()


def small_example(model: nn.Module, batch: Inputs) -> Inputs:
    """The first two rows of ``batch`` if the model runs on those, or else all of it. Finding units is then quick."""
    rows = max((len(tensor) for tensor in batch.tensors() if tensor.dim()), default=0)

    def cut(leaf: Any) -> Any:
        return leaf[:2].clone() if isinstance(leaf, Tensor) and leaf.shape[:1] == (rows,) else leaf

    for example in (batch.map(cut), batch):
        try:
            ModelState(model).undone_after(partial(example.evaluate, model))
        except Exception as error:
            failure = error
        else:
            return example
    raise ValueError(f"The model does not run on a batch. {type(failure).__name__}: {failure}. {WHAT_A_BATCH_IS}")
