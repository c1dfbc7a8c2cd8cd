"""The order of a sweep's arms, and which of them cannot be the best."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ramet.studies.statistics import Estimate, Matrix

FINALISTS = 2
LEAST_SHARE = 0.1
"""An arm must reach this share of the leader's gain under the first seed."""


def rank_arms(tables: Mapping[str, Matrix]) -> list[str]:
    """The arms that have a result under every seed, with the highest mean first."""
    complete = [arm for arm, table in tables.items() if not np.isnan(table).any()]
    return sorted(complete, key=lambda arm: -tables[arm].mean())


def arms_behind(tables: Mapping[str, Matrix]) -> list[str]:
    """The arms that trail the leader by more than chance allows. It takes two seeds or more.

    The truly best arm is among them in about one sweep of twenty at most, as it would have to
    trail one of the others that clearly. A few seeds say little of one pair's noise, so that is
    pooled over all the arms, unless the pair's own is larger.
    """
    leader, *others = ranked = rank_arms(tables)
    means = np.array([tables[arm].mean(1) for arm in ranked])
    behind = []
    for arm in others:
        pooled = 2 * (means - means.mean(0)).var(1, ddof=1).sum() / len(others)
        gap = Estimate.of(tables[leader] - tables[arm])
        gap = replace(gap, seed_variance=max(gap.seed_variance, pooled))
        if gap.interval(len(others), pooled_pairs=len(others))[0] > 0:
            behind.append(arm)
    return behind


def hopeless_arms(tables: Mapping[str, Matrix], starts: Mapping[str, Matrix]) -> dict[str, str]:
    """Goes through the seeds in order, and gives the reason for each arm that it would stop.

    `starts` has the scores before RL. A decision reads only the seeds before it, so a sweep that
    is resumed decides alike. The two best arms always go on.
    """
    stopped: dict[str, str] = {}
    for count in range(1, len(next(iter(tables.values())))):
        so_far = {arm: table[:count] for arm, table in tables.items() if arm not in stopped}
        if len(ranked := rank_arms(so_far)) <= FINALISTS:
            continue
        leader = ranked[0]
        if count == 1:
            behind = _without_gain(so_far, starts)
            reason = f"with the first seed it gained less than a tenth as much as {leader}"
        else:
            behind = arms_behind(so_far)
            reason = f"after {count} seeds it was clearly behind {leader}"
        stopped |= {arm: reason for arm in ranked[FINALISTS:] if arm in behind}
    return stopped


def _without_gain(tables: Mapping[str, Matrix], starts: Mapping[str, Matrix]) -> list[str]:
    """One seed shows nothing of the seeds' noise, so it only rules out arms that learned nothing.

    Their gap to the leader must also be more than the choice of problems explains.
    """
    leader, *others = rank_arms(tables)
    gains = {arm: tables[arm].mean() - starts[arm][0].mean() for arm in (leader, *others)}
    if not gains[leader] > 0 or tables[leader].size < 2:
        return []
    # Transposed, a table has its problems as the samples.
    gaps = {arm: Estimate.of((tables[leader] - tables[arm]).T) for arm in others}
    return [
        arm
        for arm, gap in gaps.items()
        if gains[arm] < LEAST_SHARE * gains[leader] and gap.interval(len(others))[0] > 0
    ]
