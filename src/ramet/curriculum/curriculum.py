"""Which category each problem is drawn from: a Boltzmann bandit with one arm a category."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from statistics import fmean
from typing import Any

from ramet.config.algorithm import CurriculumConfig, Objective
from ramet.curriculum.base import Outcome, Sampler, ShuffledSampler, softmax
from ramet.types import UNCATEGORISED, group_by

RELATIVE_TEMPERATURE = 0.2
RELATIVE_FLOOR = 0.1


@dataclass(slots=True)
class _Arm:
    members: list[int]
    queue: ShuffledSampler
    size: float
    q: float = 0.0
    updates: int = 0
    mean: float | None = None
    """Its newest mean reward."""
    when: float = 0.0
    """The mean number of the draws that gave it."""


class Curriculum(Sampler):
    """A `Sampler` of problems, which favours the categories that teach the most.

    Each `observe` moves a category's Q toward its signal, by `rate`. With p in proportion to
    `share * exp(Q / temperature)` and `above = max(p - floor, 0)`, its weight is `floor + (1 -
    sum(floor)) above / sum(above)`.

    Args:
        categories: Each problem's category, or None. A draw is an index into them.
        objective: What the signal is, as in the setting curriculum.objective.
        seed: Seeds the draws.
        sizes: What each problem adds to its category's share. By default that is 1.
        settings: Any of `shares`, `temperature`, `rate`, `floor`, `draw`, `first_signal`, `undrawn`
            and `uncategorised`, with the meanings and defaults of the section curriculum.

    Examples:
        >>> curriculum = ramet.Curriculum(["easy", "hard"])
        >>> outcomes = [ramet.Outcome(i, i, abs_advantages=[size]) for i, size in [(0, 0), (1, 1)]]
        >>> for _ in range(10):
        ...     curriculum.observe(outcomes)
        >>> round(curriculum.weights()["hard"], 2)
        0.95
    """

    def __init__(
        self,
        categories: Sequence[str | None],
        *,
        objective: Objective = "advantage",
        seed: int = 0,
        sizes: Sequence[float] | None = None,
        **settings: Any,
    ) -> None:
        if not len(categories):
            raise ValueError("categories is empty, and should have an entry for each problem")
        self._config = CurriculumConfig(objective=objective, **settings)
        self._names = [UNCATEGORISED if name is None else str(name) for name in categories]
        members = group_by(range(len(self._names)), lambda index: self._names[index])
        self._arms = {
            name: _Arm(
                indices,
                ShuffledSampler(len(indices), f"{seed}/category/{name}"),
                len(indices) if sizes is None else math.fsum(sizes[i] for i in indices),
            )
            for name, indices in sorted(members.items())
        }
        self._seed = seed
        self._drawn = 0

    def weights(self) -> dict[str, float]:
        """The chance of each category in the next draw."""
        arms, fixed = dict(self._arms), 0.0
        if self._config.uncategorised == "share" and UNCATEGORISED in arms and len(arms) > 1:
            fixed = arms.pop(UNCATEGORISED).size / sum(arm.size for arm in self._arms.values())
        weights = dict(zip(arms, self._adapted([*arms.values()]), strict=True))
        return {name: (1 - fixed) * weights[name] if name in arms else fixed for name in self._arms}

    def draw(self, count: int) -> list[int]:
        weights = self.weights()
        arms, cumulative = self._open_arms(weights)
        chosen = []
        for _ in range(count):
            rng = random.Random(f"{self._seed}/category/{self._drawn}")
            [arm] = rng.choices(arms, cum_weights=cumulative)
            replacing = self._config.draw == "replace"
            chosen.append(
                rng.choice(arm.members) if replacing else arm.members[arm.queue.draw(1)[0]]
            )
            self._drawn += 1
            if self._config.draw == "epoch" and arm.queue.drawn % arm.queue.size == 0:
                arms, cumulative = self._open_arms(weights)
        return chosen

    def observe(self, outcomes: Sequence[Outcome]) -> None:
        config = self._config
        by_arm: dict[str, list[Outcome]] = {}
        for outcome in outcomes:
            by_arm.setdefault(self._names[outcome.choice], []).append(outcome)
        for name, arm in self._arms.items():
            signal = self._signal(arm, by_arm[name]) if name in by_arm else None
            if signal is not None or config.undrawn == "decay":
                arm.q = (1 - config.rate) * arm.q + config.rate * (signal or 0.0)
                arm.updates += signal is not None

    def metrics(self) -> dict[str, float]:
        weights = self.weights()
        return {
            f"{name}/{kind}": value
            for name, arm in self._arms.items()
            for kind, value in {"q": arm.q, "weight": weights[name], "updates": arm.updates}.items()
        }

    def state_dict(self) -> dict[str, Any]:
        arms = {
            name: [arm.q, arm.updates, arm.mean, arm.when, arm.queue.drawn]
            for name, arm in self._arms.items()
        }
        return {"drawn": self._drawn, "arms": arms}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._drawn = state["drawn"]
        for name, arm in self._arms.items():
            saved = state["arms"].get(name, (0.0, 0, None, 0.0, 0))
            arm.q, arm.updates, arm.mean, arm.when, arm.queue.drawn = saved

    def _adapted(self, arms: list[_Arm]) -> list[float]:
        """The weights of these arms among themselves."""
        config = self._config
        sizes = [1 if config.shares == "equal" else arm.size for arm in arms]
        rows = sum(sizes)
        floors = [
            RELATIVE_FLOOR * size / rows if config.floor == "auto" else config.floor
            for size in sizes
        ]
        if config.temperature == "auto":
            chances = softmax(self._relative_scores(arms), RELATIVE_TEMPERATURE, sizes)
        else:
            chances = softmax([arm.q for arm in arms], config.temperature, sizes)
        above = [max(chance - floor, 0.0) for chance, floor in zip(chances, floors, strict=True)]
        spare, total = 1 - math.fsum(floors), math.fsum(above)
        if spare <= 0 or not total:
            return [1 / len(arms)] * len(arms)
        return [floor + spare * part / total for floor, part in zip(floors, above, strict=True)]

    def _relative_scores(self, arms: list[_Arm]) -> list[float]:
        """Each Q over the best arm's mean signal, as if it had started there and not at 0.

        From 0, an arm would look better only for having been drawn more often. A fall counts as
        half of a rise: it is mostly noise, but in a category whose rewards can still move.
        """
        scores = [max(arm.q, -arm.q / 2) for arm in arms]
        starts = [(1 - self._config.rate) ** arm.updates for arm in arms]
        pairs = list(zip(scores, starts, strict=True))
        best = max(score / (1 - start or 1) for score, start in pairs)
        return [score / best + start if best else 0.0 for score, start in pairs]

    def _open_arms(self, weights: dict[str, float]) -> tuple[list[_Arm], list[float]]:
        """The arms that can be drawn from now, and their cumulative weights."""
        names = [*self._arms]
        if self._config.draw == "epoch":
            epochs = {name: arm.queue.drawn // arm.queue.size for name, arm in self._arms.items()}
            current = min(epochs.values())
            names = [name for name in names if epochs[name] == current]
        shares = [weights[name] for name in names]
        cumulative = [*accumulate(shares if any(shares) else [1.0] * len(names))]
        return [self._arms[name] for name in names], cumulative

    def _signal(self, arm: _Arm, outcomes: list[Outcome]) -> float | None:
        """The mean over prompts of the mean over responses. None if all are missing."""
        if self._config.objective == "advantage":
            return _mean([_mean(outcome.abs_advantages) for outcome in outcomes])
        mean = _mean([_mean(outcome.rewards) for outcome in outcomes])
        if mean is None:
            return None
        previous, when = arm.mean, fmean(outcome.number for outcome in outcomes)
        if previous is not None and when < arm.when:
            return previous - mean  # These arrive late: progress is from them to the newer mean.
        arm.mean, arm.when = mean, when
        if previous is None:
            return mean if self._config.first_signal == "mean" else 0.0
        return mean - previous


def _mean(values: Sequence[float | None]) -> float | None:
    present = [value for value in values if value is not None and not math.isnan(value)]
    return fmean(present) if present else None
