"""What `train`, `evaluate` and `load_run` return."""

import html
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ramet.errors import UsageError, suggestion
from ramet.metrics.console import in_notebook
from ramet.metrics.summary import score_tables
from ramet.report.notebook import curve, curves_html, usual_curves
from ramet.report.plots import draw_row
from ramet.runs.folder import RunFolder
from ramet.types import Metrics, Stage


@dataclass(frozen=True, slots=True)
class Result:
    """What `train`, `evaluate` and `load_run` return. A notebook shows its scores and curves.

    Args:
        out: The folder that was written, if any.
        metrics: The last line of `metrics.jsonl`.
        stages: The evaluations of the base model, any warm start and the final policy, in order.
            Each has a `name`, `metrics` such as `pass@1` or `reward`, and `rollouts`. In a mix
            the metrics are `TASK/pass@1` and `mean/pass@1`, and each rollout has its `task`.
        history: Every line of `metrics.jsonl`. `pandas.DataFrame(result.history)` is a table.

    Examples:
        >>> ramet.train("quickstart").stages[-1].metrics["pass@1"]  # doctest: +SKIP
    """

    out: Path | None
    metrics: Metrics
    stages: list[Stage] = field(repr=False)
    history: list[Metrics] = field(default_factory=list, repr=False)

    def plot(self, *names: str) -> Any:
        """A matplotlib figure of these metrics by step: by default, the reward and any pass@k."""
        if in_notebook():  # It can show a figure only once pyplot has made one.
            from matplotlib import pyplot

            pyplot.close(pyplot.figure())
        known = dict.fromkeys(name for row in self.history for name in row)
        for name in names:
            if name not in known:
                raise UsageError(f"The run has no metric {name!r}.{suggestion(name, known)}")
        charts = [curve(self.history, name, [name]) for name in names]
        if not (charts := charts or usual_curves(self.history)):
            raise UsageError("There are no steps to plot. The scores are in `metrics`.")
        return draw_row(charts)

    def _repr_html_(self) -> str:
        parts = []
        for title, (header, *rows) in score_tables(self.stages, self.metrics).items():
            lines = [_html_row("th", header), *(_html_row("td", row) for row in rows)]
            parts.append(f"<p>{html.escape(title)}</p><table>{''.join(lines)}</table>")
        parts.append(curves_html(self.history))
        if self.out is not None:
            parts.append(f"<p>Saved in <code>{html.escape(str(self.out))}</code></p>")
        return "".join(parts)


def read_result(folder: RunFolder) -> Result:
    history = folder.metrics()
    return Result(folder.path, history[-1] if history else {"step": 0}, folder.stages(), history)


def _html_row(tag: str, cells: list[str]) -> str:
    return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"
