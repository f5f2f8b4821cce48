"""Where a model's weights are while ``prune`` works on it: how they reach the device, change, and are put back."""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn


class WeightStore:
    """The weights of ``model``. One that is *away* has its values only within :meth:`loaded`."""

    def __init__(self, model: nn.Module) -> None:
        self.device: torch.device = next(model.parameters()).device  # where the model computes
        self.away: set[Tensor] = set()

    @contextlib.contextmanager
    def loaded(self, tensors: Iterable[Tensor]) -> Iterator[None]:
        """Those of ``tensors`` that are away have their values, on the device. Such contexts may overlap."""
        yield

    def owner_of(self, view: Tensor) -> Tensor | None:
        """The loaded weight whose memory ``view`` shares, if it is one that will go away again."""
        return None
