"""What a report says in words of runs that are not a study."""

from collections.abc import Hashable
from statistics import fmean

from ramet.metrics.estimators import paired_interval
from ramet.metrics.rollouts import interval_names
from ramet.metrics.sharpening import describe_sharpening
from ramet.report.branches import describe_branches
from ramet.report.plots import ReportSection
from ramet.report.stored import Arms, StoredRun
from ramet.runs.scores import Scores, grading_differences, join_metric, read_scores, split_metric

Evaluation = tuple[StoredRun, int]
"""A run, and a step at which it was evaluated."""
NOTE = (
    "Ranges are 95% intervals over the problems, and differences are paired by problem. They leave "
    "out the variation between seeds, which a study measures."
)


def describe_results(arms: Arms) -> ReportSection:
    """How each run has changed on each evaluation set, and how it differs from the first run."""
    first, (baseline, *_) = next(iter(arms.items()))
    lead = describe_branches(arms)
    for label, (run, *_) in arms.items():
        paragraphs = []
        for metric in run.sets.values():
            paragraphs.append(_progress(run, metric))
            if run is not baseline:
                paragraphs[-1] += f" {_against(baseline, run, metric, first, label)}"
        paragraphs += describe_sharpening(run.folder.stages())
        name = f"{label}: " if len(arms) > 1 else ""
        lead += [name + text for text in paragraphs or ["There is no evaluation."]]
    return ReportSection("Result", note=NOTE, lead=lead)


def _progress(run: StoredRun, metric: str) -> str:
    """The levels are the logged ones, as the curves' are. Only a paired change needs rollouts."""
    values = run.columns[metric]
    first, last = min(values), max(values)
    subset, score = split_metric(metric)
    count = run.columns[join_metric(subset, "problems")][last]
    text = score.replace("reward", "The mean reward")
    text += f" on {count:,.0f} {subset or 'held-out'} problems is {values[last]:.3f}"
    if ends := [run.columns[end][last] for end in interval_names(metric) if end in run.columns]:
        text += f" ({ends[0]:.2f} to {ends[1]:.2f})"
    if first < last:
        text += f" at step {last}, and was {values[first]:.3f} at step {first}"
        text += f". The change {_difference((run, first), (run, last), metric, 'a rise', 'a fall')}"
    for base in run.columns.get(metric.replace("eval/", "base/", 1), {}).values():
        text += f". The base model's is {base:.3f}"
    return f"{text}."


def _against(baseline: StoredRun, run: StoredRun, metric: str, first: str, label: str) -> str:
    if metric not in baseline.sets.values():
        return f"It is not compared with {first}, which is not judged by {metric}."
    if differing := grading_differences([baseline.folder, run.folder], metric):
        return f"It is not compared with {first}, which has another {' and '.join(differing)}."
    old, new = ((each, max(each.columns[metric])) for each in (baseline, run))
    verdicts = (f"so {winner} is better on these problems" for winner in (label, first))
    return f"Its difference from {first} {_difference(old, new, metric, *verdicts)}."


def _difference(old: Evaluation, new: Evaluation, metric: str, higher: str, lower: str) -> str:
    """The rest of a sentence. It ends with `higher` or `lower` if the interval excludes 0."""
    evaluations = [(run.folder, step) for run, step in (old, new)]
    (before, after), (harsh_before, harsh_after) = read_scores(evaluations, metric)
    if not (before and after):
        return "cannot be paired by problem without the files in rollouts/"
    if before.keys() != after.keys():
        return "is unknown, as the problems are not the same"
    graded = [key for key in before if None not in (before[key], after[key])]
    if not graded:
        return "is unknown, as no problem was graded both times"
    change, sign = _change(before, after, graded, metric)
    if len(graded) < len(after):
        change += f" on the {len(graded):,} problems that were graded both times"
    harsh, harsh_sign = _change(harsh_before, harsh_after, graded, metric)
    if harsh_sign != sign:
        return f"is {change}, but {harsh} if responses that could not be graded count as wrong"
    outcome = {1: higher, -1: lower, 0: "which is not significantly different from 0"}[sign]
    return f"is {change}, {outcome}"


def _change(before: Scores, after: Scores, keys: list[Hashable], metric: str) -> tuple[str, int]:
    """With its interval, and its sign if that excludes 0."""
    pairs = [(before[key] or 0.0, after[key] or 0.0) for key in keys]
    # The interval is one for rates, so rewards are measured in units of their range.
    unit = 1.0 if "pass@" in metric else max(map(max, pairs)) - min(map(min, pairs)) or 1.0
    low, high = (unit * end for end in paired_interval([(y - x) / unit for x, y in pairs]))
    text = f"{fmean(y - x for x, y in pairs):+.3f} ({low:+.3f} to {high:+.3f})"
    return text, (low > 0) - (high < 0)
