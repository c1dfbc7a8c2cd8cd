"""What the tasks share whose rows hold a question in words, and the plainest such task."""

import re
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from ramet.config.task import TaskConfig
from ramet.errors import UsageError
from ramet.tasks.base import Task, Traits
from ramet.tasks.cells import cell_text, question_text
from ramet.tasks.parsing import AnswerForm, asked_forms, last_boxed
from ramet.types import Row, Verdict

COLUMNS = ("question", "answer", "solution", "system", "category")
_ASKING = ("question", "prompt", "system", "instruction", "wording")
"""The columns that may ask for a form of answer. A run gives rewards its settings as `wording`."""
NUMBERED_EPISODES = 5000
WEIGHTS = {"accuracy": 0.9, "format": 0.1}
# What verl's own preparation scripts append to a question.
VERL_INSTRUCTION = re.compile(r"Let's think step by step and output the final answer [^\n]*\Z")


class QATask(Task):
    """The base of the tasks whose rows hold a question in words and its answer."""

    instruction = ""
    weights: Mapping[str, float] = WEIGHTS
    families: Mapping[str, str] = {
        "default": "",
        "verify": "Once you have a result, check it against the problem before you give it.",
        "decompose": "Split the problem into smaller questions, and settle them one at a time.",
        "equation_first": "Name the unknowns and write down the equations before you calculate.",
    }
    traits = Traits(built_in=True, columns=COLUMNS)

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

    def asked_forms(self, problem: Row) -> list[AnswerForm]:
        """The ways to mark the answer that the row, or the user's own wording, asks for."""
        texts = [problem.get(name) for name in _ASKING]
        if isinstance(messages := problem.get("messages"), list):
            texts += messages[:1]  # The system prompt, if the conversation has one.
        return asked_forms("\n".join(map(str, [*texts, self.config.prompt, self.config.system])))

    def asked_answer(self, text: str, problem: Row) -> str | None:
        answer = next(filter(None, (form.read(text) for form in self.asked_forms(problem))), None)
        return answer and (last_boxed(answer) or answer)

    def as_asked(self, solution: str, problem: Row) -> str:
        """A solution that ends with the gold answer in the form that the prompt asks for."""
        forms = self.asked_forms(problem)
        if not forms or forms[0].read(solution) is not None:
            return solution
        return f"{solution}\n{forms[0].write(self.gold(problem))}"

    def key(self, problem: Row) -> Hashable:
        """The question without any wording around it, so that it is the same under every task."""
        extra = problem.get("extra_info")
        bare = extra.get("question") if isinstance(extra, dict) else None
        text = str(bare or problem.get("question") or "")
        return " ".join(VERL_INSTRUCTION.sub("", text).casefold().split())


def verdict(answer: str | None, *, valid: bool, correct: bool, wanted: str) -> Verdict:
    """`wanted` says what a well-formed answer is. Feedback never gives the right one away."""
    feedback = None
    if not correct:
        feedback = f"{answer!s:.200} is not the answer." if valid else f"End with {wanted}."
    rewards = {"accuracy": float(correct), "format": float(valid)}
    return Verdict(rewards, correct, valid, answer, feedback)


class Ungraded(QATask):
    """The question as it stands, with no grader, for the methods that need no reward."""

    weights: Mapping[str, float] = {}
    traits = replace(QATask.traits, graded=False, ability="other")

    def grade(self, response: str, problem: Row) -> Verdict:
        return Verdict({}, correct=False)

    def solution(self, problem: Row) -> str | None:
        reply = cell_text(problem.get("solution")) or cell_text(problem.get("answer"))
        return self.as_asked(reply, problem) if reply and "answer" in problem else reply or None


class Custom(Ungraded):
    """The question as it stands, graded by task.reward."""

    traits = replace(Ungraded.traits, graded=True)

    def __init__(self, config: TaskConfig) -> None:
        super().__init__(config)
        if not config.reward:
            raise UsageError(
                "The task custom has no grader. Give one with --task.reward my.py:score."
            )


class Episodes(Ungraded):
    """Rows for an environment or an agent, with any columns. Without data, they are numbered."""

    families = Task.families
    traits = replace(Ungraded.traits, graded=True, is_played=True)

    def __init__(self, config: TaskConfig) -> None:
        super().__init__(config)
        if not config.opener():
            raise UsageError("The task environment needs task.environment or task.agent.")

    def problems(self) -> Iterable[Row]:
        return [{"index": index} for index in range(NUMBERED_EPISODES)]

    def prompt(self, problem: Row) -> str:
        return cell_text(problem.get("question"))

    def key(self, problem: Row) -> Hashable:
        """Rows with one question can differ in what is hidden from the model."""
        return repr(problem)
