"""A report's charts as PNG or SVG files, and its numbers as CSV."""

import csv
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from ramet.report.charts import Chart, Section, colour

FORMATS = ("png", "svg", "csv")


def export(sections: Sequence[Section], folder: Path, formats: Collection[str]) -> None:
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


def _write_points(chart: Chart, path: Path) -> None:
    rows = [
        [line.label, x, y, *(line.band[i] if line.band else ("", ""))]
        for line in chart.lines
        for i, (x, y) in enumerate(zip(line.x, line.y, strict=True))
    ]
    _write_rows(path, [["series", chart.axis, "value", "low", "high"], *rows])


def _write_rows(path: Path, rows: Iterable[Sequence[object]]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)


def _plot(chart: Chart, path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    with rc_context(
        {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
    ):
        figure = Figure((6, 3.6), 150, layout="constrained")
        axes = figure.subplots()
        for line in chart.lines:
            style = "o" * (len(line.x) <= 24) + ("--" if line.dashed else "-")
            axes.plot(line.x, line.y, style, color=colour(line), label=line.label, markersize=4)
            if line.band:
                low, high = zip(*line.band, strict=True)
                axes.fill_between(line.x, low, high, color=colour(line), alpha=0.16, linewidth=0)
        axes.set(title=chart.title, xlabel=chart.axis)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(axis="y", alpha=0.3)
        axes.legend(frameon=False)
        figure.savefig(path)
