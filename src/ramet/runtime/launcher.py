"""How this process was started, and how it starts others like it."""

import os
import sys
from typing import NamedTuple

from ramet.config import Config
from ramet.errors import UsageError


class Place(NamedTuple):
    rank: int
    size: int
    local_rank: int


def torchrun_place() -> Place | None:
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    return Place(*(int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")))


def rank_count(config: Config) -> int:
    place, asked = torchrun_place(), config.cluster.workers
    if place is not None and asked not in (1, place.size):
        raise UsageError(
            f"cluster.workers is {asked}, but torchrun has {place.size} ranks. Leave it out."
        )
    return asked if place is None else place.size


def python_command(module: str, *arguments: object) -> list[str]:
    """-P keeps a user's own files, such as a ray.py, from standing in for packages."""
    return [sys.executable, "-P", "-m", module, *map(str, arguments)]
