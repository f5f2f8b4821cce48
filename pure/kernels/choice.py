"""Whether the compiled kernels or the portable ones run."""

import functools
import importlib
import importlib.util
import os
from typing import NamedTuple

from torch import Tensor, nn

PLAIN_TYPES = frozenset({Tensor, nn.Parameter})
"""The types that a kernel may be called on directly. Any other subclass of ``Tensor`` must see each operation."""


class Choice(NamedTuple):
    """Whether the kernels are ``compiled``. If Numba is installed but fails, the shell gives the ``warning``."""

    compiled: bool
    warning: str | None = None


_PORTABLE = Choice(compiled=False)


def choose_kernels() -> Choice:
    """Compiled where Numba works, unless ``REGROW_KERNELS`` is ``portable``. With ``compiled``, Numba must work."""
    wanted = os.environ.get("REGROW_KERNELS", "")
    if wanted not in ("", "portable", "compiled"):
        raise ValueError(f"REGROW_KERNELS is {wanted!r}, but must be 'portable', 'compiled' or empty.")
    if wanted == "portable":
        return _PORTABLE
    best = _best_available()
    if wanted == "compiled" and not best.compiled:
        raise ImportError(
            "REGROW_KERNELS is 'compiled', which needs a working Numba: install regrow's extra 'fast', and leave "
            f"NUMBA_DISABLE_JIT unset. {best.warning or ''}".rstrip()
        )
    return best


def uses_compiled() -> bool:
    return choose_kernels().compiled


@functools.cache
def _best_available() -> Choice:
    if importlib.util.find_spec("numba") is None:
        return _PORTABLE
    try:
        if importlib.import_module("numba").config.DISABLE_JIT:
            return _PORTABLE
        importlib.import_module(".compiled.threads", __package__)
    except (ImportError, OSError) as error:  # as when NumPy is newer than Numba allows, or LLVM does not load
        return Choice(compiled=False, warning=f"regrow runs its slower, portable kernels: {error}")
    return Choice(compiled=True)
