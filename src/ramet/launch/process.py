"""How many processes a run has, which of them this one is, and how another is started."""

import os
import sys
from typing import NamedTuple

from ramet.config import Config
from ramet.config.run import ClusterConfig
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
