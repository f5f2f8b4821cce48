"""Keep the original weights on disk, so that a failed ``prune`` can put them back."""

import tempfile
import weakref
from functools import partial

import torch
from torch import Tensor

from ..inplace.tensors import local
from ..inplace.writes import commit
from ..model.info import ParameterInfo


class Backup:
    """Weights in a temporary file. It has no name, so it also goes when the process is killed."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._close = weakref.finalize(self, self._file.close)
        self._offsets: dict[ParameterInfo, int] = {}

    def add(self, info: ParameterInfo) -> None:
        """Save a weight that is about to change."""
        weight = local(info.param).detach()
        if not weight.numel():
            return
        offset = self._file.tell()
        data, values = _bytes_for(weight)
        values.copy_(weight)
        try:
            while data:
                data = data[self._file.write(data) :]
        except OSError as error:
            error.add_note(
                f"prune keeps the original weights in {tempfile.gettempdir()} until it has finished. Make room there, "
                "or name another folder in the environment variable TMPDIR."
            )
            raise
        self._offsets[info] = offset

    def restore(self) -> None:
        """Put all saved weights back, even if Ctrl-C is pressed meanwhile, and delete the file."""
        commit([*(partial(self._put_back, info) for info in self._offsets), torch.clear_autocast_cache, self._close])

    def _put_back(self, info: ParameterInfo) -> None:
        weight = local(info.param).detach()
        data, values = _bytes_for(weight)
        self._file.seek(self._offsets[info])
        while count := self._file.readinto(data):
            data = data[count:]
        with torch.inference_mode(weight.is_inference()):
            weight.copy_(values)
        info.make_safe_to_prune()  # this also computes a normalized weight anew


def _bytes_for(weight: Tensor) -> tuple[memoryview, Tensor]:
    """One piece of memory, as bytes and as a tensor like ``weight``."""
    data = memoryview(bytearray(weight.nbytes))
    return data, torch.frombuffer(data, dtype=weight.dtype).view(weight.shape)
