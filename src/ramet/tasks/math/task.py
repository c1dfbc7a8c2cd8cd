"""The tasks math, math500 and aime24."""

import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from ramet.config.task import TaskConfig
from ramet.tasks.base import Traits
from ramet.tasks.cells import answer_text
from ramet.tasks.math.compare import MAX_LENGTH, Comparison, expressions_in
from ramet.tasks.parsing import after_thinking, last_boxed
from ramet.tasks.qa import COLUMNS, SOLVING_FAMILIES, QATask, verdict
from ramet.types import Row, Verdict
from ramet.utils.pool import Pool

DEFAULT_SECONDS = 5.0
WORKERS = min(os.cpu_count() or 1, 8)


def _symbolic_handler() -> Any:
    from ramet.tasks.math.symbolic import make_handler  # Only the workers need sympy.

    return make_handler()


class Math(QATask):
    instruction = "Work through it step by step, then put the final answer in \\boxed{}."
    families = SOLVING_FAMILIES
    traits = Traits(
        built_in=True,
        columns=(*COLUMNS, "level"),
        hub="DigitalLearningGmbH/MATH-lighteval",
        slow=True,
        data_source="DigitalLearningGmbH/MATH-lighteval",
    )

    def __init__(self, config: TaskConfig) -> None:
        super().__init__(config)
        seconds = DEFAULT_SECONDS if config.timeout == "auto" else config.timeout
        self._pool = Pool(_symbolic_handler, WORKERS, seconds, processor_time=True)
        self._same = Comparison(lambda *request: self._pool.call(request))

    def read_gold(self, row: Row) -> str:
        return _gold(row)

    def grade(self, response: str, problem: Row) -> Verdict:
        answer = last_boxed(after_thinking(response))
        correct = answer is not None and self._same(_gold(problem), answer)
        wanted = "the answer in \\boxed{}"
        return verdict(answer, valid=answer is not None, correct=correct, wanted=wanted)

    def solution(self, problem: Row) -> str | None:
        gold, work = self.gold(problem), str(problem.get("solution") or "").strip()
        if gold is None or last_boxed(work) == gold:
            return work or None
        return f"{work}\nThe answer is $\\boxed{{{gold}}}$.".strip()

    def category(self, problem: Row) -> str | None:
        level = problem.get("level")
        return None if level in (None, "") else re.sub(r"^Level |\.0$", "", str(level).strip())

    def unreadable(self, problems: Sequence[Row]) -> Sequence[int]:
        if self.config.reward:
            return []
        golds = [_gold(row) for row in problems]
        parts = {gold: expressions_in(gold) for gold in set(golds) if len(gold) <= MAX_LENGTH}
        distinct = sorted({part for found in parts.values() for part in found})
        with ThreadPoolExecutor(WORKERS) as threads:
            readable = dict(zip(distinct, threads.map(self._is_readable, distinct), strict=True))
        good = {gold for gold, found in parts.items() if all(map(readable.get, found))}
        return [i for i, gold in enumerate(golds) if gold not in good]

    def close(self) -> None:
        self._pool.close()

    def _is_readable(self, expression: str) -> bool:
        try:
            return bool(self._pool.call((expression, None, False)))
        except TimeoutError:
            return False


class Math500(Math):
    traits = replace(
        Math.traits,
        hub="HuggingFaceH4/MATH-500",
        benchmark=True,
        classic_split=(450, 50),
        data_source="HuggingFaceH4/MATH-500",
    )


class AIME24(Math):
    traits = replace(
        Math.traits,
        hub="HuggingFaceH4/aime_2024",
        benchmark=True,
        classic_split=(24, 6),
        data_source="aime24",
    )


def _gold(row: Row) -> str:
    """The answer may be given bare, or at the end of a worked solution."""
    text = answer_text(row)
    return last_boxed(text) or text.rpartition("####")[2].strip() or text
