"""What one rollout worker does, in a process of its own and maybe on another machine."""

import logging
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ramet.config import Config
from ramet.errors import UsageError
from ramet.records import Draw, Group, Stream
from ramet.report.console import Display
from ramet.rollout.rollouts import LocalRollouts, collect
from ramet.runtime.allocator import keep_freed_memory
from ramet.runtime.machine import Machine
from ramet.runtime.plan import without_data
from ramet.runtime.relay import Reply, reply_of
from ramet.runtime.shipping import moved, under
from ramet.settings import CODE
from ramet.version import VERSION

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Setup:
    config: Config
    files: dict[str, bytes]
    specs: dict[str, str]
    """Each file.py:name of the settings, with the path that its file has in `files`."""
    choices: dict[str, Any]
    threads: int
    version: str = VERSION


def as_arrays(weights: dict[str, Tensor], dtype: torch.dtype) -> dict[str, Any]:
    """Ray shares arrays without copying them. numpy has no bfloat16, so they hold the bytes."""
    plain = {name: weight.to(dtype).contiguous().cpu() for name, weight in weights.items()}
    return {name: weight.view(torch.uint8).numpy() for name, weight in plain.items()}


class RolloutWorker:
    """It loads its model with its first batch, so that a mistake has a reply to travel in."""

    def __init__(self, setup: Setup, was_restarted: Callable[[], bool]) -> None:
        self._setup, self._was_restarted = setup, was_restarted
        self._sources: dict[Stream, LocalRollouts] = {}
        self._places: dict[str, str] = {}
        self._version: int | None = None
        self._dtype = torch.float32
        self._open = ExitStack()

    def generate(self, draws: Sequence[Draw], version: int, arrays: dict[str, Any]) -> Reply:
        return reply_of(lambda: self._groups(draws, version, arrays))

    def _groups(self, draws: Sequence[Draw], version: int, arrays: dict[str, Any]) -> list[Group]:
        self._sources = self._sources or self._load()
        rollouts = self._sources[draws[0].stream]
        if version != self._version:
            weights = (
                (name, torch.tensor(data).view(self._dtype)) for name, data in arrays.items()
            )
            rollouts.engine.update_weights(weights, version)
            self._version = version
        groups = collect(rollouts, [self._here(draw) for draw in draws])
        return [replace(group, draw=draw) for group, draw in zip(groups, draws, strict=True)]

    def _here(self, draw: Draw) -> Draw:
        task = self._places.get(draw.problem.task, draw.problem.task)
        return replace(draw, problem=replace(draw.problem, task=task))

    def _load(self) -> dict[Stream, LocalRollouts]:
        setup = self._setup
        if setup.version != VERSION:
            raise UsageError(
                f"A node of the Ray cluster has ramet {VERSION}, and this run "
                f"{setup.version}. Install the same on every node."
            )
        if self._was_restarted():
            log.warning("A rollout worker died. Ray has replaced it, and its prompts are redone.")
        keep_freed_memory()
        torch.set_num_threads(setup.threads)
        root = Path(self._open.enter_context(tempfile.TemporaryDirectory(prefix="ramet-")))
        for path, data in setup.files.items():
            file = Path(under(root, path))
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(data)
        self._places = {spec: under(root, real) for spec, real in setup.specs.items()}
        plan = self._open.enter_context(without_data(moved(setup.config, CODE, self._places)))
        machine = Machine(plan, Display(), setup.choices)
        self._dtype = machine.placement.dtype
        return machine.rollouts(machine.load())
