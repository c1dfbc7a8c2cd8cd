"""How this process was started, how it starts others, and how its allocator is tuned."""

import ctypes
import os
import platform
import sys
from contextlib import suppress
from typing import NamedTuple

from ramet.config import Config
from ramet.errors import UsageError


class TorchrunEnv(NamedTuple):
    rank: int
    size: int
    local_rank: int


def torchrun_env() -> TorchrunEnv | None:
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    return TorchrunEnv(*(int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")))


def rank_count(config: Config) -> int:
    place, asked = torchrun_env(), config.cluster.workers
    if place is not None and asked not in (1, place.size):
        raise UsageError(
            f"cluster.workers is {asked}, but torchrun has {place.size} ranks. Leave it out."
        )
    return asked if place is None else place.size


def python_command(module: str, *arguments: object) -> list[str]:
    """-P keeps a user's own files, such as a ray.py, from standing in for packages."""
    return [sys.executable, "-P", "-m", module, *map(str, arguments)]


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
