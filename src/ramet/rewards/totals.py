"""The arithmetic of named rewards."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean

LARGEST = 3.4028234663852886e38
"""The largest float32, at which infinite rewards are clamped."""


def weighted_sums(
    rewards: Sequence[Mapping[str, float | None]], weights: Mapping[str, float]
) -> list[float | None]:
    """Each rollout's weighted sum of rewards, or None if it has none at all.

    A missing reward counts as the group's mean of that reward, so that being missing neither helps
    nor harms a rollout.
    """
    known = [{name: r for name, r in named.items() if r is not None} for named in rewards]
    means = {
        name: _mean([named[name] for named in known if name in named])
        for name in sorted(set[str]().union(*known))
    }
    return [
        math.fsum(weights.get(name, 1.0) * value for name, value in (means | named).items())
        if named
        else None
        for named in known
    ]


def worst_rewards(
    rewards: Sequence[Mapping[str, float | None]], weights: Mapping[str, float]
) -> dict[str, float]:
    """Each reward's worst value among these, or 0 if that is worse. A cost's is its highest."""
    worst: dict[str, float] = {}
    for named in rewards:
        for name, value in named.items():
            if value is not None:
                worse = max if weights.get(name, 1.0) < 0 else min
                worst[name] = worse(worst.get(name, 0.0), value)
    return worst


def _mean(values: list[float]) -> float:
    """Exact for equal values, so that filling a gap cannot wake a dead group."""
    return values[0] if min(values) == max(values) else fmean(values)


def finite(reward: float | None) -> float | None:
    if reward is None or math.isnan(reward):
        return None
    return max(-LARGEST, min(LARGEST, float(reward)))
