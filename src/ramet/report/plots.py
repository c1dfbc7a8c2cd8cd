"""A report's charts and tables, and how they are drawn and saved."""

import csv
import html
import io
import json
import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

from ramet.metrics.console import escape_control

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7a5195", "#777777")
"""Mostly Okabe and Ito's, which stay apart for colour-blind readers."""
FEW_POINTS = 24
"""A line of up to this many has them marked."""
LABEL_GAP = 0.07
"""The least distance between two labelled points, as a share of the chart's size."""
FORMATS = ("png", "svg", "csv")
STYLE: dict[Any, Any] = {
    **{f"axes.spines.{side}": False for side in ("left", "right", "top", "bottom")},
    **{f"{axis}tick.major.size": 0 for axis in "xy"},
    "text.parse_math": False,
    "font.size": 9,
    "grid.color": "#dde1e8",
    "axes.axisbelow": True,
}
NO_METADATA = dict.fromkeys(("Creator", "Date", "Format", "Type"))


@dataclass(frozen=True, slots=True)
class Line:
    label: str
    x: list[float]
    y: list[float]
    band: list[tuple[float, float]] = field(default_factory=list)
    colour: int = 0
    dashed: bool = False
    starts: Sequence[int] = ()
    """If points are means over spans of steps, each span's first step. `x` has its last."""
    point_labels: Sequence[str] = ()
    """For a line that follows something else than `x`, such as the temperature."""


@dataclass(frozen=True, slots=True)
class Chart:
    title: str
    lines: list[Line]
    axis: str = "step"
    forks: Collection[int] = ()
    """The steps at which a branch leaves its source."""

    @property
    def has_point_labels(self) -> bool:
        return any(line.point_labels for line in self.lines)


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
    links: Sequence[str] = ()
    """Where each row's first cell leads, if anywhere."""
    folded: str = ""
    """If given, the table is hidden under this heading until it is opened."""


@dataclass(frozen=True, slots=True)
class ReportSection:
    title: str
    charts: Sequence[Chart | Effects] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    note: str = ""
    lead: Sequence[str] = ()
    """Paragraphs that come first."""


def colour(mark: Line | Effect) -> str:
    return COLOURS[mark.colour % len(COLOURS)]


def export(sections: Sequence[ReportSection], folder: Path, formats: Collection[str]) -> None:
    """Saves each chart in each of the formats, and each table if csv is one of them."""
    folder.mkdir()
    by_name: dict[str, Chart | Effects | Table] = {}
    for section in sections:
        for part in (*section.charts, *section.tables):
            name = re.sub(r"\W+", "-", part.title.lower()).strip("-")[:100]
            while name in by_name:
                name += "_"
            by_name[name] = part
    for (name, part), kind in product(by_name.items(), formats):
        if kind == "csv":
            with (folder / f"{name}.csv").open("w", encoding="utf-8", newline="") as file:
                csv.writer(file).writerows(map(_as_text, row) for row in _rows(part))
        elif not isinstance(part, Table):
            draw_row([part]).savefig(folder / f"{name}.{kind}", dpi=200)


def _rows(part: Chart | Effects | Table) -> list[Sequence[object]]:
    if isinstance(part, Table):
        return [part.header, *part.rows]
    if isinstance(part, Effects):
        effects = [[row.label, row.mean, *(row.interval or ("", ""))] for row in part.rows]
        return [["series", "value", "low", "high"], *effects]
    points = [
        [line.label, x, y, *(line.band[i] if line.band else ("", ""))]
        for line in part.lines
        for i, (x, y) in enumerate(zip(line.x, line.y, strict=True))
    ]
    header = ["series", part.axis, "value", "low", "high"]
    if part.has_point_labels:
        labels = (label for line in part.lines for label in line.point_labels)
        labelled = ([*point, label] for point, label in zip(points, labels, strict=True))
        return [[*header, "label"], *labelled]
    return [header, *points]


def _as_text(cell: object) -> object:
    """A spreadsheet would run a text that starts as a formula does, unless a quote comes first."""
    if not isinstance(cell, str) or re.fullmatch(r"[-+]?[\d.,]+", cell):
        return cell
    return escape_control(f"'{cell}" if re.match(r"\s*[-+=@]", cell) else cell)


def to_svg(chart: Chart | Effects) -> str:
    """The chart for the page, which adds its title and legend, and colours its text and grid."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    file = io.StringIO()
    height = _height(chart, 2.25)
    with rc_context({**STYLE, "svg.fonttype": "none"}):
        figure = Figure((3.75, height))
        axes = figure.subplots()
        _plot_curves(chart, axes) if isinstance(chart, Chart) else _plot_effects(chart, axes)
        # Laying out a figure takes as long as drawing it, so the margins are worked out here.
        characters = max((len(label.get_text()) for label in axes.get_yticklabels()), default=0)
        figure.subplots_adjust(0.04 + 0.022 * characters, 0.4 / height, 0.95, 0.96)
        figure.savefig(file, format="svg", transparent=True, metadata=NO_METADATA)
    attributes = ""
    if isinstance(chart, Chart) and not chart.has_point_labels:  # For the values under the pointer.
        lines = [[o.label, o.x, [float(f"{y:.4g}") for y in o.y], o.starts] for o in chart.lines]
        data = [chart.axis, [*axes.get_position().intervalx], axes.get_xlim(), lines]
        attributes = f' tabindex="0" data-chart="{html.escape(json.dumps(data))}"'
    return f"<svg{attributes}" + file.getvalue().partition("<svg")[2]


def draw_row(charts: Sequence[Chart | Effects]) -> Any:
    """A matplotlib figure with the charts side by side, each with its title and legend."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context(STYLE):
        figure = Figure((4.8 * len(charts), _height(charts[0], 3)), 100, layout="constrained")
        for place, chart in enumerate(charts, 1):
            axes = figure.add_subplot(1, len(charts), place, title=escape_control(chart.title))
            _plot_curves(chart, axes) if isinstance(chart, Chart) else _plot_effects(chart, axes)
            if isinstance(chart, Chart):
                axes.legend(frameon=False)
    return figure


def _height(chart: Chart | Effects, curves_inches: float) -> float:
    return curves_inches if isinstance(chart, Chart) else 0.55 * len(chart.rows) + 0.7


def _plot_curves(chart: Chart, axes: Any) -> None:
    from matplotlib.ticker import MaxNLocator

    for line in chart.lines:
        marker = "o" if len(line.x) <= FEW_POINTS else ""
        style = marker + ("--" if line.dashed else "-")
        label = escape_control(line.label)
        axes.plot(line.x, line.y, style, color=colour(line), label=label, markersize=3)
        if line.band:
            low, high = zip(*line.band, strict=True)
            axes.fill_between(line.x, low, high, color=colour(line), alpha=0.16, linewidth=0)
    for step in chart.forks:
        axes.axvline(step, color="gray", linewidth=0.8, linestyle=":", gid=f"fork-{step}")
    if chart.has_point_labels:
        _label_points(chart, axes)
    axes.set_xlabel(chart.axis)
    is_whole = not chart.has_point_labels
    ticks = MaxNLocator(5, steps=[1, 2, 5, 10], integer=is_whole, min_n_ticks=1 if is_whole else 2)
    axes.xaxis.set_major_locator(ticks)
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:,.9g}")
    axes.grid(axis="y")


def _label_points(chart: Chart, axes: Any) -> None:
    """A label that would cover an earlier one is left out."""
    axes.margins(0.1)
    width, height = (high - low for low, high in (axes.get_xlim(), axes.get_ylim()))
    labelled: list[tuple[float, float]] = []
    for line in chart.lines:
        for text, x, y in zip(line.point_labels, line.x, line.y, strict=True):
            if all(math.hypot((x - a) / width, (y - b) / height) > LABEL_GAP for a, b in labelled):
                labelled.append((x, y))
                axes.annotate(text, (x, y), (3, 3), textcoords="offset points", fontsize=8)


def _plot_effects(chart: Effects, axes: Any) -> None:
    axes.axvline(0, color="gray", linewidth=0.8)
    for y, row in enumerate(chart.rows):
        if row.interval:
            axes.plot(row.interval, [y, y], color=colour(row))
        axes.plot(row.seeds, [y] * len(row.seeds), "|", color=colour(row), markersize=12)
        axes.plot(row.mean, y, "o", color=colour(row))
        axes.text(0, y - 0.25, escape_control(row.label[:48]), transform=axes.get_yaxis_transform())
    axes.set(yticks=[], ylim=(len(chart.rows) - 0.6, -0.6))
    axes.locator_params("x", nbins=5)
    axes.grid(axis="x")
