"""Branches: runs that go on from another run's checkpoint, in a folder of their own.

A branch begins as a copy of its source up to that checkpoint, and is then resumed like any run.
"""

import json
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from ramet.config import Config
from ramet.config.load import flatten, load_config, stored_values
from ramet.errors import UsageError
from ramet.rewards.records import PICTURES
from ramet.runs.atomic import DEPENDANTS
from ramet.runs.checkpoint import Checkpoints
from ramet.runs.folder import RunFolder, check_free, open_run_folder
from ramet.runs.position import Position, split_checkpoint_path

log = logging.getLogger(__name__)

FORKED = "forked"
"""In run.json, this marks a branch that still has its source's settings."""
COPIED_FILES = ("lineage.json", "grading.json", "grading-*.json", "judge.jsonl")
FIXED_SETTINGS = (
    "model",
    "lora.rank",
    "lora.alpha",
    "lora.targets",
    "lora.quantize",
    "vision.tower",
    "optim.states",
)
"""They say what a checkpoint's tensors mean."""


@dataclass(frozen=True, slots=True)
class Branch:
    """A checkpoint, and the folder in which a run goes on from it."""

    source: RunFolder
    position: Position
    folder: RunFolder

    def settings(self) -> Config:
        """What the user's changes apply to. A branch that has begun no longer needs its source."""
        run = self.folder if self._exists() else open_run_folder(self.source.path)
        return load_config(run.trained_config(), {"out": self.folder.path})

    @contextmanager
    def forked(self, config: Config) -> Iterator[None]:
        """Makes the folder if it is new. If the run is then refused, the folder goes again."""
        if not self._exists() or self._is_unstarted():
            self._check_fixed(config)
        if self._exists():
            yield
            return
        self._fork()
        try:
            yield
        except UsageError:
            if self._is_unstarted():
                shutil.rmtree(self.folder.path)
            raise

    def _origin(self) -> dict[str, object]:
        position = self.position
        return {"run": str(self.source.path), "step": position.step, "checkpoint": position.name}

    def _exists(self) -> bool:
        return (self.folder.info() or {}).get("branch") == self._origin()

    def _is_unstarted(self) -> bool:
        return FORKED in (self.folder.info() or {})

    def _check_fixed(self, config: Config) -> None:
        before, now = (flatten(each.model_dump()) for each in (self.settings(), config))
        fixed = [*FIXED_SETTINGS]
        if self.position.in_rl:
            fixed += ["warmstart.steps", "warmstart.batch", "warmstart.lr"]
        if key := next((key for key in fixed if before[key] != now[key]), None):
            raise UsageError(
                f"A branch cannot change {key}, which was {before[key]!r} when the checkpoint was "
                "made. To start a new run from its weights, give the checkpoint as --model."
            )

    def _fork(self) -> None:
        """The folder appears whole, or not at all."""
        path = self.folder.path
        check_free(path)
        if path.is_dir() and any(path.iterdir()):
            raise UsageError(f"{path} holds hidden files. Choose a new folder with --out.")
        _, checkpoint = Checkpoints(self.source.checkpoints, 1).find(self.position)
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".ramet-branch-", dir=path.parent) as scratch:
            copy = RunFolder(Path(scratch, "run"))
            _link_files(checkpoint, copy.checkpoints / checkpoint.name)
            self._copy_records(copy)
            copy.path.replace(path)
        log.info("%s branches from %s after %s.", path, self.source.path, self.position)

    def _copy_records(self, copy: RunFolder) -> None:
        source, step, config = self.source, self.position.step, self.settings()
        best = source.best / "best.json"
        if best.is_file() and json.loads(best.read_bytes())["step"] <= step:
            _link_files(source.best, copy.best)
        for file in (file for pattern in COPIED_FILES for file in source.path.glob(pattern)):
            shutil.copyfile(file, copy.path / file.name)
        if (source.path / PICTURES).is_dir():
            _link_files(source.path / PICTURES, copy.path / PICTURES)
        copy.copy_history(source, step)
        copy.write_config(config)
        info = {k: v for k, v in (source.info() or {}).items() if k not in ("format", "stopped_at")}
        info |= {"settings": stored_values(config), "finished": False}
        copy.write_info(info | {"branch": self._origin(), FORKED: True})


def find_branch(checkpoint: str | os.PathLike[str], out: object) -> Branch:
    if not isinstance(out, str | os.PathLike) or out == "auto":
        raise UsageError("A branch needs a new folder of its own. Give it with --out.")
    parts = split_checkpoint_path(checkpoint)
    if parts is None:
        run = RunFolder(Path(checkpoint).expanduser())
        listed = f" {Checkpoints(run.checkpoints, 1).listing()}" if run.info() else ""
        raise UsageError(f"{checkpoint} is no checkpoint. Give RUN/checkpoints/step-N.{listed}")
    return Branch(*parts, RunFolder(Path(out).expanduser()))


def _link_files(source: Path, copy: Path) -> None:
    """Tensors are never changed in place, so on one file system both runs share their bytes."""

    def link(old: str, new: str) -> None:
        if old.endswith(".safetensors"):
            with suppress(OSError):
                os.link(old, new)
                return
        shutil.copyfile(old, new)

    shutil.copytree(source, copy, copy_function=link, ignore=shutil.ignore_patterns(DEPENDANTS))
