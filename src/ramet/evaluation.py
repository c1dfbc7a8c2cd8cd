"""Evaluation on held-out problems."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from ramet.records import Draw, Problem, Stream
from ramet.report.console import Display, duration
from ramet.report.jsonl import rollout_rows
from ramet.report.metrics import eval_metrics
from ramet.report.result import Stage
from ramet.rollout.rollouts import Rollouts, collect

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Evaluator:
    rollouts: Rollouts
    problems: Sequence[Problem]
    ks: Sequence[int]
    display: Display

    def __call__(self, name: str, weights: dict[str, Tensor]) -> Stage:
        """Every evaluation makes the same random draws, so a difference is the model's alone."""
        start = time.monotonic()
        draws = [Draw(problem, Stream.EVAL, i) for i, problem in enumerate(self.problems)]
        with self.display.phase("Evaluating"):
            self.rollouts.load(weights)
            groups = collect(self.rollouts, draws)
        metrics = eval_metrics(groups, self.ks)
        rates = "  ".join(f"pass@{k} {metrics[f'pass@{k}']:.3f}" for k in self.ks)
        log.info("Evaluated %s: %s  (%s)", name, rates, duration(time.monotonic() - start))
        return Stage(name, metrics, list(rollout_rows(groups)))
