"""From a pilot, how many seeds a study needs to detect a difference, and what they cost."""

import math
from collections.abc import Iterator
from dataclasses import replace

from ramet.errors import UsageError
from ramet.metrics.console import duration
from ramet.report.plots import Table
from ramet.runs.folder import RunFolder
from ramet.studies.results import StudyFolder, StudyManifest, StudyScores, mean_costs
from ramet.studies.statistics import MOST_SEEDS, Estimate
from ramet.studies.verdicts import collapsed_score, finished_rows

MOST_PROBLEMS = 10**6
TIMERS = ("time/step", "time/eval", "time/warmstart")
HEADER = ["Arm", "Pilot's seeds", "Deviation", "Seeds needed", "To be safe", "Problems needed"]
NO_PILOT = (
    "--plan needs a pilot in {}, with two finished seeds or more of every arm. "
    "Run the study first without --plan, say with --seeds 1,2,3."
)


def parse_difference(text: str) -> float:
    try:
        difference = float(text)
    except ValueError:
        difference = math.nan
    if not 0 < difference < math.inf:
        raise UsageError(f"--plan is {text!r}. Give the difference to detect, such as --plan 0.03.")
    return difference


def plan_study(
    pilot: StudyFolder, difference: float, metric: str, seeds: list[int] | None
) -> Table:
    """A row for each comparison with the first arm, and a note with the cost of the whole."""
    if (manifest := pilot.manifest()) is None:
        raise UsageError(NO_PILOT.format(pilot.path))
    each = pilot.scores(replace(manifest, metric=metric, seeds=seeds or manifest.seeds))
    comparisons = len(each) * (len(manifest.arms) - 1)
    rows, most = [], 0
    for scores in each:
        for arm, estimate, trailing in _estimates(pilot, scores, difference):
            cells, needed = _plan(estimate, difference, trailing, comparisons)
            rows.append([f"{arm}, {scores.metric}" if len(each) > 1 else arm, *cells])
            most = max(most, needed or MOST_SEEDS + 1)
    metrics = " or ".join(scores.metric for scores in each)
    goal = f"a true difference of {difference:g} in {metrics} from {manifest.arms[0]}"
    return Table("Plan", HEADER, rows, _note(pilot, manifest, goal, most))


def _estimates(
    pilot: StudyFolder, scores: StudyScores, difference: float
) -> Iterator[tuple[str, Estimate, float]]:
    """Each later arm, its difference from the first, and the first's level above a collapse."""
    if scores.obstacles:
        raise UsageError(f"The pilot is no guide, as {', and '.join(scores.obstacles)}.")
    (first, baseline), *others = scores.tables.items()
    for arm, table in others:
        if len(pairs := finished_rows(table - baseline)) < 2:
            raise UsageError(NO_PILOT.format(pilot.path))
        if scores.is_rate and difference >= 1:
            raise UsageError(
                f"{scores.metric} is from 0 to 1. For {difference:g} points, give "
                f"--plan {difference / 100:g}."
            )
        if not (estimate := Estimate.of(pairs)).seed_variance:
            raise UsageError(
                f"In the pilot's {scores.metric}, {arm} differs from {first} in the same way under "
                "every seed, so it shows no noise to plan with. Run a longer one, in which the "
                "arms learn."
            )
        floor = collapsed_score(baseline, table)
        yield arm, estimate, float(finished_rows(baseline).mean()) - floor


def _plan(
    estimate: Estimate, difference: float, trailing: float, comparisons: int
) -> tuple[list[str], int | None]:
    """The cells of one comparison's row, and the seeds that it needs."""

    def seeds_needed(estimate: Estimate) -> int | None:
        return estimate.seeds_to_detect(difference, trailing, comparisons)

    # Seeds cannot average the problems' noise, so the problems double until the seeds needed
    # are at most twice as many as with any number of problems.
    enough = estimate
    fewest = seeds_needed(replace(estimate, problems=MOST_PROBLEMS)) or math.inf
    while enough.problems < MOST_PROBLEMS and (seeds_needed(enough) or math.inf) > 2 * fewest:
        enough = replace(enough, problems=2 * enough.problems)
    needed, safe = seeds_needed(enough), seeds_needed(enough.cautious())
    counts = [str(count) if count else f"over {MOST_SEEDS:,}" for count in (needed, safe)]
    deviation = f"{math.sqrt(estimate.seed_variance):.3f}"
    problems = f"{enough.problems:,} (has {estimate.problems:,})"
    return [str(estimate.seeds), deviation, *counts, problems], needed


def _note(pilot: StudyFolder, manifest: StudyManifest, goal: str, seeds: int) -> str:
    if seeds > MOST_SEEDS:
        return f"Not even {MOST_SEEDS:,} seeds would find {goal}. Plan for a larger one."
    tokens = seconds = 0.0
    for folder in [*(pilot.path / arm for arm in manifest.arms), *pilot.path.glob("_warm/*")]:
        runs = map(RunFolder, folder.glob("seed-*"))
        finished = [run for run in runs if (run.info() or {}).get("finished")]
        # A warm start that a run took over counts for the run that made it.
        histories = [run.metrics()[1 if run.config().warmstart.reuse else 0 :] for run in finished]
        costs = mean_costs(histories, TIMERS)
        tokens += costs["tokens"] or 0
        seconds += costs["seconds"] or 0
    return (
        f"With {seeds} seeds and the problems needed, four studies of five would find {goal}. "
        f"That is {seeds * len(manifest.arms)} runs, which generate {seeds * tokens:,.0f} tokens "
        f"in training and take {duration(seeds * seconds)} one after another at the pilot's speed, "
        "with warm starts and evaluations of the pilot's size, but not the time to start a run. "
        "The deviation is of one seed's difference. A few seeds measure it roughly, and the safe "
        "number allows for that. If the pilot was used to choose any setting, take new seeds and "
        "another --out."
    )
