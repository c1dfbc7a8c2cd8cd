"""Which prompt family each group is asked in."""

import math
import random
from collections.abc import Sequence
from itertools import repeat
from typing import Any

from ramet.config.algorithm import PromptingConfig
from ramet.curriculum.base import Outcome, Sampler, softmax


class PromptBandit(Sampler):
    """A `Sampler` of prompt families, which draws from `softmax(rate / temperature)`.

    `rate = (successes + prior_successes) / (rollouts + prior_rollouts)`.

    Args:
        families: Their names. A draw is an index into them.
        seed: Seeds the draws.
        settings: Any of `signal`, `temperature`, `decay`, `prior_successes` and `prior_rollouts`,
            with the meanings and defaults of the section prompting.

    Examples:
        >>> bandit = ramet.PromptBandit(["plain", "verify"])
        >>> bandit.observe([ramet.Outcome(1, 0, correct=[True, True])])
        >>> round(bandit.probabilities()["verify"], 2)
        0.88
    """

    def __init__(self, families: Sequence[str], *, seed: int = 0, **settings: Any) -> None:
        if not families or len(set(families)) < len(families):
            raise ValueError(f"families is {families!r}, and should list distinct names")
        self._config = PromptingConfig(**settings)
        self._seed = seed
        self._drawn = 0
        self._successes = dict.fromkeys(families, 0.0)
        self._rollouts = dict.fromkeys(families, 0.0)

    def probabilities(self) -> dict[str, float]:
        """Returns the probability with which each family is drawn next."""
        rates = self._rates()
        chances = softmax([*rates.values()], self._config.temperature, repeat(1))
        return dict(zip(rates, chances, strict=True))

    def draw(self, count: int) -> list[int]:
        weights = [*self.probabilities().values()]
        self._drawn += count
        return [self._choose(number, weights) for number in range(self._drawn - count, self._drawn)]

    def observe(self, outcomes: Sequence[Outcome]) -> None:
        names, config = [*self._rollouts], self._config
        for name in names:
            self._successes[name] *= config.decay
            self._rollouts[name] *= config.decay
        for outcome in outcomes:
            signals = outcome.correct if config.signal == "success" else outcome.abs_advantages
            values = [signal for signal in signals if signal is not None]
            self._successes[names[outcome.choice]] += math.fsum(values)
            self._rollouts[names[outcome.choice]] += len(values)

    def metrics(self) -> dict[str, float]:
        kinds = {"count": self._rollouts, "rate": self._rates(), "prob": self.probabilities()}
        return {f"{name}/{kind}": kinds[kind][name] for name in self._rollouts for kind in kinds}

    def state_dict(self) -> dict[str, Any]:
        counts = {name: [self._successes[name], count] for name, count in self._rollouts.items()}
        return {"drawn": self._drawn, "counts": counts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._drawn = state["drawn"]
        for name in self._rollouts:
            self._successes[name], self._rollouts[name] = state["counts"].get(name, (0.0, 0.0))

    def _choose(self, number: int, weights: list[float]) -> int:
        rng = random.Random(f"{self._seed}/family/{number}")
        return rng.choices(range(len(weights)), weights)[0]

    def _rates(self) -> dict[str, float]:
        config = self._config
        return {
            name: (self._successes[name] + config.prior_successes) / (count + config.prior_rollouts)
            for name, count in self._rollouts.items()
        }


class RoundRobin(PromptBandit):
    """Each family in turn. The rates are still counted, to be logged."""

    def probabilities(self) -> dict[str, float]:
        return dict.fromkeys(self._rollouts, 1 / len(self._rollouts))

    def _choose(self, number: int, weights: list[float]) -> int:
        """The sum of the digits: each round is a rotation, in a sequence that has no period, so
        that no order of the problems ties one to a family."""
        total, base = 0, len(weights)
        while number and base > 1:
            number, digit = divmod(number, base)
            total += digit
        return total % base
