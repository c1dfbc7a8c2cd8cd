"""Chooses the problems that the model solves about half of the time, after MoPPS."""

import logging
import math
import random
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from ramet.config.algorithm import CurriculumConfig
from ramet.curriculum.base import Outcome, Sampler
from ramet.curriculum.task_mix import TaskMix
from ramet.errors import UsageError
from ramet.tasks.cells import cell_at, no_such_column
from ramet.types import ONLY_TASK, Problem, group_by

log = logging.getLogger(__name__)

Counts = tuple[float, float]
"""A problem's successes and failures. Its pass rate is Beta(1 + successes, 1 + failures)."""
SETTING = "curriculum.pass_rate"
SAMPLED_COLUMNS = {"responses", "rewards", "pass_rate"}
"""What `ramet sample` adds to a row."""
ASSUMED_RESPONSES = 8
"""How many a pass rate stands for, if its row does not list them."""


class DifficultySampler(Sampler):
    """Draws candidates, samples a pass rate for each, and keeps those nearest to the target.

    In a mix, each task has the share of the prompts that its weight gives it.
    """

    def __init__(
        self,
        problems: Sequence[Problem],
        config: CurriculumConfig,
        seed: int,
        task_weights: Mapping[str, float],
    ) -> None:
        self._config, self._seed = config, seed
        self._members = group_by(range(len(problems)), lambda index: problems[index].task)
        self._shares = TaskMix([*self._members], task_weights or {ONLY_TASK: 1.0}, seed)
        # By key, so that copies of a problem share their counts, and other data does not get them.
        self._keys = [f"{problem.task}/{problem.key or problem.id}" for problem in problems]
        self._starts = dict(zip(self._keys, _starting_counts(problems, config), strict=True))
        self._counts: dict[str, Counts] = {}
        """Of the problems that this run has tried."""
        self._drawn = 0
        self._latest: dict[str, float] = {}

    def draw(self, count: int) -> list[int]:
        rng, tasks = random.Random(f"{self._seed}/difficulty/{self._drawn}"), [*self._members]
        self._drawn += count
        places = [tasks[index] for index in self._shares.draw(count)]
        chosen = {task: iter(self._choose(task, n, rng)) for task, n in Counter(places).items()}
        return [next(chosen[task]) for task in places]

    def observe(self, outcomes: Sequence[Outcome]) -> None:
        decay, is_mixed, is_new = self._config.decay, [], []
        for outcome in outcomes:
            key = self._keys[outcome.choice]
            if verdicts := [correct for correct in outcome.correct if correct is not None]:
                right, wrong = sum(verdicts), len(verdicts) - sum(verdicts)
                is_mixed.append(bool(right and wrong))
                is_new.append(key not in self._counts)
                successes, failures = self.counts(outcome.choice)
                self._counts[key] = decay * successes + right, decay * failures + wrong
        self._latest = {"mixed": fmean(is_mixed), "new": fmean(is_new)} if is_new else {}

    def counts(self, index: int) -> Counts:
        key = self._keys[index]
        return self._counts.get(key, self._starts[key])

    def metrics(self) -> dict[str, float]:
        return self._latest | {"tried": len(self._counts)}

    def state_dict(self) -> dict[str, Any]:
        shares = self._shares.state_dict()
        return {"drawn": self._drawn, "shares": shares, "counts": self._counts.copy()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._drawn = state["drawn"]
        self._shares.load_state_dict(state["shares"])
        self._counts = {key: (right, wrong) for key, (right, wrong) in state["counts"].items()}

    def _choose(self, task: str, count: int, rng: random.Random) -> list[int]:
        """No problem comes twice, unless the task has too few."""

        def distance(index: int) -> float:
            successes, failures = self.counts(index)
            return abs(rng.betavariate(1 + successes, 1 + failures) - self._config.target)

        members = self._members[task]
        candidates = rng.sample(members, min(self._config.candidates * count, len(members)))
        nearest = sorted(candidates, key=distance)[:count]
        return (nearest * math.ceil(count / len(nearest)))[:count]


def _starting_counts(problems: Sequence[Problem], config: CurriculumConfig) -> list[Counts]:
    column, counts = config.pass_rate, []
    for problem in problems:
        is_sampled = problem.row.keys() >= SAMPLED_COLUMNS
        if column == "auto":
            cell = problem.row["pass_rate"] if is_sampled else None
        else:
            cell = None if column == "none" else cell_at(problem.row, column)
        if cell is None or not str(cell).strip():
            counts.append((0.0, 0.0))
            continue
        rate, rewards = _rate(cell, problem), problem.row.get("rewards")
        responses = len(rewards) if is_sampled and isinstance(rewards, list) else 0
        responses = responses or ASSUMED_RESPONSES
        counts.append((rate * responses, (1 - rate) * responses))
    if known := sum(map(any, counts)):
        log.info("The curriculum starts from the pass rates of %d problems.", known)
    elif column not in ("auto", "none"):
        raise UsageError(no_such_column(SETTING, column, problems[0].row))
    return counts


def _rate(cell: Any, problem: Problem) -> float:
    """A rate is at most 1, so a comma in it is a decimal mark."""
    text = cell.strip().replace(",", ".") if isinstance(cell, str) else None
    try:
        rate = float(text[:-1]) / 100 if text and text.endswith("%") else float(text or cell)
    except (TypeError, ValueError):
        rate = math.nan
    if not 0 <= rate <= 1:
        raise UsageError(
            f"The pass rate of {problem.id} is {cell!r:.40}, and should be a number from 0 to 1 or "
            f"have a % sign. Correct it, or set {SETTING} to none."
        )
    return rate
