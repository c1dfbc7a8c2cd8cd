"""A run as a report reads it."""

import math
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ramet.records import Metrics
from ramet.report.folder import RunFolder


@dataclass(frozen=True)
class StoredRun:
    folder: RunFolder
    info: dict[str, Any]
    rows: list[Metrics]
    columns: dict[str, dict[float, float]]
    """Each metric's finite values, by step."""

    @classmethod
    def read(cls, folder: RunFolder) -> "StoredRun | None":
        if (info := folder.info()) is None:
            return None
        rows = [row for row in folder.metrics() if isinstance(row.get("step"), int)]
        columns: dict[str, dict[float, float]] = {}
        for row in rows:
            for name, value in row.items():
                if isinstance(value, int | float) and math.isfinite(value):
                    columns.setdefault(name, {})[row["step"]] = value
        return cls(folder, info, rows, columns)

    @cached_property
    def evaluations(self) -> list[int]:
        """The steps that were evaluated."""
        names = (name for name in self.columns if name.startswith("eval/"))
        return sorted({int(step) for name in names for step in self.columns[name]})

    @property
    def step(self) -> int:
        return int(self.rows[-1]["step"]) if self.rows else 0

    @property
    def progress(self) -> str:
        steps = self.info["resolved"]["steps"]
        if self.info["finished"]:
            return f"finished, {steps} steps"
        return f"unfinished, at step {self.step} of {steps}"

    def warnings(self) -> list[str]:
        path = self.folder.log
        text = path.read_text(encoding="utf-8", errors="replace") if path.exists() else ""
        return re.findall(r"(?m)^\S+ \S+ (?:Warning: |(?=Stopped: ))(.*)", text)


Arms = dict[str, list[StoredRun]]
"""What a report compares: each label's runs, which differ only in their seed."""
