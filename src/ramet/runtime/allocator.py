"""Keeps freed memory in the process, where the C library would hand it back to the system."""

import ctypes
import platform

_LARGEST_FAST_BIN, _TRIM_THRESHOLD, _MMAP_THRESHOLD = 1, -1, -3
"""The numbers of these options of glibc's `mallopt`."""


def keep_freed_memory() -> None:
    """Each pack frees and takes a gigabyte, and faulting it in again costs 5% of a step on a CPU.

    This affects the whole process, so the command does it and the Python API does not.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_TRIM_THRESHOLD, 2 * 10**9)
        libc.mallopt(_MMAP_THRESHOLD, 2**25)
        # Aligning a tensor leaves slivers beside it. In fast bins they would keep its place from
        # joining its neighbours, and so from ever holding a tensor of the same size again.
        libc.mallopt(_LARGEST_FAST_BIN, 0)
