"""A chart as inline SVG. It takes a millisecond, so a run can redraw its report as it goes."""

import html
import math
from collections.abc import Callable, Iterable

from ramet.report.plots import FEW_POINTS, Chart, Effects, Line, colour

WIDTH, HEIGHT = 360, 210
LEFT, RIGHT, TOP, BOTTOM = 46, 14, 8, 34
ROW = 44
"""The height of an effect with its label."""
Scale = Callable[[float], float]


def ticks(low: float, high: float, *, whole: bool = False) -> list[float]:
    """Round values that reach from `low` or below to `high` or above."""
    if high - low <= 1e-9 * max(abs(low), abs(high)):
        pad = 1 if whole else abs(low) / 10 or 0.5
        low, high = low - pad * (low != 0), high + pad
    rough = max((high - low) / 4, 1.0 if whole else 1e-300)
    unit = 10.0 ** math.floor(math.log10(rough))
    step = next(unit * size for size in (1, 2, 5, 10) if unit * size >= rough * 0.8)
    return [i * step for i in range(math.floor(low / step), math.ceil(high / step - 1e-9) + 1)]


def draw(chart: Chart | Effects) -> str:
    """The page has the title and the legend."""
    parts, height = _effects(chart) if isinstance(chart, Effects) else (_curves(chart), HEIGHT)
    return f'<svg viewBox="0 0 {WIDTH} {height}" role="img">{"".join(parts)}</svg>'


def _curves(chart: Chart) -> list[str]:
    xs = [x for line in chart.lines for x in line.x]
    ys = [
        y for line in chart.lines for y in (*line.y, *(end for pair in line.band for end in pair))
    ]
    across, up = ticks(min(xs), max(xs), whole=True), ticks(min(ys), max(ys))
    if min(xs) < max(xs):
        across = [tick for tick in across if min(xs) <= tick <= max(xs)]
    x = _scale(min(*xs, *across), max(*xs, *across), LEFT, WIDTH - RIGHT)
    y = _scale(up[0], up[-1], HEIGHT - BOTTOM, TOP)
    parts = [
        f'<path class="grid" d="M{LEFT} {y(tick):.1f}H{WIDTH - RIGHT}"/>'
        f'<text x="{LEFT - 5}" y="{y(tick) + 4:.1f}" text-anchor="end">{tick:.4g}</text>'
        for tick in up
    ]
    labels = [(x(tick), HEIGHT - BOTTOM + 15, f"{tick:.0f}") for tick in across]
    labels.append(((LEFT + WIDTH - RIGHT) / 2, HEIGHT - 3, chart.axis))
    parts += [
        f'<text x="{a:.1f}" y="{b}" text-anchor="middle">{text}</text>' for a, b, text in labels
    ]
    return parts + [_line(line, x, y) for line in chart.lines]


def _effects(chart: Effects) -> tuple[list[str], int]:
    values = [0, *(v for row in chart.rows for v in (row.mean, *row.seeds, *(row.interval or ())))]
    across, bottom = ticks(min(values), max(values)), TOP + ROW * len(chart.rows)
    x = _scale(across[0], across[-1], LEFT / 2, WIDTH - LEFT / 2)
    parts = [
        f'<path class="{"grid" if tick else "zero"}" d="M{x(tick):.1f} {TOP}V{bottom}"/>'
        f'<text x="{x(tick):.1f}" y="{bottom + 15}" text-anchor="middle">{tick:.4g}</text>'
        for tick in across
    ]
    for number, row in enumerate(chart.rows):
        y, paint = TOP + ROW * number + 28, colour(row)
        parts.append(f'<text class="name" x="2" y="{y - 13}">{html.escape(row.label)}</text>')
        if row.interval:
            low, high = map(x, row.interval)
            parts.append(f'<path d="M{low:.1f} {y}H{high:.1f}" stroke="{paint}" stroke-width="2"/>')
        parts += [f'<path d="M{x(v):.1f} {y - 7}v14" stroke="{paint}"/>' for v in row.seeds]
        parts.append(f'<circle cx="{x(row.mean):.1f}" cy="{y}" r="4" fill="{paint}"/>')
    return parts, bottom + 20


def _scale(low: float, high: float, start: float, end: float) -> Scale:
    return lambda value: start + (value - low) / (high - low) * (end - start)


def _line(line: Line, x: Scale, y: Scale) -> str:
    def points(pairs: Iterable[tuple[float, float]]) -> str:
        return " ".join(f"{x(a):.1f},{y(b):.1f}" for a, b in pairs)

    paint, pairs, drawn = colour(line), list(zip(line.x, line.y, strict=True)), ""
    if line.band:
        lows, highs = (
            list(zip(line.x, ends, strict=True)) for ends in zip(*line.band, strict=True)
        )
        outline = points([*lows, *reversed(highs)])
        edge = f' stroke="{paint}" stroke-width="6"' * (len(pairs) == 1)
        drawn += f'<polygon points="{outline}" fill="{paint}"{edge} opacity=".16"/>'
    dashes = ' stroke-dasharray="5 4"' * line.dashed
    drawn += f'<polyline points="{points(pairs)}" stroke="{paint}"{dashes}/>'
    for a, b in pairs if len(pairs) <= FEW_POINTS else ():
        drawn += f'<circle cx="{x(a):.1f}" cy="{y(b):.1f}" r="2.4" fill="{paint}"/>'
    return drawn
