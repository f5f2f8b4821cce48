"""Step many small masked tensors as one, which takes far fewer calls."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .program import GRAD, PARAM


class _Places(NamedTuple):
    """Where a batch lies in the scratch memory: each column whole, and a view for each of its tensors."""

    joined: list[Tensor]
    views: list[list[Tensor]]
    starts: Tensor
    counts: Tensor
    held: Sequence[Tensor]  # the tensors by whose ids these are found


class Joiner:
    """Scratch memory for one batch at a time. Views into it cost more than copies, so the last step's are kept."""

    def __init__(self) -> None:
        self._scratch: dict[tuple[Any, ...], Tensor] = {}
        self._places: dict[tuple[Any, ...], _Places] = {}
        self._earlier: dict[tuple[Any, ...], _Places] = {}

    def next_step(self) -> None:
        self._earlier, self._places = self._places, {}

    def run(self, step: Callable[[list[Tensor]], None], rows: list[list[Tensor]], packed: bool) -> None:
        """Call ``step`` once for all ``[param, grad, *moments, mask]``; if ``packed``, the last are positions."""
        columns = list(zip(*rows, strict=True))
        key = (rows[0][PARAM].dtype, len(columns), *map(id, columns[-1]))
        places = self._places[key] = self._earlier.get(key) or self._place(columns)
        for views, column in zip(places.views, columns, strict=True):
            torch._foreach_copy_(views, column)
        if packed:
            positions = places.joined[-1]
            positions += places.starts.repeat_interleave(places.counts, output_size=len(positions))
        step(places.joined)
        for number in (PARAM, *range(GRAD + 1, len(columns) - 1)):
            torch._foreach_copy_(columns[number], places.views[number])

    @torch.inference_mode(False)
    def _place(self, columns: list[tuple[Tensor, ...]]) -> _Places:
        joined, views = [], []
        for number, column in enumerate(columns):
            sizes, key = [tensor.numel() for tensor in column], (number, column[0].dtype, column[0].device)
            if key not in self._scratch or len(self._scratch[key]) < sum(sizes):
                self._scratch[key] = column[0].new_empty(1 << sum(sizes).bit_length())
            joined.append(self._scratch[key][: sum(sizes)])
            views.append([part.view(like.shape) for part, like in zip(joined[-1].split(sizes), column, strict=True)])
        starts = [0, *accumulate(param.numel() for param in columns[PARAM][:-1])]
        starts_and_counts = torch.tensor([starts, sizes], dtype=torch.int32, device=joined[-1].device)
        return _Places(joined, views, starts_and_counts[0], starts_and_counts[1], columns[-1])
