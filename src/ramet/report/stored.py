"""Runs as a report reads them."""

import math
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ramet.config import Config
from ramet.errors import UsageError
from ramet.metrics.rollouts import leading_scores
from ramet.runs.folder import STUDY_MANIFEST, RunFolder
from ramet.runs.scores import join_metric


@dataclass(frozen=True)
class StoredRun:
    """A run as a report reads it."""

    folder: RunFolder
    info: dict[str, Any]
    step: int
    columns: dict[str, dict[int, float]]
    """Each metric's finite values, by step."""

    @classmethod
    def read(cls, folder: RunFolder) -> "StoredRun | None":
        """A folder that `ramet eval --out` wrote is read as a run of no steps."""
        if (info := folder.info()) is None:
            if not (folder.metrics() and (folder.path / "config.toml").is_file()):
                return None
            info = {"finished": True, "resolved": {"steps": 0}}
        rows = [row for row in folder.metrics() if isinstance(row.get("step"), int)]
        columns: dict[str, dict[int, float]] = {}
        for row in rows:
            for name, value in row.items():
                if isinstance(value, int | float) and math.isfinite(value):
                    columns.setdefault(name, {})[int(row["step"])] = value
        return cls(folder, info, max(columns.get("step", [0])), columns)

    @cached_property
    def evaluations(self) -> list[int]:
        """The steps that were evaluated."""
        names = (name for name in self.columns if name.startswith("eval/"))
        return sorted({step for name in names for step in self.columns[name]})

    @cached_property
    def sets(self) -> dict[str, str]:
        """The metric that leads each set in the latest evaluation. The main set is named ""."""
        step = max(self.evaluations, default=0)
        names = [name for name, values in self.columns.items() if step in values]
        leading = leading_scores(names)  # With the mean of a mix, which is no set.
        return {name: leading[name] for name in leading if join_metric(name, "problems") in names}

    @cached_property
    def config(self) -> Config:
        return self.folder.trained_config()

    @property
    def fork_step(self) -> int | None:
        """For a branch, the last step that it shares with its source."""
        return int(self.info["branch"]["step"]) if "branch" in self.info else None

    @cached_property
    def source(self) -> "StoredRun | None":
        """The run that a branch went on from, if that is where it was, or beside the branch."""
        if self.fork_step is None:
            return None
        recorded, here = Path(self.info["branch"]["run"]), self.folder.path.resolve()
        for path in (recorded, here.with_name(recorded.name)):
            with suppress(UsageError, OSError):
                run = None if path.resolve() == here else StoredRun.read(RunFolder(path))
                if run and run._history(self.fork_step) == self._history(self.fork_step):
                    return run
        return None

    def _history(self, last_step: int) -> list[float | None]:
        """What tells the run from another that has since been trained in the same folder."""
        columns = (self.columns.get(name, {}) for name in ("train/reward", "train/loss"))
        return [column.get(step) for column in columns for step in range(last_step + 1)]

    @property
    def ended_early(self) -> bool:
        """By a callback or the token budget, which can end each seed at another step."""
        return bool(self.info["finished"]) and "stopped_at" in self.info

    @property
    def progress(self) -> str:
        steps = self.info["resolved"]["steps"]
        if self.ended_early:
            return f"ended early, at step {self.step} of {steps}"
        if self.info["finished"]:
            return f"finished, {steps} steps"
        return f"unfinished, at step {self.step} of {steps}"

    @property
    def name(self) -> str:
        path = self.folder.path.resolve()
        return "/".join(path.parts[-3:]) if self.study else path.name

    @property
    def study(self) -> Path | None:
        """The folder of the study that it is a run of."""
        path = self.folder.path.resolve().parent.parent
        return path if (path / STUDY_MANIFEST).is_file() else None

    def notices(self) -> list[str]:
        """What its figures lack, in words that follow its name."""
        texts = [] if self.info["finished"] else [f"is {self.progress}."]
        for subset in self.sets:
            step = self.evaluations[-1]
            if count := self.columns.get(join_metric(subset, "ungraded"), {}).get(step):
                responses = f"{count:,.0f} of its {subset or 'held-out'} responses at step {step}"
                texts.append(f"could not grade {responses}, and its figures leave them out.")
        return texts

    def warnings(self) -> list[str]:
        path = self.folder.log
        text = path.read_text(encoding="utf-8", errors="replace") if path.exists() else ""
        return re.findall(r"(?m)^\S+ \S+ (?:Warning: |(?=Stopped: ))(.*)", text)


Arms = dict[str, list[StoredRun]]
"""What a report compares: each label's runs, which differ only in their seed."""


def read_runs(folders: Sequence[Path]) -> Arms:
    """Each run as an arm, named by what its path does not share with the others."""
    paths = list(dict.fromkeys(folder.resolve() for folder in folders))
    root = os.path.commonpath([path.parent for path in paths])
    arms = {}
    for path in paths:
        if (run := StoredRun.read(RunFolder(path))) is None:
            raise UsageError(f"{path} holds no run. Give run folders, or the folder of one study.")
        arms[path.relative_to(root).as_posix() if len(paths) > 1 else run.name] = [run]
    return arms


def has_seeds(arms: Arms) -> bool:
    return any(len(runs) > 1 for runs in arms.values())
