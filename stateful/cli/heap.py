"""Have the process give freed memory back to the system."""

import ctypes
import os
import platform

_M_MMAP_THRESHOLD = -3  # of glibc's malloc.h


def free_large_tensors_at_once() -> None:
    """glibc would keep freed blocks of up to 32 MB in its heap, whose gaps then grow with a model's depth.

    Each new tensor now costs page faults, and huge pages make those few. torch reads its variable at its first tensor.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 128 << 10)
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
