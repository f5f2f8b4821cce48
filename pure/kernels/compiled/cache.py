"""Keep compiled kernels on disk. A file that cannot be read, written or trusted only costs another compilation.

Numba's own files have no checksum, and share an index in which two processes can give one number to different code.
"""

import ast
import contextlib
import functools
import hashlib
import pickle
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core import caching, config, serialize

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def with_imports(files: Iterable[Path]) -> set[Path]:
    """``files``, and all that they reach by relative imports."""
    found, waiting = set(), list(files)
    while waiting:
        if (file := waiting.pop()) in found or not file.is_file():
            continue
        found.add(file)
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.level:
                source = file.parents[node.level - 1].joinpath(*(node.module or "").split("."))
                for module in (source, *(source / alias.name for alias in node.names)):
                    waiting += [module.with_suffix(".py"), module / "__init__.py"]
    return found


@functools.cache
def _build_key() -> str:
    """What all machine code depends on. Numba would notice a change only in a kernel's own file."""
    sources = b"".join(file.read_bytes() for file in sorted(with_imports(Path(__file__).parent.glob("*.py"))))
    compiler = sys.version, numba.__version__, llvmlite.__version__, config.BOUNDSCHECK
    return repr((hashlib.sha256(sources).hexdigest(), compiler))


class CheckedFiles:
    """One file for each key. It starts with a checksum of the key and the code, which a torn write fails too."""

    def __init__(self, prefix: Path) -> None:
        self._prefix = prefix

    def _path(self, key: Any) -> Path:
        return Path(f"{self._prefix}.{_checksum(key, b'').hex()[:16]}.nbc")

    def save(self, key: Any, code: Any) -> None:
        """Store ``code``, in place of whatever the file held."""
        data = serialize.dumps(code)
        self._path(key).write_bytes(_checksum(key, data) + data)

    def load(self, key: Any) -> Any:
        """What was saved under ``key``, or ``None``."""
        try:
            stored = self._path(key).read_bytes()
        except OSError:
            return None
        checksum, data = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        return pickle.loads(data) if checksum == _checksum(key, data) else None


def _checksum(key: Any, data: bytes) -> bytes:
    return hashlib.sha256(f"{_build_key()}{key!r}".encode() + data).digest()


class KernelCache(caching.FunctionCache):
    """Numba's cache, in the folder that Numba chooses, with :class:`CheckedFiles`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file = CheckedFiles(Path(self.cache_path, function.__name__))

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with contextlib.suppress(OSError):  # as on a full disk
            super().save_overload(signature, compiled)
