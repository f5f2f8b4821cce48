"""Keep the ranks of a process group in agreement. Without one, everything here is free."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ..inplace.tensors import is_sharded, whole

T = TypeVar("T")


def _digest(tensor: Tensor) -> int:
    """A checksum of the tensor's bytes, worked out on its device."""
    raw = tensor.reshape(-1).view(torch.uint8)
    words = torch.cat([raw, raw.new_zeros(-len(raw) % 8)]).view(torch.int64)
    odd = (2 * torch.arange(len(words), device=words.device) + 1) * 0x2545F4914F6CDD1D
    return int(((words ^ (words >> 29)) * odd).sum())


class Replicas:
    """The ranks that train one model: ``group``, by default all, or with ``False`` this rank alone."""

    def __init__(self, group: Any = None) -> None:
        if not (group is None or group is False or (dist.is_available() and isinstance(group, dist.ProcessGroup))):
            raise ValueError(f"process_group is {group!r}, but must be a process group, None for all ranks, or False.")
        self.group: Any = group

    @property
    def several(self) -> bool:
        running = self.group is not False and dist.is_available() and dist.is_initialized()
        return running and dist.get_world_size(self.group) > 1

    def check_holds_all_shards(self, name: str, param: Any) -> None:
        """Refuse a weight with shards on other ranks, which would cut their masks by other seeds."""
        if is_sharded(param):
            mine = [dist.get_rank()] if self.group is False else dist.get_process_group_ranks(self.group)
            if others := sorted(set(param.device_mesh.mesh.flatten().tolist()) - set(mine)):
                raise ValueError(
                    f"{name!r} is sharded over ranks {others} too, which process_group leaves out. Give a group that "
                    "holds every shard, or none."
                )

    def gather(self, value: T) -> list[T]:
        """Every rank's ``value``."""
        if not self.several:
            return [value]
        values = [value] * dist.get_world_size(self.group)
        dist.all_gather_object(values, value, self.group)
        return values

    def first_on_any_rank(self, findings: Iterable[str | None]) -> str | None:
        """The first finding of the first rank that has one, so that all ranks can raise the same error."""
        by_rank = self.gather([finding for finding in findings if finding])
        return next((own[0] for own in by_rank if own), None)

    def sum_(self, tensor: Tensor) -> Tensor:
        """Add up ``tensor`` over the ranks, in place."""
        if self.several:
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def differing(self, masks: Mapping[str, Tensor]) -> list[str]:
        """The names whose masks are not the same on every rank. A sharded one may have replicas, so it counts too."""
        if not self.several:
            return []
        digests = self.gather({name: _digest(whole(mask)) for name, mask in masks.items()})
        if any(other.keys() != masks.keys() for other in digests):
            raise RuntimeError(
                "The ranks sparsify different parameters. Set process_group to those that share a model, or to False."
            )
        return [name for name in masks if any(other[name] != digests[0][name] for other in digests)]

    def from_rank0(self, tensor: Tensor) -> Tensor:
        """The first rank's ``tensor``, whole and on the CPU."""
        tensor = whole(tensor)
        box = [tensor.cpu() if dist.get_rank(self.group) == 0 else None]
        dist.broadcast_object_list(box, group=self.group, group_src=0)
        assert box[0] is not None
        return box[0]


class CheckedReplicas(Replicas):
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
