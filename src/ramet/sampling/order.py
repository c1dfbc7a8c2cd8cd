"""Draws problems in a seeded order: each one once an epoch, shuffled anew for every epoch."""

import random
from collections.abc import Sequence
from typing import Any, Protocol

from ramet.records import Draw, Group, Problem, Stream, Update


class Sampler(Protocol):
    def draw(self, count: int) -> list[Draw]: ...

    def observe(self, groups: Sequence[Group], update: Update) -> None:
        """Hears how drawn problems fared."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class ShuffledSampler:
    def __init__(self, problems: Sequence[Problem], seed: int, stream: Stream) -> None:
        self._problems = problems
        self._seed = seed
        self._stream = stream
        self._drawn = 0
        self._epoch = -1
        self._order: list[Problem] = []

    def draw(self, count: int) -> list[Draw]:
        numbers = range(self._drawn, self._drawn + count)
        self._drawn += count
        return [Draw(self._problem(number), self._stream, number) for number in numbers]

    def observe(self, groups: Sequence[Group], update: Update) -> None:
        """The order does not adapt."""

    def state_dict(self) -> dict[str, Any]:
        return {"drawn": self._drawn}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._drawn = state["drawn"]

    def _problem(self, number: int) -> Problem:
        epoch, place = divmod(number, len(self._problems))
        if epoch != self._epoch:
            rng = random.Random(f"{self._seed}/{self._stream.value}/{epoch}")
            self._epoch, self._order = epoch, rng.sample(self._problems, len(self._problems))
        return self._order[place]
