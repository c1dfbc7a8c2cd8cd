"""Seeded puzzles. Each target is the value of a random expression, so each has a solution."""

import logging
import random
from fractions import Fraction

from ramet.config.task import PuzzlesConfig
from ramet.tasks.countdown.expression import OPERATIONS
from ramet.types import Row

log = logging.getLogger(__name__)

PATIENCE = 20_000
"""After this many tries in a row without a new puzzle, the settings are taken to allow no more."""


def generate_puzzles(config: PuzzlesConfig, seed: int) -> list[Row]:
    """Puzzles of which no two have the same sorted numbers and target."""
    rng = random.Random(f"countdown/{seed}")
    puzzles: dict[tuple[tuple[int, ...], int], Row] = {}
    misses = 0
    while len(puzzles) < config.count and misses < PATIENCE:
        numbers = [rng.randint(1, config.max_number) for _ in range(rng.choice(config.numbers))]
        value = _random_value(rng, numbers, simple=config.shape == "simple")
        misses += 1
        if value is not None and 1 <= value <= config.max_target:
            key = (tuple(sorted(numbers)), value)
            if key not in puzzles:
                puzzles[key] = {"nums": rng.sample(numbers, len(numbers)), "target": value}
                misses = 0
    if len(puzzles) < config.count:
        log.warning(
            "task.puzzles gives only %d distinct puzzles, not %d.", len(puzzles), config.count
        )
    return list(puzzles.values())


def _random_value(rng: random.Random, numbers: list[int], *, simple: bool) -> int | None:
    """Joins neighbours until one value is left; None if a division does not come out whole."""
    values = [Fraction(number) for number in numbers]
    signs = "+-*/"
    while len(values) > 1:
        at, sign = 0 if simple else rng.randrange(len(values) - 1), rng.choice(signs)
        left, right = values[at : at + 2]
        if sign == "/" and (right == 0 or left % right):
            return None
        values[at : at + 2] = [OPERATIONS[sign](left, right)]
        signs = "+-" if simple else signs
    return int(values[0])
