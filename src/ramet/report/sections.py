"""Which charts and tables a report has, from whatever metrics its runs logged."""

import math
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

from ramet.errors import UsageError
from ramet.metrics.console import duration
from ramet.report.plots import COLOURS, Chart, Line, ReportSection, Table
from ramet.runs.folder import STUDY_MANIFEST, RunFolder
from ramet.types import Metrics

MAX_POINTS = 300
MAX_ROWS = 100
TRAINING = {
    "train/length": "Response length, in tokens",
    "train/entropy": "Entropy, in nats a token",
    "train/kl": "KL from the starting policy",
    "train/dead_groups": "Share of groups that teach nothing",
    "train/grad_norm": "Gradient norm",
    "train/explained_variance": "Variance that the critic explains",
}
PHASES = {
    "warmstart": "Warm start",
    "rollout": "Generating",
    "update": "Updating",
    "eval": "Evaluating",
}


@dataclass(frozen=True)
class StoredRun:
    """A run as a report reads it."""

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


def read_runs(folders: Sequence[Path]) -> Arms:
    """Each run as an arm, named by what its path does not share with the others."""
    paths = list(dict.fromkeys(folder.resolve() for folder in folders))
    root, arms = os.path.commonpath([path.parent for path in paths]), {}
    for path in paths:
        if (run := StoredRun.read(RunFolder(path))) is None:
            alone = (path / STUDY_MANIFEST).is_file()
            why = "a study, which has a report to itself" if alone else "not a run's folder"
            raise UsageError(f"{path} is {why}. Give run folders, or the folder of one study.")
        arms[path.relative_to(root).as_posix()] = [run]
    return arms


def build_sections(started: Arms, metric: str = "") -> list[ReportSection]:
    """`metric` is one that a study is judged by."""
    arms = {label: _furthest(runs) for label, runs in started.items()}
    names = list(dict.fromkeys(n for runs in arms.values() for run in runs for n in run.columns))

    def curves(pattern: str, title: Callable[[str], str] = str) -> list[Chart]:
        return [_curve(arms, name, title(name)) for name in names if re.fullmatch(pattern, name)]

    ks = sorted(int(name[10:]) for name in names if re.fullmatch(r"eval/pass@\d+", name))
    most = ks[-1] if ks else 1
    bands = "the range of the seeds" if _has_seeds(arms) else "a 95% interval over the problems"
    note = f"A band is {bands}."
    if any(len(arms[label]) < len(runs) for label, runs in started.items()):
        note += " From here on, a run that is behind the others of its arm is left out."
    learning = curves(rf"eval/([^/]+/)?pass@(1|{most})|{re.escape(metric)}") + _by_k(arms, ks)
    found = [
        ReportSection("Learning", learning + curves("train/reward"), note=note),
        ReportSection("Diversity", curves(rf"eval/(clusters|correct_clusters|solutions)@{most}")),
        ReportSection("Rewards", curves("train/reward/.+")),
        ReportSection("Training", curves("|".join(TRAINING), TRAINING.__getitem__)),
        ReportSection("Prompts and curriculum", _weights(arms)),
        ReportSection("Accuracy by category", tables=_accuracy(arms, names, "category", ".+")),
        ReportSection(
            "Accuracy by prompt family", tables=_accuracy(arms, names, "family", "[^/]+")
        ),
        ReportSection("Where the time went", tables=[_times(arms)]),
    ]
    return [section for section in found if section.charts or section.tables]


def _furthest(runs: Sequence[StoredRun]) -> list[StoredRun]:
    """A mean over other seeds at its end than at its start would move though no run had."""
    return [run for run in runs if run.step == max(other.step for other in runs)]


def _has_seeds(arms: Arms) -> bool:
    return any(len(runs) > 1 for runs in arms.values())


def _curve(arms: Arms, name: str, title: str) -> Chart:
    lines = (
        _line(label, runs, name, i, interval=not _has_seeds(arms))
        for i, (label, runs) in enumerate(arms.items())
    )
    return Chart(title, [line for line in lines if line.x])


def _line(
    label: str, runs: Sequence[StoredRun], name: str, colour: int, *, interval: bool = False
) -> Line:
    """A long run's points are means over equal spans of steps."""
    columns = [run.columns[name] for run in runs if name in run.columns]
    steps = sorted({step for column in columns for step in column})
    size = max(1, math.ceil(len(steps) / MAX_POINTS))
    spans = [steps[start : start + size] for start in range(0, len(steps), size)]

    def means(own: Sequence[dict[float, float]]) -> list[list[float]]:
        values = ([[c[step] for step in span if step in c] for c in own] for span in spans)
        return [[fmean(run) for run in each if run] for each in values]

    points, band = means(columns), []
    ends = [runs[0].columns.get(name.replace("pass@", f"pass_{end}@")) for end in ("low", "high")]
    if len(columns) > 1:
        band = [(min(each), max(each)) for each in points]
    elif interval and "pass@" in name and all(ends):
        band = [(each[0], each[-1]) for each in means([end for end in ends if end])]
    return Line(label, [*map(fmean, spans)], [*map(fmean, points)], band, colour)


def _at(runs: Sequence[StoredRun], name: str, end: int) -> float | None:
    """The mean in the first evaluation (0) or the latest (-1), of the runs that have had it."""
    steps = sorted(step for run in runs for step in run.evaluations)
    columns = (run.columns.get(name, {}) for run in runs)
    values = [column[steps[end]] for column in columns if steps and steps[end] in column]
    return fmean(values) if values else None


def _has_trained(runs: Sequence[StoredRun]) -> bool:
    return any(len(run.evaluations) > 1 for run in runs)


def _by_k(arms: Arms, ks: Sequence[int]) -> list[Chart]:
    lines: list[Line] = []
    for colour, (label, runs) in enumerate(arms.items()):
        for end, when in [(0, "before"), (-1, "after")][: 1 + _has_trained(runs)]:
            known = {k: y for k in ks if (y := _at(runs, f"eval/pass@{k}", end)) is not None}
            name = f"{label}, {when}" if len(arms) > 1 else when
            line = Line(name, [*known], [*known.values()], [], colour, dashed=not end)
            twins = [i for i, other in enumerate(lines) if other.dashed and other.y == line.y]
            if twins and not end:  # Arms that share a warm start share this line.
                lines[twins[0]] = replace(line, label=when, colour=len(COLOURS) - 1)
            elif known:
                lines.append(line)
    return [Chart("pass@k against k, before and after RL", lines, "k")] if len(ks) > 1 else []


def _weights(arms: Arms) -> list[Chart]:
    charts = []
    kinds = {"prompting/(.+)/prob": "Prompt families", "curriculum/(.+)/weight": "Category weights"}
    for label, runs in arms.items():
        for pattern, title in kinds.items():
            matches = [m for name in runs[0].columns if (m := re.fullmatch(pattern, name))]
            if len(matches) > len(COLOURS):
                matches.sort(key=lambda match: -max(runs[0].columns[match[0]].values()))
                title += f", the {len(COLOURS)} highest of {len(matches)}"
            lines = [_line(m[1], runs, m[0], i) for i, m in enumerate(matches[: len(COLOURS)])]
            if lines:
                charts.append(Chart(f"{title}: {label}" if len(arms) > 1 else title, lines))
    return charts


def _accuracy(arms: Arms, names: Sequence[str], kind: str, pattern: str) -> list[Table]:
    def cell(runs: Sequence[StoredRun], name: str) -> str:
        values = [_at(runs, name, end) for end in (0, -1)[: 1 + _has_trained(runs)]]
        return " → ".join(f"{value:.3f}" for value in values if value is not None)

    wanted = re.compile(f"(eval/{kind}/({pattern}))/pass@1")
    matches = [m for name in names if (m := wanted.fullmatch(name))]
    every = [run for runs in arms.values() for run in runs]
    rows = [
        [
            m[2],
            f"{_at(every, f'{m[1]}/problems', 0) or 0:.0f}",
            *(cell(r, m[0]) for r in arms.values()),
        ]
        for m in matches[:MAX_ROWS]
    ]
    note = "pass@1, before and after RL."
    if len(matches) > len(rows):
        note += f" These are the first {len(rows)} of {len(matches)}; metrics.jsonl has all."
    return [Table(f"By {kind}", [kind.title(), "Problems", *arms], rows, note)] if rows else []


def _times(arms: Arms) -> Table:
    rows = []
    for label, runs in arms.items():
        spent = [fmean(sum(r.columns.get(f"time/{p}", {}).values()) for r in runs) for p in PHASES]
        rows.append([label, *(f"{duration(s)} ({s / sum(spent):.0%})" if s else "" for s in spent)])
    note = "For one run, without loading, checkpoints and the evaluation before a warm start."
    return Table("Time", ["", *PHASES.values()], rows, note)
