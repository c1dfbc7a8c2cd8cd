"""What may be said of each arm against the first, given the seeds that there are."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ramet.metrics.estimators import interval
from ramet.studies.statistics import FEWEST_SEEDS, MOST_SEEDS, Estimate, Matrix, outlasts_collapses


@dataclass(frozen=True, slots=True)
class Comparison:
    """An arm against the baseline. Its fields are keys of summary.json."""

    verdict: str | None
    """better, worse, provisional, not distinguishable or no verdict. The baseline has None."""
    words: str
    difference: float | None = None
    difference_low: float | None = None
    difference_high: float | None = None
    seeds_needed: int | None = None


def compare_arms(
    tables: Mapping[str, Matrix],
    *,
    is_rate: bool,
    obstacles: Sequence[str] = (),
    doubts: Sequence[str] = (),
    num_metrics: int = 1,
) -> dict[str, Comparison]:
    """Each later arm against the first. The row of a run that has no result is NaN.

    Any of the `obstacles` rules a verdict out, and any of the `doubts` keeps it provisional. The
    chance of a false verdict is shared among all the arms in all of a study's metrics.
    """
    baseline, *arms = tables
    if missing := sum(int(np.isnan(table).any(1).sum()) for table in tables.values()):
        total = len(tables) * len(tables[baseline])
        obstacles = [*obstacles, f"{missing} of the {total} runs failed or did not finish"]
    elif len(tables[baseline]) < 2:
        obstacles = [*obstacles, "a study cannot tell from one seed"]
    comparisons = {baseline: Comparison(None, "the baseline")}
    for arm in arms:
        if obstacles:
            pairs = finished_rows(tables[arm] - tables[baseline])
            words = f"no verdict, as {', and '.join(obstacles)}"
            difference = float(pairs.mean()) if pairs.size else None
            comparisons[arm] = Comparison("no verdict", words, difference)
        else:
            pair = {name: tables[name] for name in (baseline, arm)}
            comparisons[arm] = _compare(pair, len(arms) * num_metrics, doubts, is_rate=is_rate)
    return comparisons


def finished_rows(table: Matrix) -> Matrix:
    return table[~np.isnan(table).any(1)]


def collapsed_score(*tables: Matrix) -> float:
    """What a run that collapses is taken to score: 0, unless some problem has scored less."""
    return min(0.0, *(float(np.nanmin(table)) for table in tables))


def _compare(
    pair: Mapping[str, Matrix], comparisons: int, doubts: Sequence[str], *, is_rate: bool
) -> Comparison:
    baseline, arm = pair.values()
    estimate = Estimate.of(arm - baseline)
    low, high = estimate.interval(comparisons)
    if is_rate:
        low, high = max(-1.0, low), min(1.0, high)
    result = Comparison("not distinguishable", "not distinguishable", estimate.mean, low, high)
    if low == high == 0:  # Other problems might part them. Only a rate bounds by how much.
        most = interval([0.0] * estimate.problems)[1] if is_rate else None
        words = "not distinguishable; the arms tie on every problem"
        return replace(result, words=words, difference_low=most and -most, difference_high=most)

    trailer, leader = sorted(pair, key=lambda name: pair[name].mean())
    seeds, lead = estimate.seeds, abs(estimate.mean)
    floor = collapsed_score(baseline, arm)
    trailing = float(pair[trailer].mean()) - floor
    is_ahead = not low <= 0 <= high
    reasons = [*doubts, *_splits(pair, floor)]
    if doubts or (reasons and seeds >= FEWEST_SEEDS):  # More seeds would not remove these.
        needed, advice = None, ""
    elif needed := estimate.seeds_to_detect(lead, trailing, comparisons):
        needed = max(needed, seeds + 1)
        advice = f". About {needed} seeds would settle a difference of this size"
    else:
        advice = f". A difference this small needs more problems, or over {MOST_SEEDS:,} seeds"
    if seeds < FEWEST_SEEDS:
        reasons.append(f"there are only {seeds} seeds, and a firm verdict takes {FEWEST_SEEDS}")
    elif is_ahead and lead <= estimate.margin(seeds, comparisons):
        reasons.append("chance can give such a lead at some point as seeds are added")
    elif is_ahead and not outlasts_collapses(lead, trailing, seeds, comparisons):
        reasons.append(f"{seeds} seeds can miss collapses of {leader} that would undo its lead")
    if is_ahead and not reasons:
        verdict = "better" if estimate.mean > 0 else "worse"
        return replace(result, verdict=verdict, words=f"{leader} is better than {trailer}")
    if is_ahead:
        result = replace(result, verdict="provisional", words=f"{leader} is ahead")
    caution = f", but that is provisional: {'; '.join(reasons)}" if reasons else ""
    return replace(result, words=result.words + caution + advice, seeds_needed=needed)


def _splits(pair: Mapping[str, Matrix], floor: float) -> list[str]:
    """Names each arm whose seeds fall into two groups, which no mean describes.

    The gap is over two thirds of the arm's range, and a fifth of the best seed's score.
    """
    means = {name: np.sort(table.mean(1)) for name, table in pair.items()}
    best = max(scores[-1] for scores in means.values()) - floor
    splits = []
    for name, scores in means.items():
        lower, upper = np.split(scores, [np.diff(scores).argmax() + 1])
        if len(scores) > 2 and upper[0] - lower[-1] > max(2 / 3 * np.ptp(scores), best / 5):
            splits.append(
                f"the seeds of {name} are split, with {len(lower)} near {lower.mean():.2f} and "
                f"{len(upper)} near {upper.mean():.2f}"
            )
    return splits
