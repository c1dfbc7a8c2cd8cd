"""Countdown's rows, prompts and grader."""

import re
from collections.abc import Hashable, Iterable, Sequence
from types import MappingProxyType
from typing import Any

from ramet.config.task import MAX_PUZZLE_NUMBERS, TaskConfig
from ramet.tasks.base import Task, Traits
from ramet.tasks.cells import whole_number
from ramet.tasks.countdown.canonical import canonical
from ramet.tasks.countdown.expression import InvalidAnswerError, value_of
from ramet.tasks.countdown.generator import generate_puzzles
from ramet.tasks.countdown.solver import solve
from ramet.tasks.parsing import after_thinking, last_tagged
from ramet.tasks.qa import WEIGHTS
from ramet.types import Row, Verdict

RULES = "Use each number exactly once, with + - * / and brackets, to reach the target."
INSTRUCTIONS = {
    "think": "Reason inside <think> </think> tags, then give the expression",
    "direct": "Reply with only the expression,",
}


def _solution(response: str, problem: Row) -> str | None:
    answer = last_tagged(after_thinking(response), "answer")
    return None if answer is None else canonical(answer, problem["target"])


class Countdown(Task):
    stop = "</answer>"
    weights = WEIGHTS
    families = MappingProxyType(
        {
            "default": "",
            "target_first": "Work back from the target: ask which last operation could give it.",
            "build_up": "Combine the numbers in pairs first, and look for useful values.",
            "verify": "Work out the value of each expression before you settle on one.",
        }
    )
    traits = Traits(
        built_in=True,
        columns=("nums", "target", "system"),
        classic_split=(327_680, 1024),
        solution=_solution,
        data_source="countdown",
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
        target, value = problem["target"], None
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
