"""Figures from graded groups, and from their saved rollouts."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from operator import itemgetter
from statistics import fmean, pstdev

from ramet.config.task import MEAN
from ramet.metrics.estimators import clusters_at_k, interval, max_at_k, pass_at_k
from ramet.types import (
    MAIN_SET,
    UNCATEGORISED,
    Group,
    Metrics,
    Rollout,
    Row,
    Trajectory,
    group_by,
)

SavedGroup = Sequence[Row]
DIVERSITY: dict[str, Callable[[Row], str | None]] = {
    "clusters": lambda row: row["signature"] if row["parsed"] in (None, True) else None,
    "correct_clusters": lambda row: row["signature"] if row["correct"] else None,
    "solutions": lambda row: row["solution"] if row["correct"] and row.get("solution") else None,
}
"""What each measure of diversity counts the distinct values of."""
UNSCORED = ("length", "entropy", "truncated")
"""The figures that need no grader."""
WHOLE_MIX = ("reward", "reward_std", "ungraded", "missing_rewards", "failures", "timeouts")
"""The only others that are logged for all the tasks of a mix together."""


def group_metrics(groups: Sequence[Group]) -> Metrics:
    """What is logged of any set of rollouts. A mean is left out if all its values are missing."""
    every = [rollout for group in groups for rollout in group.rollouts]
    graded = [rollout for group in _graded(groups) for rollout in group.rollouts]
    names = dict.fromkeys(name for rollout in graded for name in rollout.verdict.rewards)
    rewards = {f"reward/{name}": [r.verdict.rewards.get(name) for r in graded] for name in names}
    columns: dict[str, list[float | None]] = {
        "reward": [rollout.reward for rollout in graded],
        "valid": [rollout.verdict.parsed for rollout in graded],
        "correct": [rollout.verdict.correct for rollout in graded],
    }
    metrics = {
        key: fmean(present)
        for key, values in (columns | rewards).items()
        if (present := [value for value in values if value is not None])
    }
    if totals := [rollout.reward for rollout in graded if rollout.reward is not None]:
        metrics["reward_std"] = pstdev(totals)
    if episodes := _episodes(groups):
        metrics["turns"] = fmean(len(episode.turns) for episode in episodes)
        for name in dict.fromkeys(name for episode in episodes for name in episode.counts):
            metrics[name] = fmean(episode.counts.get(name, 0) for episode in episodes)
    # Responses from a file may come without their lengths, and have no entropy.
    if tokens := sum(len(rollout.completion.token_ids) for rollout in every):
        metrics["length"] = tokens / len(every)
    if any(rollout.completion.logprobs for rollout in every):
        metrics["entropy"] = sum(rollout.completion.entropy for rollout in every) / tokens
    ungraded = len(every) - len(graded)
    missing = sum(values.count(None) for values in rewards.values())
    return metrics | {
        "ungraded": ungraded,
        "missing_rewards": missing + ungraded * max(1, len(names)),
        "failures": sum(rollout.failure is not None for rollout in every),
        "timeouts": sum(rollout.timed_out for rollout in every),
        "truncated": fmean(rollout.completion.truncated for rollout in every),
    }


def _episodes(groups: Sequence[Group]) -> list[Trajectory]:
    played = (rollout.trajectory for group in groups for rollout in group.rollouts)
    return [trajectory for trajectory in played if trajectory.messages is not None]


def by_origin(groups: Sequence[Group]) -> dict[str, list[Group]]:
    """The groups of each task of a mix, or of each data source of one task. Else it is empty."""
    origins = group_by(groups, lambda group: group.request.problem.origin)
    return {name: members for name, members in origins.items() if name}


def train_metrics(groups: Sequence[Group]) -> Metrics:
    """The figures of the whole step, and of each task or data source."""
    if groups[0].request.problem.task:
        metrics = _only(group_metrics(groups), (*WHOLE_MIX, *UNSCORED))
    else:
        metrics = _task_metrics(groups)
    for name, members in by_origin(groups).items():
        metrics |= add_prefix(name, _task_metrics(members) | {"problems": len(members)})
    return metrics


def _task_metrics(groups: Sequence[Group]) -> Metrics:
    """Every group counts, even if a problem was drawn twice."""
    metrics = group_metrics(groups)
    if not any(group.request.problem.graded for group in groups):
        return _only(metrics, UNSCORED)
    saved = [_as_saved(group) for group in _graded(groups)]
    k = len(groups[0].rollouts)
    for kind in _diversity_kinds(saved):
        if scores := [s for group in saved if (s := _score(group, kind, k)) is not None]:
            metrics[f"{kind}@{k}"] = fmean(scores)
    for category, members in _by_category(groups).items():
        figures = _only(group_metrics(members), ("correct", "reward"))
        metrics |= add_prefix(f"category/{category}", figures | {"problems": len(members)})
    return metrics


def _only(metrics: Metrics, names: Iterable[str]) -> Metrics:
    return {name: metrics[name] for name in names if name in metrics}


def eval_metrics(groups: Sequence[Group], ks: Sequence[int], *, first_k: bool = False) -> Metrics:
    """The @k metrics are means of `problem_scores`."""
    graded = _graded(groups)
    saved = [_as_saved(group) for group in graded]
    metrics: Metrics = {"problems": len({group.request.problem.id for group in graded})}
    firsts = {kind: problem_scores(saved, kind, 1, first_k=first_k) for kind in ("pass", "max")}
    kinds = [*firsts, *_diversity_kinds(saved)]
    for k in ks if graded else ():
        for kind in kinds:
            metrics |= _means(problem_scores(saved, kind, k, first_k=first_k), kind, k)
            if first := firsts.get(kind):
                metrics[f"{kind}_gain@{k}"] = metrics[f"{kind}@{k}"] - fmean(first.values())
        parsed = (row["parsed"] for group in saved for row in group[:k])
        if first_k and (valid := [value for value in parsed if value is not None]):
            metrics[f"valid@{k}"] = fmean(valid)
    metrics |= group_metrics(groups)
    rewards = problem_scores(saved, "max", 1)
    for category, members in _by_category(graded).items():
        ids = dict.fromkeys(group.request.problem.id for group in members)
        figures = {"problems": len(ids), **_means(_only(firsts["pass"], ids), "pass", 1)}
        if scored := _only(rewards, ids):
            figures["reward"] = fmean(scored.values())
        metrics |= add_prefix(f"category/{category}", figures)
    return metrics


def weighted_means(metrics: Metrics, weights: Mapping[str, float]) -> Metrics:
    """Over the tasks of a mix, of each score that all of them have."""
    scores = {task: strip_prefix(task, metrics) for task, weight in weights.items() if weight}
    shared = (n for n in next(iter(scores.values()), {}) if all(n in s for s in scores.values()))
    return {
        name: fmean([each[name] for each in scores.values()], [weights[task] for task in scores])
        for name in shared
        if name in ("reward", "greedy") or name.startswith(("pass@", "max@"))
    }


def with_means(metrics: Metrics, weights: Mapping[str, float], stage: str = "") -> Metrics:
    """With a stage's means over the tasks as these weights have them, in place of any others."""
    prefix = f"{stage}/{MEAN}".removeprefix("/")
    means = weighted_means(strip_prefix(stage, metrics) if stage else metrics, weights)
    others = {name: value for name, value in metrics.items() if not name.startswith(f"{prefix}/")}
    return others | add_prefix(prefix, means)


def greedy_metrics(groups: Sequence[Group]) -> Metrics:
    """The share of the problems that a greedy response solves, with its interval."""
    scores = [*problem_scores(map(_as_saved, _graded(groups)), "pass", 1).values()]
    names = ["greedy", *interval_names("greedy")]
    return dict(zip(names, (fmean(scores), *interval(scores)), strict=True)) if scores else {}


def temperature_name(temperature: float) -> str:
    """Where the metrics and the rollouts at a further temperature are, below those of their set."""
    return f"temperature/{temperature:g}"


def split_groups(rows: Iterable[Row]) -> list[SavedGroup]:
    """Each task of a mix numbers the groups of its evaluation from 0."""
    return [list(group) for _, group in groupby(rows, itemgetter("group", "problem"))]


def problem_scores(
    groups: Iterable[SavedGroup], kind: str, k: int, *, first_k: bool = False
) -> dict[str, float]:
    """The pass@k, max@k or diversity of each problem that has a graded response, by its id.

    With `first_k`, it is of the first k such responses, and not of all subsets. A problem that has
    fewer counts with all that it has. Its copies are no further evidence, and are averaged.
    """
    copies: dict[str, list[float]] = {}
    for group in groups:
        if (score := _score(group, kind, k, first_k=first_k)) is not None:
            copies.setdefault(group[0]["problem"], []).append(score)
    return {problem: fmean(scores) for problem, scores in copies.items()}


def is_graded(row: Row) -> bool:
    """`Rollout.is_graded`, for a saved response. Training gives a failure the lowest reward."""
    has_score = row["reward"] is not None or (row["correct"] is not None and not row.get("rewards"))
    return has_score and not row.get("timed_out") and row.get("failure") is None


def _score(group: SavedGroup, kind: str, k: int, *, first_k: bool = False) -> float | None:
    if kind == "clusters":
        rows = [row for row in group if is_graded(row)]
    else:
        rows = [row for row in group if row["reward" if kind == "max" else "correct"] is not None]
    if not (k := min(k, len(rows))):
        return None
    rows = rows[:k] if first_k else rows
    if kind == "pass":
        return pass_at_k(len(rows), sum(bool(row["correct"]) for row in rows), k)
    if kind == "max":
        return max_at_k([row["reward"] for row in rows], k)
    return clusters_at_k([*map(DIVERSITY[kind], rows)], k)


def _graded(groups: Sequence[Group]) -> list[Group]:
    """Without the responses that could not be graded, and the groups that have no others."""
    kept = (replace(g, rollouts=tuple(filter(Rollout.is_graded, g.rollouts))) for g in groups)
    return [group for group in kept if group.rollouts]


def _as_saved(group: Group) -> SavedGroup:
    """With only the columns that scores are computed from."""
    return [
        {"problem": group.request.problem.id, "signature": r.signature, "solution": r.solution}
        | {"reward": r.reward, "correct": r.verdict.correct, "parsed": r.verdict.parsed}
        for r in group.rollouts
    ]


def _means(scores: dict[str, float], kind: str, k: int) -> Metrics:
    """Only pass@k has an interval."""
    metrics = {f"{kind}@{k}": fmean(scores.values())} if scores else {}
    if scores and kind == "pass":
        metrics[f"pass_low@{k}"], metrics[f"pass_high@{k}"] = interval([*scores.values()])
    return metrics


def _diversity_kinds(groups: Sequence[SavedGroup]) -> list[str]:
    has_solutions = any(row["solution"] is not None for group in groups for row in group)
    return [kind for kind in DIVERSITY if kind != "solutions" or has_solutions]


def _by_category(groups: Sequence[Group]) -> dict[str, list[Group]]:
    """Numbers come first, in their order."""
    members = group_by(groups, lambda group: group.request.problem.category or UNCATEGORISED)
    if members.keys() == {UNCATEGORISED}:
        return {}
    names = sorted(
        members, key=lambda name: (not name.isdecimal(), len(name) * name.isdecimal(), name)
    )
    return {name: members[name] for name in names}


def token_metrics(groups: Sequence[Group]) -> Metrics:
    """A prompt counts once, as it is computed once."""
    episodes = _episodes(groups)
    return {
        **({"observation": sum(e.num_observation_tokens for e in episodes)} if episodes else {}),
        "prompt": sum(len(group.prompt.token_ids) for group in groups),
        "completion": sum(len(r.completion.token_ids) for group in groups for r in group.rollouts),
    }


def generated_tokens(history: Iterable[Metrics]) -> float:
    """How many tokens these training steps have sampled, with those left to later steps."""
    steps = [row for row in history if "tokens/completion" in row]
    carried = steps[-1].get("tokens/carried", 0) if steps else 0
    return carried + sum(row["tokens/completion"] for row in steps)


def leading_scores(names: Iterable[str]) -> dict[str, str]:
    """For each set, its lowest pass@k among these metrics or, without correctness, its reward."""
    leading: dict[str, str] = {}
    for name in names:  # They are logged in the order of k.
        match = re.fullmatch(r"eval/(?!reward/)(?:([^/]+)/)?(pass@\d+|reward)", name)
        if match and "pass@" not in leading.get(subset := match[1] or MAIN_SET, ""):
            leading[subset] = name
    return leading


def trained_origins(names: Iterable[str]) -> list[str]:
    """The tasks or data sources that have figures of their own among these metrics."""
    pattern = "train/(?!reward/|plugin/)([^/]+)/problems"
    return [match[1] for name in names if (match := re.fullmatch(pattern, name))]


def interval_names(name: str) -> list[str]:
    """The metrics that are the two ends of a pass@k or of `greedy`. Others have neither."""
    if re.fullmatch("(?!.*reward/)(.*/)?greedy", name):
        return [f"{name}_low", f"{name}_high"]
    start, is_pass, k = name.rpartition("pass@")
    return [f"{start}pass_{end}@{k}" for end in ("low", "high") if is_pass and k.isdecimal()]


def add_prefix(prefix: str, metrics: Metrics) -> Metrics:
    return {f"{prefix}/{name}" if prefix else name: value for name, value in metrics.items()}


def strip_prefix(prefix: str, metrics: Metrics) -> Metrics:
    """The inverse of `add_prefix`."""
    start = f"{prefix}/"
    return {name[len(start) :]: value for name, value in metrics.items() if name.startswith(start)}


def without_evaluation(row: Metrics) -> Metrics:
    return {key: value for key, value in row.items() if not key.startswith(("base/", "eval/"))}
