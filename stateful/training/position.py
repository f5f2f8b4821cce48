"""The position in the training data, which a resumed run continues from."""

import contextlib
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch

from ..host import random_state


@dataclass
class Position:
    """Where a run is in its data. To resume, it restores the generators of the epoch's start, and reads up to there."""

    epoch: int = 0
    batch: int = 0
    """How many batches of this epoch were handed out."""
    epoch_start: dict[str, Any] | None = None
    """The global generators, and under ``"loader"`` the loader's own, as this epoch began."""
    random: dict[str, Any] | None = None
    """The global generators at a checkpoint that was loaded, until training goes on from it."""

    def groups(self, loader: Iterable[Any], size: int, device: torch.device) -> Iterator[list[Any]]:
        """Yield ``size`` batches at a time from here on, epoch after epoch. An epoch's last group may be smaller."""
        while True:
            rest = self._rest_of_epoch(loader, size, device)
            while group := list(islice(rest, size)):
                self.batch += len(group)
                yield group
            if self.batch == 0:
                raise ValueError(
                    f"train_dataloader gave no batch in epoch {self.epoch + 1}. "
                    "It must hold data, and start again each time it is iterated."
                )
            self.epoch += 1
            self.batch = 0
            self.epoch_start = None

    def _rest_of_epoch(self, loader: Iterable[Any], size: int, device: torch.device) -> Iterator[Any]:
        batch_sampler = getattr(loader, "batch_sampler", None)
        parts = [loader, getattr(loader, "sampler", None), batch_sampler, getattr(batch_sampler, "sampler", None)]
        generators = []
        for part in {id(part): part for part in parts if part is not None}.values():
            if hasattr(part, "set_epoch"):
                part.set_epoch(self.epoch)
            if isinstance(generator := getattr(part, "generator", None), torch.Generator):
                generators.append(generator)
        if self.random is not None:
            random_state.restore(self.random, device)
            self.random = None
        if self.epoch_start is None:
            self.epoch_start = {**random_state.capture(device), "loader": [g.get_state() for g in generators]}
            return _one_pass(loader)
        with random_state.preserved(device):
            random_state.restore(self.epoch_start, device)
            for generator, state in zip(generators, self.epoch_start["loader"], strict=False):
                generator.set_state(state)
            rest = _one_pass(loader)
            # Whole groups are read, since a short one has also run the loader to its end.
            self.batch = sum(1 for _ in islice(rest, math.ceil(self.batch / size) * size))
        return rest

    def can_restore(self, device: torch.device) -> bool:
        """Whether the generators accept the saved states. They are left as they were."""
        try:
            with random_state.preserved(device):
                for state in (self.random, self.epoch_start):
                    if state is not None:
                        random_state.restore(state, device)
        except (LookupError, TypeError, ValueError, RuntimeError):
            return False
        return self.epoch_start is None or isinstance(self.epoch_start.get("loader"), list)

    def state_dict(self, device: torch.device) -> dict[str, Any]:
        return {**vars(self), "random": self.random or random_state.capture(device)}


def _one_pass(loader: Iterable[Any]) -> Iterator[Any]:
    """Start ``loader`` now. Unlike some loaders' own iterators, the result does not start over at each ``islice``."""
    iterator = iter(loader)

    def batches() -> Iterator[Any]:
        with contextlib.suppress(StopIteration):
            while True:
                yield next(iterator)

    return batches()
