"""What a report shows, apart from how it is drawn."""

from dataclasses import dataclass, field

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7a5195", "#777777")
"""Mostly Okabe and Ito's, which stay apart for colour-blind readers."""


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
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""


@dataclass(frozen=True, slots=True)
class Section:
    title: str
    charts: list[Chart] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    note: str = ""


def colour(line: Line) -> str:
    return COLOURS[line.colour % len(COLOURS)]
