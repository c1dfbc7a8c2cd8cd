"""Runs as a report reads them."""

import json
import math
import os
import re
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ramet.config import Config
from ramet.config.task import MEAN
from ramet.errors import UsageError
from ramet.metrics.rollouts import leading_scores, trained_origins
from ramet.report.plots import COLOURS
from ramet.runs.folder import STUDY_MANIFEST, RunFolder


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
        return leading_scores(name for name, values in self.columns.items() if step in values)

    @cached_property
    def config(self) -> Config:
        return self.folder.trained_config()

    @cached_property
    def origins(self) -> list[str]:
        """The tasks of a mix, or the data sources that one task's problems are scored apart by."""
        named = [name for name in self.sets if name and name not in self.config.eval.sets]
        return [*self.config.tasks] or [*dict.fromkeys(named + trained_origins(self.columns))]

    def is_mean(self, subset: str) -> bool:
        return subset == MEAN and bool(self.config.tasks)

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
        return "/".join(path.parts[-3:]) if self.study_arms() else path.name

    def study_arms(self) -> list[str]:
        """The arms of the study that it is a run of, if any."""
        path = self.folder.path.resolve().parent
        with suppress(OSError, ValueError, KeyError, TypeError):
            arms: list[str] = json.loads((path.parent / STUDY_MANIFEST).read_bytes())["arms"]
            return arms if path.name in arms else []
        return []

    def notices(self) -> list[str]:
        """What its figures lack, in words that follow its name."""
        texts = [] if self.info["finished"] else [f"is {self.progress}."]
        for subset, metric in self.sets.items():
            step = self.evaluations[-1]
            prefix = metric.rpartition("/")[0]
            if count := self.columns.get(f"{prefix}/ungraded", {}).get(step):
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
            alone = (path / STUDY_MANIFEST).is_file()
            why = "a study, which has a report to itself" if alone else "not a run's folder"
            raise UsageError(f"{path} is {why}. Give run folders, or the folder of one study.")
        arms[path.relative_to(root).as_posix() if len(paths) > 1 else run.name] = [run]
    return arms


def arm_colours(arms: Arms) -> dict[str, int]:
    """An arm has one colour on every page: by its place in its study, or else by its name."""
    colours: dict[str, int] = {}
    for label, (run, *_) in arms.items():
        path = run.folder.path.resolve()
        listed = run.study_arms()
        wanted = listed.index(path.parent.name) if listed else zlib.crc32(os.fsencode(path.name))
        choices = [(wanted + i) % (len(COLOURS) - 1) for i in range(len(COLOURS))]
        colours[label] = next((n for n in choices if n not in colours.values()), choices[0])
    return colours


def has_seeds(arms: Arms) -> bool:
    return any(len(runs) > 1 for runs in arms.values())
