"""How kernels are compiled and cached."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core import config

# Numba notices a change only in a kernel's own file, so the name in the cache stands for this whole folder.
_SOURCES = zlib.crc32(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))
# Kernels allocate nothing, and so do without Numba's reference counts, which are slow to compile and to run.
_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls, and keep it on disk if any of Numba's cache folders can be written to."""
    function.__qualname__ += f"_{_SOURCES:08x}{'_checked' if config.BOUNDSCHECK else ''}"
    try:
        return numba.njit(function, nogil=True, cache=True, **_OPTIONS)
    except RuntimeError:
        return numba.njit(function, nogil=True, **_OPTIONS)


def part(function: Callable[..., Any]) -> Any:
    """Compile a function that only kernels call."""
    return numba.njit(function, no_cpython_wrapper=True, **_OPTIONS)
