"""How sparse a model is, and what that saves."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Row:
    """One tensor, or a total.

    ``bytes`` is the size with a bit for each mask entry and the kept values alone, as in a compact file. A multiply-add
    is one use of one weight.
    """

    name: str
    shape: tuple[int, ...]
    size: int
    kept: int
    target: float | None
    bytes: int
    dense_bytes: int
    multiply_adds: int
    dense_multiply_adds: int

    @property
    def sparsity(self) -> float:
        """The share of the weights that the mask prunes. A weight that was just grown is kept, although it is zero."""
        return 1 - self.kept / self.size if self.size else 0.0

    @classmethod
    def of(cls, name: str, shape: Sequence[int], itemsize: int, kept: int, target: float | None, uses: int) -> "Row":
        """The row of one tensor, each of whose weights is used ``uses`` times."""
        size = math.prod(shape)
        stored = min(kept * itemsize + math.ceil(size / 8), size * itemsize)
        return cls(name, tuple(shape), size, kept, target, stored, size * itemsize, kept * uses, size * uses)


def _total(name: str, rows: Sequence[Row], meant_to_prune: float | None) -> Row:
    size, kept, *costs = (
        sum(getattr(row, key) for row in rows)
        for key in ("size", "kept", "bytes", "dense_bytes", "multiply_adds", "dense_multiply_adds")
    )
    return Row(name, (), size, kept, None if meant_to_prune is None else meant_to_prune / max(size, 1), *costs)


class Report:
    """Prints as a table.

    Attributes:
        layers: a row for each sparse tensor; ``report[name]`` is one of them.
        selected: their total.
        model: the total with the dense tensors.
        optimizer_bytes: what the optimizer's state, masks and indices take in memory, where that is known.
    """

    def __init__(self, layers: Sequence[Row], dense: Sequence[Row] = (), optimizer_bytes: int | None = None) -> None:
        self.layers, self.optimizer_bytes = list(layers), optimizer_bytes
        known = [row.target * row.size for row in layers if row.target is not None]
        meant_to_prune = sum(known) if known and len(known) == len(layers) else None
        self.selected = _total("selected", layers, meant_to_prune)
        self.model = _total("whole model", [*layers, *dense], meant_to_prune)

    @classmethod
    def from_tensors(
        cls, tensors: Mapping[str, Tensor], masks: Mapping[str, Tensor], targets: Mapping[str, float] | None = None
    ) -> "Report":
        """Report on a ``state_dict`` and masks by name. Each weight of two or more dimensions counts as used once."""

        def row(name: str, tensor: Tensor, kept: int) -> Row:
            uses = int(tensor.dim() > 1)
            return Row.of(name, tensor.shape, tensor.element_size(), kept, (targets or {}).get(name), uses)

        layers = [row(name, tensors[name], int(torch.count_nonzero(mask))) for name, mask in masks.items()]
        seen = {_place(tensors[name]) for name in masks}
        dense = []
        for name, tensor in tensors.items():
            if name not in masks and isinstance(tensor, Tensor) and _place(tensor) not in seen:
                seen.add(_place(tensor))  # a tied weight counts once
                dense.append(row(name, tensor, tensor.numel()))
        return cls(layers, dense)

    def __getitem__(self, name: str) -> Row:
        return {row.name: row for row in self.layers}[name]

    def __repr__(self) -> str:
        head = ["layer", "shape", "kept", "of", "target", "sparsity", "bytes", "of dense", "mult-adds", "of dense"]
        table = [head, *map(_cells, [*self.layers, self.selected, self.model])]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = [
            "  ".join(c.ljust(w) if i < 2 else c.rjust(w) for i, (c, w) in enumerate(zip(cells, widths, strict=True)))
            for cells in table
        ]
        rule = "-" * len(lines[0])
        held = [] if self.optimizer_bytes is None else [f"optimizer state and masks: {self.optimizer_bytes:,} bytes"]
        return "\n".join([lines[0], rule, *lines[1:-2], rule, *lines[-2:], *held])


def _place(tensor: Tensor) -> tuple[int, torch.Size]:
    return tensor.data_ptr() or id(tensor), tensor.shape


def _cells(row: Row) -> list[str]:
    def ratio(part: int, dense: int) -> str:
        return f"{part / dense:.3f}x" if dense else "-"

    return [
        row.name,
        "x".join(map(str, row.shape)),
        f"{row.kept:,}",
        f"{row.size:,}",
        "-" if row.target is None else f"{row.target:.2%}",
        f"{row.sparsity:.2%}",
        f"{row.bytes:,}",
        ratio(row.bytes, row.dense_bytes),
        f"{row.multiply_adds:,}",
        ratio(row.multiply_adds, row.dense_multiply_adds),
    ]
