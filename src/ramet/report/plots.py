"""A report's charts and tables, and how they are drawn and saved."""

import csv
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7a5195", "#777777")
"""Mostly Okabe and Ito's, which stay apart for colour-blind readers."""
FEW_POINTS = 24
"""A line of up to this many has them marked."""


@dataclass(frozen=True, slots=True)
class Line:
    label: str
    x: list[float]
    y: list[float]
    band: list[tuple[float, float]] = field(default_factory=list)
    colour: int = 0
    dashed: bool = False


@dataclass(frozen=True, slots=True)
class Chart:
    title: str
    lines: list[Line]
    axis: str = "step"


@dataclass(frozen=True, slots=True)
class Effect:
    """One arm's difference from the baseline."""

    label: str
    mean: float
    interval: tuple[float, float] | None
    seeds: list[float]
    colour: int


@dataclass(frozen=True, slots=True)
class Effects:
    """A chart with a row for each effect, across a line at 0."""

    title: str
    rows: list[Effect]


@dataclass(frozen=True, slots=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""


@dataclass(frozen=True, slots=True)
class ReportSection:
    title: str
    charts: Sequence[Chart | Effects] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    note: str = ""


def colour(mark: Line | Effect) -> str:
    return COLOURS[mark.colour % len(COLOURS)]


FORMATS = ("png", "svg", "csv")


def export(sections: Sequence[ReportSection], folder: Path, formats: Collection[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    taken: set[str] = set()

    def stem(title: str) -> str:
        name = re.sub(r"\W+", "-", title.lower()).strip("-")[:100]
        while name in taken:
            name += "_"
        taken.add(name)
        return name

    for section in sections:
        for chart in section.charts:
            name = stem(chart.title)
            for kind in formats:
                (_write_points if kind == "csv" else _plot)(chart, folder / f"{name}.{kind}")
        for table in section.tables if "csv" in formats else ():
            _write_rows(folder / f"{stem(table.title)}.csv", [table.header, *table.rows])


def _write_points(chart: Chart | Effects, path: Path) -> None:
    if isinstance(chart, Effects):
        effects = [[row.label, row.mean, *(row.interval or ("", ""))] for row in chart.rows]
        _write_rows(path, [["series", "value", "low", "high"], *effects])
        return
    rows = [
        [line.label, x, y, *(line.band[i] if line.band else ("", ""))]
        for line in chart.lines
        for i, (x, y) in enumerate(zip(line.x, line.y, strict=True))
    ]
    _write_rows(path, [["series", chart.axis, "value", "low", "high"], *rows])


def _write_rows(path: Path, rows: Iterable[Sequence[object]]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)


def _plot(chart: Chart | Effects, path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context(
        {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
    ):
        height = 0.9 + 0.45 * len(chart.rows) if isinstance(chart, Effects) else 3.6
        figure = Figure((6, height), 150, layout="constrained")
        axes = figure.subplots()
        axes.set_title(chart.title)
        if isinstance(chart, Effects):
            _plot_effects(chart, axes)
        else:
            _plot_curves(chart, axes)
        figure.savefig(path)


def _plot_curves(chart: Chart, axes: Any) -> None:
    from matplotlib.ticker import MaxNLocator

    for line in chart.lines:
        style = "o" * (len(line.x) <= FEW_POINTS) + ("--" if line.dashed else "-")
        axes.plot(line.x, line.y, style, color=colour(line), label=line.label, markersize=4)
        if line.band:
            low, high = zip(*line.band, strict=True)
            axes.fill_between(line.x, low, high, color=colour(line), alpha=0.16, linewidth=0)
    axes.set_xlabel(chart.axis)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(axis="y", alpha=0.3)
    axes.legend(frameon=False)


def _plot_effects(chart: Effects, axes: Any) -> None:
    axes.axvline(0, color="black", linewidth=0.8)
    for y, row in enumerate(chart.rows):
        if row.interval:
            axes.plot(row.interval, [y, y], color=colour(row))
        axes.plot(row.seeds, [y] * len(row.seeds), "|", color=colour(row), markersize=12)
        axes.plot(row.mean, y, "o", color=colour(row))
    axes.set_yticks(range(len(chart.rows)), [row.label for row in chart.rows])
    axes.set_ylim(len(chart.rows) - 0.5, -0.5)
    axes.grid(axis="x", alpha=0.3)
