"""Files of ``torch.save``. They are only ever loaded with ``weights_only=True``, so no code in them runs."""

import contextlib
import os
import pickle
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

import torch


class _Placeholder:
    """Is called in place of each class or function that torch does not allow, and discards its arguments."""

    def __new__(cls, *args: object) -> Any:
        # Torch's unpickler sets items only on exact dict types. Of those, only a Counter can also ignore a state.
        placeholder: Counter[Any] = Counter()
        vars(placeholder)["__setstate__"] = lambda state: None
        return placeholder


def is_placeholder(value: object) -> bool:
    """Whether ``value`` stands for an object whose class was not loaded."""
    return type(value) is Counter and "__setstate__" in vars(value)


class TorchFile:
    """One file, whose checksums were verified."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = path
        self.mappable = False  # whether its tensors can be mapped into memory instead of being read all at once
        self.foreign: list[str] = []  # the classes and functions that it names, and that torch does not allow
        with open(path, "rb") as file:
            if not zipfile.is_zipfile(file):
                return
            with self._explaining_errors(), zipfile.ZipFile(file) as archive:
                verify_checksums(file)
                self.foreign = sorted(torch.serialization.get_unsafe_globals_in_checkpoint(file))
                uncompressed = all(member.compress_type == zipfile.ZIP_STORED for member in archive.infolist())
        self.mappable = uncompressed and not os.fspath(path).endswith(".safetensors")  # torch goes by that name

    def load(self, *, mapped: bool = False) -> Any:
        """Return the contents on the CPU, with a placeholder for each foreign object."""
        placeholders = torch.serialization.safe_globals([(_Placeholder, name) for name in self.foreign])
        with placeholders, open(self.path, "rb") as file, self._explaining_errors():
            if mapped and self.mappable:
                return load_plain(self.path, mmap=True)
            return load_plain(file)

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            raise
        except Exception as error:  # a damaged archive can fail in any way
            if self.foreign:
                problem = why_foreign(self.foreign)
            elif isinstance(error, pickle.UnpicklingError):
                problem = "it is not a file of tensors that torch.load reads with weights_only=True."
            elif "torchscript" in str(error).lower():
                problem = "it is a TorchScript program, which holds code. Save its state_dict() instead."
            else:
                problem = "it is truncated or damaged, or is not a checkpoint."
            raise ValueError(f"Cannot load {self.path}: {problem}") from None


def why_foreign(names: list[str]) -> str:
    """The reason to refuse a file whose weights are inside objects of the classes ``names``."""
    listed = ", ".join(names[:3]) + (", ..." if len(names) > 3 else "")
    return f"it holds pickled objects ({listed}), and opening those would run code. Save a plain state_dict() instead."


def verify_checksums(file: BinaryIO) -> None:
    """Check an archive, which ``torch.load`` does not, and go back to its start."""
    with zipfile.ZipFile(file) as archive:
        # The checksums are all 0 if torch.save was told to skip them.
        if any(member.CRC for member in archive.infolist()) and archive.testzip():
            raise zipfile.BadZipFile
    file.seek(0)


def load_plain(source: str | os.PathLike[str] | BinaryIO, *, mmap: bool = False) -> Any:
    """``torch.load`` of tensors and plain data."""
    with warnings.catch_warnings(action="ignore"):  # about pickle protocols and deprecated tensor types
        return torch.load(source, map_location="cpu", weights_only=True, mmap=mmap)


def save_to(file: BinaryIO, contents: Mapping[str, Any]) -> None:
    """``torch.save``, which lets a full disk and Ctrl-C through as what they are."""
    try:
        torch.save(contents, file)
    except RuntimeError as error:
        if isinstance(error.__context__, OSError | KeyboardInterrupt):
            raise error.__context__ from None
        raise
