"""Simulates studies, and counts what ramet's own verdict says of them.

python benchmarks/verdicts.py                  # a few minutes on one core
python benchmarks/verdicts.py --studies 200    # a rough count
python benchmarks/verdicts.py --sweeps         # the same for a sweep's winner
"""

import argparse
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ramet.studies.ranking import arms_behind, hopeless_arms, rank_arms
from ramet.studies.verdicts import compare_arms

PROBLEMS, SAMPLES, LEVEL = 256, 4, 0.5
SEED_DEVIATION = 0.05
LOOKS = {
    "3 seeds": [3],
    "5 seeds": [5],
    "10 seeds": [10],
    "3, 4, ... 10": range(3, 11),
    "3, 4, ... 40": range(3, 41),
}


@dataclass(frozen=True)
class Case:
    """The first arm's true pass@1 is LEVEL, and every other arm's is LEVEL + effect."""

    arms: int = 2
    effect: float = 0.0
    collapses: float = 0.0
    """The share of a later arm's runs that score 0. Its other runs make up for them."""
    fails: bool = False
    """Whether a run that collapses has no result."""
    problem_deviation: float = 0.0
    """Of how well a problem suits an arm, under all of its seeds."""


CASES = {
    "Equal arms": Case(),
    "Equal arms, which different problems suit": Case(problem_deviation=0.15),
    "Four equal arms": Case(arms=4),
    "Equal means, and one arm collapses in a fifth of its seeds": Case(collapses=0.2),
    "The same, in a tenth": Case(collapses=0.1),
    "The same, in a third": Case(collapses=1 / 3),
    "The same, in a fifth, and those runs fail": Case(collapses=0.2, fails=True),
    "A true gain of 0.1": Case(effect=0.1),
    "A true gain of 0.2": Case(effect=0.2),
    "A true gain of 0.4": Case(effect=0.4),
}


@dataclass(frozen=True)
class SweepCase:
    levels: Sequence[float]
    """Each arm's true pass@1. None is above the first."""
    stop_early: bool = False
    problem_deviation: float = 0.0
    start: float = 0.1
    """The pass@1 before RL."""
    fresh_seeds: int = 5


SWEEP_SEEDS = 3
SLOPE = [0.5, 0.45, 0.4, 0.3, 0.2, 0.1, 0.1, 0.0]
SWEEP_CASES = {
    "4 equal arms": SweepCase([LEVEL] * 4),
    "16 equal arms": SweepCase([LEVEL] * 16),
    "16 equal arms, with 30 fresh seeds": SweepCase([LEVEL] * 16, fresh_seeds=30),
    "The same, if different problems suit the arms": SweepCase(
        [LEVEL] * 16, problem_deviation=0.15, fresh_seeds=30
    ),
    "16 equal arms that gain only 0.1, stopping early": SweepCase(
        [LEVEL] * 16, stop_early=True, start=0.4
    ),
    "2 equal arms, and 6 that are 0.1 lower": SweepCase([0.5] * 2 + [0.4] * 6),
    "1 arm 0.1 above 7": SweepCase([0.5] + [0.4] * 7),
    "The same, with 30 fresh seeds": SweepCase([0.5] + [0.4] * 7, fresh_seeds=30),
    "1 arm 0.4 above 7": SweepCase([0.7] + [0.3] * 7),
    "8 arms from 0.5 down to 0, stopping early": SweepCase(SLOPE, stop_early=True),
    "1 arm that gains 0.1 and 7 that gain 0.05, stopping early": SweepCase(
        [0.5] + [0.45] * 7, stop_early=True, start=0.4
    ),
}


def draw_study(rng: np.random.Generator, case: Case, seeds: int) -> dict[str, np.ndarray]:
    """Each arm's pass rates, by seed and problem."""
    difficulty = rng.uniform(-0.1, 0.1, PROBLEMS)
    tables = {}
    for arm in range(case.arms):
        collapses = case.collapses if arm else 0.0
        level = (LEVEL + case.effect) / (1 - collapses) if arm else LEVEL
        suits = rng.normal(0, case.problem_deviation, PROBLEMS)
        chances = level + difficulty + suits + rng.normal(0, SEED_DEVIATION, (seeds, 1))
        table = rng.binomial(SAMPLES, chances.clip(0, 1)) / SAMPLES
        table[rng.random(seeds) < collapses] = np.nan if case.fails else 0
        tables[f"arm{arm}"] = table
    return tables


def verdict_rates(case: Case, looks: Sequence[int], studies: int) -> tuple[float, float]:
    """The shares of studies in which some look gives a firm verdict, and a provisional at best."""
    rng = np.random.default_rng(0)
    firm = provisional = 0
    for _ in range(studies):
        tables, verdicts = draw_study(rng, case, max(looks)), set()
        for seeds in looks:
            so_far = {arm: table[:seeds] for arm, table in tables.items()}
            verdicts |= {each.verdict for each in compare_arms(so_far, is_rate=True).values()}
            if verdicts & {"better", "worse"}:
                firm += 1
                break
        else:
            provisional += "provisional" in verdicts
    return firm / studies, provisional / studies


def sweep_outcomes(rng: np.random.Generator, case: SweepCase) -> dict[str, float]:
    """One sweep, and then the comparison of its two best arms on fresh seeds."""
    difficulty = rng.uniform(-0.1, 0.1, PROBLEMS)

    def draw(level: float, deviation: float) -> np.ndarray:
        suits = rng.normal(0, case.problem_deviation, PROBLEMS)
        luck = rng.normal(0, deviation, (SWEEP_SEEDS + case.fresh_seeds, 1))
        return rng.binomial(SAMPLES, (level + difficulty + suits + luck).clip(0, 1)) / SAMPLES

    levels = {f"arm{i}": level for i, level in enumerate(case.levels)}
    tables = {arm: draw(level, SEED_DEVIATION) for arm, level in levels.items()}
    screened = {arm: table[:SWEEP_SEEDS] for arm, table in tables.items()}
    starts = dict.fromkeys(tables, draw(case.start, 0.0))
    stopped = hopeless_arms(screened, starts) if case.stop_early else {}
    screened = {arm: table for arm, table in screened.items() if arm not in stopped}
    best, runner_up, *_ = rank_arms(screened)
    fresh = {arm: tables[arm][SWEEP_SEEDS:] for arm in (runner_up, best)}
    result = compare_arms(fresh, is_rate=True)[best]
    true_lead = levels[best] - levels[runner_up]
    return {
        "Confirmed": result.verdict == "better",
        "Provisional": result.verdict == "provisional" and result.difference > 0,
        "A best arm is out": "arm0" in [*stopped, *arms_behind(screened)],
        "Arms stopped": len(stopped) / len(tables),
        "Interval holds the lead": result.difference_low <= true_lead <= result.difference_high,
        "Bias of the sweep's lead": (screened[best] - screened[runner_up]).mean() - true_lead,
        "Bias on fresh seeds": result.difference - true_lead,
    }


def print_sweeps(sweeps: int) -> None:
    for number, (name, case) in enumerate(SWEEP_CASES.items()):
        rng, totals = np.random.default_rng(0), Counter[str]()
        for _ in range(sweeps):
            totals.update({key: float(value) for key, value in sweep_outcomes(rng, case).items()})
        if not number:
            print("| | " + " | ".join(totals) + " |\n" + "|---" * (1 + len(totals)) + "|")
        cells = (format(totals[key] / sweeps, "+.3f" if "Bias" in key else ".1%") for key in totals)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--studies", type=int, default=2000)
    parser.add_argument("--sweeps", action="store_true")
    options = parser.parse_args()
    studies = options.studies
    if options.sweeps:
        print_sweeps(studies)
        return
    print("| | " + " | ".join(LOOKS) + " |\n" + "|---" * (1 + len(LOOKS)) + "|")
    for name, case in CASES.items():
        rates = (verdict_rates(case, looks, studies) for looks in LOOKS.values())
        cells = (f"{firm:.1%} ({provisional:.0%})" for firm, provisional in rates)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
