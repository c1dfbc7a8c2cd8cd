"""Evaluation on held-out problems."""

import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from ramet.records import MAIN_SET, Draw, Metrics, Problem, Stream
from ramet.report.console import Display, duration
from ramet.report.folder import RunFolder
from ramet.report.jsonl import rollout_rows
from ramet.report.metrics import eval_metrics, prefixed
from ramet.report.result import Stage
from ramet.rollout.rollouts import Rollouts, collect

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Evaluator:
    rollouts: Rollouts
    sets: Mapping[str, Sequence[Problem]]
    ks: Sequence[int]
    display: Display

    def __call__(
        self, name: str, weights: dict[str, Tensor], folder: RunFolder | None, file: str
    ) -> Stage:
        """Every evaluation makes the same random draws, so a difference is the model's alone."""
        self.rollouts.load(weights)
        metrics: Metrics = {}
        rows = {}
        for label, problems in self.sets.items():
            start = time.monotonic()
            draws = [Draw(problem, Stream.EVAL, i) for i, problem in enumerate(problems)]
            with self.display.phase(f"Evaluating {label}".strip()):
                groups = collect(self.rollouts, draws)
            found, rows[label] = eval_metrics(groups, self.ks), list(rollout_rows(groups))
            metrics |= found if label == MAIN_SET else prefixed(label, found)
            if folder is not None:
                folder.write_rollouts(file, rows[label], label)
            rates = "  ".join(f"pass@{k} {found[f'pass@{k}']:.3f}" for k in self.ks)
            what = name if label == MAIN_SET else f"{name} on {label}"
            log.info("Evaluated %s: %s  (%s)", what, rates, duration(time.monotonic() - start))
        return Stage(name, metrics, rows.get(MAIN_SET, []))
