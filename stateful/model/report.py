"""How sparse a model is, and what that saves."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from ...pure import Axes
from ...pure.checks import listed
from ...pure.masks.selection.kernel import count_true
from ...pure.parameters.roles import role_by_name
from ...pure.parameters.weight_norm import from_saved_form
from ...pure.unit_plan import Units, kept_units
from ..files.stored import tie_key
from ..host.table import table_lines
from .parametrizations import computed_name, converted_rows

NOT_SELECTED = "the config does not select it"
_HEAD = ["layer", "shape", "kept", "of", "target", "sparsity", "zeros", "bytes", "of dense", "mult-adds", "of dense"]


@dataclass(frozen=True)
class Row:
    """One line of a :class:`~regrow.stateful.Report`: a tensor, or a total over tensors.

    Attributes:
        name: The parameter's name, or ``"selected"`` or ``"whole model"`` for a total.
        shape: The shape of the dense weight. It is empty for a total.
        size: How many weights there are, kept or pruned.
        kept: How many weights the mask keeps.
        target: The sparsity that the last mask update aimed at, or ``None`` if that is not known.
        bytes: The size in a compact file: the kept values, and a bit for each weight or the kept weights' indices.
        dense_bytes: The size of the dense tensor.
        multiply_adds: How often a kept weight is used in one forward pass, summed over the kept weights.
        dense_multiply_adds: The same, over all weights.
        zeros: The share of the weights that really are zero, or ``None`` if that is not known.
        outside_mask: How many weights are not zero although the mask prunes them.
        multiply_adds_known: False for a convolution, or a total with one, in a report without an example. The two
            counts then take each weight as used once.

    Example:
        >>> from regrow.stateful import Static
        >>> row = Static(torch.nn.Linear(10, 4), 0.75).report()["weight"]
        >>> row.kept, row.size, row.sparsity, row.bytes
        (10, 40, 0.75, 45)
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
    zeros: float | None = field(default=None, compare=False)  # a row that regrow 0.1 pickled has none of these
    outside_mask: int = field(default=0, compare=False)
    multiply_adds_known: bool = field(default=True, compare=False)

    @property
    def sparsity(self) -> float:
        """The share of the weights that the mask prunes. A weight that was just grown is kept, although it is zero."""
        return 1 - self.kept / self.size if self.size else 0.0

    @classmethod
    def of(
        cls,
        name: str,
        shape: Sequence[int],
        itemsize: int,
        kept: int,
        target: float | None,
        uses: float | None,
        zeros: float | None = None,
        outside_mask: int = 0,
        indexed: bool = False,
    ) -> "Row":
        """Work out the row of one tensor from ``name``, ``shape``, ``kept``, ``target`` and the other fields.

        A weight takes ``itemsize`` bytes, and a forward pass ``uses`` it so many times, or ``None`` if that is not
        known. A file stores an ``indexed`` tensor with row starts and columns, in place of a bit for each weight.
        """
        size = math.prod(shape)
        if indexed:
            stored = kept * itemsize + (kept + shape[0] + 1) * torch.int32.itemsize
        else:
            stored = min(kept * itemsize + math.ceil(size / 8), size * itemsize)
        known = uses is not None
        times = 1 if uses is None else uses
        adds = round(kept * times), round(size * times)
        return cls(name, tuple(shape), size, kept, target, stored, size * itemsize, *adds, zeros, outside_mask, known)


def uses_without_example(axes: Axes | None, shape: Sequence[int]) -> int | None:
    """A matrix counts as used once. For a convolution it is unknown, since it depends on the size of the input."""
    if axes is None:
        return 0
    has_kernel = len(axes.sizes(shape)) > 4
    return None if has_kernel else 1


def _total(name: str, rows: Sequence[Row], meant_to_prune: float | None) -> Row:
    summed = ("size", "kept", "bytes", "dense_bytes", "multiply_adds", "dense_multiply_adds", "outside_mask")
    sums = {key: sum(getattr(row, key) for row in rows) for key in summed}
    size = max(sums["size"], 1)
    target = None if meant_to_prune is None else meant_to_prune / size
    zero_counts = [round(row.zeros * row.size) for row in rows if row.zeros is not None]
    zeros = sum(zero_counts) / size if len(zero_counts) == len(rows) else None
    is_known = all(row.multiply_adds_known for row in rows)
    return Row(name, (), target=target, zeros=zeros, multiply_adds_known=is_known, **sums)


class Report:
    """How sparse each layer of a model is, and what that saves. It prints as a table.

    Get one from :meth:`SparsityWrapperOptimizer.report() <regrow.stateful.SparsityWrapperOptimizer.report>`.
    ``report[name]`` is the :class:`~regrow.stateful.Row` of one sparse weight.

    Attributes:
        layers: A row for each sparse tensor.
        selected: The total of ``layers``.
        model: The total of all tensors, with those in the argument ``dense``, which have no line of their own.
        optimizer_bytes: The memory of the optimizer's state, masks and indices, if it is known.
        units: Under the pattern ``"units"``: for each group of channels, neurons or heads, its kind, and how many it
            has before and after pruning.
        staying: Under that pattern: for each weight whose outputs cannot be removed, the reason.

    Example:
        >>> from regrow.stateful import sparsify
        >>> model = torch.nn.Linear(10, 4)
        >>> report = sparsify(model, torch.optim.Adam(model.parameters()), 0.75).report()
        >>> report["weight"].kept, report.selected.sparsity
        (10, 0.75)
        >>> report.model.kept  # with the four biases
        14
    """

    units: Mapping[str, tuple[str, int, int]] = MappingProxyType({})
    staying: Mapping[str, str] = MappingProxyType({})

    def __init__(self, layers: Sequence[Row], dense: Sequence[Row] = (), optimizer_bytes: int | None = None) -> None:
        self.layers = list(layers)
        self.optimizer_bytes = optimizer_bytes
        known = [row.target * row.size for row in layers if row.target is not None]
        meant_to_prune = sum(known) if known and len(known) == len(layers) else None
        self.selected = _total("selected", layers, meant_to_prune)
        self.model = _total("whole model", [*layers, *dense], meant_to_prune)

    @classmethod
    def from_tensors(
        cls, tensors: Mapping[str, Tensor], masks: Mapping[str, Tensor], targets: Mapping[str, float] | None = None
    ) -> "Report":
        """Make a report without a model or an optimizer. Names and shapes tell which tensors are weights.

        ``tensors`` is a ``state_dict``. ``masks`` has the masks of its sparse tensors by name, and ``targets`` the
        sparsities that were aimed at.
        """

        def row(name: str, tensor: Tensor, mask: Tensor | None) -> Row:
            uses = uses_without_example(role_by_name(computed_name(name, tensors), tensor.shape).axes, tensor.shape)
            kept = tensor.numel() if mask is None else count_true(mask)
            zeros = (None, 0) if tensor.is_meta else count_zeros(tensor != 0, mask, tensor.numel())
            return Row.of(name, tensor.shape, tensor.element_size(), kept, (targets or {}).get(name), uses, *zeros)

        for name in masks:
            tensors = {**tensors, **converted_rows(from_saved_form, tensors, name)}
        layers = [row(name, tensors[name], mask.bool()) for name, mask in masks.items()]
        seen = {tie_key(tensors[name]) for name in masks}
        dense = []
        for name, tensor in tensors.items():
            if name not in masks and isinstance(tensor, Tensor) and tie_key(tensor) not in seen:
                seen.add(tie_key(tensor))  # a tied weight counts once
                dense.append(row(name, tensor, None))
        return cls(layers, dense)

    def __getitem__(self, name: str) -> Row:
        return {row.name: row for row in self.layers}[name]

    def __repr__(self) -> str:
        rows = [_cells(row) for row in self.layers]
        lines = table_lines([_HEAD], rows, [_cells(self.selected), _cells(self.model)], left=2)
        if self.optimizer_bytes is not None:
            lines.append(f"optimizer state and masks: {self.optimizer_bytes:,} bytes")
        if self.units:
            lines += ["", *self._unit_table(), *staying_lines(self.staying)]
        return "\n".join([*lines, *self._notes()])

    def _unit_table(self) -> list[str]:
        def cells(name: str, kind: str, before: int, after: int) -> list[str]:
            return [name, kind, f"{before:,}", f"{after:,}", f"{after / max(before, 1):.3f}x"]

        adds = ["mult-adds", "", "unknown", "unknown", "-"]
        if self.model.multiply_adds_known:
            adds = cells("mult-adds", "", self.model.dense_multiply_adds, self.model.multiply_adds)
        rows = [cells(name, *counts) for name, counts in self.units.items()]
        totals = [cells("parameters", "", self.model.size, self.model.kept), adds]
        return table_lines([["units of", "kind", "before", "after", "share"]], rows, totals, left=2)

    def _notes(self) -> Iterator[str]:
        if not self.model.multiply_adds_known:
            yield "The multiply-adds of convolutions are unknown without an input: call report(example)."
        if names := [row.name for row in self.layers if row.outside_mask]:
            yield (
                f"Weights and masks disagree in {listed(names)}: {self.selected.outside_mask:,} pruned weights are "
                "not zero. apply_masks() zeroes those that were written to."
            )


def count_zeros(nonzero: Tensor, mask: Tensor | None, size: int) -> tuple[float, int]:
    """The ``zeros`` and ``outside_mask`` of a row of ``size`` weights. ``nonzero`` flags the stored ones."""
    zeros = 1 - count_true(nonzero) / size if size else 0.0
    if mask is None or mask.shape != nonzero.shape:
        return zeros, 0
    return zeros, count_true(nonzero & ~mask.to(nonzero.device))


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
        "-" if row.zeros is None else f"{row.zeros:.2%}",
        f"{row.bytes:,}",
        ratio(row.bytes, row.dense_bytes),
        f"{row.multiply_adds:,}" if row.multiply_adds_known else "unknown",
        ratio(row.multiply_adds, row.dense_multiply_adds) if row.multiply_adds_known else "-",
    ]


def count_units(patterns: Sequence[Units], masks: Mapping[str, Tensor]) -> tuple[dict[str, Any], dict[str, str]]:
    """For each group its kind and its units before and after pruning, and why other layers keep all of theirs."""
    counts: dict[str, tuple[str, int, int]] = {}
    staying: dict[str, str] = {}
    pruned: set[str] = set()
    for pattern in patterns:
        kept = kept_units(pattern, masks)
        counts |= {group.name: (group.kind, group.size, int(kept[group.name].sum())) for group in pattern.groups}
        pruned |= {name for group in pattern.groups for name in group.producers()} - dict(pattern.staying).keys()
        # One entry of a list of configs knows the reason, and the others only that they leave the weight alone.
        staying |= {name: why for name, why in pattern.staying if name not in staying or why != NOT_SELECTED}
    return counts, {name: why for name, why in staying.items() if name not in pruned}


def staying_lines(staying: Mapping[str, str]) -> Iterator[str]:
    """One line for each reason, with the weights that it concerns."""
    by_reason = defaultdict(list)
    for name, why in staying.items():
        by_reason[why].append(name)
    return (f"The units of {listed(names)} stay: {why}." for why, names in by_reason.items())
