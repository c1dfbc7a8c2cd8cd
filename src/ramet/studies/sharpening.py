"""How much of each arm's gain is left against the starting model at its best temperature."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ramet.runs.folder import RunFolder
from ramet.runs.scores import Scores, join_metric, read_scores
from ramet.studies.results import StudyFolder, StudyManifest
from ramet.studies.spec import judged_sets
from ramet.studies.statistics import Estimate, Matrix
from ramet.types import GREEDY


@dataclass(frozen=True, slots=True)
class Gain:
    """A mean difference with its interval over seeds and problems, which one seed cannot give."""

    mean: float
    low: float | None = None
    high: float | None = None

    @classmethod
    def of(cls, differences: Matrix) -> "Gain":
        if len(differences) < 2:
            return cls(float(differences.mean()))
        estimate = Estimate.of(differences)
        low, high = estimate.interval()
        return cls(estimate.mean, max(-1.0, low), min(1.0, high))

    def is_clear(self) -> bool:
        return self.low is not None and self.low > 0


@dataclass(frozen=True, slots=True)
class ArmGains:
    """One arm's last evaluation against its first. Its fields are keys of summary.json."""

    gain: Gain
    """In pass@1, with both models at eval.temperature."""
    best_temperature: float
    """That at which the starting model has its highest pass@1, on average over the seeds."""
    best_score: float
    left: Gain
    """The trained model's pass@1 minus that score."""
    over_greedy: Gain
    """The trained model's pass@1 minus the starting model's greedy accuracy."""
    greedy: Gain
    """With both models decoding greedily."""

    def may_be_sharpening(self) -> bool:
        return self.gain.is_clear() and not (self.left.is_clear() or self.greedy.is_clear())


def measure_gains(study: StudyFolder, manifest: StudyManifest) -> dict[str, dict[str, ArmGains]]:
    """By metric and arm. An arm is left out if a finished run of it did not decode greedily."""
    ends = study.ends(manifest)
    gains: dict[str, dict[str, ArmGains]] = {}
    for subset in judged_sets(manifest.metric, study.task_weights(manifest)):
        metric = join_metric(subset, "pass@1")
        for arm in manifest.arms:
            runs = [end for (name, _), end in ends.items() if name == arm]
            if runs and (arm_gains := _arm_gains(runs, metric)):
                gains.setdefault(metric, {})[arm] = arm_gains
    return gains


def _arm_gains(ends: Sequence[tuple[RunFolder, int]], metric: str) -> ArmGains | None:
    def read(at: Sequence[tuple[RunFolder, int]], temperature: float | None) -> list[Scores]:
        return read_scores(at, metric, same_ids=True, temperature=temperature)[0]

    starts = [(run, 0) for run, _ in ends]
    settings = ends[0][0].trained_config().eval
    if not all(last_greedy := read(ends, GREEDY)):
        return None
    first = {settings.temperature: read(starts, None)}
    for temperature in settings.further_temperatures():
        if temperature not in first and all(scores := read(starts, temperature)):
            first[temperature] = scores
    last = read(ends, None)
    every = [run for scores in (last, last_greedy, *first.values()) for run in scores]
    common = [p for p in last[0] if all(run.get(p) is not None for run in every)]
    if GREEDY not in first or not common:
        return None

    def table(scores: Sequence[Scores]) -> Matrix:
        return np.array([[run[problem] for problem in common] for run in scores], dtype=float)

    before = {temperature: table(scores) for temperature, scores in first.items()}
    best, after = max(before, key=lambda temperature: before[temperature].mean()), table(last)
    return ArmGains(
        gain=Gain.of(after - before[settings.temperature]),
        best_temperature=best,
        best_score=float(before[best].mean()),
        left=Gain.of(after - before[best]),
        over_greedy=Gain.of(after - before[GREEDY]),
        greedy=Gain.of(table(last_greedy) - before[GREEDY]),
    )
