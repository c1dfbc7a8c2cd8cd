"""What training has changed, and how much of that a lower temperature gives for nothing.

A model that only grows surer of what it already preferred gains pass@1, as it does at a lower
temperature. So a gain is also measured against the starting model at its best temperature.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple

from ramet.metrics.estimators import paired_interval
from ramet.metrics.rollouts import add_prefix, interval_names, problem_scores, split_groups
from ramet.types import GREEDY, ONLY_TASK, Metrics, Row, Stage


class Change(NamedTuple):
    """A mean difference, with its 95% interval paired by problem."""

    mean: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.mean:+.3f} ({self.low:+.2f} to {self.high:+.2f})"

    def metrics(self, name: str) -> Metrics:
        return dict(zip([name, *interval_names(name)], self, strict=True))


@dataclass(frozen=True, slots=True)
class Sharpening:
    """The gain in pass@1 on one task, beside its control."""

    gain: Change
    """With both models at eval.temperature."""
    best_temperature: float | None
    """That at which the starting model has its highest pass@1. None is eval.temperature."""
    best_score: float
    left: Change
    """The trained model's pass@1 minus that score."""
    greedy: Change | None
    """With both models decoding greedily."""

    def describe(self) -> str:
        text = f"pass@1 has changed by {self.gain}."
        if self.best_temperature is None:
            text += " The starting model does no better at the other temperatures tried."
        else:
            is_greedy = self.best_temperature == GREEDY
            how = "decodes greedily" if is_greedy else f"samples at {self.best_temperature:g}"
            text += (
                f" With no training, the starting model has {self.best_score:.3f} if it {how}, "
                f"which is its best temperature. Against that, {self.left} is left."
            )
        if self.greedy:
            text += f" Greedy accuracy has changed by {self.greedy}."
        if self.gain.low > 0 >= max(self.left.low, self.greedy.low if self.greedy else 0):
            text += " So a lower temperature may explain the whole gain."
        return text


def measure_sharpening(before: Stage, after: Stage, task: str = ONLY_TASK) -> Sharpening | None:
    """None without correctness, or if the starting model was tried at no further temperature."""
    before, after = _of_task(before, task), _of_task(after, task)
    tried = {None: before.rollouts} | before.by_temperature
    scores = {key: fmean(each.values()) for key, rows in tried.items() if (each := _passes(rows))}
    if len(scores) < 2:
        return None
    best = max(scores, key=scores.__getitem__)
    gain, left = (_change(tried[key], after.rollouts) for key in (None, best))
    greedy = _change(before.by_temperature.get(GREEDY, []), after.by_temperature.get(GREEDY, []))
    return Sharpening(gain, best, scores[best], left, greedy) if gain and left else None


def describe_sharpening(stages: Sequence[Stage]) -> list[str]:
    """A paragraph on each task, from the last two stages."""
    if len(stages) < 2:
        return []
    before, after = stages[-2:]
    paragraphs = []
    for task in evaluated_tasks(after):
        if sharpening := measure_sharpening(before, after, task):
            paragraphs.append(f"{task}: {sharpening.describe()}".removeprefix(": "))
    return paragraphs


def paired_changes(before: Stage, after: Stage, ks: Sequence[int], *, first_k: bool) -> Metrics:
    """Each task's change in every pass@k and in greedy accuracy, and as `left/pass@1` the rest."""
    metrics: Metrics = {}
    for task in evaluated_tasks(after):
        old, new = _of_task(before, task).rollouts, _of_task(after, task).rollouts
        changes = {f"pass@{k}": _change(old, new, k, first_k=first_k) for k in ks}
        if sharpening := measure_sharpening(before, after, task):
            changes |= {"greedy": sharpening.greedy, "left/pass@1": sharpening.left}
        for name, change in changes.items():
            metrics |= add_prefix(task, change.metrics(name) if change else {})
    return metrics


def evaluated_tasks(stage: Stage) -> list[str]:
    """Those of a mix. The rollouts of one task may name their data sources, which are no tasks."""
    if "problems" in stage.metrics:
        return [ONLY_TASK]
    return [*dict.fromkeys(row["task"] for row in stage.rollouts)]


def _of_task(stage: Stage, task: str) -> Stage:
    def kept(rows: list[dict[str, object]]) -> list[dict[str, object]]:
        return [row for row in rows if task == ONLY_TASK or row["task"] == task]

    by_temperature = {key: kept(rows) for key, rows in stage.by_temperature.items()}
    return replace(stage, rollouts=kept(stage.rollouts), by_temperature=by_temperature)


def _passes(rows: Sequence[Row], k: int = 1, *, first_k: bool = False) -> dict[str, float]:
    return problem_scores(split_groups(rows), "pass", k, first_k=first_k)


def _change(
    before: Sequence[Row], after: Sequence[Row], k: int = 1, *, first_k: bool = False
) -> Change | None:
    """Of pass@k, on the problems that were graded both times."""
    old, new = (_passes(rows, k, first_k=first_k) for rows in (before, after))
    differences = [new[problem] - old[problem] for problem in new if problem in old]
    return Change(fmean(differences), *paired_interval(differences)) if differences else None
