"""A chart as inline SVG. It takes a millisecond, so a run can redraw its report as it goes."""

import math
from collections.abc import Callable, Iterable

from ramet.report.charts import Chart, Line, colour

WIDTH, HEIGHT = 360, 210
LEFT, RIGHT, TOP, BOTTOM = 46, 14, 8, 34
FEW_POINTS = 24
"""Up to this many are marked."""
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


def draw(chart: Chart) -> str:
    """No text of the user's or the model's is in it: the page has the title and the legend."""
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
    parts += [_line(line, x, y) for line in chart.lines]
    return f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img">{"".join(parts)}</svg>'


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
