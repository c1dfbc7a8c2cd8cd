"""What the tasks share whose rows hold a question in words, and the plainest such task."""

import re
from collections.abc import Hashable
from types import MappingProxyType
from typing import Any

from ramet.config.task import TaskConfig
from ramet.errors import UsageError
from ramet.tasks.base import Task, Traits
from ramet.tasks.cells import question_text
from ramet.types import Row, Verdict

COLUMNS = ("question", "answer", "solution", "system", "category")
WEIGHTS = MappingProxyType({"accuracy": 0.9, "format": 0.1})
SOLVING_FAMILIES = MappingProxyType(
    {
        "default": "",
        "verify": "Once you have a result, check it against the problem before you give it.",
        "decompose": "Split the problem into smaller questions, and settle them one at a time.",
        "equation_first": "Name the unknowns and write down the equations before you calculate.",
    }
)
# What verl's own preparation scripts append to a question.
_VERL_INSTRUCTION = re.compile(r"Let's think step by step and output the final answer [^\n]*\Z")


class QATask(Task):
    """The base of the tasks whose rows hold a question in words and its answer."""

    instruction = ""
    weights = WEIGHTS

    def read(self, row: Row) -> Row:
        if not self.config.reward:  # A user's own reward may want any kind of answer, or none.
            self.read_gold(row)
        return row

    def read_gold(self, row: Row) -> Any:
        """The short right answer. Raises ValueError or KeyError if the grader cannot use it."""
        return row.get("answer")

    def gold(self, problem: Row) -> Any:
        try:
            return self.read_gold(problem)
        except (KeyError, ValueError):
            return problem.get("answer")

    def prompt(self, problem: Row) -> str:
        return f"{question_text(problem)}\n{self.instruction}".removesuffix("\n")

    def key(self, problem: Row) -> Hashable:
        """The question without any wording around it, so that it is the same under every task."""
        extra = problem.get("extra_info")
        bare = extra.get("question") if isinstance(extra, dict) else None
        text = str(bare or problem.get("question") or "")
        return " ".join(_VERL_INSTRUCTION.sub("", text).casefold().split())


def verdict(answer: str | None, *, valid: bool, correct: bool, wanted: str) -> Verdict:
    """`wanted` says what a well-formed answer is. Feedback never gives the right one away."""
    feedback = None
    if not correct:
        feedback = f"{answer!s:.200} is not the answer." if valid else f"End with {wanted}."
    rewards = {"accuracy": float(correct), "format": float(valid)}
    return Verdict(rewards, correct, valid, answer, feedback)


class Custom(QATask):
    """The question as it stands, graded by task.reward."""

    families = SOLVING_FAMILIES
    traits = Traits(built_in=True, columns=COLUMNS, ability="other")

    def __init__(self, config: TaskConfig) -> None:
        super().__init__(config)
        if not config.reward:
            raise UsageError(
                "The task custom has no grader. Give one with --task.reward my.py:score."
            )

    def grade(self, response: str, problem: Row) -> Verdict:
        raise UsageError("The task custom is graded by task.reward alone.")

    def solution(self, problem: Row) -> str | None:
        found = problem.get("solution") or problem.get("answer")
        return None if found is None else str(found)
