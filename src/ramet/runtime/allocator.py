"""Tunes glibc's allocator for tensors. That affects a whole process, so only the command does."""

import ctypes
import os
import platform
import sys
from contextlib import suppress

_LARGEST_FAST_BIN, _TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENAS = 1, -1, -3, -8
"""The numbers of these options of glibc's `mallopt`."""
TUNABLES = "glibc.malloc.tcache_count=0:glibc.malloc.hugetlb=1"
"""Aligning a tensor leaves slivers beside it. Held in a cache or a fast bin, they keep its place
from ever holding another of its size, which wastes as much memory as a pack uses."""


def keep_freed_memory() -> None:
    """Each pack frees and takes half a gigabyte, and faulting it in again costs 5% of a step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_TRIM_THRESHOLD, 2 * 10**9)
        libc.mallopt(_MMAP_THRESHOLD, 2**25)
        libc.mallopt(_LARGEST_FAST_BIN, 0)
        # Transformers loads weights in threads. Freed in their arenas, the memory would lie idle.
        libc.mallopt(_ARENAS, 1)


def restart_tuned() -> None:
    """glibc reads its tunables only as a process starts. Any that the user has set are left."""
    if platform.libc_ver()[0] == "glibc" and "GLIBC_TUNABLES" not in os.environ:
        with suppress(OSError):
            arguments = [sys.executable, *sys.orig_argv[1:]]
            os.execve(sys.executable, arguments, os.environ | {"GLIBC_TUNABLES": TUNABLES})
