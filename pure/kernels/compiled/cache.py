"""Keep compiled kernels on disk. A file that cannot be read, written or trusted only costs another compilation.

Numba's own files have no checksum, and share an index in which two processes can give one number to different code.
"""

import ast
import contextlib
import functools
import hashlib
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core import caching, config, serialize

_CHECKSUM_BYTES = hashlib.sha256().digest_size


@functools.cache
def _imported_by(file: Path) -> list[Path]:
    """The source files that the relative imports of ``file`` name."""
    modules = []
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.ImportFrom) and node.level:
            source = file.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            modules += [source, *(source / alias.name for alias in node.names)]
    candidates = [path for module in modules for path in (module.with_suffix(".py"), module / "__init__.py")]
    return [path for path in candidates if path.is_file()]


@functools.cache
def _build_key(file: Path) -> str:
    """What the machine code of the kernels in ``file`` depends on. Numba would not notice a change in an import."""
    found = set()
    waiting = [file]
    while waiting:
        source = waiting.pop()
        if source not in found and source.is_file():
            found.add(source)
            waiting += _imported_by(source)
    sources = b"".join(source.read_bytes() for source in sorted(found))
    compiler = sys.version, numba.__version__, llvmlite.__version__, config.BOUNDSCHECK
    return repr((hashlib.sha256(sources).hexdigest(), compiler))


class CheckedFiles:
    """One file for each key. It starts with a checksum of the key and the code, which a torn write fails too."""

    def __init__(self, prefix: Path, source: Path) -> None:
        self._prefix = prefix
        self._source = source

    def _checksum(self, key: Any, data: bytes) -> bytes:
        return hashlib.sha256(f"{_build_key(self._source)}{key!r}".encode() + data).digest()

    def _path(self, key: Any) -> Path:
        return Path(f"{self._prefix}.{self._checksum(key, b'').hex()[:16]}.nbc")

    def save(self, key: Any, code: Any) -> None:
        """Store ``code``, in place of whatever the file held."""
        data = serialize.dumps(code)
        self._path(key).write_bytes(self._checksum(key, data) + data)

    def load(self, key: Any) -> Any:
        """What was saved under ``key``, or ``None``."""
        try:
            stored = self._path(key).read_bytes()
        except OSError:
            return None
        checksum, data = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        return pickle.loads(data) if checksum == self._checksum(key, data) else None


class KernelCache(caching.FunctionCache):
    """Numba's cache, in the folder that Numba chooses, with :class:`CheckedFiles`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file = CheckedFiles(Path(self.cache_path, function.__name__), Path(function.__code__.co_filename))

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with contextlib.suppress(OSError):  # as on a full disk
            super().save_overload(signature, compiled)
