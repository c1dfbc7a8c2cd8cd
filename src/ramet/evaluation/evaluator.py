"""Evaluation on held-out problems."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from torch import Tensor

from ramet.data.splits import Datasets
from ramet.metrics.console import Display, duration
from ramet.metrics.rollouts import add_prefix, eval_metrics, pass_rates
from ramet.rewards.grader import check_failures
from ramet.rollout.worker import RolloutWorker, collect
from ramet.runs.folder import RunFolder, rollout_rows
from ramet.types import (
    DEFAULT_FAMILY,
    MAIN_SET,
    Group,
    GroupRequest,
    Metrics,
    Problem,
    Stage,
    Stream,
)

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Evaluator:
    """Samples responses to the held-out problems, and computes and saves their metrics."""

    worker: RolloutWorker
    data: Datasets
    families: Sequence[str]
    """Those in which the task's own problems are asked too."""
    ks: Sequence[int]
    max_failures: float
    display: Display

    def __call__(
        self, name: str, weights: dict[str, Tensor], folder: RunFolder | None, file: str
    ) -> Stage:
        """Every evaluation makes the same random draws, so a difference is the model's alone."""
        self.worker.update_weights(weights)
        metrics: Metrics = {}
        shown = []
        for label, problems in self.data.sets.items():
            groups = self._sampled(name, label, problems, DEFAULT_FAMILY)
            apart = {label: groups}
            families = self.families if label == MAIN_SET else ()
            for family in families:
                key, known = f"family/{family}", family == DEFAULT_FAMILY
                apart[key] = groups if known else self._sampled(name, key, problems, family)
            for key, own in apart.items():
                found = eval_metrics(own, self.ks) | {"skipped": self.data.skipped[label]}
                metrics |= found if key == MAIN_SET else add_prefix(key, found)
                if folder is not None:
                    folder.write_rollouts(file, rollout_rows(own), key)
            if label == MAIN_SET:
                shown = list(rollout_rows(groups))
        return Stage(name, metrics, shown)

    def _sampled(
        self, name: str, label: str, problems: Sequence[Problem], family: str
    ) -> list[Group]:
        start = time.monotonic()
        requests = [
            GroupRequest(problem, Stream.EVAL, i, family, i) for i, problem in enumerate(problems)
        ]
        with self.display.phase(f"Evaluating {label}".strip()):
            groups = collect(self.worker, requests)
        check_failures(groups, self.max_failures)
        rates = "  ".join(f"pass@{k} {fmean(pass_rates(groups, k)):.3f}" for k in self.ks)
        what = name if label == MAIN_SET else f"{name} on {label}"
        log.info("Evaluated %s: %s  (%s)", what, rates, duration(time.monotonic() - start))
        return groups
