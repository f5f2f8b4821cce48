"""How kernels are compiled."""

import contextlib
from collections.abc import Callable
from typing import Any

import numba
from numba.core.registry import CPUDispatcher

from .cache import KernelCache

# Most kernels allocate nothing, and so do without Numba's reference counts, which are slow to compile and to run.
_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}


class _Kernel(CPUDispatcher):
    def enable_caching(self) -> None:
        with contextlib.suppress(RuntimeError):  # none of Numba's cache folders can be written to
            self._cache = KernelCache(self.py_func)


def kernel(function: Callable[..., Any], **options: Any) -> Any:
    """Compile a function that Python calls, and keep it on disk if that is possible."""
    compiled = _Kernel(function, targetoptions={"nopython": True, "nogil": True, **_OPTIONS, **options})
    compiled.enable_caching()
    return compiled


def allocating_kernel(function: Callable[..., Any]) -> Any:
    """A kernel that may make arrays. Its parts may not."""
    return kernel(function, _nrt=True)


def part(function: Callable[..., Any]) -> Any:
    """Compile a function that only kernels call."""
    return numba.njit(function, no_cpython_wrapper=True, **_OPTIONS)
