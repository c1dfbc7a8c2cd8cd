"""The protocol for choosing problems or prompt families, and the plainest way to do it."""

import math
import random
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class Outcome:
    """How one draw of a `Sampler` fared. Each sequence has an entry for each response.

    Args:
        choice: The index that was drawn.
        number: How many draws came before it. Outcomes can arrive late, or in another order.
        rewards: The weighted sums, where None is a missing one.
        correct: Whether each response was correct, or None where that is not known.
        abs_advantages: The mean absolute advantage over each response's tokens.

    Examples:
        >>> outcome = ramet.Outcome(3, 0, rewards=[1.0, 0.0], correct=[True, False])
    """

    choice: int
    number: int
    rewards: Sequence[float | None] = ()
    correct: Sequence[bool | None] = ()
    abs_advantages: Sequence[float] = ()


class Sampler(ABC):
    """The base class of what chooses the next problems, and may adapt to how they fared.

    Name your subclass in curriculum.sampler. A run makes it as `MySampler(rows, categories, seed)`,
    with each training problem's columns and its category.

    Examples:
        >>> class FirstOnly(ramet.Sampler):
        ...     def __init__(self, rows, categories, seed): ...
        ...     def draw(self, count): return [0] * count
        ...     def state_dict(self): return {}
        ...     def load_state_dict(self, state): ...
        >>> FirstOnly([{}], [None], 1).draw(2)
        [0, 0]
    """

    @abstractmethod
    def draw(self, count: int) -> list[int]:
        """The indices of the next `count` problems."""

    def observe(self, outcomes: Sequence[Outcome]) -> None:  # noqa: B027
        """Called once a step, with an outcome for each of its draws."""

    def metrics(self) -> Mapping[str, float]:
        """What to log after a step."""
        return {}

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """All that a resume needs, as JSON can hold it."""

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Takes what `state_dict` gave."""


def softmax(values: Sequence[float], temperature: float, sizes: Iterable[float]) -> list[float]:
    """Chances in proportion to `size * exp(value / temperature)`."""
    highest, pairs = max(values), zip(values, sizes, strict=False)
    weights = [size * math.exp((value - highest) / temperature) for value, size in pairs]
    total = math.fsum(weights)
    return [weight / total for weight in weights]


class ShuffledSampler(Sampler):
    """A seeded order: everything once an epoch, shuffled anew for each."""

    def __init__(self, size: int, seed: str) -> None:
        self.size = size
        self.drawn = 0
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
