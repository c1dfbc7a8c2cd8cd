"""How this process was started, how it starts others, and how its allocator is tuned."""

import ctypes
import os
import platform
import sys
from typing import NamedTuple

from ramet.config.cluster import ClusterConfig
from ramet.errors import UsageError


class TorchrunEnv(NamedTuple):
    rank: int
    size: int
    local_rank: int


def torchrun_env() -> TorchrunEnv | None:
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    return TorchrunEnv(*(int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")))


def rank_count(cluster: ClusterConfig) -> int:
    env, asked = torchrun_env(), cluster.workers
    if env is not None and asked not in (1, env.size):
        raise UsageError(
            f"cluster.workers is {asked}, but torchrun has {env.size} ranks. Leave it out."
        )
    return asked if env is None else env.size


def local_rank_count(cluster: ClusterConfig) -> int:
    """How many of the ranks are on this machine."""
    return int(os.environ["LOCAL_WORLD_SIZE"]) if torchrun_env() else cluster.workers


def python_command(module: str, *arguments: object) -> list[str]:
    """-P keeps a user's own files, such as a ray.py, from standing in for packages."""
    return [sys.executable, "-P", "-m", module, *map(str, arguments)]


_LARGEST_FAST_BIN, _TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENAS = 1, -1, -3, -8
"""The numbers of these options of glibc's `mallopt`."""


def keep_freed_memory() -> None:
    """Each pack frees and takes half a gigabyte, and faulting it in again costs 5% of a step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_TRIM_THRESHOLD, 2 * 10**9)
        libc.mallopt(_MMAP_THRESHOLD, 2**25)
        libc.mallopt(_LARGEST_FAST_BIN, 0)
        # Transformers loads weights in threads. Freed in their arenas, the memory would lie idle.
        libc.mallopt(_ARENAS, 1)
