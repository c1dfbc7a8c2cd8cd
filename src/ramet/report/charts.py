"""What a report shows, apart from how it is drawn."""

from collections.abc import Sequence
from dataclasses import dataclass, field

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
class Section:
    title: str
    charts: Sequence[Chart | Effects] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    note: str = ""


def colour(mark: Line | Effect) -> str:
    return COLOURS[mark.colour % len(COLOURS)]
