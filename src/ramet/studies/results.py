"""A study's folder, and the scores of its finished runs."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, asdict, dataclass, fields
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from ramet.config.load import task_key
from ramet.metrics.rollouts import generated_tokens
from ramet.runs.folder import STUDY_MANIFEST, RunFolder, read_versioned, write_versioned
from ramet.runs.scores import (
    Scores,
    grading_differences,
    has_correctness,
    join_metric,
    read_scores,
    split_metric,
)
from ramet.studies.spec import is_rate, judged_sets
from ramet.studies.statistics import Matrix
from ramet.types import Metrics

Ends = Mapping[tuple[str, int], tuple[RunFolder, int]]
"""By arm and seed, each finished run and its last step."""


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
    ranked: bool = False
    """Whether it is a sweep, which ranks its arms, and does not compare each with the first."""
    stop_early: bool = False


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

    @property
    def is_rate(self) -> bool:
        return is_rate(self.metric)


class StudyFolder:
    """Reads and writes the files of one study."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._manifest = path / STUDY_MANIFEST

    def run(self, arm: str, seed: int) -> RunFolder:
        return RunFolder(self.path / arm / f"seed-{seed}")

    def manifest(self) -> StudyManifest | None:
        known = fields(StudyManifest)
        stored = read_versioned(self._manifest, [f.name for f in known if f.default is MISSING])
        if stored is None:
            return None
        return StudyManifest(**{f.name: stored[f.name] for f in known if f.name in stored})

    def write_manifest(self, manifest: StudyManifest) -> None:
        write_versioned(self._manifest, asdict(manifest))

    def confirmation(self) -> "StudyFolder":
        """The study in which a sweep's two best arms meet on fresh seeds."""
        return StudyFolder(self.path / "confirmation")

    def ends(self, manifest: StudyManifest) -> Ends:
        ends = {}
        for arm, seed in product(manifest.arms, manifest.seeds):
            run, steps = self.run(arm, seed), manifest.steps[arm]
            if (info := run.info()) and info["finished"] and info["resolved"]["steps"] == steps:
                ends[arm, seed] = run, info.get("stopped_at", steps)
        return ends

    def task_weights(self, manifest: StudyManifest) -> dict[str, float]:
        """Those of the first run that has begun. They are empty unless it is a mix."""
        runs = (self.run(arm, seed) for arm, seed in product(manifest.arms, manifest.seeds))
        return next((run.trained_config().task_weights() for run in runs if run.info()), {})

    def scores(self, manifest: StudyManifest, *, at_start: bool = False) -> list[StudyScores]:
        """One for each metric that gets a verdict. In a mix that is each task's, by default."""
        ends = self.ends(manifest)
        if at_start:
            ends = {key: (run, 0) for key, (run, _) in ends.items()}
        subsets = judged_sets(manifest.metric, self.task_weights(manifest))
        return [_scores(manifest, ends, subset) for subset in subsets]

    def unlisted(self, manifest: StudyManifest) -> list[str]:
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
    needs_correctness = score.startswith(("auto", "pass@", "correct_", "greedy"))
    if needs_correctness and not has_correctness(folders, subset):
        if score == "auto":
            caveats.append("The mean reward is compared, because a run declares no correctness.")
        else:  # The runs have finished, and the table should show that.
            lack = f"the runs have no {join_metric(subset, score)}"
            obstacles.append(f"{lack} (without correctness, use --metric reward)")
        score = "reward"
    metric = join_metric(subset, score.replace("auto", "pass@1"))

    saved, harsh = read_scores([*ends.values()], metric, same_ids=True)
    runs = {run: scores for run, scores in zip(ends, saved, strict=True) if scores}
    if score == "greedy" and len(runs) < len(ends):
        obstacles.append("some runs did not decode greedily (for those, use --metric pass@1)")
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
