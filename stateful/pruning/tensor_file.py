"""Keep tensors on disk while ``prune`` runs."""

import tempfile
import weakref
from typing import NamedTuple

import torch
from torch import Tensor


class Stored(NamedTuple):
    """Where a tensor lies in a :class:`TensorFile`, and what it was like."""

    offset: int
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


class TensorFile:
    """Tensors in a temporary file. It has no name, so it also goes when the process is killed."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self.close = weakref.finalize(self, self._file.close)
        self._end = 0

    def put(self, tensor: Tensor) -> Stored:
        stored = Stored(self._end, tensor.shape, tensor.dtype, tensor.device)
        data, values = _memory_for(stored)
        values.copy_(tensor.detach())
        self._file.seek(self._end)
        try:
            while data:
                data = data[self._file.write(data) :]
        except OSError as error:
            error.add_note(
                f"prune keeps weights and activations in {tempfile.gettempdir()} until it has finished. Make room "
                "there, or name another folder in the environment variable TMPDIR."
            )
            raise
        self._end += values.nbytes
        return stored

    def get(self, stored: Stored) -> Tensor:
        """A contiguous copy of the tensor, on the device that it had."""
        data, values = _memory_for(stored)
        self._file.seek(stored.offset)
        while count := self._file.readinto(data):
            data = data[count:]
        return values.to(stored.device)

    def clear(self) -> None:
        """Forget all tensors, so that their room is used again."""
        self._end = 0


def _memory_for(stored: Stored) -> tuple[memoryview, Tensor]:
    """One piece of memory, as bytes and as a tensor."""
    data = memoryview(bytearray(stored.shape.numel() * stored.dtype.itemsize))
    if not data:
        return data, torch.empty(stored.shape, dtype=stored.dtype, device="cpu")
    return data, torch.frombuffer(data, dtype=stored.dtype).view(stored.shape)
