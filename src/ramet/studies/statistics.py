"""Means and differences over seeds and problems, with the uncertainty from both."""

import math
from bisect import bisect_left
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

Matrix = NDArray[np.float64]
"""A score for each seed (row) and problem (column)."""
ALPHA = 0.05
"""The chance of a false verdict, which a study's comparisons share by Bonferroni's rule."""
PRIOR_VARIANCE = 4.0
"""The effect's variance, in deviations of one seed. It suits effects that ten seeds show."""
RAREST_COLLAPSE = 0.1
"""A verdict allows for an arm that collapses in this share of its runs, or more."""
POWER_Z = 0.84
"""The normal quantile of 80%, the chance with which the suggested seeds would tell."""
FEWEST_SEEDS, MOST_SEEDS = 5, 1000


@dataclass(frozen=True, slots=True)
class Estimate:
    """The mean of a [seeds, problems] table, in which seeds and problems are both samples."""

    mean: float
    seeds: int
    problems: int
    seed_variance: float
    """The variance of one seed's mean. It holds the noise of sampling responses too."""
    problem_variance: float
    """The variance of what the seeds have in common on one problem."""

    @classmethod
    def of(cls, table: Matrix) -> "Estimate":
        """By a two-way analysis of variance. It takes two seeds or more."""
        seeds, problems = table.shape
        mean, by_seed, by_problem = float(table.mean()), table.mean(1), table.mean(0)
        noise = common = 0.0
        if problems > 1:
            residuals = table - by_seed[:, None] - by_problem + mean
            noise = np.square(residuals).sum() / ((seeds - 1) * (problems - 1))
            common = max(0.0, float(by_problem.var(ddof=1) - noise / seeds))
        # Seeds that happen to tie are still no surer than the noise of sampling allows.
        return cls(mean, seeds, problems, float(max(by_seed.var(ddof=1), noise / problems)), common)

    def interval(self, comparisons: int = 1, pooled_pairs: int = 1) -> tuple[float, float]:
        """At 95% for all the `comparisons` together, for a number of seeds that was fixed.

        `pooled_pairs` is the number of independent differences that gave the seeds' variance.
        """
        quantile = _student(pooled_pairs * (self.seeds - 1) + 1, comparisons)
        half = self._half_width(self.seeds, quantile, comparisons)
        return self.mean - half, self.mean + half

    def margin(self, seeds: int, comparisons: int) -> float:
        """How far from 0 a mean of so many seeds must be, if one may look after every seed."""
        return self._half_width(seeds, _anytime_student(seeds, comparisons), comparisons)

    def seeds_to_detect(self, lead: float, trailing: float, comparisons: int) -> int | None:
        """The fewest that give a true lead a firm verdict in four studies of five.

        `trailing` is the lower arm's mean, above that of a collapsed run.
        """

        def suffice(seeds: int) -> bool:
            error = math.sqrt(self.seed_variance / seeds + self.problem_variance / self.problems)
            seen = lead - POWER_Z * error
            is_clear = seen > self.margin(seeds, comparisons)
            return is_clear and outlasts_collapses(seen, trailing, seeds, comparisons)

        needed = bisect_left(range(MOST_SEEDS + 1), True, lo=FEWEST_SEEDS, key=suffice)
        return needed if needed <= MOST_SEEDS else None

    def cautious(self) -> "Estimate":
        """With the seeds' variance at the upper end of its one-sided 80% interval."""
        from scipy.special import chdtri

        freedom = self.seeds - 1
        return replace(self, seed_variance=self.seed_variance * freedom / chdtri(freedom, 0.8))

    def _half_width(self, seeds: int, seed_quantile: float, comparisons: int) -> float:
        """Each part has its own quantile (Banerjee's interval).

        Pooling their degrees of freedom would be too sure whenever few seeds happen to agree.
        """
        parts = [
            (seed_quantile, self.seed_variance / seeds),
            (_student(self.problems, comparisons), self.problem_variance / self.problems),
        ]
        return math.sqrt(sum(quantile**2 * variance for quantile, variance in parts if variance))


def outlasts_collapses(lead: float, trailing: float, seeds: int, comparisons: int) -> bool:
    """Whether collapses that are frequent enough to undo a lead would have shown in these seeds."""
    undoing_share = max(RAREST_COLLAPSE, lead / (trailing + lead))
    return (1 - undoing_share) ** seeds <= ALPHA / comparisons


def _student(count: int, comparisons: int) -> float:
    from scipy.special import stdtrit  # It is slow to import.

    return float(stdtrit(count - 1, 1 - ALPHA / (2 * comparisons)))


def _anytime_student(count: int, comparisons: int) -> float:
    """The t at which the anytime-valid t-test (Wang and Ramdas, arXiv:2310.03722) rejects.

    With n values and s = 1 + n PRIOR_VARIANCE, its likelihood ratio is
    `((n - 1 + t^2) / (n - 1 + t^2 / s))^(n / 2) / sqrt(s)`. Where the true mean is 0 that is a
    martingale, so it ever reaches 1 / alpha with a chance of at most alpha.
    """
    spread = 1 + count * PRIOR_VARIANCE
    ratio = (math.sqrt(spread) * comparisons / ALPHA) ** (2 / count)
    if ratio >= spread:
        return math.inf
    return math.sqrt((count - 1) * (ratio - 1) / (1 - ratio / spread))
