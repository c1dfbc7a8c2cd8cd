"""Figures from graded groups."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean, pstdev

from ramet.metrics.estimators import clusters_at_k, interval, max_at_k, paired_interval, pass_at_k
from ramet.types import UNCATEGORISED, Group, Metrics, Rollout, Row, Stage

_LABELS: dict[str, Callable[[Rollout], str | None]] = {
    "clusters": lambda r: r.signature if r.verdict.parsed in (None, True) else None,
    "correct_clusters": lambda r: r.signature if r.verdict.correct else None,
    "solutions": lambda r: r.solution if r.solution and r.verdict.correct else None,
}
"""What each measure of diversity counts the distinct values of."""


def group_metrics(groups: Sequence[Group]) -> Metrics:
    """What is logged of any set of rollouts. A mean is left out if all its values are missing."""
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    tokens = sum(len(rollout.completion.token_ids) for rollout in rollouts)
    names = dict.fromkeys(name for rollout in rollouts for name in rollout.verdict.rewards)
    rewards = {f"reward/{name}": [r.verdict.rewards.get(name) for r in rollouts] for name in names}
    columns: dict[str, list[float | None]] = {
        "reward": [rollout.reward for rollout in rollouts],
        "valid": [rollout.verdict.parsed for rollout in rollouts],
    }
    metrics = {
        key: fmean(present)
        for key, values in (columns | rewards).items()
        if (present := [value for value in values if value is not None])
    }
    if totals := [rollout.reward for rollout in rollouts if rollout.reward is not None]:
        metrics["reward_std"] = pstdev(totals)
    if episodes := [rollout.episode for rollout in rollouts if rollout.episode]:
        metrics["turns"] = fmean(episode.turns for episode in episodes)
        for name in dict.fromkeys(name for episode in episodes for name in episode.counts):
            metrics[name] = fmean(episode.counts.get(name, 0) for episode in episodes)
    # Responses from a file may come without their lengths, and have no entropy.
    if tokens:
        metrics["length"] = tokens / len(rollouts)
    if any(rollout.completion.logprobs for rollout in rollouts):
        metrics["entropy"] = sum(rollout.completion.entropy for rollout in rollouts) / tokens
    return metrics | {
        "missing_rewards": sum(own.count(None) for own in rewards.values() or [columns["reward"]]),
        "failures": sum(rollout.failure is not None for rollout in rollouts),
        "timeouts": sum(rollout.timed_out for rollout in rollouts),
        "correct": fmean(rollout.verdict.correct for rollout in rollouts),
        "truncated": fmean(rollout.completion.truncated for rollout in rollouts),
    }


def train_metrics(groups: Sequence[Group]) -> Metrics:
    """Every group counts, even if a problem was drawn twice."""
    metrics = group_metrics(groups)
    if not groups[0].request.problem.graded:
        return {
            name: metrics[name] for name in ("length", "entropy", "truncated") if name in metrics
        }
    each = [_diversity([group], len(group.rollouts)) for group in groups]
    for name in dict.fromkeys(name for own in each for name in own):
        metrics[name] = fmean(own.get(name, 0.0) for own in each)
    for category, own in _by_category(groups).items():
        found = group_metrics(own)
        figures = {name: found[name] for name in ("correct", "reward") if name in found}
        metrics |= add_prefix(f"category/{category}", figures | {"problems": len(own)})
    return metrics


def eval_metrics(groups: Sequence[Group], ks: Sequence[int], *, first_k: bool = False) -> Metrics:
    """With `first_k`, an @k metric is of a problem's first k samples, and not of all subsets."""

    def taken(own: Sequence[Group], k: int) -> Sequence[Group]:
        return [replace(group, rollouts=group.rollouts[:k]) for group in own] if first_k else own

    metrics: Metrics = {"problems": len(pass_rates(groups, 1))}
    for k in ks:
        metrics |= _passes(taken(groups, k), k)
        metrics[f"pass_gain@{k}"] = metrics[f"pass@{k}"] - fmean(pass_rates(taken(groups, 1), 1))
        best, first = (_best_rewards(taken(groups, size), size) for size in (k, 1))
        if best and first:
            metrics |= {f"max@{k}": fmean(best), f"max_gain@{k}": fmean(best) - fmean(first)}
        metrics |= _diversity(taken(groups, k), k)
        if first_k and "valid" in (found := group_metrics(taken(groups, k))):
            metrics[f"valid@{k}"] = found["valid"]
    metrics |= group_metrics(groups)
    for category, own in _by_category(groups).items():
        found = {"problems": len(pass_rates(own, 1)), **_passes(taken(own, 1), 1)}
        found |= {"reward": fmean(rewards)} if (rewards := _best_rewards(own, 1)) else {}
        metrics |= add_prefix(f"category/{category}", found)
    return metrics


def paired_changes(before: Stage, after: Stage, ks: Sequence[int], *, first_k: bool) -> Metrics:
    """The change in each pass@k on the same problems, with a 95% interval paired by problem."""
    metrics: Metrics = {}
    for k in ks:
        old, new = (saved_pass_rates(own.rollouts, k, first_k=first_k) for own in (before, after))
        if differences := [new[problem] - old[problem] for problem in new if problem in old]:
            low, high = paired_interval(differences)
            metrics[f"pass@{k}"] = fmean(differences)
            metrics |= {f"pass_low@{k}": low, f"pass_high@{k}": high}
    return metrics


def saved_pass_rates(rows: Sequence[Row], k: int, *, first_k: bool = False) -> dict[str, float]:
    """Each problem's pass@k, from the saved rollouts of an evaluation."""
    groups: dict[tuple[str, int], list[bool]] = {}
    for row in rows:
        groups.setdefault((row["problem"], row["group"]), []).append(row["correct"])
    rates: dict[str, list[float]] = {}
    for (problem, _), every in groups.items():
        own = every[:k] if first_k else every
        rates.setdefault(problem, []).append(pass_at_k(len(own), sum(own), k))
    return {problem: fmean(own) for problem, own in rates.items()}


def _best_rewards(groups: Sequence[Group], k: int) -> list[float]:
    def best(group: Group) -> float | None:
        rewards = [rollout.reward for rollout in group.rollouts if rollout.reward is not None]
        return max_at_k(rewards, min(k, len(rewards))) if rewards else None

    return _by_problem(groups, best)


def pass_rates(groups: Sequence[Group], k: int) -> list[float]:
    def rate(group: Group) -> float:
        correct = sum(bool(rollout.verdict.correct) for rollout in group.rollouts)
        return pass_at_k(len(group.rollouts), correct, k)

    return _by_problem(groups, rate)


def _by_problem(groups: Sequence[Group], measure: Callable[[Group], float | None]) -> list[float]:
    """A value for each distinct problem: its copies are no further evidence about the others."""
    values: dict[str, list[float]] = {}
    for group in groups:
        if (value := measure(group)) is not None:
            values.setdefault(group.request.problem.id, []).append(value)
    return [fmean(own) for own in values.values()]


def _passes(groups: Sequence[Group], k: int) -> Metrics:
    rates = pass_rates(groups, k)
    low, high = interval(rates)
    return {f"pass@{k}": fmean(rates), f"pass_low@{k}": low, f"pass_high@{k}": high}


def _diversity(groups: Sequence[Group], k: int) -> Metrics:
    has_solutions = any(r.solution is not None for group in groups for r in group.rollouts)

    def clusters(label: Callable[[Rollout], str | None], group: Group) -> float:
        return clusters_at_k([label(rollout) for rollout in group.rollouts], k)

    return {
        f"{name}@{k}": fmean(_by_problem(groups, partial(clusters, label)))
        for name, label in _LABELS.items()
        if name != "solutions" or has_solutions
    }


def _by_category(groups: Sequence[Group]) -> dict[str, list[Group]]:
    """Numbers come first, in their order."""
    found: dict[str, list[Group]] = {}
    for group in groups:
        found.setdefault(group.request.problem.category or UNCATEGORISED, []).append(group)
    if found.keys() == {UNCATEGORISED}:
        return {}
    names = sorted(
        found, key=lambda name: (not name.isdecimal(), len(name) * name.isdecimal(), name)
    )
    return {name: found[name] for name in names}


def token_metrics(groups: Sequence[Group]) -> Metrics:
    """A prompt counts once, as it is computed once."""
    episodes = [r.episode for group in groups for r in group.rollouts if r.episode]
    return {
        **({"observation": sum(own.observation_tokens for own in episodes)} if episodes else {}),
        "prompt": sum(len(group.prompt.token_ids) for group in groups),
        "completion": sum(len(r.completion.token_ids) for group in groups for r in group.rollouts),
    }


def add_prefix(prefix: str, metrics: Metrics) -> Metrics:
    return {f"{prefix}/{name}": value for name, value in metrics.items()}


def strip_prefix(prefix: str, metrics: Metrics) -> Metrics:
    """The inverse of `add_prefix`."""
    start = f"{prefix}/"
    return {name[len(start) :]: value for name, value in metrics.items() if name.startswith(start)}
