"""A run's curves as a picture in a notebook."""

import base64
import io
import re
from collections.abc import Iterable, Sequence

from ramet.metrics.callbacks import Callback, Event, Pacer
from ramet.metrics.console import CellOutput
from ramet.metrics.rollouts import interval_names, leading_scores, trained_origins
from ramet.report.plots import Chart, Line, draw_row
from ramet.types import Metrics


def curve(history: Sequence[Metrics], title: str, names: Iterable[str]) -> Chart:
    """A chart with a line for each of these metrics."""
    lines = []
    for colour, name in enumerate(names):
        rows = [row for row in history if name in row]
        ends = interval_names(name)
        band = [(row[ends[0]], row[ends[1]]) for row in rows if ends and ends[0] in row]
        steps, values = [row["step"] for row in rows], [row[name] for row in rows]
        lines.append(Line(name, steps, values, band, colour))
    return Chart(title, lines)


def usual_curves(history: Sequence[Metrics]) -> list[Chart]:
    """Each task's training reward, or else the loss, and each set's pass@k, or else its reward."""
    known = dict.fromkeys(name for row in history for name in row)
    if not (whole := next((name for name in ("train/reward", "train/loss") if name in known), "")):
        return []
    by_task = [f"train/{task}/reward" for task in trained_origins(known)]
    trained = [name for name in by_task if name in known] or [whole]
    passes = [name for name in known if re.fullmatch(r"eval/pass@\d+", name)]
    held_out = dict.fromkeys([*leading_scores(known).values(), *passes[-1:]])
    charts = [curve(history, "Training", trained), curve(history, "Held-out problems", held_out)]
    return [chart for chart in charts if chart.lines]


def curves_html(history: Sequence[Metrics]) -> str:
    if not (charts := usual_curves(history)):
        return ""
    file = io.BytesIO()
    draw_row(charts).savefig(file, format="png")
    data = base64.b64encode(file.getvalue()).decode()
    return f'<img alt="Learning curves" style="max-width:100%" src="data:image/png;base64,{data}">'


class LiveCurve(Callback):
    """Redraws the curves in a cell's output as the run proceeds."""

    def __init__(self) -> None:
        self._cell = CellOutput()
        self._pacer = Pacer()

    def on_log(self, event: Event) -> None:
        self._pacer.call_if_due(lambda: self._cell.show(curves_html(event.history)))

    def on_train_end(self, event: Event) -> None:
        """The `Result` has the finished curves."""
        self._cell.show("")
