"""When a process keeps the memory that it has freed, and when it gives it back."""

import ctypes
import gc
import platform
import sys
import traceback

from ramet.errors import UsageError
from ramet.execution.fingerprint import is_users_module

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_LARGEST_FAST_BIN, _TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENAS = 1, -1, -3, -8
"""The numbers of these options of glibc's `mallopt`."""


def keep_freed_memory() -> None:
    """Each pack frees and takes half a gigabyte, and faulting it in again costs 5% of a step."""
    if _GLIBC:
        _GLIBC.mallopt(_TRIM_THRESHOLD, 2 * 10**9)
        _GLIBC.mallopt(_MMAP_THRESHOLD, 2**25)
        _GLIBC.mallopt(_LARGEST_FAST_BIN, 0)
        # Transformers loads weights in threads. Freed in their arenas, the memory would lie idle.
        _GLIBC.mallopt(_ARENAS, 1)


def return_large_blocks() -> None:
    """Sharded layers are gathered one by one. In the heap, the gaps that they leave add up."""
    if _GLIBC:
        _GLIBC.mallopt(_MMAP_THRESHOLD, 2**22)


class GivingMemoryBack:
    """A context that frees a run's models, even if a notebook keeps the exception that ended it.

    It is a class because `contextmanager` puts an exception's traceback back.
    """

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        del trace
        link = error
        while link is not None:
            traceback.clear_frames(link.__traceback__)
            # Even a cleared frame holds its function's closure, and its caller.
            if isinstance(error, KeyboardInterrupt | UsageError):
                _replace_traceback(link)
            link = link.__cause__ or link.__context__
        gc.collect()
        if torch := sys.modules.get("torch"):
            torch.cuda.empty_cache()
        if _GLIBC:
            _GLIBC.malloc_trim(0)


def _replace_traceback(error: BaseException) -> None:
    """An exception from the user's code keeps those lines as a note."""
    frames = traceback.walk_tb(error.__traceback__)
    users = [pair for pair in frames if is_users_module(pair[0].f_globals.get("__name__"))]
    if users and not isinstance(error, KeyboardInterrupt | UsageError):
        error.add_note("".join(traceback.StackSummary.extract(iter(users)).format()).rstrip())
    error.__traceback__ = None
