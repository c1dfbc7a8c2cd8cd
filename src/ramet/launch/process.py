"""What a process needs to start others like it: on this machine, under torchrun, or elsewhere."""

import ctypes
import gc
import os
import platform
import sys
import traceback
from itertools import chain
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from ramet.config import Config
from ramet.config.load import code_specs, flatten, general_key, load_config
from ramet.config.run import ClusterConfig
from ramet.errors import UsageError
from ramet.execution.fingerprint import is_users_module
from ramet.execution.user_code import package_files, source_files

_LARGEST_FAST_BIN, _TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENAS = 1, -1, -3, -8
"""The numbers of these options of glibc's `mallopt`."""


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


def rollout_gpus(config: Config) -> int:
    """How many devices Ray's rollout workers take in all."""
    workers = config.cluster.rollout_workers if config.cluster.mode == "async" else 0
    return workers * config.rollout.tensor_parallel


def ranks_for(config: Config, gpus: int) -> int:
    """Every GPU is given work: those that no rollout worker takes have a rank each."""
    ranks, asked = gpus - rollout_gpus(config), config.cluster.workers
    if ranks < 1 or asked not in (1, ranks):
        raise UsageError(
            f"[cluster] asks for {asked + rollout_gpus(config)} GPUs, and --gpu for {gpus}. Make "
            "them the same."
        )
    return ranks


def python_command(module: str, *arguments: object) -> list[str]:
    """-P keeps a user's own files, such as a ray.py, from standing in for packages."""
    return [sys.executable, "-P", "-m", module, *map(str, arguments)]


def keep_freed_memory() -> None:
    """Each pack frees and takes half a gigabyte, and faulting it in again costs 5% of a step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_TRIM_THRESHOLD, 2 * 10**9)
        libc.mallopt(_MMAP_THRESHOLD, 2**25)
        libc.mallopt(_LARGEST_FAST_BIN, 0)
        # Transformers loads weights in threads. Freed in their arenas, the memory would lie idle.
        libc.mallopt(_ARENAS, 1)


def return_large_blocks() -> None:
    """Sharded layers are gathered one by one. In the heap, the gaps that they leave add up."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, 2**22)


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
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)


def _replace_traceback(error: BaseException) -> None:
    """An exception from the user's code keeps those lines as a note."""
    frames = traceback.walk_tb(error.__traceback__)
    own = [pair for pair in frames if is_users_module(pair[0].f_globals.get("__name__"))]
    if own and not isinstance(error, KeyboardInterrupt | UsageError):
        error.add_note("".join(traceback.StackSummary.extract(iter(own)).format()).rstrip())
    error.__traceback__ = None


def real_specs(config: Config) -> dict[str, str]:
    """Each file.py:name, and the same with links followed, as they are when the file is loaded."""
    specs = chain.from_iterable(code_specs(config).values())
    parts = (spec.rpartition(":") for spec in specs if ".py:" in spec)
    return {f"{path}:{name}": f"{Path(path).resolve()}:{name}" for path, _, name in parts}


def code_files(config: Config) -> dict[str, bytes]:
    """By absolute path: those that the settings name, and those beside them that they import."""
    return {
        str(f): f.read_bytes()
        for spec in real_specs(config)
        for f in [*source_files(spec), *package_files(spec)]
    }


def path_under(root: PurePath, location: str) -> str:
    """Where an absolute path goes, so that files stay beside each other as they were."""
    return root.joinpath(*PurePath(location).parts[1:]).as_posix()


def relocate(config: Config, keys: tuple[str, ...], places: dict[str, str]) -> Config:
    """The settings, with each of these keys' values replaced if it is in `places`."""

    def move(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: move(item) for name, item in value.items()}
        return [*map(move, value)] if isinstance(value, list) else places.get(value, value)

    values = flatten(config.model_dump())
    return load_config(config, {k: move(v) for k, v in values.items() if general_key(k) in keys})
