"""The one protocol for choosing among things: problems, or prompt families."""

import math
import random
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class Outcome:
    """How one draw fared. The three sequences have an entry for each response to its prompt."""

    choice: int
    """The index that was drawn."""
    number: int
    """How many draws came before it. Outcomes can arrive late, or in another order."""
    rewards: Sequence[float | None] = ()
    """The weighted sums; None is a missing one."""
    correct: Sequence[bool] = ()
    abs_advantages: Sequence[float] = ()
    """Each the mean over its response's tokens."""


class Sampler(ABC):
    """Draws indices, and may adapt to how they fared.

    A run makes your subclass as `MySampler(rows, categories, seed)`, with each training problem's
    columns and its category.
    """

    @abstractmethod
    def draw(self, count: int) -> list[int]: ...

    def observe(self, outcomes: Sequence[Outcome]) -> None:  # noqa: B027
        """Called once a step."""

    def metrics(self) -> Mapping[str, float]:
        """What to log after a step."""
        return {}

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """All that a resume needs, as JSON can hold it."""

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None: ...


def softmax(values: Sequence[float], temperature: float) -> list[float]:
    highest = max(values)
    weights = [math.exp((value - highest) / temperature) for value in values]
    total = math.fsum(weights)
    return [weight / total for weight in weights]


class ShuffledSampler(Sampler):
    def __init__(self, size: int, seed: str) -> None:
        self.size, self.drawn = size, 0
        self._seed = seed
        self._epoch = -1
        self._order: list[int] = []

    def draw(self, count: int) -> list[int]:
        self.drawn += count
        return [self._at(number) for number in range(self.drawn - count, self.drawn)]

    def state_dict(self) -> dict[str, Any]:
        return {"drawn": self.drawn}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.drawn = state["drawn"]

    def _at(self, number: int) -> int:
        epoch, place = divmod(number, self.size)
        if epoch != self._epoch:
            rng = random.Random(f"{self._seed}/{epoch}")
            self._epoch, self._order = epoch, rng.sample(range(self.size), self.size)
        return self._order[place]
