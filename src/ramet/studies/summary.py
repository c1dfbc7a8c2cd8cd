"""What summary.json says of a study that compares each arm with the first."""

from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np

from ramet.metrics.estimators import interval
from ramet.runs.folder import RunFolder
from ramet.runs.scores import split_metric
from ramet.studies.results import StudyFolder, StudyManifest, StudyScores, mean_costs
from ramet.studies.statistics import Estimate, Matrix
from ramet.studies.verdicts import compare_arms, finished_rows

Summary = dict[str, Any]


def summarise_study(study: StudyFolder, manifest: StudyManifest) -> Summary:
    """With a verdict for each task, it holds a summary for each."""
    each = study.scores(manifest)
    by_set = {
        split_metric(s.metric)[0]: compare_scores(study, manifest, s, len(each)) for s in each
    }
    return by_set.get(split_metric(manifest.metric)[0], {"tasks": by_set})


def compare_scores(
    study: StudyFolder, manifest: StudyManifest, scores: StudyScores, num_metrics: int = 1
) -> Summary:
    compare = partial(compare_arms, is_rate=scores.is_rate, num_metrics=num_metrics)
    obstacles = [*scores.obstacles]
    doubts = [*scores.doubts]
    # To drop a seed whose run went badly is to choose the result.
    unlisted = study.unlisted(manifest)
    if dropped := [name for name in unlisted if name.partition("/")[0] in manifest.arms]:
        infos = (RunFolder(study.path / name).info() for name in dropped)
        reasons = doubts if all(info and info["finished"] for info in infos) else obstacles
        reasons.append("the folder has runs whose seeds are left out (list or move them)")
    if _harsh_levels(scores):
        lenient, harsh = compare(scores.tables), compare(scores.harsh_tables)
        if any(lenient[arm].verdict != harsh[arm].verdict for arm in lenient):
            doubts.append("it changes if responses that could not be graded count as wrong")
    summary = describe_scores(study, manifest, scores)
    for arm, comparison in compare(scores.tables, obstacles=obstacles, doubts=doubts).items():
        summary["arms"][arm] |= asdict(comparison)
    return {"baseline": manifest.arms[0], **summary}


def describe_scores(study: StudyFolder, manifest: StudyManifest, scores: StudyScores) -> Summary:
    """Each arm's level and cost, and what is missing from them."""
    caveats = [*scores.caveats]
    if unlisted := study.unlisted(manifest):
        caveats.append(f"Left out as not among the study's arms and seeds: {', '.join(unlisted)}.")
    if caveat := _harsh_levels(scores):
        caveats.append(caveat)
    arms, unfinished = {}, []
    for arm, table in scores.tables.items():
        means = zip(manifest.seeds, table.mean(1).tolist(), strict=True)
        seeds = {seed: mean for seed, mean in means if not np.isnan(mean)}
        unfinished += [f"{arm}/seed-{seed}" for seed in manifest.seeds if seed not in seeds]
        arms[arm] = _level(finished_rows(table), is_rate=scores.is_rate)
        arms[arm] |= {"seeds": {str(seed): mean for seed, mean in seeds.items()}}
        arms[arm] |= mean_costs([study.run(arm, seed).metrics() for seed in seeds], ["time/step"])
    return {"metric": scores.metric, "arms": arms, "unfinished": unfinished, "caveats": caveats}


def _harsh_levels(scores: StudyScores) -> str | None:
    harsh = {arm: finished_rows(table) for arm, table in scores.harsh_tables.items()}
    levels = [
        f"{table.mean():.3f} for {arm}"
        for arm, table in harsh.items()
        if not np.array_equal(table, finished_rows(scores.tables[arm]))
    ]
    start = "Responses that could not be graded are left out. If they count as wrong,"
    return f"{start} {scores.metric} is {', '.join(levels)}." if levels else None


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
