"""Figures from graded groups. Each @k figure is its exact mean over all subsets of k samples."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, pstdev, variance

from ramet.records import Group, Metrics

_Z = NormalDist().inv_cdf(0.975)


def pass_at_k(samples: int, correct: int, k: int) -> float:
    """The chance of a correct one among k of n samples: `1 - C(n-c, k) / C(n, k)`."""
    _check_k(samples, k)
    if not 0 <= correct <= samples:
        raise ValueError(f"correct is {correct}, and must be from 0 to the {samples} samples")
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def max_at_k(rewards: Sequence[float], k: int) -> float:
    """The expected best of k of n rewards: `sum_i r_i C(i-1, k-1) / C(n, k)`, r ascending."""
    _check_k(len(rewards), k)
    subsets = math.comb(len(rewards), k)
    return math.fsum(r * (math.comb(i, k - 1) / subsets) for i, r in enumerate(sorted(rewards)))


def _check_k(samples: int, k: int) -> None:
    if not 1 <= k <= samples:
        raise ValueError(f"k is {k}, and must be from 1 to the {samples} samples")


def interval(rates: Sequence[float]) -> tuple[float, float]:
    """A 95% interval for the mean of rates in [0, 1], one a problem.

    It is Wilson's, at the number of coin flips that would have the variance seen, so it stays
    within [0, 1] and is not empty when every rate is 0.
    """
    mean, spread = fmean(rates), variance(rates) if len(rates) > 1 else 0.0
    n = len(rates) * (mean * (1 - mean) / spread if spread else 1)
    half = _Z * math.sqrt(mean * (1 - mean) / n + (_Z / (2 * n)) ** 2)
    centre, scale = mean + _Z**2 / (2 * n), 1 + _Z**2 / n
    return max(0.0, min(mean, (centre - half) / scale)), min(
        1.0, max(mean, (centre + half) / scale)
    )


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
    return metrics | {
        "missing_rewards": sum(values.count(None) for values in rewards.values()),
        "timeouts": sum(rollout.timed_out for rollout in rollouts),
        "correct": fmean(rollout.verdict.correct for rollout in rollouts),
        "truncated": fmean(rollout.completion.truncated for rollout in rollouts),
        "length": tokens / len(rollouts),
        "entropy": sum(rollout.completion.entropy for rollout in rollouts) / tokens,
    }


def eval_metrics(groups: Sequence[Group], ks: Sequence[int]) -> Metrics:
    metrics: Metrics = {"problems": len(groups)}
    counts = [(len(g.rollouts), sum(bool(r.verdict.correct) for r in g.rollouts)) for g in groups]
    rewards = [[r.reward for r in g.rollouts if r.reward is not None] for g in groups]
    for k in ks:
        rates = [pass_at_k(samples, correct, k) for samples, correct in counts]
        metrics[f"pass@{k}"] = fmean(rates)
        metrics[f"pass_low@{k}"], metrics[f"pass_high@{k}"] = interval(rates)
        if best := [max_at_k(present, k) for present in rewards if len(present) >= k]:
            metrics[f"max@{k}"] = fmean(best)
    return metrics | group_metrics(groups) | _by_category(groups)


def _by_category(groups: Sequence[Group]) -> Metrics:
    rates: dict[str, list[float]] = {}
    for group in groups:
        if (category := group.draw.problem.category) is not None:
            rate = fmean(rollout.verdict.correct for rollout in group.rollouts)
            rates.setdefault(str(category), []).append(rate)
    metrics: Metrics = {}
    for category in sorted(
        rates, key=lambda name: (not name.isdecimal(), len(name) * name.isdecimal(), name)
    ):
        found = rates[category]
        low, high = interval(found)
        figures = {"problems": len(found), "pass@1": fmean(found)}
        metrics |= prefixed(
            f"category/{category}", figures | {"pass_low@1": low, "pass_high@1": high}
        )
    return metrics


def token_metrics(groups: Sequence[Group]) -> Metrics:
    """A prompt counts once, as it is computed once."""
    return {
        "prompt": sum(len(group.prompt.token_ids) for group in groups),
        "completion": sum(len(r.completion.token_ids) for group in groups for r in group.rollouts),
    }


def prefixed(prefix: str, metrics: Metrics) -> Metrics:
    return {f"{prefix}/{name}": value for name, value in metrics.items()}


def under(prefix: str, metrics: Metrics) -> Metrics:
    """The inverse of `prefixed`."""
    start = f"{prefix}/"
    return {name[len(start) :]: value for name, value in metrics.items() if name.startswith(start)}
