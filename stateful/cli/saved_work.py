"""The layers that ``regrow prune`` has finished, kept beside its output so that an interrupted run can go on."""

import glob
import hashlib
import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import quote, unquote

from torch import Tensor

from ...pure.masks.bits import packed, unpacked
from ..files.atomic import replacing
from ..files.safetensors_file import import_safetensors, opened

_DIGITS = 16


class SavedWork:
    """A file for each layer. The folder is named after all that decides the result: ``files`` and ``settings``."""

    def __init__(self, out: Path, files: Iterable[Path], settings: object) -> None:
        digest = hashlib.sha256(repr(settings).encode())
        for path in files:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        target = Path(os.path.realpath(out))
        self.folder = target.with_name(f".{target.name}.{digest.hexdigest()[:_DIGITS]}.resume")

    def names(self) -> set[str]:
        return {unquote(path.stem) for path in self.folder.glob("*.safetensors")}

    def load(self, name: str) -> tuple[Tensor, Tensor]:
        try:
            with opened(self._path(name)) as file:
                values = file.get_tensor("values")
                return values, unpacked(file.get_tensor("mask"), values.shape)
        except ValueError as error:
            raise ValueError(f"{error} Delete {self.folder} to start again.") from None

    def save(self, name: str, values: Tensor, mask: Tensor) -> None:
        self.folder.mkdir(exist_ok=True)
        tensors = {"values": values.cpu().contiguous(), "mask": packed(mask.cpu())}
        with replacing(self._path(name)) as file:
            file.write(import_safetensors().torch.save(tensors))

    def _path(self, name: str) -> Path:
        return self.folder / f"{quote(name, safe='')}.safetensors"


def remove_saved_work(out: Path) -> None:
    """Delete what any run has saved for ``out``, whatever its settings."""
    target = Path(os.path.realpath(out))
    for folder in target.parent.glob(f".{glob.escape(target.name)}.{'?' * _DIGITS}.resume"):
        shutil.rmtree(folder, ignore_errors=True)
