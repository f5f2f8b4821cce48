"""The ranks of one call of ``prune``: an error on one of them is raised on all, so that none is left waiting."""

import contextlib
from collections.abc import Iterator
from typing import Any, TypeVar

from torch import Tensor

from ..host.replicas import Replicas

T = TypeVar("T")


class PruningRanks(Replicas):
    """Before each collective, the ranks tell each other whether they have failed. One that has, takes part in that."""

    def __init__(self, group: Any = None) -> None:
        super().__init__(group)
        self._failure: str | None = None

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """If the block raises an error on one rank, it does on all. Each rank that has its own error raises that."""
        try:
            yield
        except Exception as error:
            with contextlib.suppress(ValueError, RuntimeError):  # the latter if another rank has gone
                self._check(f"{type(error).__name__}: {error}")
            raise
        self._check()

    def gather(self, value: T) -> list[T]:
        self._check()
        return super().gather(value)

    def sum_(self, tensor: Tensor) -> Tensor:
        self._check()
        return super().sum_(tensor)

    def from_rank0(self, tensor: Tensor) -> Tensor:
        self._check()
        return super().from_rank0(tensor)

    def _check(self, own_error: str | None = None) -> None:
        if self._failure is None:
            errors = enumerate(super().gather(own_error))
            self._failure = next((f"Rank {rank} has failed. {error}" for rank, error in errors if error), None)
        if self._failure is not None:
            raise ValueError(self._failure)
