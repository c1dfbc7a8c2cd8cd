"""Countdown's puzzles, prompts and grader."""

import logging
import random
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any

from ramet.config.task import MAX_PUZZLE_NUMBERS, PuzzlesConfig, TaskConfig
from ramet.tasks.base import Task, Traits
from ramet.tasks.cells import whole_number
from ramet.tasks.countdown.expression import OPERATIONS, InvalidAnswerError, canonical, value_of
from ramet.tasks.countdown.solver import solve
from ramet.tasks.parsing import after_thinking, last_tagged
from ramet.tasks.qa import WEIGHTS
from ramet.types import Row, Verdict

log = logging.getLogger(__name__)

RULES = "Use each number exactly once, with + - * / and brackets, to reach the target."
INSTRUCTIONS = {
    "think": "Reason inside <think> </think> tags, then give the expression",
    "direct": "Reply with only the expression,",
}
PATIENCE = 20_000
"""After this many tries in a row without a new puzzle, the settings are taken to allow no more."""


def _solution(response: str, problem: Row) -> str | None:
    answer = last_tagged(after_thinking(response), "answer")
    return None if answer is None else canonical(answer, problem["target"])


class Countdown(Task):
    stop = "</answer>"
    weights = WEIGHTS
    families: Mapping[str, str] = {
        "default": "",
        "target_first": "Work back from the target: ask which last operation could give it.",
        "build_up": "Combine the numbers in pairs first, and look for useful values.",
        "verify": "Work out the value of each expression before you settle on one.",
    }
    traits = Traits(
        built_in=True,
        columns=("nums", "target", "system"),
        known_by=("nums", "target"),
        settings=("style", "puzzles"),
        file_order_split=(327_680, 1024),
        solution=_solution,
    )

    def __init__(self, config: TaskConfig) -> None:
        super().__init__(config)
        self.reply_prefix = "<think>" if config.style == "think" else "<answer>"

    def problems(self) -> Iterable[Row]:
        return generate_puzzles(self.config.puzzles, self.config.seed)

    def read(self, row: Row) -> Row:
        given, target = row["nums"], row["target"]
        if isinstance(given, str):
            given = re.split(r"\s*[,;]\s*|\s+", given.strip().strip("[]()").strip())
        if not isinstance(given, list | tuple) or len(given) < 2:
            raise ValueError(f"`nums` is {row['nums']!r:.60}, and should list two numbers or more")
        numbers = [whole_number("nums", n.strip("'\"") if isinstance(n, str) else n) for n in given]
        if min(numbers) < 0:
            raise ValueError(f"`nums` has {min(numbers)}, and should have no negative number")
        return {**row, "nums": numbers, "target": whole_number("target", target)}

    def unsolvable(self, problems: Sequence[Row]) -> Sequence[int]:
        from ramet.tasks.countdown.screening import unsolvable  # numpy is slow to import

        return unsolvable([row["nums"] for row in problems], [row["target"] for row in problems])

    def gold(self, problem: Row) -> Any:
        return {"numbers": problem["nums"], "target": problem["target"]}

    def prompt(self, problem: Row) -> str:
        # The puzzle comes last, so that all before it is computed once for the whole batch.
        numbers = " ".join(map(str, sorted(problem["nums"], reverse=True)))
        request = f"{RULES} {INSTRUCTIONS[self.config.style]} inside <answer> </answer> tags."
        return f"{request}\nFrom {numbers} make {problem['target']}:"

    def grade(self, response: str, problem: Row) -> Verdict:
        answer = last_tagged(after_thinking(response), "answer")
        target = problem["target"]
        value = None
        try:
            if answer is None:
                raise InvalidAnswerError("There is no answer inside <answer> </answer> tags.")
            value = value_of(answer, problem["nums"], target)
            feedback = None if value == target else f"This equals {value}, not {target}."
        except InvalidAnswerError as error:
            feedback = str(error)
        rewards = {"accuracy": float(value == target), "format": float(answer is not None)}
        return Verdict(rewards, value == target, value is not None, answer, feedback)

    def solution(self, problem: Row) -> str | None:
        small = len(problem["nums"]) <= MAX_PUZZLE_NUMBERS
        expression = solve(problem["nums"], problem["target"]) if small else None
        if expression is None:
            return None
        answer = f"<answer>{expression}</answer>"
        if self.config.style == "direct":
            return answer
        return f"<think>{expression} = {problem['target']}</think>\n{answer}"

    def signature(self, response: str, problem: Row) -> str | None:
        direct = self.config.style == "direct"
        return _solution(response, problem) if direct else super().signature(response, problem)

    def key(self, problem: Row) -> Hashable:
        return tuple(sorted(problem["nums"])), problem["target"]

    def category(self, problem: Row) -> str:
        return str(len(problem["nums"]))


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
        at = 0 if simple else rng.randrange(len(values) - 1)
        sign = rng.choice(signs)
        left, right = values[at : at + 2]
        if sign == "/" and (right == 0 or left % right):
            return None
        values[at : at + 2] = [OPERATIONS[sign](left, right)]
        signs = "+-" if simple else signs
    return int(values[0])
