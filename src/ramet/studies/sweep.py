"""A sweep's result: its seeds choose the two best arms, and fresh seeds measure the lead."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count, islice

import numpy as np

from ramet.config.load import load_config
from ramet.config.task import MEAN
from ramet.runs.folder import RunFolder, runs_in_study
from ramet.runs.provenance import find_differences
from ramet.runs.scores import join_metric, split_metric
from ramet.studies.ranking import FINALISTS, arms_behind, hopeless_arms, rank_arms
from ramet.studies.results import StudyFolder, StudyManifest, StudyScores
from ramet.studies.spec import Study
from ramet.studies.statistics import FEWEST_SEEDS, Matrix
from ramet.studies.summary import Summary, compare_scores, describe_scores

FIRST_FRESH_SEED = 1001


@dataclass(frozen=True, slots=True)
class Screening:
    """What a sweep's own seeds say. It follows from the finished runs alone."""

    scores: StudyScores
    ranked: list[str]
    """The arms that have all their runs, with the best first."""
    stopped: dict[str, str]
    """Why each hopeless arm gets no more seeds."""
    obstacles: list[str]
    """Why no arm can be called the best."""

    @classmethod
    def read(cls, study: StudyFolder, manifest: StudyManifest) -> "Screening":
        weights = study.task_weights(manifest)
        scores = _mean_of_tasks(study.scores(manifest), weights)
        ranked, stopped = rank_arms(scores.tables), {}
        if manifest.stop_early and not scores.obstacles:
            starts = _mean_of_tasks(study.scores(manifest, at_start=True), weights)
            hopeless = hopeless_arms(scores.tables, starts.tables)
            stopped = {arm: reason for arm, reason in hopeless.items() if arm not in ranked}
        obstacles = [*scores.obstacles]
        if missing := len(manifest.arms) - len(ranked) - len(stopped):
            obstacles.append(
                f"{missing} of the {len(manifest.arms)} arms had runs that failed or did not finish"
            )
        return cls(scores, ranked, stopped, obstacles)

    def finalists(self) -> list[str]:
        """The runner-up, which is the baseline of their comparison, and then the best."""
        return [] if self.obstacles else self.ranked[:FINALISTS][::-1]


def plan_confirmation(study: Study) -> Study | None:
    """The study of a finished sweep's two best arms, on seeds that the sweep has never used."""
    folder = StudyFolder(study.out)
    manifest = folder.manifest()
    if not (manifest and study.sweep and study.sweep.confirm):
        return None
    if not (finalists := Screening.read(folder, manifest).finalists()):
        return None
    used = _used_seeds(folder)
    fresh = (seed for seed in count(FIRST_FRESH_SEED) if f"seed-{seed}" not in used)
    arms = {arm: study.arms[arm] for arm in finalists}
    seeds = [*islice(fresh, study.sweep.confirm)]
    return Study(arms, seeds, study.metric, folder.confirmation().path)


def summarise_sweep(study: StudyFolder, manifest: StudyManifest) -> Summary:
    """Its arms are in the order of their ranks. Those without a rank follow."""
    screening = Screening.read(study, manifest)
    summary = describe_scores(study, manifest, screening.scores)
    arms, standings = summary["arms"], _standings(screening, manifest)
    ranks = {arm: rank for rank, arm in enumerate(screening.ranked, 1)}
    scored = [arm for arm in arms if arm not in ranks and arms[arm]["mean"] is not None]
    order = dict.fromkeys([*ranks, *sorted(scored, key=lambda arm: -arms[arm]["mean"]), *arms])
    tied = [arm for arm in screening.ranked if standings[arm] == "tied"]
    confirmation = _confirmation(study, manifest, screening.finalists())
    verdict, words = _verdict(screening, tied, confirmation, len(manifest.seeds))
    return summary | {
        "arms": {a: {"rank": ranks.get(a), "standing": standings[a], **arms[a]} for a in order},
        "unfinished": [
            run for run in summary["unfinished"] if run.partition("/")[0] not in screening.stopped
        ],
        "best": None if screening.obstacles else screening.ranked[0],
        "tied": tied,
        "stopped": screening.stopped,
        "confirmation": confirmation,
        "verdict": verdict,
        "words": words,
    }


def _standings(screening: Screening, manifest: StudyManifest) -> dict[str, str]:
    standings = dict.fromkeys(manifest.arms, "unfinished")
    standings |= dict.fromkeys(screening.stopped, "stopped")
    standings |= dict.fromkeys(screening.ranked, "")
    if not screening.obstacles:
        if len(manifest.seeds) > 1:
            standings |= dict.fromkeys(screening.ranked, "tied")
            standings |= dict.fromkeys(arms_behind(screening.scores.tables), "behind")
        standings[screening.ranked[0]] = "first"
    return standings


def _used_seeds(study: StudyFolder) -> set[str]:
    """By their folders' names. A seed that is no longer listed may still have led to a choice."""
    return {run.path.name for run in runs_in_study(study.path)}


def _confirmation(
    study: StudyFolder, manifest: StudyManifest, finalists: list[str]
) -> Summary | None:
    """The comparison on fresh seeds, if there is one of these arms as they now are."""
    final = study.confirmation()
    stored = final.manifest()
    if stored is None or stored.steps != {arm: manifest.steps[arm] for arm in finalists}:
        return None
    if any(f"seed-{seed}" in _used_seeds(study) for seed in stored.seeds):
        return None
    stored = replace(stored, arms=finalists, metric=manifest.metric)
    for (arm, _), (run, _) in final.ends(stored).items():
        if not _differs_only_in_seed(run, study.run(arm, manifest.seeds[0])):
            return None
    scores = _mean_of_tasks(final.scores(stored), study.task_weights(manifest))
    if any(run.partition("/")[0] not in finalists for run in final.unlisted(stored)):
        scores = replace(
            scores, doubts=[*scores.doubts, "another pair of arms was tried on these seeds before"]
        )
    return compare_scores(final, stored, scores) | {"seeds": stored.seeds}


def _differs_only_in_seed(run: RunFolder, other: RunFolder) -> bool:
    info, other_info = run.info() or {}, other.info() or {}
    if info.get("starting_model") != other_info.get("starting_model"):
        return False
    config = run.trained_config()
    reseeded = load_config(other.trained_config(), {"seed": config.seed})
    return not find_differences(config, info["hashes"], reseeded, other_info["hashes"])


def _verdict(
    screening: Screening, tied: Sequence[str], confirmation: Summary | None, num_seeds: int
) -> tuple[str, str]:
    if screening.obstacles:
        return "no verdict", f"There is no best arm, as {', and '.join(screening.obstacles)}."
    runner_up, best = screening.finalists()
    if num_seeds == 1:
        choice = f"{best} ranks first, but one seed cannot tell which arms are tied with it."
    elif tied:
        others = " and ".join(tied) if len(tied) < 3 else f"{len(tied)} other arms"
        choice = f"{best} ranks first, but these seeds cannot tell it from {others}."
    else:
        choice = f"{best} ranks first, and all other arms are behind it."
    if confirmation is None:
        return "unconfirmed", (
            f"{choice} The best of several arms is partly lucky, so its lead is not confirmed. "
            f"--confirm {FEWEST_SEEDS} measures it against {runner_up} on fresh seeds, in "
            f"{FINALISTS * FEWEST_SEEDS} more runs."
        )
    result = confirmation["arms"][best]
    if result["verdict"] == "no verdict":
        return "unconfirmed", f"{choice} Fresh seeds give {result['words']}."
    if result["verdict"] == "not distinguishable":
        verdict, outcome = "tied", f"it is tied with {runner_up}"
    elif result["difference"] < 0:
        verdict, outcome = "reversed", f"it falls behind {runner_up}"
    elif result["verdict"] == "provisional":
        verdict, outcome = "provisional", f"it keeps a lead over {runner_up}"
    else:
        verdict, outcome = "confirmed", f"its lead over {runner_up} is confirmed"
    return verdict, f"{choice} On {len(confirmation['seeds'])} fresh seeds {outcome}."


def _mean_of_tasks(each: Sequence[StudyScores], weights: Mapping[str, float]) -> StudyScores:
    """One table of all the trained tasks' problems, scaled to give the tasks' weighted mean."""
    if len(each) > 1:
        each = [scores for scores in each if weights[split_metric(scores.metric)[0]]]
    if len(each) == 1:
        return each[0]
    tasks, names = zip(*(split_metric(scores.metric) for scores in each), strict=True)
    shares = np.array([weights[task] for task in tasks]) / sum(weights.values())

    def joined(by_task: Sequence[Mapping[str, Matrix]]) -> dict[str, Matrix]:
        sizes = np.array([next(iter(tables.values())).shape[1] for tables in by_task])
        scales = np.repeat(shares * sizes.sum() / sizes, sizes)
        return {arm: scales * np.hstack([tables[arm] for tables in by_task]) for arm in by_task[0]}

    return StudyScores(
        join_metric(MEAN, names[0] if len(set(names)) == 1 else "score"),
        joined([scores.tables for scores in each]),
        joined([scores.harsh_tables for scores in each]),
        [*dict.fromkeys(text for scores in each for text in scores.obstacles)],
        [*dict.fromkeys(text for scores in each for text in scores.doubts)],
        [*dict.fromkeys(text for scores in each for text in scores.caveats)],
    )
