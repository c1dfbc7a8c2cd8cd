"""Evaluation on held-out problems."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from typing import Any

from torch import Tensor

from ramet.config.task import MEAN, EvalConfig
from ramet.data.splits import Datasets
from ramet.metrics.console import Display, duration
from ramet.metrics.rollouts import (
    add_prefix,
    by_origin,
    eval_metrics,
    greedy_metrics,
    temperature_name,
    weighted_means,
    with_means,
)
from ramet.rewards.records import rollout_rows
from ramet.rollout.mix import Mix
from ramet.rollout.worker import RolloutWorker, collect
from ramet.runs.folder import RunFolder
from ramet.types import (
    DEFAULT_FAMILY,
    GREEDY,
    MAIN_SET,
    Group,
    GroupRequest,
    Metrics,
    Stage,
    Stream,
)

log = logging.getLogger(__name__)


@dataclass(slots=True)
class Evaluator:
    """Samples responses to the held-out problems, and computes and saves their metrics."""

    worker: RolloutWorker
    data: Datasets
    families: Sequence[str]
    """The prompt families in which each task's held-out problems are asked too."""
    config: EvalConfig
    mix: Mix
    task_weights: dict[str, float]
    display: Display
    _latest: dict[str, list[Group]] = field(default_factory=dict)

    def selection_keys(self) -> set[str]:
        """The half of each set that chooses the best policy, which leaves the rest to score it."""
        sets = ({problem.key for problem in problems} for problems in self.data.sets.values())
        return {key for keys in sets for key in sorted(keys)[::2]}

    def half_metrics(self, *, selection: bool) -> Metrics:
        """The last evaluation's figures on the `selection_keys`, or on the other problems."""
        keys = self.selection_keys()
        metrics: Metrics = {}
        for name, groups in self._latest.items():
            if half := [g for g in groups if (g.request.problem.key in keys) == selection]:
                metrics |= add_prefix(name, self._metrics(half))
        return with_means(metrics, self.task_weights) if self.task_weights else metrics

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
        held_out = [*self.task_weights] or [MAIN_SET]
        metrics: Metrics = {}
        for label, problems in self.data.sets.items():
            requests = [
                GroupRequest(p, Stream.EVAL, i, index=i, progress=progress)
                for i, p in enumerate(problems)
            ]
            results = {label: self._evaluate(name, label, requests)}
            for family in self.families if label in held_out else ():
                key = f"{label}/family/{family}".removeprefix("/")
                asked = [replace(request, family=family) for request in requests]
                is_default = family == DEFAULT_FAMILY
                results[key] = results[label] if is_default else self._evaluate(name, key, asked)
            for key, (groups, figures) in results.items():
                metrics |= add_prefix(key, figures | {"skipped": self.data.skipped[label]})
                self._latest[key] = groups
                if folder is not None:
                    folder.write_rollouts(file, rollout_rows(groups), key)
                    folder.write_pictures(groups)
        if means := weighted_means(metrics, self.task_weights):
            log.info("The weighted mean of the tasks: %s", self._describe(means))
        rows = [row for label in held_out for row in rollout_rows(self._latest.get(label, []))]
        return Stage(name, metrics | add_prefix(MEAN, means), rows)

    def at_further_temperatures(self, stage: Stage, folder: RunFolder | None, file: str) -> Stage:
        """The evaluation that has just been made, with `greedy` and eval.temperatures added."""
        metrics, by_temperature = dict(stage.metrics), dict[float, list[dict[str, Any]]]()
        for temperature, label in product(self.config.further_temperatures(), self.data.sets):
            key = f"{label}/{temperature_name(temperature)}".removeprefix("/")
            requests = [replace(g.request, temperature=temperature) for g in self._latest[label]]
            if temperature != GREEDY:
                groups, figures = self._evaluate(stage.name, key, requests)
                metrics |= add_prefix(key, figures)
            elif f"{label}/correct".removeprefix("/") in metrics:
                groups = self._greedy(label, requests)
                metrics |= add_prefix(label, greedy_metrics(groups))
            else:
                continue
            rows = list(rollout_rows(groups))
            if folder is not None:
                folder.write_rollouts(file, rows, key)
            if label in (self.task_weights or [MAIN_SET]):
                by_temperature.setdefault(temperature, []).extend(rows)
        metrics |= add_prefix(MEAN, weighted_means(metrics, self.task_weights))
        return replace(stage, metrics=metrics, by_temperature=by_temperature)

    def _greedy(self, label: str, requests: Sequence[GroupRequest]) -> list[Group]:
        """A reward that needs several responses may fail on one, which must not end the run."""
        if self.config.temperature == GREEDY:
            return [replace(g, rollouts=g.rollouts[:1]) for g in self._latest[label]]
        with self.display.phase(f"Decoding greedily {label}".strip()):
            return self.mix.settle(collect(self.worker, requests))

    def _evaluate(
        self, name: str, label: str, requests: Sequence[GroupRequest]
    ) -> tuple[list[Group], Metrics]:
        start = time.monotonic()
        with self.display.phase(f"Evaluating {label}".strip()):
            groups = self.mix.settle(collect(self.worker, requests))
        self.mix.check_failures(groups)
        metrics = self._metrics(groups)
        what = name if label == MAIN_SET else f"{name} on {label}"
        taken = duration(time.monotonic() - start)
        log.info("Evaluated %s: %s  (%s)", what, self._describe(metrics), taken)
        responses = f"{label} responses".strip()
        if ungraded := metrics["ungraded"]:
            total = sum(len(group.rollouts) for group in groups)
            log.warning(
                f"{ungraded} of its {total} {responses} could not be graded, and are left out."
            )
        if metrics["truncated"] > 0.5:
            log.warning(
                f"{metrics['truncated']:.0%} of this evaluation's {responses} reached the length "
                "limit, so its scores may be too low. Raise eval.max_tokens.",
                extra={"once": f"truncated in {requests[0].problem.task}"},
            )
        return groups, metrics

    def _describe(self, metrics: Metrics) -> str:
        """Each pass@k or, without correctness, the mean reward."""
        names = [name for k in self.config.ks() if (name := f"pass@{k}") in metrics] or ["reward"]
        return "  ".join(f"{name} {metrics[name]:.3f}" for name in names if name in metrics)

    def _metrics(self, groups: Sequence[Group]) -> Metrics:
        measure = partial(eval_metrics, ks=self.config.ks(), first_k=self.config.subsets == "first")
        metrics = measure(groups)
        # A task of a mix is a set of its own already.
        for source, members in () if self.task_weights else by_origin(groups).items():
            metrics |= add_prefix(source, measure(members))
        return metrics
