"""A seeded order: everything once an epoch, shuffled anew for each."""

import random
from typing import Any

from ramet.sampling.sampler import Sampler


class Shuffled(Sampler):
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
