"""Countdown's rows, prompts and grader."""

import re
from collections.abc import Hashable, Iterable
from types import MappingProxyType

from ramet.config import MAX_PUZZLE_NUMBERS, TaskConfig
from ramet.records import Row, Verdict
from ramet.tasks.countdown.expression import InvalidAnswerError, value_of
from ramet.tasks.countdown.generator import generate_puzzles
from ramet.tasks.countdown.solver import solve
from ramet.tasks.task import Task
from ramet.tasks.thinking import after_thinking, last_tagged

RULES = "Use each number exactly once, with + - * / and brackets, to reach the target."
INSTRUCTIONS = {
    "think": "Reason inside <think> </think> tags, then give the expression",
    "direct": "Reply with only the expression,",
}


class Countdown(Task):
    stop = "</answer>"
    weights = MappingProxyType({"accuracy": 0.9, "format": 0.1})

    def __init__(self, config: TaskConfig) -> None:
        super().__init__(config)
        self.reply_prefix = "<think>" if config.style == "think" else "<answer>"

    def problems(self) -> Iterable[Row]:
        return generate_puzzles(self.config.puzzles, self.config.seed)

    def read(self, row: Row) -> Row:
        given = row["nums"]
        if not isinstance(given, list) or not 2 <= len(given) <= MAX_PUZZLE_NUMBERS:
            raise ValueError(
                f"`nums` is {given!r:.60}, and should list 2 to {MAX_PUZZLE_NUMBERS} numbers"
            )
        numbers = [_whole("nums", number) for number in given]
        if min(numbers) < 0:
            raise ValueError(f"`nums` has {min(numbers)}, and should have no negative number")
        return {**row, "nums": numbers, "target": _whole("target", row["target"])}

    def solvable(self, problem: Row) -> bool:
        return solve(problem["nums"], problem["target"]) is not None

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
        expression = solve(problem["nums"], problem["target"])
        if expression is None:
            return None
        answer = f"<answer>{expression}</answer>"
        if self.config.style == "direct":
            return answer
        return f"<think>{expression} = {problem['target']}</think>\n{answer}"

    def key(self, problem: Row) -> Hashable:
        return tuple(sorted(problem["nums"])), problem["target"]

    def category(self, problem: Row) -> str:
        return str(len(problem["nums"]))


def _whole(column: str, value: object) -> int:
    match = re.fullmatch(r"\s*(-?[0-9]{1,18})(\.0{1,2})?\s*", str(value))
    if match is None:
        raise ValueError(f"`{column}` has {value!r:.60}, where a whole number should be")
    return int(match[1])
