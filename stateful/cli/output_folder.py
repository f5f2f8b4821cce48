"""The folder that ``regrow prune`` writes, whole or not at all, and the room that it takes beside it meanwhile."""

import errno
import glob
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def check_can_write(out: Path) -> None:
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise ValueError(f"{out} exists, and is not an empty folder. Name a new folder to write.")
    target = Path(os.path.realpath(out))
    if os.path.ismount(target) or target == Path.cwd():
        raise ValueError(
            f"{out} is the current folder or a mount point, so the finished model cannot be moved there in one step. "
            "Name a new folder inside it."
        )
    nearest = next(parent for parent in target.parents if parent.exists())
    try:
        os.rmdir(tempfile.mkdtemp(dir=nearest))
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(out)) from None


def partial_folders(out: Path) -> list[Path]:
    """The folders that other runs have begun to fill for ``out``."""
    target = Path(os.path.realpath(out))
    return list(target.parent.glob(f".{glob.escape(target.name)}.{'?' * 8}.partial"))


def remove_leftovers(folders: list[Path]) -> None:
    """A partial folder that has been there for a whole run is left over from a killed one."""
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def new_folder(out: Path) -> Iterator[Path]:
    """A folder to fill beside ``out``, which takes its place once it is whole and on disk."""
    target = Path(os.path.realpath(out))
    unique_name = f"{target.name}.{secrets.token_hex(4)}"
    folder = target.with_name(f".{unique_name}.partial")
    folder.mkdir(parents=True)
    try:
        if target.is_dir():
            shutil.copymode(target, folder)
        yield folder
        for path in filter(Path.is_file, folder.rglob("*")):
            with path.open("rb+") as file:
                os.fsync(file.fileno())
    except BaseException as error:
        shutil.rmtree(folder, ignore_errors=True)
        if isinstance(error, Exception):  # safetensors has an error of its own for a full disk
            raise OSError(errno.EIO, " ".join(str(error).split()).rstrip("."), os.fspath(out)) from error
        raise
    try:
        with suppress(FileNotFoundError):
            target.rmdir()  # which fails if it has been filled meanwhile; Windows renames onto no folder
        folder.rename(target)
    except OSError as error:
        kept = folder.rename(target.with_name(unique_name))  # where no later run takes it for a leftover
        raise ValueError(f"Cannot write {out}: {error.strerror}. The pruned model is in {kept}.") from None


@contextmanager
def scratch_folder(out: Path) -> Iterator[Path]:
    """A folder beside ``out``, for the length of the block. If the process is killed, it is a partial folder."""
    target = Path(os.path.realpath(out))
    new_parents = [parent for parent in target.parents if not parent.exists()]
    folder = target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")
    folder.mkdir(parents=True)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        with suppress(OSError):  # one is not empty
            for parent in new_parents:
                parent.rmdir()


@contextmanager
def temporary_files_in(folder: Path) -> Iterator[None]:
    """Unless the user has named a place for them. The system's own is often small, or lies in memory."""
    earlier = tempfile.tempdir
    if not os.environ.get("TMPDIR"):
        tempfile.tempdir = os.fspath(folder)
    try:
        yield
    finally:
        tempfile.tempdir = earlier
