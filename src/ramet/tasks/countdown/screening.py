"""Finds the puzzles without a solution among very many, by trying every expression on arrays.

A value is a numerator and a denominator in int64, so the result is exact. 0/0 marks a division by
zero, and stays 0/0 through every later operation.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from ramet.config.task import MAX_PUZZLE_NUMBERS
from ramet.tasks.countdown.solver import solve, splits

Array = NDArray[np.int64]
Value = tuple[Array, Array]

CHUNK = 8192
MAX_NUMBERS, MAX_NUMBER, MAX_TARGET = 4, 1000, 100_000
"""Within these, nothing overflows: a numerator or denominator is at most 8 * 1000**4."""


def unsolvable(numbers: Sequence[list[int]], targets: Sequence[int]) -> list[int]:
    """The places of the puzzles that have no solution. Those too large to search are kept."""
    indices: list[int] = []
    by_size: dict[int, list[int]] = {}
    for i, (given, target) in enumerate(zip(numbers, targets, strict=True)):
        if len(given) <= MAX_NUMBERS and max(given) <= MAX_NUMBER and abs(target) <= MAX_TARGET:
            by_size.setdefault(len(given), []).append(i)
        elif len(given) <= MAX_PUZZLE_NUMBERS and solve(given, target) is None:
            indices.append(i)
    for rows in by_size.values():
        for start in range(0, len(rows), CHUNK):
            chunk = rows[start : start + CHUNK]
            columns = np.array([[targets[i], *numbers[i]] for i in chunk], np.int64).T
            indices += [chunk[i] for i in _unsolved(columns[1:], columns[0])]
    return sorted(indices)


def _unsolved(numbers: Array, targets: Array) -> list[int]:
    """For numbers [size, puzzles]. A sign does not matter, since an answer may start with minus."""
    left = np.arange(len(targets))
    for first, second in _splits(tuple(range(len(numbers)))):
        given, wanted = numbers[:, left].copy(), np.abs(targets[left])
        solved = np.zeros(len(left), bool)
        for top, bottom in _joined(given, first, second):
            solved |= (np.abs(top) == np.abs(wanted * bottom)) & (bottom != 0)
        left = left[~solved]
    return [int(i) for i in left]


def _values(numbers: Array, places: tuple[int, ...]) -> list[Value]:
    if len(places) == 1:
        return [(numbers[places[0]], np.ones_like(numbers[0]))]
    return [value for split in _splits(places) for value in _joined(numbers, *split)]


def _joined(numbers: Array, first: tuple[int, ...], second: tuple[int, ...]) -> Iterator[Value]:
    """Every value up to its sign, which is why a - b stands for b - a too."""
    others = _values(numbers, second)
    for a, b in _values(numbers, first):
        for c, d in others:
            ad, bc, bd = a * d, b * c, b * d
            yield from ((ad + bc, bd), (ad - bc, bd), (a * c, bd))
            yield from ((ad * (c != 0), bc), (bc * (a != 0), ad))


def _splits(places: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    """Each way to part the places in two, once."""
    return (split for split in splits(places) if places[0] in split[0])
