"""A study's folder, what its finished runs say, and its report."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from functools import partial
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from ramet.config.load import task_key
from ramet.metrics.estimators import interval
from ramet.metrics.rollouts import generated_tokens, trained_origins
from ramet.report.html import write_report
from ramet.report.plots import Effect, Effects, ReportSection, Table
from ramet.report.stored import StoredRun
from ramet.runs.folder import STUDY_MANIFEST, RunFolder, read_versioned, write_versioned
from ramet.runs.scores import (
    Scores,
    grading_differences,
    has_correctness,
    join_metric,
    read_scores,
    split_metric,
)
from ramet.studies.spec import judged_sets
from ramet.studies.statistics import Estimate, Matrix
from ramet.studies.verdicts import compare_arms, finished_rows
from ramet.types import Metrics

Ends = Mapping[tuple[str, int], tuple[RunFolder, int]]
"""By arm and seed, each finished run and its last step."""
NOTE = (
    "Intervals are 95%, over seeds and problems. Differences are paired by both, and their "
    "intervals hold for all the {} together. The tokens generated and the seconds are those "
    "of one run's RL steps."
)


@dataclass(frozen=True, slots=True)
class StudyManifest:
    """What study.json holds."""

    arms: list[str]
    seeds: list[int]
    metric: str
    """Or auto, which the runs decide."""
    steps: dict[str, int]
    """Each arm's. A run of another length is from before the study was extended."""
    caveats: list[str]
    """How the arms' evaluations differ."""


@dataclass(frozen=True, slots=True)
class StudyScores:
    """The last evaluation of a study's runs, on the problems that all of them could grade."""

    metric: str
    tables: dict[str, Matrix]
    """By arm. The row of a run that has no result is NaN."""
    harsh_tables: dict[str, Matrix]
    """The tables with each response that could not be graded counted as wrong."""
    obstacles: list[str]
    """Why the arms cannot be compared."""
    doubts: list[str]
    """Why no verdict can be firm."""
    caveats: list[str]


class StudyFolder:
    """Reads and writes the files of one study."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._manifest = path / STUDY_MANIFEST

    def run(self, arm: str, seed: int) -> RunFolder:
        return RunFolder(self.path / arm / f"seed-{seed}")

    def manifest(self) -> StudyManifest | None:
        keys = [field.name for field in fields(StudyManifest)]
        stored = read_versioned(self._manifest, keys)
        return StudyManifest(*(stored[key] for key in keys)) if stored else None

    def write_manifest(self, manifest: StudyManifest) -> None:
        write_versioned(self._manifest, asdict(manifest))

    def scores(self, manifest: StudyManifest) -> list[StudyScores]:
        """One for each metric that gets a verdict. In a mix that is each task's, by default."""
        ends = {}
        tasks: Collection[str] = ()
        for arm, seed in product(manifest.arms, manifest.seeds):
            run, steps = self.run(arm, seed), manifest.steps[arm]
            if (info := run.info()) is None:
                continue
            tasks = tasks or run.trained_config().tasks
            if info["finished"] and info["resolved"]["steps"] == steps:
                ends[arm, seed] = run, info.get("stopped_at", steps)
        return [_scores(manifest, ends, subset) for subset in judged_sets(manifest.metric, tasks)]

    def summarise(self, manifest: StudyManifest) -> dict[str, Any]:
        """Writes and returns summary.json. With a verdict for each task, it holds one for each."""
        each = self.scores(manifest)
        by_set = {split_metric(s.metric)[0]: self._summary(manifest, s, len(each)) for s in each}
        summary = by_set.get(split_metric(manifest.metric)[0], {"tasks": by_set})
        write_versioned(self.path / "summary.json", summary)
        return summary

    def _summary(
        self, manifest: StudyManifest, scores: StudyScores, num_metrics: int
    ) -> dict[str, Any]:
        is_rate = "pass@" in scores.metric
        compare = partial(compare_arms, is_rate=is_rate, num_metrics=num_metrics)
        obstacles = [*scores.obstacles]
        doubts = [*scores.doubts]
        caveats = [*scores.caveats]
        if unlisted := self._unlisted(manifest):
            caveats.append(
                f"Left out as not among the study's arms and seeds: {', '.join(unlisted)}."
            )
        # To drop a seed whose run went badly is to choose the result.
        if dropped := [name for name in unlisted if name.partition("/")[0] in manifest.arms]:
            infos = (RunFolder(self.path / name).info() for name in dropped)
            reasons = doubts if all(info and info["finished"] for info in infos) else obstacles
            reasons.append("the folder has runs whose seeds are left out (list or move them)")
        if caveat := _harsh_levels(scores):
            caveats.append(caveat)
            lenient, harsh = compare(scores.tables), compare(scores.harsh_tables)
            if any(lenient[arm].verdict != harsh[arm].verdict for arm in lenient):
                doubts.append("it changes if responses that could not be graded count as wrong")
        comparisons = compare(scores.tables, obstacles=obstacles, doubts=doubts)
        arms, unfinished = {}, []
        for arm, table in scores.tables.items():
            means = zip(manifest.seeds, table.mean(1).tolist(), strict=True)
            seeds = {seed: mean for seed, mean in means if not np.isnan(mean)}
            unfinished += [f"{arm}/seed-{seed}" for seed in manifest.seeds if seed not in seeds]
            arms[arm] = _level(finished_rows(table), is_rate=is_rate)
            arms[arm] |= {"seeds": {str(seed): mean for seed, mean in seeds.items()}}
            arms[arm] |= asdict(comparisons[arm])
            histories = [self.run(arm, seed).metrics() for seed in seeds]
            arms[arm] |= mean_costs(histories, ["time/step"])
        summary = {"metric": scores.metric, "baseline": manifest.arms[0], "arms": arms}
        return summary | {"unfinished": unfinished, "caveats": caveats}

    def _unlisted(self, manifest: StudyManifest) -> list[str]:
        listed = {self.run(arm, seed).path for arm in manifest.arms for seed in manifest.seeds}
        others = sorted(path for path in set(self.path.glob("*/seed-*")) - listed if path.is_dir())
        return [path.relative_to(self.path).as_posix() for path in others]


def mean_costs(histories: Sequence[Sequence[Metrics]], timers: Sequence[str]) -> dict[str, Any]:
    """The tokens that one of these runs has generated, and the seconds on these timers."""
    if not histories:
        return {"tokens": None, "seconds": None}
    seconds = (sum(row.get(timer, 0) for row in rows for timer in timers) for rows in histories)
    return {"tokens": fmean(map(generated_tokens, histories)), "seconds": fmean(seconds)}


def _scores(manifest: StudyManifest, ends: Ends, subset: str) -> StudyScores:
    """The scores of one evaluation set."""
    folders = [folder for folder, _ in ends.values()]
    obstacles = []
    doubts = ["the arms are evaluated differently"] if manifest.caveats else []
    caveats = [*manifest.caveats]
    _, score = split_metric(manifest.metric)
    if score.startswith(("auto", "pass@", "correct_")) and not has_correctness(folders, subset):
        if score == "auto":
            caveats.append("The mean reward is compared, because a run declares no correctness.")
        else:  # The runs have finished, and the table should show that.
            lack = f"the runs have no {join_metric(subset, score)}"
            obstacles.append(f"{lack} (without correctness, use --metric reward)")
        score = "reward"
    metric = join_metric(subset, score.replace("auto", "pass@1"))

    saved, harsh = read_scores([*ends.values()], metric, same_ids=True)
    runs = {run: scores for run, scores in zip(ends, saved, strict=True) if scores}
    problems = dict.fromkeys(problem for scores in runs.values() for problem in scores)
    # A problem that has no score in any run favours no arm.
    scored = [p for p in problems if any(s.get(p) is not None for s in runs.values())]
    common = [p for p in scored if all(s.get(p) is not None for s in runs.values())]
    ungraded = Counter(
        f"{arm}/seed-{seed}" for arm, seed in runs for p in scored if runs[arm, seed].get(p) is None
    )
    if ungraded:
        counts = ", ".join(f"{count} in {run}" for run, count in ungraded.items())
        caveats.append(f"Problems without a score are left out of every arm: {counts}.")
        doubts.append("some problems have no score")

    def tables(scores: Sequence[Scores]) -> dict[str, Matrix]:
        by_run = dict(zip(ends, scores, strict=True))
        shape = len(manifest.seeds), len(common) or 1
        by_arm = {arm: np.full(shape, np.nan) for arm in manifest.arms}
        for arm, seed in runs if common else ():
            by_arm[arm][manifest.seeds.index(seed)] = [by_run[arm, seed][p] for p in common]
        return by_arm

    if keys := grading_differences(folders, metric):
        obstacles.append(f"the runs are graded with different {' and '.join(keys)}")
    if changed := _changed_inputs(folders):
        obstacles.append(f"{' and '.join(changed)} changed between one run and another")
    if any(len(scores) < len(problems) for scores in runs.values()):
        obstacles.append("the runs were evaluated on different problems")
    return StudyScores(metric, tables(saved), tables(harsh), obstacles, doubts, caveats)


def _harsh_levels(scores: StudyScores) -> str | None:
    harsh = {arm: finished_rows(table) for arm, table in scores.harsh_tables.items()}
    levels = [
        f"{table.mean():.3f} for {arm}"
        for arm, table in harsh.items()
        if not np.array_equal(table, finished_rows(scores.tables[arm]))
    ]
    start = "Responses that could not be graded are left out. If they count as wrong,"
    return f"{start} {scores.metric} is {', '.join(levels)}." if levels else None


def _changed_inputs(runs: Sequence[RunFolder]) -> list[str]:
    """The starting models and training data that have one name, and several contents."""
    contents = set()
    for run in runs:
        info, config = run.info() or {}, run.trained_config()
        if "starting_model" in info:
            contents.add((config.model, info["starting_model"]))
        for task, table in config.task_configs().items():
            if table.train != "auto" and (key := task_key(task, "task.train")) in info["hashes"]:
                contents.add((str(table.train), str(info["hashes"][key])))
    versions = Counter(name for name, _ in contents)
    return sorted(name for name, count in versions.items() if count > 1)


def _level(table: Matrix, *, is_rate: bool) -> dict[str, Any]:
    if len(table) < 2:
        return {"mean": float(table.mean()) if table.size else None, "low": None, "high": None}
    estimate = Estimate.of(table)
    low, high = estimate.interval()
    if is_rate:
        # Where nothing is solved, or everything, there is no variance and still no certainty.
        least = interval([estimate.mean] * estimate.problems) if low == high else (low, high)
        low, high = max(0.0, least[0]), min(1.0, least[1])
    return {"mean": estimate.mean, "low": low, "high": high}


def write_study_report(
    study: StudyFolder, path: Path, formats: Collection[str] = ()
) -> ReportSection:
    """Writes the study's summary.json and its report. Returns the comparison of its arms."""
    manifest = study.manifest()
    assert manifest is not None
    stored = {a: [StoredRun.read(study.run(a, s)) for s in manifest.seeds] for a in manifest.arms}
    arms = {arm: started for arm, runs in stored.items() if (started := [r for r in runs if r])}
    summary = study.summarise(manifest)
    summaries = [*summary["tasks"].values()] if "tasks" in summary else [summary]
    effects = [_effects(each, [*arms]) for each in summaries]
    charts = [chart for chart in effects if chart.rows]
    tables = [_table(each, len(manifest.seeds)) for each in summaries]
    general = NOTE.format("arms and tasks" if "tasks" in summary else "arms")
    sources = next((trained_origins(run.columns) for run, *_ in arms.values()), [])
    if sources and not split_metric(summaries[0]["metric"])[0]:
        general += f" It judges {', '.join(sources)} together. For one, use --metric NAME/pass@1."
    tables[-1] = replace(tables[-1], note=f"{tables[-1].note} {general}".strip())
    lead = [
        f"{arm} against {each['baseline']} in {each['metric']}: "
        f"{change and change + ', '}{each['arms'][arm]['words']}."
        for each, table in zip(summaries, tables, strict=True)
        for arm, _, change, *_ in table.rows[1:]
    ]
    note = "A dot is the mean difference, its bar the 95% interval, and a tick one seed."
    comparison = ReportSection("Did it help?", charts, tables, note if charts else "", lead)
    metrics = [each["metric"] for each in summaries]
    write_report(path, study.path.resolve().name, arms, comparison, metrics, formats)
    return comparison


def _effects(summary: dict[str, Any], drawn: Sequence[str]) -> Effects:
    """An arm has the colour of its curves, by its place among those that are `drawn`."""
    first = summary["arms"][summary["baseline"]]["seeds"]
    rows = []
    for name, arm in summary["arms"].items():
        if arm["difference"] is not None:
            low, high = arm["difference_low"], arm["difference_high"]
            seeds = [value - first[seed] for seed, value in arm["seeds"].items() if seed in first]
            interval = None if low is None else (low, high)
            rows.append(Effect(name, arm["difference"], interval, seeds, drawn.index(name)))
    return Effects(f"{summary['metric']}: difference from {summary['baseline']}", rows)


def _table(summary: dict[str, Any], num_seeds: int) -> Table:
    def ranged(value: float | None, low: float | None, high: float | None, sign: str = "") -> str:
        span = "" if low is None else f" ({low:{sign}.3f} to {high:{sign}.3f})"
        return "" if value is None else f"{value:{sign}.3f}{span}"

    rows = []
    for name, arm in summary["arms"].items():
        change, low, high = (arm[f"difference{end}"] for end in ("", "_low", "_high"))
        costs = ["" if arm[key] is None else f"{arm[key]:,.0f}" for key in ("tokens", "seconds")]
        level = ranged(arm["mean"], arm["low"], arm["high"])
        seeds = f"{len(arm['seeds'])} of {num_seeds}" if summary["unfinished"] else str(num_seeds)
        verdict = arm["verdict"] or arm["words"]
        rows.append([name, verdict, ranged(change, low, high, "+"), level, seeds, *costs])
    unfinished = ", ".join(summary["unfinished"])
    notes = [f"These runs have no result: {unfinished}."] if unfinished else []
    header = ["Arm", "Verdict", "Difference", summary["metric"], "Seeds", "Tokens", "Seconds"]
    title = f"Comparison {split_metric(summary['metric'])[0]}".strip()
    return Table(title, header, rows, " ".join(notes + summary["caveats"]))
