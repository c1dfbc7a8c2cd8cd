"""`best/`: the evaluated policy with the highest score so far."""

import json
import logging
from collections.abc import Callable
from pathlib import Path

from ramet.atomic import replacing
from ramet.errors import UsageError, suggestion
from ramet.records import Metrics

log = logging.getLogger(__name__)


class Best:
    """The score to beat is kept in the folder itself, so no resume can forget a peak."""

    def __init__(self, folder: Path, metric: str, export: Callable[[Path], None]) -> None:
        self._folder, self._export = folder, export
        self._metric = metric.removeprefix("eval/")

    def check(self, evaluation: Metrics) -> None:
        if self._metric not in evaluation:
            listed = ", ".join(name for name in evaluation if "category/" not in name)
            raise UsageError(
                f"checkpoint.best_by is {self._metric!r}, which evaluation does not measure."
                f"{suggestion(self._metric, evaluation)} It measures: {listed}."
            )

    def consider(self, step: int, evaluation: Metrics) -> None:
        """Of equal scores the first stays."""
        score = evaluation.get(self._metric)
        if score is None or ((held := self._score()) is not None and score <= held):
            return
        with replacing(self._folder) as partial:
            self._export(partial)
            record = {"step": step, "metric": f"eval/{self._metric}", "value": score}
            (partial / "best.json").write_text(json.dumps(record) + "\n", encoding="utf-8")
        log.info("%s now holds step %d, with %s %.3f.", self._folder, step, self._metric, score)

    def _score(self) -> float | None:
        try:
            record = json.loads((self._folder / "best.json").read_bytes())
            return float(record["value"]) if record["metric"] == f"eval/{self._metric}" else None
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return None
