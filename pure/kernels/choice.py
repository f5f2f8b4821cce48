"""Whether the compiled kernels or the portable ones run."""

import functools
import importlib
import importlib.util
import os
import warnings

from torch import Tensor, nn

from ..checks import SparsityWarning

PLAIN_TYPES = frozenset({Tensor, nn.Parameter})
"""The types that a kernel may be called on directly. Any other subclass of ``Tensor`` must see each operation."""


def uses_compiled() -> bool:
    """True where Numba works, unless ``REGROW_KERNELS`` is ``portable``. With ``compiled`` it must be there."""
    wanted = os.environ.get("REGROW_KERNELS", "")
    if wanted not in ("", "portable", "compiled"):
        raise ValueError(f"REGROW_KERNELS is {wanted!r}, but must be 'portable', 'compiled' or empty.")
    if wanted == "compiled" and not _can_compile():
        raise ImportError(
            "REGROW_KERNELS is 'compiled', which needs a working Numba: install regrow's extra 'fast', and leave "
            "NUMBA_DISABLE_JIT unset."
        )
    return wanted != "portable" and _can_compile()


@functools.cache
def _can_compile() -> bool:
    if importlib.util.find_spec("numba") is None:
        return False
    try:
        if importlib.import_module("numba").config.DISABLE_JIT:
            return False
        importlib.import_module(".compiled.threads", __package__)
    except (ImportError, OSError) as error:  # as when NumPy is newer than Numba allows, or LLVM does not load
        warnings.warn(f"regrow runs its slower, portable kernels: {error}", SparsityWarning, stacklevel=1)
        return False
    return True
