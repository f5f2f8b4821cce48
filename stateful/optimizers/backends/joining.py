"""Step many small masked tensors as one, which takes far fewer calls."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....pure.torch_private import foreach
from .recording import GRAD, PARAM


class _Views(NamedTuple):
    """Scratch memory for some rows. Each column, such as the gradients, is one flat tensor with a view for each row."""

    joined: list[Tensor]
    views: list[list[Tensor]]
    positions: list[Tensor]  # for packed rows: all their positions, in the flat parameters
    keys: Sequence[Tensor]  # kept alive, because their ids are the cache key


class Joiner:
    """Copies small tensors into shared scratch memory and back. Making the views is slow, so they are cached."""

    def __init__(self) -> None:
        self._scratch: dict[tuple[Any, ...], Tensor] = {}
        self._this_step: dict[tuple[Any, ...], _Views] = {}
        self._last_step: dict[tuple[Any, ...], _Views] = {}

    def begin_step(self) -> None:
        self._last_step = self._this_step
        self._this_step = {}

    def run(self, step: Callable[[list[Tensor]], None], rows: list[list[Tensor]], packed: bool) -> None:
        """Call ``step`` once for all ``[param, grad, *moments, mask]``; if ``packed``, the last are positions."""
        columns = list(zip(*rows, strict=True))
        key = (rows[0][PARAM].dtype, len(columns), *map(id, columns[-1]))
        scratch = self._this_step[key] = self._last_step.get(key) or self._make_views(columns, packed)
        for views, column in zip(scratch.views, columns, strict=False):
            foreach("copy_")(views, column)
        step([*scratch.joined, *scratch.positions])
        for number in (PARAM, *range(GRAD + 1, len(columns) - 1)):
            foreach("copy_")(columns[number], scratch.views[number])

    def cached_indices(self) -> list[Tensor]:
        return [positions for scratch in self._this_step.values() for positions in scratch.positions]

    @torch.inference_mode(False)
    def _make_views(self, columns: list[tuple[Tensor, ...]], packed: bool) -> _Views:
        joined, views = [], []
        for number, column in enumerate(columns[:-1] if packed else columns):
            sizes = [tensor.numel() for tensor in column]
            key = (number, column[0].dtype, column[0].device)
            if key not in self._scratch or len(self._scratch[key]) < sum(sizes):
                self._scratch[key] = column[0].new_empty(1 << sum(sizes).bit_length())
            joined.append(self._scratch[key][: sum(sizes)])
            views.append([part.view(like.shape) for part, like in zip(joined[-1].split(sizes), column, strict=True)])
        if not packed:
            return _Views(joined, views, [], columns[-1])
        starts = accumulate((param.numel() for param in columns[PARAM]), initial=0)
        positions = torch.cat([own + start for own, start in zip(columns[-1], starts, strict=False)])
        return _Views(joined, views, [positions], columns[-1])
