"""Evaluation on held-out problems."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from ramet.config.task import EvalConfig
from ramet.data.splits import Datasets
from ramet.metrics.console import Display, duration
from ramet.metrics.rollouts import add_prefix, eval_metrics
from ramet.rewards.grader import check_failures
from ramet.rewards.records import rollout_rows
from ramet.rollout.worker import RolloutWorker, collect
from ramet.runs.folder import RunFolder
from ramet.types import DEFAULT_FAMILY, MAIN_SET, Group, GroupRequest, Metrics, Stage, Stream

log = logging.getLogger(__name__)


@dataclass(slots=True)
class Evaluator:
    """Samples responses to the held-out problems, and computes and saves their metrics."""

    worker: RolloutWorker
    data: Datasets
    families: Sequence[str]
    """Those in which the task's own problems are asked too."""
    config: EvalConfig
    max_failures: float
    display: Display
    _warned: bool = False

    def __call__(
        self,
        name: str,
        weights: dict[str, Tensor],
        folder: RunFolder | None,
        file: str,
        progress: tuple[int, int] = (0, 0),
    ) -> Stage:
        """Every evaluation makes the same random draws, so a difference is the model's alone."""
        self.worker.update_weights(weights)
        metrics: Metrics = {}
        shown = []
        for label, problems in self.data.sets.items():
            requests = [
                GroupRequest(p, Stream.EVAL, i, index=i, progress=progress)
                for i, p in enumerate(problems)
            ]
            results = {label: self._evaluate(name, label, requests)}
            families = self.families if label == MAIN_SET else ()
            for family in families:
                key, asked = f"family/{family}", [replace(own, family=family) for own in requests]
                results[key] = (
                    results[label] if family == DEFAULT_FAMILY else self._evaluate(name, key, asked)
                )
            for key, (groups, found) in results.items():
                found = found | {"skipped": self.data.skipped[label]}
                metrics |= found if key == MAIN_SET else add_prefix(key, found)
                if folder is not None:
                    folder.write_rollouts(file, rollout_rows(groups), key)
            if label == MAIN_SET:
                shown = list(rollout_rows(results[label][0]))
        return Stage(name, metrics, shown)

    def _evaluate(
        self, name: str, label: str, requests: Sequence[GroupRequest]
    ) -> tuple[list[Group], Metrics]:
        start, ks = time.monotonic(), self.config.ks()
        with self.display.phase(f"Evaluating {label}".strip()):
            groups = collect(self.worker, requests)
        check_failures(groups, self.max_failures)
        metrics = eval_metrics(groups, ks, first_k=self.config.subsets == "first")
        rates = "  ".join(f"pass@{k} {metrics[f'pass@{k}']:.3f}" for k in ks)
        what = name if label == MAIN_SET else f"{name} on {label}"
        log.info("Evaluated %s: %s  (%s)", what, rates, duration(time.monotonic() - start))
        if metrics["truncated"] > 0.5 and not self._warned:
            self._warned = True
            log.warning(
                f"{metrics['truncated']:.0%} of this evaluation's responses reached the length "
                "limit, so its scores may be too low. Raise eval.max_tokens."
            )
        return groups, metrics
